"""`mem` and `c2c` on recordings that hold each driver's own values, and register values published from real CPUs."""

import pytest

from tests.engines.file.hazard_files import (
    IBS_FETCH,
    IBS_OP,
    ZEN2,
    ZEN3,
    ZEN4,
    make_amd_writer,
    make_machine_writer,
)
from tests.lab.data_sources import L1_STORE, data_src
from tests.records.reading import FILE, run_in_process
from tests.records.writer import DEFAULT_SAMPLE_TYPE, OS_RELEASE, Event, SampleBit

MEMORY_FIELDS = (
    DEFAULT_SAMPLE_TYPE | SampleBit.ADDR | SampleBit.CPU | SampleBit.WEIGHT_STRUCT | SampleBit.DATA_SRC
)
LOADS = Event(MEMORY_FIELDS, "cpu/mem-loads/", type=4, config=0x1CD)
LINE = 0x500100
CACHE_FEATURE, LINE_SIZE_FEATURE = 20, 34
ZEN4_CAPS, ZEN2_CAPS, DTLB_PAGE_SIZE_CAP = 0xBFF, 0x3FF, 1 << 19
L3_HITM = data_src(lvl="HIT L3", num="L3", snoop="HITM")


@pytest.fixture
def run_view(tmp_path):
    def run(view, writer, samples, *options):
        path = tmp_path / "perf.data"
        path.write_bytes(writer.file(b"".join(writer.sample(**sample) for sample in samples)))
        return run_in_process(view, "-i", path, *options)

    return run


@pytest.fixture
def get_rows(run_view):
    return lambda *arguments: FILE.parse_report(run_view(*arguments, "--format", "json")).event["rows"]


def make_intel_writer(model="6,143"):
    return make_machine_writer(LOADS, "x86_64", "Intel(R) Xeon(R)", f"GenuineIntel,{model},1")


def make_power_writer():
    return make_machine_writer(LOADS, "ppc64le", "POWER10 (architected), altivec supported", "128,512")


def make_updates(load_source, addresses=(LINE, LINE + 8)):
    """Each thread loads and stores its own address 100 times."""
    return [
        {"tid": tid, "addr": address, "data_src": source, "weights": (latency, 0, 0)}
        for tid, address in enumerate(addresses, 8)
        for source, latency in ((load_source, 120), (L1_STORE, 0))
    ] * 100


@pytest.mark.parametrize(
    ("fields", "level", "family"),
    [
        # isa207_find_source()
        ({"lvl": "HIT L2", "num": "L2", "remote": True, "hops": "0"}, "peer cache", "local_hitm"),
        (
            {"lvl": "HIT REM_CCE1", "num": "ANY_CACHE", "remote": True, "hops": "2"},
            "remote cache",
            "remote_hitm",
        ),
        ({"lvl": "HIT REM_CCE2"}, "remote cache", "remote_hitm"),
        # intel/ds.c: Panther Cove's L2, Lion Cove's other die, a remote OMR source, and Crestmont's other socket
        ({"lvl": "HIT L2", "num": "L2"}, "L2", "local_hitm"),
        ({"lvl": "MISS L3", "num": "L3"}, "L3 miss", "local_hitm"),
        ({"lvl": "HIT L3 REM_CCE1", "num": "L3", "remote": True}, "remote cache", "remote_hitm"),
        ({"lvl": "HIT", "num": "RAM", "remote": True}, "remote RAM", "remote_hitm"),
        # amd/ibs.c: a near and a far CCX
        (
            {"lvl": "HIT REM_CCE1", "num": "ANY_CACHE", "remote": True, "hops": "0"},
            "peer cache",
            "local_hitm",
        ),
        (
            {"lvl": "HIT REM_CCE2", "num": "ANY_CACHE", "remote": True, "hops": "1"},
            "remote cache",
            "remote_hitm",
        ),
    ],
)
def test_hitm_is_remote_exactly_if_its_level_is(get_rows, fields, level, family):
    samples = make_updates(data_src(snoop="HITM", **fields))
    [row] = get_rows("c2c", make_intel_writer(), samples)
    assert (row[family], row["local_hitm"] + row["remote_hitm"], row["verdict"]) == (
        200,
        200,
        "false sharing",
    )
    assert get_rows("mem", make_intel_writer(), samples)[0]["keys"]["level"] == level


