"""`hazards` on generated recordings.

perf reads each one too, and its decoding of the IBS registers is the reference.
"""

import json
import random
import re
import struct
import subprocess
from collections import Counter
from dataclasses import replace

import pytest

from bpftrace_perf.abi.hazard_sources import get_power_source
from bpftrace_perf.abi.perf_event import Attr
from bpftrace_perf.abi.weights import Processor, WeightModel
from bpftrace_perf.engines.bpf.compiler import compile_cached
from bpftrace_perf.engines.bpf.offsets import get_kernel_offsets
from bpftrace_perf.engines.bpf.program import generate_program
from bpftrace_perf.events.plan import EventConfig
from bpftrace_perf.query.query import build_query
from bpftrace_perf.query.views import VIEWS
from tests.engines.file.hazard_files import (
    IBS_FETCH,
    IBS_OP,
    MARKED,
    SIER,
    ZEN2,
    ZEN3,
    ZEN4,
    encode_sier,
    make_amd_writer,
    make_ibs_op_payload,
    make_intel_writer,
    make_power_writer,
)
from tests.records.writer import DEFAULT_SAMPLE_TYPE, SampleBit
from tests.tool import Report, run_cli

KEYS = ("itype", "icache", "hazard_stage", "hazard_reason", "stall_stage", "stall_reason")
NONE_PAIR = (None, None)
DIRECTION, TARGET = 5, 6
SIER_USED_BITS = encode_sier(7, 7, 15, 7, 1, 3, 1, 1)


@pytest.fixture
def write_recording(tmp_path):
    def write(writer, samples, container="file"):
        """Sample N is at address N + 1."""
        records = (writer.sample(ip=index, time=index, **sample) for index, sample in enumerate(samples, 1))
        path = tmp_path / "perf.data"
        path.write_bytes(getattr(writer, container)(b"".join(records)))
        return path

    return write


def run_report(path, *options, view="hazards"):
    finished = run_cli(view, "-i", path, "--format", "json", *options)
    assert finished.returncode == 0, finished.stderr
    return Report(json.loads(finished.stdout))


def decode_samples(path):
    rows = run_report(path, "--by", ",".join(("ip", *KEYS))).samples("ip", *KEYS)
    return [row[1:] for row in sorted(rows, key=lambda row: int(row[0], 16))]


def run_perf(path, *arguments):
    command = ["perf", *arguments, "-i", path]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout


# SIER, then the hazard on POWER8 and on later CPUs.
POWER_HAZARDS = [
    (encode_sier(1), NONE_PAIR, NONE_PAIR),
    (encode_sier(2, derat=1), ("LSU", "DERAT miss"), ("LSU", "DERAT miss")),
    (encode_sier(5, derat=1, reject=1), NONE_PAIR, NONE_PAIR),
    (encode_sier(1, reject=1), ("LSU", "LMQ full"), NONE_PAIR),
    (encode_sier(2, reject=3), ("LSU", "LSU mispredict"), NONE_PAIR),
    (encode_sier(1, reject=2, derat=1), ("LSU", "load-hit-store and DERAT miss"), ("LSU", "DERAT miss")),
    (encode_sier(5, source=1), ("ISU", "source unavailable"), NONE_PAIR),
    (encode_sier(5, source=1, collision=1), ("ISU", "resource collision"), NONE_PAIR),
    (encode_sier(3, mispredict=DIRECTION, source=1), *[("BRU", "direction mispredict")] * 2),
    (encode_sier(3, mispredict=TARGET), *[("BRU", "target mispredict")] * 2),
    (encode_sier(3, mispredict=1), NONE_PAIR, NONE_PAIR),
    (encode_sier(3, mispredict=4), NONE_PAIR, NONE_PAIR),
]
POWER_TYPES = [None, "load", "store", "branch", "floating point", "fixed point", "CR or system call"]
POWER_ICACHE = [None, "L1 hit", "L2 hit", "L3 hit", "L3 miss", None, None, None]
POWER_STALLS = [
    *(NONE_PAIR, ("other", "finished before next-to-complete"), NONE_PAIR, NONE_PAIR),
    *(("LSU", reason) for reason in ("D-cache miss", "load finish", "store forward", "store")),
    *(("FXU", "multi-cycle"), ("BRU", "mispredict finish"), ("VSU", "multi-cycle"), NONE_PAIR),
    *(("FXU", "fixed-cycle"), ("VSU", "fixed-cycle"), ("BRU", "fixed-cycle"), NONE_PAIR),
]


