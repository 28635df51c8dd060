"""Arm SPE traces in perf.data, compared with `perf script` of Debian's newest perf, or with what was generated."""

import platform
import re
import subprocess
from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from bpftrace_perf.abi.spe_data_source import Core
from bpftrace_perf.records import perf_data
from bpftrace_perf.records.spe.fields import extract_samples
from bpftrace_perf.records.spe.packets import parse_records
from tests.lab.debian_packages import PackagesUnavailableError, fetch_program
from tests.records.reading import read_report, run_in_process
from tests.records.spe_writer import (
    AMPERE_ONE,
    ANY_CPU,
    AUX_COLLISION,
    AUX_PARTIAL,
    AUX_TRUNCATED,
    BRANCH,
    BRANCH_FILTER,
    CODE_START,
    FUJITSU_A64FX,
    HISILICON_HIP12,
    LOAD,
    LOAD_FILTER,
    NEOVERSE_N1,
    NEOVERSE_V2,
    OTHER,
    PERIOD,
    STORE,
    SpeEvent,
    SpeRecord,
    SpeWriter,
)
from tests.skips import skip_unavailable

SECOND = 10**9
MEMORY_EVENT_BITS = sum(SpeEvent) & ~(SpeEvent.NOT_TAKEN | SpeEvent.MISPREDICTED)