def test_rem_cce1_from_linux_6_1_is_local_on_amd_only(get_rows):
    samples = make_updates(data_src(lvl="HIT REM_CCE1", snoop="HITM"))
    amd_writer = make_amd_writer(ZEN4, IBS_OP, MEMORY_FIELDS)
    assert get_rows("c2c", amd_writer, samples)[0]["local_hitm"] == 200
    assert get_rows("mem", amd_writer, samples)[0]["keys"]["level"] == "peer cache"
    assert get_rows("c2c", make_intel_writer(), samples)[0]["remote_hitm"] == 200


@pytest.mark.parametrize(
    ("is_power", "features", "line_size"),
    [
        (True, {}, 128),
        (False, {}, 64),
        (False, {LINE_SIZE_FEATURE: (256,)}, 256),
        (False, {CACHE_FEATURE: (1, 1, 1, 128, 64, 8)}, 128),
        (False, {CACHE_FEATURE: (1, 1, 1, 64, 64, 8), LINE_SIZE_FEATURE: (128,)}, 128),
        (True, {LINE_SIZE_FEATURE: (0,)}, 128),
        (False, {LINE_SIZE_FEATURE: (100,)}, 64),
    ],
)
def test_cache_line_size_comes_from_the_recording(get_rows, is_power, features, line_size):
    writer = make_power_writer() if is_power else make_intel_writer()
    writer.features |= {
        number: writer.pack(f"{len(values)}I", *values) for number, values in features.items()
    }
    last_offset = line_size - 8
    samples = make_updates(L3_HITM, (LINE, LINE + last_offset, LINE + line_size))
    rows = {row["keys"]["cacheline"]: row for row in get_rows("c2c", writer, samples)}
    assert rows.keys() == {hex(LINE), hex(LINE + line_size)}
    assert [offset["offset"] for offset in rows[hex(LINE)]["offsets"]] == [0, last_offset]
    assert rows[hex(LINE)]["verdict"] == "false sharing"
    where = f"offset == {last_offset} or comm == absent"
    [row] = get_rows("profile", writer, samples, "--by", "cacheline,offset", "--where", where)
    assert row["keys"] == {"cacheline": hex(LINE), "offset": last_offset}


def test_all_ones_address_is_no_line(run_view, get_rows):
    samples = make_updates(L3_HITM, ((1 << 64) - 1,) * 2)
    [row] = get_rows("c2c", make_power_writer(), samples)
    assert (row["keys"]["cacheline"], row["verdict"]) == (None, None)
    table = run_view("c2c", make_power_writer(), samples).stdout
    assert table.endswith("No line is known for the 200 contended loads that have no data address.\n")


@pytest.mark.parametrize("cpuid", [ZEN3, "AuthenticAMD,25,33,0"])
def test_zen3_has_unknown_hitm_and_a_verdict(run_view, get_rows, tmp_path, cpuid):
    writer = make_amd_writer(cpuid, IBS_OP, MEMORY_FIELDS)
    samples = make_updates(data_src(lvl="HIT L3 REM_CCE1", num="ANY_CACHE", hops="0", snoop="NA"))
    [row] = get_rows("c2c", writer, samples)
    assert (row["local_hitm"], row["share"], row["verdict"]) == (None, None, "false sharing")
    assert [(offset["writers"], offset["local_hitm"]) for offset in row["offsets"]] == [
        ([8], None),
        ([9], None),
    ]
    run_view("c2c", writer, samples, "-o", tmp_path / "saved.json")
    for table in (
        run_view("c2c", writer, samples).stdout,
        run_in_process("show", tmp_path / "saved.json").stdout,
    ):
        assert "reports no HITM" in table and "false sharing" in table and "None of" not in table


@pytest.mark.parametrize(
    ("writer", "snoop", "is_all_clear"),
    [
        (make_amd_writer(ZEN4, IBS_OP, MEMORY_FIELDS), "NA", True),
        (make_amd_writer(ZEN3, IBS_OP, MEMORY_FIELDS), "NA", False),
        (make_intel_writer(), "NONE", True),
        (make_intel_writer(), "NA", False),
    ],
)
def test_all_clear_needs_an_event_that_reports_hitm(run_view, writer, snoop, is_all_clear):
    samples = make_updates(data_src(lvl="HIT L1", num="L1", snoop=snoop), (LINE, LINE + 64))
    assert ("None of the 2 lines" in run_view("c2c", writer, samples).stdout) == is_all_clear


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (0x40268100142, {"level": "L1", "block": "address", "lock": "unlocked", "region": None}),
        (0x20268100142, {"level": "L1", "block": "data"}),
        (0x10668100842, {"level": "L3", "block": None}),
        (0x11868100242, {"level": "LFB"}),
        (0x4026A100142, {"level": "L1", "block": "address", "lock": "locked"}),
        (0x10E6A100042, {"level": "L0", "lock": "locked"}),
        (0x20E6A100042, {"level": "L0", "lock": "locked", "block": "data"}),
        (0x2411A68201042, {"level": "RAM", "snoop": "hit", "region": "memory 1"}),
        (0x1C01A00100042, {"level": "MMIO", "region": "MMIO"}),
    ],
)
def test_published_intel_data_sources(get_rows, source, expected):
    [row] = get_rows("mem", make_intel_writer(), [{"data_src": source}], "--by", ",".join(expected))
    assert row["keys"] == expected


