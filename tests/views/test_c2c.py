"""`c2c` and the findings, on recordings of known accesses."""

import json

import pytest

from tests.lab.data_sources import L1_LOAD, L1_STORE, RAM_LOAD, data_src
from tests.records.reading import FILE, run_in_process
from tests.records.writer import DEFAULT_SAMPLE_TYPE, Event, PerfDataWriter, SampleBit

HITM = data_src(lvl="HIT L3", num="L3", snoop="HITM")
ATOMIC = data_src(lvl="HIT L3", num="L3", snoop="HITM", lock="LOCKED")
LINE = 0x7000


@pytest.fixture
def run_view(tmp_path):
    def run(view, accesses, *options):
        """An access is (tid, address, data_src, latency)."""
        writer = PerfDataWriter(
            "<",
            Event(
                DEFAULT_SAMPLE_TYPE | SampleBit.ADDR | SampleBit.CPU | SampleBit.WEIGHT | SampleBit.DATA_SRC
            ),
        )
        samples = (
            writer.sample(
                pid=tid // 10, tid=tid, cpu=tid % 10, addr=address, data_src=data_source, weights=(latency,)
            )
            for tid, address, data_source, latency in accesses
        )
        (tmp_path / "perf.data").write_bytes(writer.file(b"".join(samples)))
        finished = run_in_process(view, "-i", tmp_path / "perf.data", *(options or ("--format", "json")))
        return finished.stdout if options else FILE.parse_report(finished)

    return run


def make_updates(tid, offset):
    return [(tid, LINE + offset, HITM, 90), (tid, LINE + offset, L1_STORE, 0)]


@pytest.mark.parametrize(
    ("accesses", "verdict"),
    [
        (make_updates(11, 0) + make_updates(12, 8), "false sharing"),
        ([*make_updates(11, 0), (12, LINE + 8, HITM, 90)], "false sharing"),
        (make_updates(11, 0) + make_updates(12, 0), "true sharing"),
        ([(11, LINE, ATOMIC, 90), (12, LINE, ATOMIC, 90)], "true sharing"),
        (make_updates(11, 0) + make_updates(12, 0) + make_updates(13, 32), "true and false sharing"),
        ([(11, LINE, HITM, 90), (12, LINE + 8, HITM, 90)], None),
    ],
)
def test_verdict(run_view, accesses, verdict):
    [row] = run_view("c2c", accesses).event["rows"]
    assert (row["keys"]["cacheline"], row["verdict"]) == (hex(LINE), verdict)


def test_offsets_have_their_threads_and_cpus(run_view):
    [row] = run_view("c2c", [*make_updates(11, 0) * 2, (12, LINE + 8, HITM, 90)]).event["rows"]
    members = ("offset", "local_hitm", "stores", "readers", "writers", "cpus")
    actual = [tuple(map(offset.get, members)) for offset in row["offsets"]]
    assert actual == [(0, 2, 2, [11], [11], [1]), (8, 1, 0, [12], [], [2])]


def test_same_address_in_two_processes_is_two_lines(run_view):
    rows = run_view("c2c", make_updates(11, 0) + make_updates(21, 8)).event["rows"]
    assert [row["verdict"] for row in rows] == [None, None]


def test_lines_are_ranked_by_contention_and_the_finding_gives_the_verdict(run_view):
    accesses = (
        (make_updates(11, 0) + make_updates(12, 8)) * 40
        + [(11, 0x9000, L1_LOAD, 5)] * 500
        + [(11, 0xA000, HITM, 9)] * 20
    )
    assert [row["keys"]["cacheline"] for row in run_view("c2c", accesses).event["rows"]] == [
        "0x7000",
        "0xa000",
        "0x9000",
    ]
    table = run_view("c2c", accesses, "--limit", 9)
    assert table.endswith("80% of contended loads are on the line at 0x7000: false sharing.\n")


@pytest.mark.parametrize(("repeat_count", "finding_count"), [(1, 0), (40, 2)])
def test_mem_findings_require_enough_samples(run_view, repeat_count, finding_count):
    remote = data_src(lvl="HIT REM_RAM1", num="RAM", remote=True, tlb="HIT L1")
    tlb_miss_load = RAM_LOAD | data_src(tlb="MISS L2")
    report = run_view(
        "mem",
        [(11, LINE, remote, 620), (11, LINE, tlb_miss_load, 50), (11, LINE, L1_LOAD, 330)] * repeat_count,
    )
    assert (
        report["findings"]
        == [
            "62% of load time is remote RAM, at 620 cycles each.",
            "Accesses that go to another NUMA node take 62% of the time.",
        ][:finding_count]
    )
    assert report.event["traits"]["tlb_miss"] == {"samples": repeat_count, "share": 0.05}


def test_extra_keys_do_not_change_the_verdict(run_view):
    report = run_view("c2c", (make_updates(11, 0) + make_updates(12, 8)) * 40, "--by", "tid")
    assert report.endswith("\n\n100% of contended loads are on the line at 0x7000: false sharing.\n")