@pytest.mark.parametrize(("generation", "order"), [(8, ">"), (9, "<"), (10, "<"), (10, ">")])
def test_every_sier_value_is_decoded(write_recording, generation, order):
    types = [*POWER_TYPES, "larx/stcx" if generation == 10 else None]
    cases = [
        (value, (types[value >> 15 & 7], None, *(on_power8 if generation == 8 else on_power9), *NONE_PAIR))
        for value, on_power8, on_power9 in POWER_HAZARDS
    ]
    cases += [
        (
            encode_sier(n % 8, 7 - n % 8, n),
            (types[n % 8], POWER_ICACHE[7 - n % 8], *NONE_PAIR, *POWER_STALLS[n]),
        )
        for n in range(16)
    ]
    values = [value | (1 << 64) - 1 & ~SIER_USED_BITS for value, _ in cases]
    path = write_recording(
        make_power_writer(generation, order), [{"registers": {SIER: value}} for value in values]
    )

    # perf does not byte-swap sample_regs_intr, so it misnames a big-endian file's registers. Their order is
    # correct.
    registers = re.findall(r"(\w+):(0x\w+)", run_perf(path, "script", "-F", "ip,iregs"))
    read_back = [value for name, value in registers[2::4] if name == "sier" or order == ">"]
    assert [int(text, 16) for text in read_back] == values
    assert decode_samples(path) == [expected for _, expected in cases]


@pytest.mark.parametrize("order", "<>")
def test_power10_stages_are_perfs_weights(write_recording, order):
    weights = [(70, 12, 3), (900, 40, 21)]
    path = write_recording(
        make_power_writer(10, order), [{"weights": parts, "data_src": 2} for parts in weights]
    )

    # Only a perf that was built for POWER reads the third weight.
    dumped = re.findall(r"weight: (\d+),0x(\w+)", run_perf(path, "script", "-D"))
    assert [(int(first), int(second, 16)) for first, second in dumped] == [parts[:2] for parts in weights]
    rows = run_report(path, "--by", "ip", view="stages").event["rows"]
    assert sorted(tuple(row[n]["sum"] for n in ("latency", "weight2", "weight3")) for row in rows) == weights
    assert re.search("latency.*finish cycles.*dispatch cycles", run_cli("stages", "-i", path).stdout)


def read_perf_ibs_fields(path):
    """Return, for each sample, the fields that perf prints. It omits those that an erratum affects."""
    dumps = re.split("ibs_(?:op|fetch)_ctl:", run_perf(path, "report", "-D"))[1:]
    return [
        {
            name: int(bit)
            for name, bit in re.findall(r"\b([A-Z]\w+) ([01])\b", dump.partition("PERF_RECORD")[0])
        }
        for dump in dumps
    ]


def select_first(*choices, default=None):
    return next((value for condition, value in choices if condition), default)


def generate_sparse_words(seed):
    rng = random.Random(seed)
    while True:
        yield rng.getrandbits(64) & rng.getrandbits(64)


