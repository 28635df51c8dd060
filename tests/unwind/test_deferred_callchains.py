"""`perf record --call-graph fp,defer`: user frames come in a record of their own, under the sample's cookie."""

from collections import Counter
from random import Random

import pytest

from bpftrace_perf.engines import file
from bpftrace_perf.records import perf_data
from bpftrace_perf.unwind import deferred_callchains
from tests.records.reading import read_report
from tests.records.writer import (
    ANY_BRANCH,
    DEFAULT_SAMPLE_TYPE,
    KERNEL_MODE,
    Event,
    PerfDataWriter,
    ReadBit,
    SampleBit,
)

KERNEL, USER, DEFERRED = (2**64 - number for number in (128, 512, 640))
TEXT, SECOND = 0xFFFFFFFF81000000, 10**9
DEFER_FLAGS = ("sample_id_all", 1), ("defer_callchain", 1), ("defer_output", 1)
SAMPLE_TYPE = DEFAULT_SAMPLE_TYPE | SampleBit.CALLCHAIN
INCOMPLETE_STACK = ("[incomplete]", "schedule")


@pytest.fixture
def out():
    return PerfDataWriter("<", Event(SAMPLE_TYPE, bits=DEFER_FLAGS))


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(perf_data, "CHUNK_BYTES", 256)
    monkeypatch.setattr(perf_data, "_MIN_CHUNK_BYTES", 256)
    path, kallsyms = tmp_path / "perf.data", tmp_path / "kallsyms"
    kallsyms.write_text(f"{TEXT:x} T _stext\n{TEXT + 64:x} T schedule\n{TEXT + 128:x} T _etext\n")

    def read(out, records, *options, by="stack", view="profile", container=PerfDataWriter.file):
        start = out.mmap("[kernel.kallsyms]_stext", TEXT, 128, TEXT, pid=-1, time=0) + out.comm("app")
        path.write_bytes(container(out, start + out.mmap("/app", offset=0x1000) + b"".join(records)))
        return read_report(path, by, "--kallsyms", kallsyms, *options, view=view)

    return read


def make_kernel_sample(out, cookie, time, *event, **fields):
    chain = KERNEL, TEXT + 64, DEFERRED, cookie
    return out.sample(*event, mode=KERNEL_MODE, ip=TEXT + 64, chain=chain, time=time, **fields)


def generate_other_processes(out, seconds):
    """Yield the records of one short-lived process per second."""
    for second in seconds:
        time = second * SECOND
        yield out.fork(9, 7, time) + out.sample(pid=9, tid=9, time=time + 1) + out.exit(9, time + 2)
        yield out.round() * 32