@pytest.fixture(scope="module")
def run_perf_script():
    if platform.machine() != "x86_64":
        skip_unavailable("Debian sid's perf is unpacked only on x86-64")
    try:
        perf = fetch_program("sid", "linux-perf", "usr/bin/perf")
    except PackagesUnavailableError as error:
        skip_unavailable(f"Debian sid's perf is unavailable: {error}")

    def run(path, itrace, fields):
        command = [perf, "script", "-i", path, f"--itrace={itrace}", "-F", fields, "--ns"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()

    return run


@pytest.fixture
def save(tmp_path):
    def save_recording(content):
        (path := tmp_path / "perf.data").write_bytes(content)
        return path

    return save_recording


def make_accesses(random, count, **members):
    return [
        SpeRecord(
            pc=random.choice([CODE_START, 0xFFFF800008000000]) + 4 * index,
            operation=random.choice([LOAD, LOAD, STORE, (1, 4), (1, 9), (1, 0x12)]),
            events=random.getrandbits(24) & random.getrandbits(24) & int(MEMORY_EVENT_BITS),
            latency=random.randrange(1, 4096),
            address=random.choice([0x5A << 56, 0xFFFF << 48]) | random.getrandbits(48),
            physical_address=random.getrandbits(44) + 1,
            source=random.choice([*range(20), 0x108]),
            **{"tid": 7, "time": SECOND + 40 * index} | members,
        )
        for index in range(count)
    ]


def encode_all(records):
    return b"".join(record.encode() for record in records)


def get_sample_counts(path, *keys, view="profile"):
    return read_report(path, ",".join(keys), view=view).samples(*keys)


@pytest.mark.parametrize(
    "event_filter", [0, SpeEvent.SNOOPED], ids=["snoops-unsupported", "snoops-supported"]
)
@pytest.mark.parametrize("midr", [NEOVERSE_V2, AMPERE_ONE, HISILICON_HIP12, FUJITSU_A64FX], ids=hex)
def test_fields_equal_perf_script(run_perf_script, save, midr, event_filter):
    random, writer = Random(midr), SpeWriter([midr], event_filter=event_filter)
    records = make_accesses(random, 3000)
    if (
        midr == AMPERE_ONE
    ):  # for a store with an undefined source, perf skips the rule that stores have no level
        records = [replace(record, source=8) if record.operation[1] & 1 else record for record in records]
    trace = b"".join(record.encode_randomly(random, shuffle=random.random() < 0.3) for record in records)
    path = save(writer.encode_file(writer.encode_trace(trace)))
    lines = run_perf_script(path, "M", "addr,data_src,weight,ip,phys_addr")
    expected = [
        (int(words[0], 16), int(words[1], 16), int(words[-3]), int(words[-2], 16), int(words[-1], 16))
        for words in map(str.split, lines)
    ]

    names = ("addr", "data_src", "weight", "ip", "phys_addr")
    fields = extract_samples(parse_records([trace])[0], [Core(midr, event_filter)], names).words
    assert len(expected) == len(records)
    assert list(zip(*(fields[name].tolist() for name in names), strict=True)) == expected


def test_every_part_number_has_perfs_encoding(run_perf_script, save):
    parts = [(0x41, part) for part in (*range(0xD08, 0xD10), *range(0xD40, 0xD50), *range(0xD80, 0xD90))]
    parts += [(0x4E, 0x010), (0x4E, 0x004), (0xC0, 0xAC3), (0xC0, 0xAC4), (0x48, 0xD02), (0x48, 0xD06)]
    midrs = [implementer << 24 | 0xF << 16 | part << 4 for implementer, part in parts]
    writer, trace = SpeWriter(midrs), SpeRecord(source=8, tid=7, time=SECOND).encode()
    path = save(writer.encode_file(b"".join(writer.encode_trace(trace, cpu) for cpu in range(len(midrs)))))

    lines = "\n".join(run_perf_script(path, "M", "cpu,data_src"))
    levels = {"N/A": None, "L1 hit": "L1", "L2 hit": "L2", "RAM hit": "RAM"}
    expected = {(int(cpu), levels[level]): 1 for cpu, level in re.findall(r"\[(\d+)\].*LVL ([^|]+)", lines)}
    assert len(expected) == len(midrs)
    assert get_sample_counts(path, "cpu", "level", view="mem") == expected


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("encode", [SpeWriter.encode_file, SpeWriter.encode_pipe])
def test_mem_and_stages_in_every_container(save, encode, version, order):
    writer = SpeWriter(version=version, order=order)
    load = SpeRecord(latency=50, issue_latency=6, translation_latency=2, tid=8, time=SECOND)
    records = [
        replace(load, source=0x0, events=SpeEvent.TLB_ACCESS),
        replace(load, source=0xD, events=SpeEvent.TLB_WALK, operation=(1, 0x06)),  # atomic
        replace(load, events=SpeEvent.L1_REFILL, time=3 * SECOND),  # no data source packet
        replace(load, operation=OTHER),
    ]
    path = save(
        encode(writer, writer.encode_thread("worker", 7, 8) + writer.encode_trace(encode_all(records), 1))
    )

    assert get_sample_counts(path, "pid", "comm", "cpu", "level", "tlb", "lock", view="mem") == {
        (7, "worker", 1, "L1", "hit", "unlocked"): 1,
        (7, "worker", 1, "remote cache", "walk", "locked"): 1,
        (7, "worker", 1, "L1 miss", None, "unlocked"): 1,
    }
    event = read_report(path, "tid", view="stages").event
    assert [event["rows"][0][name]["mean"] for name in ("latency", "weight2", "weight3")] == [50, 6, 2]
    assert (event["totals"]["period"], event["totals"]["filtered"]) == (3 * PERIOD, 1)


def test_branches_equal_perf_script(run_perf_script, save):
    random, writer = Random(0), SpeWriter()
    records = [
        SpeRecord(
            CODE_START + 4 * random.randrange(8),
            (2, random.choice([0, 1, 2, 8])),
            random.choice([0, SpeEvent.MISPREDICTED]),
            latency=random.randrange(1, 99),
            target=random.choice([CODE_START + 400, 0xFFFF800008000000]),
            tid=7,
            time=SECOND + 40 * index,
        )
        for index in range(500)
    ]
    path = save(writer.encode_file(writer.encode_trace(encode_all(records))))
    expected = Counter()
    for line in run_perf_script(path, "bl1", "brstack"):
        source, target, prediction, _, _, cycles, *_ = line.strip().split("/")
        for member, value in {"count": 1, "mispredicted": prediction == "M", "cycles": int(cycles)}.items():
            expected[source, target, member] += value

    rows = read_report(path, "from,to", view="branches").event["rows"]
    members = ("count", "mispredicted", "cycles")
    assert {
        (row["keys"]["from"], row["keys"]["to"], name): row[name] for row in rows for name in members
    } == expected


def test_branch_types_and_fall_through(save):
    types = {0: "uncond", 1: "cond", 2: "indirect", 8: "call", 10: "indirect call", 18: "return"}
    records = [SpeRecord(0x1000, (2, subclass), target=0x2000) for subclass in types]
    records.append(SpeRecord(0x1000, (2, 1), SpeEvent.NOT_TAKEN))
    writer = SpeWriter()
    path = save(writer.encode_file(writer.encode_trace(encode_all(records))))

    expected = {("0x2000", name): 1 for name in types.values()} | {("0x1004", "cond"): 1}
    assert get_sample_counts(path, "to", "branch_type", view="branches") == expected


def encode_scheduled_trace(writer, has_context, cpu_wide=True):
    """Return a recording's data in which three threads alternate on two CPUs, and the sample counts."""
    random, tasks = Random(1), [(7, 7), (7, 8), (9, 9)]
    data = b"".join(writer.encode_thread(f"thread{tid}", pid, tid) for pid, tid in tasks)
    traces, expected = [], Counter()
    for cpu in (0, 1):
        task, records = tasks[0], []
        for time in range(SECOND + 4000 * cpu, SECOND + 2_000_000, 40_000):
            following = random.choice([other for other in tasks if other != task])
            data += writer.encode_switch(cpu, time, task, following, cpu_wide)
            task, count = following, random.randrange(4)
            records += [SpeRecord(tid=task[1] if has_context else None, time=time + 400)] * count
            expected[*task, cpu] += count
        traces.append(writer.encode_trace(encode_all(records), cpu))
    return data + writer.round() * 3 + b"".join(traces), +expected


@pytest.mark.parametrize("has_context", [False, True])
def test_threads_equal_perf_script(run_perf_script, save, has_context):
    writer = SpeWriter()
    data, expected = encode_scheduled_trace(writer, has_context)
    path = save(writer.encode_file(data))

    lines = run_perf_script(path, "i1i", "pid,tid,cpu")
    assert Counter(tuple(map(int, re.findall(r"\d+", line))) for line in lines) == expected
    assert get_sample_counts(path, "pid", "tid", "cpu") == expected


def test_per_task_switch_records_name_the_incoming_thread(save):
    writer = SpeWriter()
    data, expected = encode_scheduled_trace(writer, has_context=False, cpu_wide=False)

    assert get_sample_counts(save(writer.encode_pipe(data)), "pid", "tid", "cpu") == expected


def test_context_packet_from_another_pid_namespace_is_ignored(save):
    writer = SpeWriter()
    data = writer.encode_switch(0, SECOND, (1, 1), (7, 8), cpu_wide=False)
    data += writer.encode_trace(SpeRecord(tid=123_456, time=2 * SECOND).encode())

    assert get_sample_counts(save(writer.encode_file(data)), "pid", "tid") == {(7, 8): 1}


def test_per_thread_buffers_need_no_times(save):
    writer = SpeWriter(per_thread=True, config=0)
    data = (
        writer.encode_thread("main", 7) + writer.encode_thread("worker", 7, 8) + writer.encode_mapping("/app")
    )
    for tid, count in ((7, 2), (8, 3)):
        data += writer.encode_trace(SpeRecord(source=0xE).encode() * count, ANY_CPU, tid)

    counts = get_sample_counts(save(writer.encode_file(data)), "pid", "comm", "dso", "level", view="mem")
    assert counts == {(7, "main", "app", "RAM"): 2, (7, "worker", "app", "RAM"): 3}


def test_records_without_timestamps_take_the_time_of_their_aux_record(save):
    writer, record = SpeWriter(config=0), SpeRecord().encode()
    data = writer.encode_trace_start(0, 100) + writer.encode_aux(0, 200, 0, 2 * len(record))
    data += writer.encode_trace_start(0, 300, pid=9) + writer.encode_aux(0, 400, 2 * len(record), len(record))
    report = read_report(save(writer.encode_file(data + writer.encode_trace(record * 3))), "pid")

    assert report.samples("pid") == {7: 2, 9: 1}
    assert report.event["trust"]["uncertain_tasks"] == 3


def test_late_trace_data_is_symbolized_by_the_mappings_of_its_time(save, monkeypatch):
    monkeypatch.setattr(perf_data, "CHUNK_BYTES", 0)
    monkeypatch.setattr("bpftrace_perf.engines.file._EVICTION_INTERVAL_RECORDS", 0)
    writer = SpeWriter()
    data = writer.encode_mapping("/first", time=SECOND) + writer.encode_mapping("/second", time=2 * SECOND)
    for seconds in range(10, 14):  # another CPU's data advances the time
        trace = SpeRecord(tid=7, time=seconds * SECOND).encode()
        data += writer.encode_thread("other", 9, time=seconds * SECOND)
        data += writer.encode_trace(trace + bytes(70_000), 1) + writer.round()
    data += writer.encode_trace(encode_all(SpeRecord(tid=7, time=2 * SECOND + offset) for offset in (-40, 0)))

    assert get_sample_counts(save(writer.encode_file(data)), "dso") == {"first": 1, "second": 5}


def test_records_that_span_read_boundaries_are_complete(save, monkeypatch):
    monkeypatch.setattr(perf_data, "CHUNK_BYTES", 0)
    monkeypatch.setattr(perf_data, "_MIN_CHUNK_BYTES", 333)
    random, writer = Random(2), SpeWriter()
    records = make_accesses(random, 400)
    chunks = (b"".join(r.encode_randomly(random, shuffle=True) for r in records[cpu::2]) for cpu in (0, 1))
    report = read_report(
        save(writer.encode_file(b"".join(map(writer.encode_trace, chunks, (0, 1), strict=True)))), "ip"
    )

    assert report.samples("ip") == {hex(record.pc): 1 for record in records}
    assert report.totals["lost"] == 0


def test_truncation_at_every_byte_keeps_the_complete_records():
    record = make_accesses(Random(3), 1)[0].encode()
    for size in range(1, len(record)):
        records, _ = parse_records([record + record[:size], record])

        assert records.counts_per_segment.tolist() == [1, 1]
        assert (records.corrupt_record_count, records.corrupt_byte_count) == (1, size)


def test_corrupt_records_and_aux_flags_are_counted(save):
    writer = SpeWriter()
    encoded = [record.encode() for record in make_accesses(Random(4), 9)]
    encoded[1] = b"\xee" + encoded[1][1:]  # an invalid header
    encoded[3] = encoded[3][:20] + bytes(12)  # a partial record, and the driver's padding
    encoded[5] = encoded[5][:16]  # cut between packets
    data = writer.encode_aux(0, SECOND, 0, 0, AUX_TRUNCATED | AUX_PARTIAL | AUX_COLLISION)
    content = writer.encode_pipe(data + writer.encode_trace(b"".join(encoded)))
    path = save(content[:-20])
    report = read_report(path, "ip")

    assert {int(ip, 16) % 0x100 // 4 for ip in report.samples("ip")} == {0, 2, 4, 6, 7}
    assert report.event["lost"] == {"corrupt_trace": 4}
    assert (report.event["trust"]["aux_truncations"], report.event["trust"]["aux_collisions"]) == (1, 1)
    result = run_in_process("profile", "-i", path)
    assert result.returncode == 0 and "4 samples were lost" in result.stderr


def test_c2c_finds_false_sharing_from_peer_hits(save):
    writer, data = SpeWriter([NEOVERSE_N1] * 2), b""
    for cpu in (0, 1):
        load = SpeRecord(address=0x5000 + 8 * cpu, source=0x9, tid=7 + cpu, time=SECOND)
        data += writer.encode_thread("app", 7, 7 + cpu)
        data += writer.encode_trace(encode_all([load, replace(load, operation=STORE)] * 20), cpu)
    [row] = read_report(save(writer.encode_file(data)), "cacheline", view="c2c").event["rows"]

    assert (row["keys"]["cacheline"], row["peer_hits"], row["verdict"]) == ("0x5000", 40, "false sharing")


@pytest.mark.parametrize(
    ("config", "call", "message"),
    [
        (BRANCH_FILTER, "mem", "load_filter=1"),
        (LOAD_FILTER, "branches", "branch_filter=1"),
        (0, "mem --by node", "pa_enable=1"),
        (0, "branches --blocks", "one branch at a time"),
    ],
)
def test_missing_data_is_explained(save, config, call, message):
    writer = SpeWriter(config=config)
    path = save(writer.encode_file(writer.encode_trace(SpeRecord(operation=BRANCH).encode())))
    result = run_in_process(*call.split(), "-i", path)

    assert result.returncode == 1 and message in result.stderr