def get_expected_op_fields(fields):
    load, store, access = fields["LdOp"], fields["StOp"], fields["LdOp"] or fields["StOp"]
    tlb_miss, is_demand_load = (
        access and fields["DcLinAddrValid"] and fields["DcL1TlbMiss"],
        load and not fields["SwPf"],
    )
    itype = select_first(
        (fields["BrnRet"], "branch"),
        (fields["SwPf"], "prefetch"),
        (load and store, "load and store"),
        (load, "load"),
        (store, "store"),
        default="other",
    )
    hazard = select_first(
        (fields.get("OpBrnMisp"), ("BRU", "return mispredict" if fields.get("OpReturn") else "mispredict")),
        (tlb_miss, ("LSU", f"L{1 + fields['DcL2TlbMiss']} DTLB miss")),
        (access and fields["DcLockedOp"], ("LSU", "locked")),
        (access and fields["DcMisAcc"], ("LSU", "misaligned")),
        (fields["Microcode"], ("IDU", "microcode")),
        default=NONE_PAIR,
    )
    depth = {None: "", 0: " to L2", 1: " past L2"}[fields.get("L2Miss")]
    stall = select_first(
        (is_demand_load and fields["DcUcMemAcc"], ("LSU", "uncached load")),
        (is_demand_load and fields["DcMiss"], ("LSU", f"D-cache miss{depth}")),
        default=NONE_PAIR,
    )
    return itype, None, *hazard, *stall


@pytest.mark.parametrize("cpuid", [ZEN3, ZEN4])
def test_ibs_op_agrees_with_perfs_decoding(write_recording, cpuid):
    words = generate_sparse_words(1)
    payloads = [make_ibs_op_payload(next(words), next(words)) for _ in range(2000)]
    path = write_recording(make_amd_writer(cpuid, IBS_OP), [{"raw": payload} for payload in payloads])

    expected = list(map(get_expected_op_fields, read_perf_ibs_fields(path)))
    assert decode_samples(path) == expected
    assert any(row[5] == "D-cache miss" for row in expected) == (cpuid == ZEN3)  # erratum 1293


@pytest.mark.parametrize("cpuid", [ZEN2, ZEN3, ZEN4])
def test_ibs_fetch_agrees_with_perfs_decoding(write_recording, cpuid):
    words, is_zen4 = generate_sparse_words(2), cpuid == ZEN4
    writer = make_amd_writer(cpuid, IBS_FETCH)
    if is_zen4:
        texts = map(writer.text, ("zen4_ibs_extensions", "1", "ibs_op"))
        writer.features[31] = writer.pack("II", 1, 1) + b"".join(texts)
    controls = [next(words) | 3 << 48 | (n % 4 > 0) << 50 for n in range(500)]
    path = write_recording(
        writer, [{"raw": (0x3FF | is_zen4 << 11, control, 0x1000, 0, 0)} for control in controls]
    )

    expected = []
    for fields in read_perf_ibs_fields(path):
        icache = select_first(
            (not fields["Comp"], None),
            (fields.get("FetchL3Miss"), "L3 miss"),
            (fields.get("L2Miss"), "L3 hit" if is_zen4 else "L2 miss"),
            default={None: "L1 or L2 hit", 0: "L1 hit", 1: "L2 hit"}[fields.get("IcMiss")],
        )
        hazard = select_first(
            (fields["L1TlbMiss"], ("IFU", f"L{1 + fields['L2TlbMiss']} ITLB miss")),
            (fields.get("FetchOcMiss"), ("IFU", "op cache miss")),
            default=NONE_PAIR,
        )
        stall = NONE_PAIR if icache in (None, "L1 hit", "L1 or L2 hit") else ("IFU", "I-cache miss")
        expected.append((None, icache, *hazard, *stall))
    assert decode_samples(path) == expected


def test_intels_block_bits_agree_with_perf(write_recording):
    path = write_recording(
        make_intel_writer(0x8F), [{"data_src": 2 | blocked << 40} for blocked in (1, 2, 4, 6)], "pipe"
    )

    texts = [line.partition("BLK")[2] for line in run_perf(path, "script", "-F", "data_src").splitlines()]
    reasons = [" and ".join(n for n in ("data", "address") if n[:4].title() in text) for text in texts]
    assert reasons == ["", "data", "address", "data and address"]
    assert decode_samples(path) == [
        ("load", None, *(("LSU", f"{reason} block") if reason else NONE_PAIR), *NONE_PAIR)
        for reason in reasons
    ]


