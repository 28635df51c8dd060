"""Attributes samples in the interpreter to Python functions and lines."""

from collections.abc import Callable

import numpy as np

from bpftrace_perf.abi import python_frames
from bpftrace_perf.abi.callchain import INCOMPLETE, UnwindStatus
from bpftrace_perf.model.aggregate import StringTable
from bpftrace_perf.model.frames import Entry, Location, Mapping
from bpftrace_perf.model.python_records import PythonRecords
from bpftrace_perf.query.query import Query
from bpftrace_perf.symbols.locations import ResolvedAddresses
from bpftrace_perf.symbols.python.code_objects import CodeObject
from bpftrace_perf.symbols.python.interleaving import PythonStacks, interleave_stacks
from bpftrace_perf.symbols.python.native_frames import FOREIGN, FrameClassifier
from bpftrace_perf.symbols.source_code.lines import make_line_entry
from bpftrace_perf.symbols.symbolizer import SymbolizedStacks, Symbolizer
from bpftrace_perf.util.arrays import Indices, UInt64Array
from bpftrace_perf.util.table import RaggedArray, group_rows

_MAX_CACHED_CODE_OBJECTS = 1 << 14
_MAPPING = Mapping(python_frames.DSO_NAME)

EntryFactory = Callable[[CodeObject, int], Entry]  # takes the index of a code unit


def _make_function(code: CodeObject, _: int) -> Entry:
    return code.function


def _make_location(code: CodeObject, index: int) -> Entry:
    return Location(code.function, _MAPPING, 0, code.path, code.get_line(index))


def _make_line(code: CodeObject, index: int) -> Entry:
    return make_line_entry(code.path, code.get_line(index))


class PythonSymbolizer:
    """Each method takes `keys`, the field `python` of each row, and the `records` that those refer to."""

    def __init__(self, symbolizer: Symbolizer, string_table: StringTable, query: Query) -> None:
        self._string_table = string_table
        self._classifier = FrameClassifier(symbolizer, string_table)
        self._make_frame = _make_location if query.resolves_locations else _make_function
        self._code_objects: dict[int, CodeObject] = {}

    def find_interpreter_rows(self, keys: UInt64Array, locations: ResolvedAddresses) -> Indices:
        """Return the rows whose time belongs to a Python function."""
        rows = np.flatnonzero(keys)
        return rows[self._classifier.get_roles(locations.symbol[rows]) != FOREIGN]

    def resolve_functions(self, keys: UInt64Array, records: PythonRecords) -> UInt64Array:
        return self._resolve_innermost(keys, records, _make_function)

    def resolve_locations(self, keys: UInt64Array, records: PythonRecords) -> UInt64Array:
        return self._resolve_innermost(keys, records, _make_location)

    def resolve_lines(self, keys: UInt64Array, records: PythonRecords) -> UInt64Array:
        return self._resolve_innermost(keys, records, _make_line)

    def interleave(
        self, keys: UInt64Array, records: PythonRecords, stacks: SymbolizedStacks
    ) -> SymbolizedStacks:
        group_indices, rows = group_rows([keys], len(keys))
        contents = [records.get_record(key)[8:] for key in keys[rows].tolist()]
        distinct_frames = np.frombuffer(b"".join(contents), np.uint64)
        distinct = RaggedArray.from_lengths(distinct_frames, np.fromiter(map(len, contents), np.intp) // 8)
        frames = distinct.take(group_indices)
        frame_ids = frames._replace(words=self._intern_frames(distinct_frames, records, self._make_frame))
        is_truncated = (keys & np.uint64(python_frames.TRUNCATED) > 0) & (frames.lengths > 0)
        python = PythonStacks(
            RaggedArray.from_lengths(frame_ids.flatten(), frames.lengths),
            frames.flatten() & np.uint64(python_frames.ENTRY) > 0,
            is_truncated,
        )
        native = RaggedArray.from_lengths(stacks.frames.flatten(), stacks.frames.lengths)
        roles = self._classifier.get_roles(native.words)
        has_python_leaf = (frames.lengths > 0) & (native.lengths > 0)
        has_python_leaf[has_python_leaf] = roles[native.starts[has_python_leaf]] != FOREIGN
        statuses = stacks.unwind_statuses.copy()
        statuses[is_truncated] = UnwindStatus.UNREADABLE
        statuses[is_truncated & (frames.lengths == python_frames.MAX_FRAMES)] = UnwindStatus.TOO_DEEP
        incomplete_id = self._string_table.intern(INCOMPLETE)
        return stacks._replace(
            frames=interleave_stacks(native, roles, stacks.is_complete, python, incomplete_id),
            is_complete=stacks.is_complete & ~is_truncated,
            lacks_user_frames=stacks.lacks_user_frames & (frames.lengths == 0),
            leaf_has_symbol=stacks.leaf_has_symbol | has_python_leaf,
            unwind_statuses=statuses,
        )

    def _resolve_innermost(
        self, keys: UInt64Array, records: PythonRecords, make_entry: EntryFactory
    ) -> UInt64Array:
        group_indices, rows = group_rows([keys], len(keys))
        frames = [
            key if key & python_frames.FRAME else int.from_bytes(records.get_record(key)[8:16], "little")
            for key in keys[rows].tolist()
        ]
        return self._intern_frames(np.array(frames, np.uint64), records, make_entry)[group_indices]

    def _intern_frames(
        self, frames: UInt64Array, records: PythonRecords, make_entry: EntryFactory
    ) -> UInt64Array:
        group_indices, rows = group_rows([frames], len(frames))
        return self._string_table.intern_all(
            make_entry(self._get_code_object(frame, records), frame & python_frames.INDEX_MASK)
            for frame in frames[rows].tolist()
        )[group_indices]

    def _get_code_object(self, frame: int, records: PythonRecords) -> CodeObject:
        key = frame & python_frames.CODE_MASK | python_frames.FRAME
        if code := self._code_objects.get(key):
            return code
        if len(self._code_objects) >= _MAX_CACHED_CODE_OBJECTS:
            self._code_objects.clear()
        code = CodeObject(record := records.get_record(key))
        if record:  # a later sample emits a lost record again
            self._code_objects[key] = code
        return code