def test_time_is_added_to_saved_reports_without_shared_lines(run_view, tmp_path):
    runs = {"shared": make_updates(11, 0) + make_updates(12, 8), "private": make_updates(11, 0)}
    for index, (name, accesses) in enumerate(runs.items()):
        saved = run_view("c2c", accesses, "--format", "json")
        (tmp_path / name).write_text(json.dumps(json.loads(saved) | {"start": 1000 + index, "duration": 1}))

    finished = run_in_process("show", *(tmp_path / name for name in runs), "--by", "time", "--format", "tree")

    assert "offset: 8" in finished.stdout


def test_latency_share_and_time_key_have_distinct_headings(run_view):
    lines = run_view("mem", make_updates(11, 0), "--by", "time").splitlines()
    assert next(line for line in lines if "p99" in line).split().count("time") == 1


def test_diff_gate_passes_moved_or_fixed_contention_and_fails_new(run_view, tmp_path):
    contended_accesses = (make_updates(11, 0) + make_updates(12, 8)) * 50
    runs = {
        "first": contended_accesses,
        "moved": [(tid + 10, address + 0x4000, *rest) for tid, address, *rest in contended_accesses],
        "fixed": [(tid, LINE + 64 * tid, L1_STORE, 0) for tid, *_ in contended_accesses],
    }
    for name, accesses in runs.items():
        run_view("c2c", accesses, "-o", tmp_path / f"{name}.json")
    pairs = ("first", "moved"), ("first", "fixed"), ("fixed", "first")
    gates = [
        run_in_process("diff", *(tmp_path / f"{name}.json" for name in pair), "--fail-over", 5)
        for pair in pairs
    ]
    assert [gate.returncode for gate in gates] == [0, 0, 1]
    assert "total contention of cycles grew from 0" in gates[2].stderr


def make_mutex_accesses(repeat_count):
    """Four threads lock a mutex at offset 0x30."""
    return [(tid, LINE + 0x30, ATOMIC, 90) for tid in (11, 12, 13, 14)] * repeat_count


PRIVATE_WORDS = [access for index in range(4) for access in make_updates(11 + index, 8 * index)]
SHARED_COUNTER = [access for tid in (11, 12, 13, 14) for access in make_updates(tid, 0x28)]
INITIALIZATION = [(10, LINE + 8 * index, L1_STORE, 0) for index in range(4)]


@pytest.mark.parametrize(
    ("accesses", "verdict"),
    [
        (PRIVATE_WORDS * 53 + make_mutex_accesses(47), "true and false sharing"),
        (PRIVATE_WORDS * 2 + make_mutex_accesses(2), "true and false sharing"),
        (PRIVATE_WORDS[::2] * 9 + make_mutex_accesses(8), "true and false sharing"),  # no store was sampled
        (
            PRIVATE_WORDS * 53 + INITIALIZATION + SHARED_COUNTER * 20 + make_mutex_accesses(27),
            "true and false sharing",
        ),
        (PRIVATE_WORDS * 99 + make_mutex_accesses(1), "false sharing"),
        (SHARED_COUNTER * 50 + make_mutex_accesses(50), "true sharing"),
        # One sample at an offset does not show that a single thread owns it.
        (PRIVATE_WORDS[::2] + make_mutex_accesses(2), "true sharing"),
        (SHARED_COUNTER[::2] * 2 + make_mutex_accesses(2), "true sharing"),
        # All threads read a field that none writes, beside a counter that all write.
        (
            SHARED_COUNTER * 20 + [(tid, LINE, HITM, 90) for tid in (11, 12, 13, 14)] * 20,
            "true and false sharing",
        ),
        ([(11, LINE, L1_STORE, 0)] * 100 + [(12, LINE, HITM, 90)] * 3, "true sharing"),
        ([(11, LINE, L1_STORE, 0)] * 100 + [(12, LINE + 8, HITM, 90)], None),
    ],
)
def test_verdict_follows_the_offsets_that_take_the_hitm(run_view, accesses, verdict):
    [row] = run_view("c2c", accesses).event["rows"]
    assert row["verdict"] == verdict


@pytest.mark.parametrize(
    ("slow_count", "slow_period", "expected_share"), [(1, 10**6, 1 / 201), (100, 60, 0.75)]
)
def test_periods_weight_lines_unless_one_sample_would_dominate(
    tmp_path, slow_count, slow_period, expected_share
):
    writer = PerfDataWriter("<", Event(DEFAULT_SAMPLE_TYPE | SampleBit.ADDR | SampleBit.DATA_SRC))
    samples = writer.sample(addr=LINE, data_src=HITM, period=10) * 200
    samples += writer.sample(addr=2 * LINE, data_src=HITM, period=slow_period) * slow_count
    (tmp_path / "perf.data").write_bytes(writer.file(samples))
    rows = FILE.parse_report(run_in_process("c2c", "-i", tmp_path / "perf.data", "--format", "json")).event[
        "rows"
    ]
    shares = {row["keys"]["cacheline"]: row["share"] for row in rows}
    assert shares[hex(2 * LINE)] == pytest.approx(expected_share)
    assert list(shares.values()) == sorted(shares.values(), reverse=True)