def test_sample_without_registers_has_unknown_fields(write_recording):
    assert (
        decode_samples(
            write_recording(make_power_writer(10), [{"abi": 0}, {"registers": {SIER: encode_sier(1)}}])
        )[0]
        == (None,) * 6
    )
    payloads = [make_ibs_op_payload(data3=1)[:5], make_ibs_op_payload(data3=1)[:6]]
    rows = decode_samples(
        write_recording(make_amd_writer(ZEN4, IBS_OP), [{"raw": payload} for payload in payloads])
    )
    assert [row[0] for row in rows] == [None, "load"]


def test_filters_and_the_default_table(write_recording):
    missed = {"registers": {SIER: encode_sier(1, 1, stall=4, derat=1)}, "period": 30}
    path = write_recording(
        make_power_writer(10), [missed] * 3 + [{"registers": {SIER: encode_sier(5, 2)}, "period": 1}] * 10
    )

    filtered_report = run_report(
        path, "--by", "itype", "--where", "stall_reason ~ 'd-cache*' or icache == 'L3 miss'"
    )
    assert (filtered_report.samples("itype"), filtered_report.totals["filtered"]) == (Counter(load=3), 10)
    assert run_report(path, "--by", "icache", view="profile").samples("icache") == {"L1 hit": 3, "L2 hit": 10}
    table = run_cli("hazards", "-i", path).stdout
    for line in ("LSU +D-cache miss +90.0% +3", "LSU +DERAT miss +90.0% +3", "fixed point +10.0% +10"):
        assert re.search(f"^{line}", table, re.MULTILINE), table


def test_findings_name_the_largest_stall_and_omit_rare_hazards(write_recording):
    values = [encode_sier(5)] * 120 + [encode_sier(1, stall=4)] * 70 + [encode_sier(1, stall=4, derat=1)] * 10
    table = run_cli(
        "hazards", "-i", write_recording(make_power_writer(10), [{"registers": {SIER: v}} for v in values])
    ).stdout
    assert "40% of sampled events stall at stage LSU: D-cache miss." in table
    assert "meet a hazard" not in table


def test_unmarked_event_gets_a_warning(write_recording):
    samples = [{"registers": {SIER: encode_sier(1, 1, 4, derat=1)}}]
    assert not run_report(write_recording(make_power_writer(10), samples), "--by", "itype")["notes"]
    cycles = make_power_writer(10, event=replace(MARKED, type=0, config=0, name="cycles"))
    assert "not a marked event" in run_report(write_recording(cycles, samples), "--by", "itype")["notes"][0]


@pytest.mark.parametrize(
    ("writer", "expected_hint"),
    [
        (make_power_writer(7), "POWER8 and later"),
        (make_power_writer(10, event=replace(MARKED, regs_intr=1)), "--intr-regs=sier"),
        (make_amd_writer(ZEN4, IBS_OP, DEFAULT_SAMPLE_TYPE | SampleBit.DATA_SRC), "--raw-samples"),
        (make_intel_writer(0x55), "Golden Cove"),
        (make_intel_writer(0x8F, DEFAULT_SAMPLE_TYPE), "perf record -d"),
    ],
)
def test_recording_without_hazard_data_is_rejected(write_recording, writer, expected_hint):
    finished = run_cli("hazards", "-i", write_recording(writer, [{}]))
    assert (finished.returncode, finished.stdout) == (1, "")
    assert "no pipeline hazard data" in finished.stderr
    assert expected_hint in finished.stderr


def test_software_event_is_rejected():
    finished = run_cli("hazards", "-e", "page-faults", "--", "true")
    assert (finished.returncode, finished.stdout) == (1, "")
    assert "page-faults has no pipeline hazard data" in finished.stderr


def test_power_program_compiles():
    """It is not loaded: on other architectures the context is too short to hold SIER."""
    query = build_query(VIEWS["hazards"], where="stall_stage == LSU")
    source = get_power_source(Processor("POWER8"))
    plan = EventConfig("r401e0", Attr(4, 0x401E0, 1000), None, WeightModel(()), hazards=source)
    with compile_cached(generate_program(query, plan, get_kernel_offsets(), 1).defines) as code:
        loads = [offset for opcode, _, offset, _ in struct.iter_unpack("BBhi", code) if opcode == 0x79]
    assert 41 * 8 in loads  # PT_DAR
