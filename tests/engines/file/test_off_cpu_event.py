"""Recordings of `perf record --off-cpu`. Debian's perf is built without it, but reads both layouts."""

import struct
import subprocess

import pytest

from tests.lab.debian_packages import fetch_program
from tests.records.reading import read_report
from tests.records.writer import Event, PerfDataWriter, SampleBit

CONTEXT_USER = (1 << 64) - 512
TOTALS_TIME = 0xFFFFFFFF << 32
COMMON_FIELDS = SampleBit.IDENTIFIER | SampleBit.IP | SampleBit.TID | SampleBit.TIME | SampleBit.PERIOD
# The pid, time and period of each. Only the new layout has single waits.
TOTALS = [(7, TOTALS_TIME, 300_000_000), (8, TOTALS_TIME + 1, 100_000_000)]
SINGLE_WAIT = 7, 900_000_000, 600_000_000


def write_recording(path, is_embedded):
    """From perf 6.16 on, the sample's fields are embedded in a raw payload."""
    timer = Event(COMMON_FIELDS, "cpu-clock", type=1, period=10**6)
    payload_field = SampleBit.RAW if is_embedded else SampleBit.CALLCHAIN
    off_cpu = Event(COMMON_FIELDS | payload_field, "offcpu-time", id=12, type=1, config=10)
    writer = PerfDataWriter("<", timer, off_cpu)

    def encode_wait(pid, time, period):
        chain = CONTEXT_USER, 0x1100, 0x1200
        if not is_embedded:
            return writer.sample(
                off_cpu, pid=pid, tid=pid, time=time, period=period, chain=chain, ip=chain[1]
            )
        payload = writer.pack("II", pid, pid) + writer.words(period, len(chain), *chain, 1) + bytes(4)
        raw = struct.unpack(f"<I{len(payload) // 8}Q", payload)
        return writer.sample(off_cpu, pid=0, tid=0, ip=0, time=time, raw=raw)

    records = [writer.comm("first", 7), writer.comm("second", 8)]
    records += [writer.mmap("/missing/app", pid=pid) for pid in (7, 8)]
    records += [writer.sample(time=time, period=10**6) for time in (10**8, 11 * 10**8)]
    records += [encode_wait(*wait) for wait in [SINGLE_WAIT] * is_embedded + TOTALS]
    path.write_bytes(writer.file(b"".join(records)))
    return path


@pytest.mark.parametrize("is_embedded", [False, True])
def test_totals_and_single_waits_are_read(tmp_path, is_embedded):
    path = write_recording(tmp_path / "perf.data", is_embedded)
    report = read_report(path, "comm,dso", view="offcpu")
    first, second = report.event["rows"]
    assert first["keys"] == {"comm": "first", "dso": "app"}
    assert (first["period"], second["period"]) == (300_000_000 + 600_000_000 * is_embedded, 100_000_000)
    assert (first["wait"] and first["wait"]["mean"]) == (600_000_000 if is_embedded else None)
    assert second["wait"] is None
    assert report["duration"] == 1
    rows = read_report(path, "state", "--wall").event["rows"]
    assert {row["keys"]["state"]: row["period"] for row in rows} == {
        "blocked": report.totals["period"],
        "running": 2 * 10**6,
    }


@pytest.mark.full
@pytest.mark.parametrize("is_embedded", [False, True])
def test_perf_reads_the_same_periods(tmp_path, is_embedded):
    path = write_recording(tmp_path / "perf.data", is_embedded)
    perf = fetch_program("sid", "linux-perf", "usr/bin/perf") if is_embedded else "perf"
    output = subprocess.check_output([perf, "script", "-i", path, "-F", "tid,period,event"], text=True)
    waits = [tuple(map(int, line.split()[:2])) for line in output.splitlines() if "offcpu-time" in line]
    assert waits == [(pid, period) for pid, _, period in [SINGLE_WAIT] * is_embedded + TOTALS]
