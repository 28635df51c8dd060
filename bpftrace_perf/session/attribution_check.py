"""Verifies on this CPU that a timer sample follows the instruction that stalled, with a loop whose answer is known."""

import mmap
import os
import threading
import time
import zlib
from contextlib import ExitStack, closing, suppress

import numpy as np

from bpftrace_perf import __version__
from bpftrace_perf.abi.computed_addresses import REGISTER_FIELDS, REGISTER_MASK
from bpftrace_perf.abi.perf_event import USER_ONLY, Attr, EventType, Flag
from bpftrace_perf.abi.sample_fields import SampleType
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.events.open_errors import make_open_error, make_sampling_error
from bpftrace_perf.kernel import machine, perf_event
from bpftrace_perf.kernel.ring_buffer import DUMMY, RingBuffer
from bpftrace_perf.records.framing import split_records
from bpftrace_perf.records.samples import parse_samples
from bpftrace_perf.records.sideband import RecordType
from bpftrace_perf.util import disk_cache
from bpftrace_perf.util.arrays import UInt64Array
from bpftrace_perf.util.debug_log import log_debug

# uint64_t loop(uint8_t *large, uint8_t *small, uint64_t iteration_count, uint64_t state)
# Each index into `large` depends on the previous load, so that nearly all time goes to its cache misses.
_LOOP = bytes.fromhex(
    "4989c8"  # mov r8, rcx
    "49c1e827"  # shr r8, 39
    "420fb60407"  # movzx eax, byte [rdi + r8]
    "4801c1"  # add rcx, rax
    "0fb606"  # movzx eax, byte [rsi]
    "4869c92df45158"  # imul rcx, rcx, 0x5851f42d
    "488d4c0101"  # lea rcx, [rcx + rax + 1]
    "48ffca"  # dec rdx
    "75dd"  # jne loop
    "4889c8"  # mov rax, rcx
    "c3"  # ret
)
_LARGE_BYTES = 1 << (64 - 39)
_ITERATIONS_PER_CALL = 5_000
_PERIOD_NS = 1_000_003  # an emulator cannot keep up with a much shorter one
_SAMPLE_COUNT = 50
_MAX_CPU_SECONDS = 2
_RING_BYTES = 64 << 10
_MAX_ATTEMPTS = 3
# Even if `large` stays in L3, its loads take over 80% of the time. A CPU whose samples skid gives it almost none.
MIN_SHARE, _MAX_SKID_SHARE = 0.6, 0.1
_CPU_CLOCK = Attr(
    EventType.SOFTWARE,
    0,
    sample_period=_PERIOD_NS,
    sample_type=SampleType.IP | SampleType.REGS_USER,
    sample_regs_user=REGISTER_MASK,
    flags=USER_ONLY | Flag.USE_CLOCKID,
    clockid=DUMMY.clockid,
)


def require_attribution() -> None:
    """Raise ProfilerError unless the check passes, or has passed since this boot."""
    if (cached_share := disk_cache.read_entry(_get_cache_name())) is None:
        verify_attribution()
    else:
        _require_share(float(cached_share))


def verify_attribution() -> None:
    """Run the check, and cache its result unless it is a marginal failure, which could be transient."""
    share = 0.0
    for _ in range(_MAX_ATTEMPTS):
        share = max(share, measure_attribution())
        log_debug("the address attribution check gave %.0f%% to the expected array", 100 * share)
        if not _MAX_SKID_SHARE < share < MIN_SHARE:
            disk_cache.write_entry(_get_cache_name(), str(share).encode())
            break
    else:
        disk_cache.delete_entry(_get_cache_name())
    _require_share(share)


def _require_share(share: float) -> None:
    if share < MIN_SHARE:
        raise make_sampling_error(
            "data addresses",
            "no PMU supplies them, and this CPU's timer samples do not follow the instruction that stalled "
            f"({share:.0%} of a test loop's samples got its address, and {MIN_SHARE:.0%} are required; "
            "`doctor` repeats the test)",
        )