@pytest.mark.parametrize("container", [PerfDataWriter.file, PerfDataWriter.pipe])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("has", [SAMPLE_TYPE, SAMPLE_TYPE & ~SampleBit.TIME])
def test_stacks_equal_those_of_a_recording_that_does_not_defer(read, container, order, has):
    """Two CPUs' ring buffers are written alternately, so frames may precede their samples or follow rounds
    later.
    """
    out, rng, recordings = PerfDataWriter(order, Event(has, bits=DEFER_FLAGS)), Random(1), ([], [])
    for cookie in range(1, 200):
        time, frames = 100 * cookie, [0x1000 + rng.randrange(4) * 16 for _ in range(rng.randint(1, 4))]
        head = rng.choice([(), (KERNEL, TEXT + 64)])
        for timestamp in range(time, time + rng.randint(1, 3)):
            recordings[0].append((timestamp, out.sample(chain=(*head, USER, *frames), time=timestamp)))
            recordings[1].append((timestamp, out.sample(chain=(*head, DEFERRED, cookie), time=timestamp)))
        timestamp = time + rng.choice([0, 5, 3000])
        recordings[1].append((timestamp, out.deferred(cookie, frames, timestamp)))
    stacks = []
    for timed_records in recordings:
        rounds = [[[], [], [out.round()]] for _ in range(25)]
        for timestamp, record in sorted(timed_records):
            rng.choice(rounds[timestamp // 1000][:2]).append(record)
        records = [record for rings in rounds for ring in rings for record in ring]
        stacks.append(read(out, records, container=container).samples("stack"))
    assert stacks[0] == stacks[1] and len(stacks[0]) > 50


def test_stacks_with_missing_deferred_frames_are_incomplete(read, out):
    records = [
        make_kernel_sample(out, 1, 10),
        make_kernel_sample(out, 2, 20),
        out.deferred(2, [], 21),
        make_kernel_sample(out, 3, 30),
    ]
    records += out.deferred(3, [0x1030], 31), out.sample(ip=0x1040, chain=(DEFERRED, 4), time=40)
    report = read(out, [*records, out.sample(chain=(KERNEL, TEXT + 64), time=50)])
    unmarked = {("app+0x1030", "schedule"): 1, ("schedule",): 1}
    assert report.samples("stack") == {INCOMPLETE_STACK: 2, ("[incomplete]", "app+0x1040"): 1} | unmarked
    assert report["events"][0]["trust"]["incomplete_stacks"] == 5  # kernel frames alone are incomplete too
    assert any(warning.startswith("3 stacks lack their deferred user frames") for warning in report["notes"])


def test_pending_samples_keep_their_symbols(read, out, monkeypatch):
    monkeypatch.setattr(file, "_EVICTION_INTERVAL_RECORDS", 2)
    records = [
        out.fork(8, 7, 5),
        make_kernel_sample(out, 1, 10),
        make_kernel_sample(out, 2, 10, pid=8, tid=8),
        out.exit(8, 20),
    ]
    records += *generate_other_processes(out, range(1, 20)), out.deferred(1, [0x1010], 20 * SECOND)
    stacks = read(out, records, by="comm,stack").samples("stack", comm="app")
    assert stacks == {("app+0x1010", "schedule"): 1, INCOMPLETE_STACK: 1, ("app+0x1000",): 19}


def test_pending_samples_are_limited(read, out, monkeypatch):
    monkeypatch.setattr(deferred_callchains, "_MAX_PENDING_WORDS", 200)
    records = [make_kernel_sample(out, cookie, cookie) for cookie in range(10, 110)] + [
        *generate_other_processes(out, range(1, 9))
    ]
    records += out.deferred(10, [0x1010], 9 * SECOND), out.deferred(109, [0x1020], 9 * SECOND)
    stacks = read(out, records).samples("stack")
    assert stacks == {("app+0x1020", "schedule"): 1, INCOMPLETE_STACK: 99, ("app+0x1000",): 8}


def test_groups_members_share_the_frames(read):
    shared = {
        "has": SAMPLE_TYPE | SampleBit.ID | SampleBit.READ,
        "read_format": ReadBit.GROUP | ReadBit.ID,
        "bits": DEFER_FLAGS,
    }
    out = PerfDataWriter("<", Event(**shared), Event(name="member", id=12, **shared))
    records = [
        make_kernel_sample(out, n, 10 * n, counts={11: n, 12: count}) for n, count in ((1, 30), (2, 100))
    ]
    records += out.deferred(2, [0x1020], 21), out.deferred(1, [0x1010], 22)
    rows = read(out, records, "-e", "member")["events"][0]["rows"]
    assert {row["keys"]["stack"][0]: row["period"] for row in rows} == {"app+0x1010": 30, "app+0x1020": 70}


def test_branches_stay_with_their_sample(read):
    out = PerfDataWriter(
        "<", Event(SAMPLE_TYPE | SampleBit.BRANCH_STACK, branch_type=ANY_BRANCH, bits=DEFER_FLAGS)
    )
    records = [make_kernel_sample(out, n, n + 10, branches=[(0x1100, 0x1200, {})] * n) for n in (1, 2, 3)]
    records += (out.deferred(n, [0x1000 + n], 20) for n in (3, 1, 2))
    counts = Counter()
    for row in read(out, records, view="branches")["events"][0]["rows"]:
        counts[row["keys"]["stack"][0]] += row["count"]
    assert counts == {f"app+0x100{n}": n for n in (1, 2, 3)}


@pytest.mark.parametrize("body", [(), (1,), (1, 9, 0x1010), (1, 2**64 - 1, 0x1010)])
def test_frames_that_overrun_their_record_are_dropped(read, out, body):
    report = read(out, [make_kernel_sample(out, 1, 10), out.record(22, out.words(*body))])
    assert (report.samples("stack"), report["partial"]) == ({INCOMPLETE_STACK: 1}, True)
