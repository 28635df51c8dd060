"""Gives each wait a code address. Every wait is in the scheduler, so the address is that of the code that asked for it."""

import re

import numpy as np

from bpftrace_perf.abi.callchain import MIN_CONTEXT_MARKER
from bpftrace_perf.abi.sample_fields import KERNEL_START
from bpftrace_perf.abi.thread_states import NEW_THREAD_MARKER, ThreadState
from bpftrace_perf.aggregation.lookups import BatchLookups
from bpftrace_perf.model.aggregate import UNKNOWN, Entries, StringTable
from bpftrace_perf.model.unsampled import get_placeholder_code
from bpftrace_perf.query.keys import KEYS, UNSAMPLED
from bpftrace_perf.symbols.locations import SampleTimes
from bpftrace_perf.symbols.symbolizer import Symbolizer
from bpftrace_perf.util.arrays import BoolMask, Indices, UInt64Array
from bpftrace_perf.util.table import RaggedArray, group_rows

NEW_THREAD = "[new thread]"
_SYSTEM_LIBRARIES = re.compile(
    r"(lib(c|pthread|rt|stdc\+\+|c\+\+|gomp|aio|uring)|ld(-linux|-musl)[\w-]*)(-[\d.]+)?\.so[\d.]*|\[vdso\]"
)
# Functions that wait on behalf of their caller: the scheduler's, and those of statically linked runtimes.
_WAIT_PRIMITIVES = re.compile(
    r"_*(io_|preempt_)?schedule(_\w+)?|_*cond_resched|(runtime|syscall|internal/runtime/syscall\S*?)\..*"
    r"|<?(std|core|parking_lot(_core)?)::.*|_*(futex|lll|pthread|libc|GI|syscall_cancel|internal_syscall)_\w+"
)
_SWITCH_FUNCTION = re.compile(r"__schedule")


def locate_waits(entries: Entries, symbolizer: Symbolizer, names: StringTable) -> Entries:
    """Remove the tracing code's frames from the stacks of waits, and set the key `ip` of each wait.

    `ip` is in the innermost frame of the best kind: user code other than system libraries and wait primitives, any
    user code, or kernel code other than the scheduler.
    """
    keys, all_callchains = entries.table.keys, entries.stacks
    if all_callchains is None or entries.times is None:
        return entries
    is_wait = keys["state"] != ThreadState.RUNNING
    times = symbolizer.spaces.quantize_times(entries.times)
    groups, rows = group_rows([keys["pid"], keys["stack"], times], len(times))
    callchains = all_callchains.take(rows)
    words, owners = callchains.flatten(), callchains.get_row_indices()
    starts = np.cumsum(callchains.lengths) - callchains.lengths
    is_frame = words < np.uint64(MIN_CONTEXT_MARKER)
    is_return = is_frame & np.roll(is_frame, 1)
    is_return[starts] = False
    pids, frame_times = keys["pid"][rows][owners], times[rows][owners]
    frame_addresses, sample_times = (words - is_return) * is_frame, SampleTimes(frame_times, frame_times)
    is_kernel = is_frame & (words >= np.uint64(KERNEL_START))
    # An innermost kernel frame is usually the BPF program's, whose name costs a read of all of /proc/kallsyms.
    is_deferred = is_kernel & ~is_return
    locations = symbolizer.resolve_addresses(pids, sample_times, frame_addresses * ~is_deferred)
    is_switch = is_kernel & _match_names(_SWITCH_FUNCTION, locations.symbol, names)
    has_switch = np.bincount(owners[is_switch], minlength=len(rows)) > 0
    if len(needed := np.flatnonzero(is_deferred & ~has_switch[owners])):
        innermost = symbolizer.resolve_addresses(
            pids[needed], sample_times.take(needed), frame_addresses[needed]
        )
        locations.symbol[needed] = innermost.symbol
        is_switch[needed] = _match_names(_SWITCH_FUNCTION, innermost.symbol, names)

    def find_first(mask: BoolMask, defaults: Indices) -> Indices:
        indices = np.full(len(rows), len(words))
        np.minimum.at(indices, owners[mask], np.flatnonzero(mask))
        return np.where(indices < len(words), indices, defaults)

    is_user = is_frame & ~is_kernel & locations.is_mapped
    is_caller = ~_match_names(_WAIT_PRIMITIVES, locations.symbol, names)
    is_program = is_user & is_caller & ~_match_names(_SYSTEM_LIBRARIES, locations.dso, names)
    firsts = find_first(is_switch, starts)
    is_kernel &= np.arange(len(words)) >= firsts[owners]
    selected = find_first(is_program, find_first(is_user, find_first(is_kernel & is_caller, firsts)))

    skipped = (firsts - starts)[groups] * is_wait
    stacks = RaggedArray(
        all_callchains.words, all_callchains.starts + skipped, all_callchains.lengths - skipped
    )
    if "ip" in keys:
        addresses = frame_addresses[selected]
        keys = keys | {"ip": np.where(is_wait, addresses[groups], keys["ip"])}
    return entries._replace(table=entries.table._replace(keys=keys), stacks=stacks)


def _match_names(pattern: re.Pattern[str], ids: UInt64Array, names: StringTable) -> BoolMask:
    groups, rows = group_rows([ids], len(ids))
    texts = (names.strings[entry_id] or "" for entry_id in ids[rows].tolist())
    matches: BoolMask = np.array([bool(pattern.fullmatch(text)) for text in texts], bool)
    return matches.take(groups)


def name_stackless_entries(keys: dict[str, UInt64Array], lookups: BatchLookups, names: StringTable) -> None:
    """Set the code keys of the entries that have no frames to a placeholder that says why."""
    callchains = lookups.entries.stacks
    if callchains is None:
        return
    first_words = callchains.words.take(callchains.starts)
    is_stackless = (callchains.lengths == 1) & (first_words >= np.uint64(MIN_CONTEXT_MARKER))
    is_running = lookups.entries.table.keys["state"] == ThreadState.RUNNING
    masks = {UNKNOWN: ~is_running, UNSAMPLED: is_running, NEW_THREAD: first_words == NEW_THREAD_MARKER}
    for key in map(KEYS.__getitem__, keys):
        for placeholder, mask in masks.items() if key.is_code else ():
            if (mask & is_stackless).any():
                code = get_placeholder_code(key, placeholder, names)
                keys[key.name] = np.where(mask & is_stackless, code, keys[key.name])
    # They are neither truncated stacks nor missing symbols.
    lookups.quality_masks = {name: mask & ~is_stackless for name, mask in lookups.quality_masks.items()}
