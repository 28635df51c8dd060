"""Opens jitdump files, and relates their timestamps to the samples' clock.

A JIT announces its file by mapping it as executable, which produces an MMAP record.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import IO

import numpy as np

from bpftrace_perf.abi.perf_event import Flag
from bpftrace_perf.binary.jitdump import JitDump, TimeConverter
from bpftrace_perf.kernel import syscalls
from bpftrace_perf.records.features import PerfHeader
from bpftrace_perf.records.spe.recording import parse_time_conversion
from bpftrace_perf.symbols.dynamic_code import JitDumpDso
from bpftrace_perf.util.arrays import UInt64Array

_MIN_CALIBRATION_S = 0.01


def open_live_dump(path: str, file: IO[bytes]) -> JitDumpDso:
    """Live samples have CLOCK_MONOTONIC, as does a jitdump file unless it has the TSC."""
    dump, first_reading = JitDump(file), None

    def get_converter() -> TimeConverter | None:
        nonlocal first_reading
        if not dump.has_cycle_timestamps:
            return lambda times: times
        if syscalls.MACHINE != "x86_64":
            return None
        from bpftrace_perf.kernel.cycle_counter import read_tsc_and_monotonic_ns

        with suppress(OSError):
            if first_reading is None:
                first_reading = read_tsc_and_monotonic_ns()
                time.sleep(_MIN_CALIBRATION_S)
            (first_cycles, first_ns), (cycles, now_ns) = first_reading, read_tsc_and_monotonic_ns()
            return _make_linear_converter(cycles, now_ns, (now_ns - first_ns) / (cycles - first_cycles))
        return None

    return JitDumpDso(path, dump, get_converter, is_live=True)


def open_recorded_dump(path: str, file: IO[bytes], header: PerfHeader, mapping_time: int) -> JitDumpDso:
    dump = JitDump(file)
    dump.read_new_records()
    clock_ids = {
        event.attr.clockid if event.attr.flags & Flag.USE_CLOCKID else None for event in header.events
    }
    converter: TimeConverter | None = None
    if dump.has_cycle_timestamps:
        if clock_ids == {None} and (
            conversion := parse_time_conversion(header.time_conversion, header.order)
        ):
            converter = conversion.to_nanoseconds
    elif clock_ids == {time.CLOCK_MONOTONIC}:
        converter = np.asarray
    elif mapping_time and dump.creation_time:  # a JIT maps the file when it writes the header
        converter = _make_linear_converter(dump.creation_time, mapping_time, 1)
    return JitDumpDso(path, dump, lambda: converter, is_live=False)


def _make_linear_converter(
    origin: int, origin_ns: int, ns_per_tick: float
) -> Callable[[UInt64Array], UInt64Array]:
    def convert_times(times: UInt64Array) -> UInt64Array:
        elapsed_ns = (times - np.uint64(origin)).view(np.int64) * ns_per_tick
        return np.clip(elapsed_ns + origin_ns, 0, 2.0**63).astype(np.uint64)

    return convert_times