def _get_cache_name() -> str:
    """A virtual machine can come up on another CPU or emulator at each boot."""
    boot_id = machine.read_text("/proc/sys/kernel/random/boot_id")
    identity = repr((__version__, boot_id, machine.get_processor()))
    return f"attribution-share-{zlib.crc32(identity.encode()):08x}"


def measure_attribution() -> float:
    from bpftrace_perf.aggregation.access_evaluation import ComputedAccesses, analyze_site
    from bpftrace_perf.binary.x86 import DecodedFunction
    from bpftrace_perf.kernel.machine_code import get_buffer_address

    with mmap.mmap(-1, _LARGE_BYTES + mmap.PAGESIZE, mmap.MAP_PRIVATE) as memory:
        with suppress(OSError):  # huge pages only shorten the initialization
            memory.madvise(mmap.MADV_HUGEPAGE)
        np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE] = 1  # or all pages would be the one zero page
        large_address = get_buffer_address(memory)
        fields, code_address = _sample_loop(large_address)
    function, ips, flags = (
        DecodedFunction(_LOOP, 0),
        fields["ip"].tolist(),
        fields[REGISTER_FIELDS["flags"]].tolist(),
    )
    sites = [analyze_site(function, ip - code_address, value) for ip, value in zip(ips, flags, strict=True)]
    accesses = ComputedAccesses(fields, sites, np.arange(len(sites)))
    # The index is recomputed from the state, which does not rely on the decoder.
    expected = np.uint64(large_address) + (fields[REGISTER_FIELDS["rcx"]] >> np.uint64(39))
    return float(np.mean(accesses.columns["addr"] == expected))


def _sample_loop(large_address: int) -> tuple[dict[str, UInt64Array], int]:
    """Return the fields of the samples in _LOOP, and its address. The limits are in CPU time, so load has no effect."""
    from bpftrace_perf.kernel.machine_code import load_function

    with ExitStack() as resources:
        try:
            run_loop, code_address = resources.enter_context(load_function(_LOOP, 4))
        except OSError as error:
            raise ProfilerError(
                f"cannot verify data addresses on this CPU: mapping the test loop failed ({error.strerror}).\n"
                "  Allow executable memfd mappings, or read a recording with -i perf.data."
            ) from None
        try:
            ring = resources.enter_context(
                closing(RingBuffer(-1, _RING_BYTES, _RING_BYTES, threading.get_native_id()))
            )
            event_fd = perf_event.open_event(_CPU_CLOCK, 0, -1)
            resources.callback(os.close, event_fd)
            perf_event.set_output(event_fd, ring.fd)
        except OSError as error:
            raise make_open_error("cpu-clock", _CPU_CLOCK, error, {}) from None
        content, state, deadline = b"", 1, time.thread_time() + _MAX_CPU_SECONDS
        sample_bytes = 8 * (3 + len(REGISTER_FIELDS))
        while len(content) < _SAMPLE_COUNT * sample_bytes and time.thread_time() < deadline:
            state = run_loop(large_address, large_address + _LARGE_BYTES, _ITERATIONS_PER_CALL, state)
            content += ring.read()
    records = split_records(content, "<")
    samples = parse_samples(
        records.take(records.kinds == RecordType.SAMPLE), _CPU_CLOCK, {"ip", "user_registers"}
    )
    ips = samples.words.get("ip", np.zeros(0, np.uint64))
    is_in_loop = ips - np.uint64(code_address) < len(_LOOP)
    if (sample_count := np.count_nonzero(is_in_loop)) < _SAMPLE_COUNT // 3:
        raise make_sampling_error(
            "data addresses",
            f"no PMU supplies them, and cpu-clock took only {sample_count} samples of a test loop",
        )
    return {name: column[is_in_loop] for name, column in samples.words.items()}, code_address
