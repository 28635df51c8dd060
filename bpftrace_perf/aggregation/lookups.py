"""Cached symbolization results for one batch of entries."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from bpftrace_perf.abi import python_frames
from bpftrace_perf.abi.callchain import UNWIND_STATUS_COUNTERS
from bpftrace_perf.abi.sample_fields import KERNEL_START
from bpftrace_perf.model.aggregate import AMBIGUOUS, Entries, StringTable
from bpftrace_perf.model.python_records import PythonRecords
from bpftrace_perf.records.sideband import KERNEL_PID
from bpftrace_perf.symbols.address_spaces import UNMAPPED_PID, USER_ONLY_FLAG
from bpftrace_perf.symbols.data import DataSymbolizer, ResolvedDataAddresses
from bpftrace_perf.symbols.link_registers import LinkRegisterResolver
from bpftrace_perf.symbols.locations import ResolvedAddresses, SampleTimes
from bpftrace_perf.symbols.precise_stacks import apply_sampled_ips
from bpftrace_perf.symbols.symbolizer import FrameExpander, FramelessFinder, SymbolizedStacks, Symbolizer
from bpftrace_perf.util.arrays import BoolMask, Indices, UInt64Array
from bpftrace_perf.util.table import group_rows

if TYPE_CHECKING:
    from bpftrace_perf.symbols.python.symbolizer import PythonSymbolizer

_MISC_KERNEL, _MISC_USER, _MISC_GUEST_KERNEL, _MISC_GUEST_USER = 1, 2, 4, 5  # PERF_RECORD_MISC_*
STACK_QUALITY_COUNTERS = frozenset(
    ("incomplete_stacks", "stacks_without_user_frames", *UNWIND_STATUS_COUNTERS.values())
)


class BatchLookups:
    """Performs each lookup once, however many keys need it."""

    def __init__(
        self,
        entries: Entries,
        symbolizer: Symbolizer,
        get_data_symbolizer: Callable[[], DataSymbolizer],
        string_table: StringTable,
        expand_frames: FrameExpander | None,
        link_registers: LinkRegisterResolver | None,
        python: PythonSymbolizer | None = None,
        find_frameless: FramelessFinder | None = None,
    ) -> None:
        """`python` is needed only if some entry has Python frames."""
        self._python, self._find_frameless = python, find_frameless
        self._python_records = entries.python_records or PythonRecords()
        self._link_registers = link_registers
        self._expand_frames = expand_frames
        self._get_data_symbolizer = get_data_symbolizer
        self.entries = entries
        self.quality_masks: dict[str, BoolMask] = {}
        self.type_ids: dict[str, UInt64Array] = {}  # of all type keys, once one is resolved
        self._symbolizer = symbolizer
        self._string_table = string_table
        self._locations: dict[str, ResolvedAddresses] = {}

    def mark_rows(self, name: str, rows: BoolMask) -> None:
        self.quality_masks[name] = self.quality_masks.get(name, False) | rows

    @cached_property
    def _times(self) -> SampleTimes:
        first, last = self.entries.times, self.entries.last_times
        assert first is not None
        first = self._symbolizer.spaces.quantize_times(first)
        return SampleTimes(first, first if last is None else self._symbolizer.spaces.quantize_times(last))

    def _get_pids(self, field: str) -> UInt64Array:
        """Return the pid whose mappings resolve `field`. As in perf, a recorded ip resolves only at its
        privilege level.
        """
        pids, modes = self.entries.table.keys["pid"], self.entries.table.keys.get("mode")
        if modes is None:
            return pids
        if field != "ip":
            return np.where(
                (modes == _MISC_GUEST_KERNEL) | (modes == _MISC_GUEST_USER), np.uint64(UNMAPPED_PID), pids
            )
        non_user_pids = np.where(modes == _MISC_KERNEL, np.uint64(KERNEL_PID), np.uint64(UNMAPPED_PID))
        return np.where(modes == _MISC_USER, pids | np.uint64(USER_ONLY_FLAG), non_user_pids)

    @cached_property
    def data(self) -> ResolvedDataAddresses:
        fields = self.entries.table.keys
        if "object_addr" not in fields:
            return self._get_data_symbolizer().resolve_addresses(fields["pid"], self._times, fields["addr"])
        is_exact = fields["addr"] != 0
        data = self._get_data_symbolizer().resolve_addresses(
            fields["pid"], self._times, fields["object_addr"], is_exact
        )
        data.name[fields["is_thread_local"] != 0] = self._string_table.intern("[tls]")
        return data._replace(address=data.address * is_exact)

    def get_object_addresses(self) -> tuple[UInt64Array, SampleTimes, UInt64Array]:
        """Return the pids, times and data addresses. An address may be another one in the same object."""
        fields = self.entries.table.keys
        return fields["pid"], self._times, fields.get("object_addr", fields["addr"])

    def get_addresses(self, field: str) -> tuple[UInt64Array, SampleTimes, UInt64Array]:
        return self._get_pids(field), self._times, self.entries.table.keys[field]

    def format_elf_addresses(self, field: str) -> UInt64Array:
        return self._symbolizer.format_elf_addresses(*self.get_addresses(field))

    def resolve_addresses(self, field: str) -> ResolvedAddresses:
        if field not in self._locations:
            fields = self.entries.table.keys
            locations = self._find_leaf_locations() if field == "ip" else None
            self._locations[field] = locations or self._symbolizer.resolve_addresses(
                self._get_pids(field), self._times, fields[field]
            )
            self.mark_rows("ambiguous", self._locations[field].symbol == self._string_table.intern(AMBIGUOUS))
        return self._locations[field]

    def _find_leaf_locations(self) -> ResolvedAddresses | None:
        """Return the locations of the ips if each is the first frame of its stack, which is symbolized anyway."""
        fields = self.entries.table.keys
        if self.entries.stacks is None or "stack" not in fields or "mode" in fields:
            return None
        stacks, group_indices = self.stacks
        if stacks.leaves is None:
            return None
        addresses, locations = stacks.leaves
        return locations.take(group_indices) if (addresses[group_indices] == fields["ip"]).all() else None

    def resolve_functions(self, field: str) -> ResolvedAddresses:
        """Like resolve_addresses(), but an ip in a Python interpreter has the innermost Python function."""
        return self._python_locations if self._python and field == "ip" else self.resolve_addresses(field)

    @cached_property
    def _python_rows(self) -> Indices:
        assert self._python
        return self._python.find_interpreter_rows(
            self.entries.table.keys["python"], self.resolve_addresses("ip")
        )

    @cached_property
    def _python_locations(self) -> ResolvedAddresses:
        assert self._python
        rows, keys = self._python_rows, self.entries.table.keys["python"]
        locations = self.resolve_addresses("ip").take(np.arange(len(keys)))
        locations.symbol[rows] = self._python.resolve_functions(keys[rows], self._python_records)
        locations.dso[rows] = self._string_table.intern(python_frames.DSO_NAME)
        locations.has_symbol[rows] = True
        return locations

    def resolve_source(
        self, field: str, resolve_native: Callable[..., UInt64Array], function_ids: UInt64Array | None = None
    ) -> UInt64Array:
        """Return the line of each address, or with `function_ids` its Location.

        `resolve_native` takes `function_ids`, if given, and the result of get_addresses().
        """
        columns = [*([] if function_ids is None else [function_ids]), *self.get_addresses(field)]
        if not (self._python and field == "ip"):
            return resolve_native(*columns)
        rows, keys = self._python_rows, self.entries.table.keys["python"]
        resolve_python = (
            self._python.resolve_lines if function_ids is None else self._python.resolve_locations
        )
        ids, native_rows = np.zeros(len(keys), np.uint64), np.delete(np.arange(len(keys)), rows)
        ids[rows] = resolve_python(keys[rows], self._python_records)
        ids[native_rows] = resolve_native(*(column.take(native_rows) for column in columns))  # type: ignore[attr-defined]
        return ids

    @cached_property
    def stacks(self) -> tuple[SymbolizedStacks, Indices]:
        """The distinct stacks, and the stack index of each entry."""
        fields, callchains = self.entries.table.keys, self.entries.stacks
        assert callchains is not None
        pids = self._get_pids("stack")
        leaf_keys = [fields[name] for name in ("ip", "mode") if self.entries.is_precise and name in fields]
        leaf_keys += [fields["python"]] if self._python else []
        group_indices, rows = group_rows(
            [pids, fields["stack"], *self._times, *leaf_keys], len(callchains.lengths)
        )
        pids, times = pids[rows], self._times.take(rows)
        assert self._link_registers is not None
        callchains = self._link_registers.correct_callchains(pids, times, callchains.take(rows))
        if self.entries.is_precise:
            ips = fields["ip"][rows]
            is_kernel = fields["mode"][rows] == _MISC_KERNEL if "mode" in fields else ips >= KERNEL_START
            callchains = apply_sampled_ips(self._symbolizer, pids, times, callchains, ips, is_kernel)
        stacks = self._symbolizer.symbolize_callchains(
            pids, times, callchains, self._expand_frames, self._find_frameless
        )
        if self._python:
            stacks = self._python.interleave(fields["python"][rows], self._python_records, stacks)
        return stacks, group_indices

    def intern_stacks(self) -> UInt64Array:
        stacks, group_indices = self.stacks
        self.mark_rows("incomplete_stacks", (~stacks.is_complete | stacks.skips_frames)[group_indices])
        self.mark_rows("stacks_without_user_frames", stacks.lacks_user_frames[group_indices])
        self.mark_rows("unnamed", ~stacks.leaf_has_symbol[group_indices])
        for status, cause in UNWIND_STATUS_COUNTERS.items() if stacks.unwind_statuses.any() else ():
            self.mark_rows(cause, (stacks.unwind_statuses == np.uint64(status))[group_indices])
        return self._string_table.intern_stacks(stacks.frames)[group_indices]