@pytest.mark.parametrize(("latency", "is_bound"), [(5, False), (96, True)])
def test_ldlat_caption_agrees_with_the_latencies(run_view, latency, is_bound):
    event = Event(MEMORY_FIELDS, "cpu/mem-loads,ldlat=30/", type=4)
    writer = make_machine_writer(event, "x86_64", "Intel(R) Core(TM) i9-12900KF", "GenuineIntel,6,151,2")
    table = run_view("mem", writer, [{"data_src": 0x10268100142, "weights": (latency, 120, 0)}]).stdout
    assert ("slower than" in table, "ldlat" in table) == (is_bound, True)


def make_op_sample(caps, data, data2, data3):
    return {"raw": (caps, 3 << 17, 0x1000, data, data2, data3, LINE, 0x9000, 0)}


@pytest.mark.parametrize(
    ("cpuid", "registers", "keys", "weights"),
    [
        # The first four are published from real CPUs, with perf's decoding.
        (ZEN4, (ZEN4_CAPS, 0x4F70200, 0x23, 0x1DC14D700A1), ("load", "RAM", None), (476, 1271)),
        (ZEN4, (ZEN4_CAPS, 0x710002, 2, 0x681D1700A1), ("load", "peer cache", "HITM"), (104, 113)),
        # IbsOpData2 is valid only for loads, so this store has no level.
        (ZEN4, (ZEN4_CAPS, 0x10002550001, 0x13, 0x31960092), ("store", None, None), (None, None)),
        (ZEN2, (ZEN2_CAPS, 0xB0002, 2, 0xC60002), ("store", "L1", None), (None, None)),
        (ZEN4, (ZEN4_CAPS, 1 << 16, 0x13, 0x900120081), ("load", "remote RAM", None), (9, 1)),
        (ZEN4, (ZEN4_CAPS, 1 << 16, 0x40, 0x900120081), ("load", "CXL", None), (9, 1)),
        (ZEN2, (ZEN2_CAPS, 1 << 16, 2, 0x900120081), ("load", "cache", "HITM"), (9, 1)),
        (ZEN3, (ZEN2_CAPS, 1 << 16, 2, 0x900120081), ("load", "cache", None), (9, 1)),
        # Erratum 1293: without a miss buffer, neither the L2 bit nor IbsOpData2 is valid.
        (ZEN3, (ZEN2_CAPS, 1 << 16, 3, 0x900030081), ("load", "LFB", None), (9, 1)),
        (ZEN2, (ZEN2_CAPS, 1 << 16, 3, 0x900030081), ("load", "L2", None), (9, 1)),
    ],
)
def test_ibs_memory_fields_come_from_raw_registers(get_rows, cpuid, registers, keys, weights):
    samples = [make_op_sample(*registers), make_op_sample(registers[0], 1 << 37, 0, 0)]  # and a branch
    [row] = get_rows("stages", make_amd_writer(cpuid, IBS_OP), samples, "--by", "op,level,snoop,addr")
    assert tuple(row["keys"].values()) == (*keys, hex(LINE))
    assert tuple(row[name] and row[name]["mean"] for name in ("latency", "weight2")) == weights


@pytest.mark.parametrize(
    ("registers", "hazard", "stall"),
    [
        ((0x4F70200, 0x23, 0x1DC14D700A1), None, "D-cache miss past L2"),
        ((0x10002550001, 0x13, 0x31960092), "microcode", None),
        ((0xB0002, 2, 0xC60002), None, None),
    ],
)
def test_published_ibs_op_hazards(get_rows, registers, hazard, stall):
    [row] = get_rows("hazards", make_amd_writer(ZEN4, IBS_OP), [make_op_sample(ZEN4_CAPS, *registers)])
    assert (row["keys"]["hazard_reason"], row["keys"]["stall_reason"]) == (hazard, stall)


@pytest.mark.parametrize(
    ("caps", "control", "icache", "hazard", "latency"),
    [
        (ZEN4_CAPS, 0x3C1F00C700080008, "L3 miss", "op cache miss", 199),
        (ZEN2_CAPS, 0x2170007FFFFFFFF, "L1 hit", None, 7),
    ],
)
def test_published_ibs_fetch_registers(get_rows, caps, control, icache, hazard, latency):
    writer = make_amd_writer(ZEN4 if caps == ZEN4_CAPS else ZEN2, IBS_FETCH)
    [row] = get_rows(
        "stages", writer, [{"raw": (caps, control, 0x1000, 0, 0, 0)}], "--by", "icache,hazard_reason"
    )
    assert (*row["keys"].values(), row["latency"]["mean"]) == (icache, hazard, latency)


@pytest.mark.parametrize(
    ("caps", "is_physical_valid", "is_miss"),
    [
        (ZEN4_CAPS, False, True),
        (ZEN4_CAPS | DTLB_PAGE_SIZE_CAP, False, False),
        (ZEN4_CAPS | DTLB_PAGE_SIZE_CAP, True, True),
    ],
)
def test_ibs_tlb_bits_can_need_a_physical_address(get_rows, caps, is_physical_valid, is_miss):
    sample = make_op_sample(caps, 0, 0, 1 << 17 | is_physical_valid << 18 | 0xD)
    [row] = get_rows("mem", make_amd_writer(ZEN4, IBS_OP), [sample], "--by", "tlb,hazard_reason")
    assert tuple(row["keys"].values()) == (("miss", "L2 DTLB miss") if is_miss else (None, None))


@pytest.mark.parametrize(
    ("release", "is_refused"), [("5.15.0-generic", True), (None, True), ("6.12.0", False)]
)
def test_ibs_without_data_sources_names_the_kernel(run_view, release, is_refused):
    writer = make_amd_writer(ZEN3, IBS_OP, MEMORY_FIELDS)
    del writer.features[OS_RELEASE]
    writer.features |= {OS_RELEASE: writer.text(release)} if release else {}
    process = run_view("mem", writer, [{"data_src": 0x5080021, "addr": 0}] * 100)
    assert (process.returncode, "Linux 6.1" in process.stderr) == (int(is_refused), is_refused)


def test_raw_registers_replace_an_old_kernels_empty_fields(get_rows):
    sample = make_op_sample(ZEN2_CAPS, 1 << 16, 3, 0x900120081) | {"data_src": 0x5080021, "addr": 0}
    [row] = get_rows(
        "mem", make_amd_writer(ZEN2, IBS_OP, MEMORY_FIELDS | SampleBit.RAW), [sample], "--by", "level,addr"
    )
    assert (*row["keys"].values(), row["latency"]["mean"]) == ("RAM", hex(LINE), 9)


def test_ibs_row_shows_the_sample_count_of_its_mean(run_view):
    hit = {"data_src": data_src(lvl="HIT L1", num="L1")}
    miss = {"data_src": data_src(lvl="HIT LOC_RAM", num="RAM"), "weights": (400, 410, 0)}
    process = run_view(
        "mem", make_amd_writer(ZEN4, IBS_OP, MEMORY_FIELDS), [hit] * 197 + [miss] * 3, "--by", "tid"
    )
    lines = [line.split()[:4] for line in process.stdout.splitlines()]
    assert lines[lines.index(["time", "samples", "n", "mean"]) + 1] == ["100.0%", "200", "3", "400"]
    assert "cycles each" not in process.stdout  # three samples support no finding


def test_each_offset_of_a_mixed_line_has_its_kind_of_sharing(run_view, get_rows):
    locked_hitm = data_src(lvl="HIT L3", num="L3", snoop="HITM", lock="LOCKED")
    samples = (
        make_updates(L3_HITM)
        + [{"tid": tid, "addr": LINE + 0x30, "data_src": locked_hitm} for tid in (8, 9)] * 90
    )
    [row] = get_rows("c2c", make_intel_writer(), samples)
    assert [offset["sharing"] for offset in row["offsets"]] == ["false", "false", "true"]
    assert "sharing  readers" in run_view("c2c", make_intel_writer(), samples).stdout
