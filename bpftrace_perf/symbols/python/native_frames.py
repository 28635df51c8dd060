"""Classifies native frames by their role in a Python process."""

from collections import Counter

import numpy as np

from bpftrace_perf.binary.elf import read_file_range
from bpftrace_perf.errors import SymbolLoadError
from bpftrace_perf.model.aggregate import StringTable
from bpftrace_perf.model.frames import Function
from bpftrace_perf.symbols.dso import Dso
from bpftrace_perf.symbols.dynamic_symbolizer import PYTHON_EVAL_SYMBOL
from bpftrace_perf.symbols.symbolizer import Symbolizer
from bpftrace_perf.util.arrays import Column, UInt64Array
from bpftrace_perf.util.table import get_unique_values

# EVAL is one call of _PyEval_EvalFrameDefault. It is part of the interpreter too.
_UNCLASSIFIED, FOREIGN, INTERPRETER, EVAL = range(4)
_MAX_EVAL_BYTES = 1 << 20
_MIN_COLD_JUMPS = 3  # the code is not decoded, so a few matches can be spurious


class FrameClassifier:
    def __init__(self, symbolizer: Symbolizer, string_table: StringTable) -> None:
        self._symbolizer, self._string_table = symbolizer, string_table
        self._roles = np.zeros(0, np.uint8)  # by frame id
        self._interpreters: dict[str, list[Dso]] = {}  # by name
        self._scanned_dso_count = 0
        self._cold_eval_names: dict[Dso, str] = {}

    def get_roles(self, frame_ids: UInt64Array) -> Column:
        dsos = self._symbolizer.spaces.dsos[self._scanned_dso_count :]
        self._scanned_dso_count += len(dsos)
        for dso in dsos:
            if dso.cpython:
                self._interpreters.setdefault(dso.name, []).append(dso)
        self._roles = np.pad(self._roles, (0, len(self._string_table.entries) - len(self._roles)))
        for frame_id in get_unique_values(frame_ids[self._roles[frame_ids] == _UNCLASSIFIED]).tolist():
            function = self._string_table.get_function(frame_id)
            self._roles[frame_id] = self._classify(function) if function else FOREIGN
        roles: Column = self._roles[frame_ids]
        return roles

    def _classify(self, function: Function) -> int:
        name = function.name
        if dsos := self._interpreters.get(function.dso):
            is_eval = name.startswith(PYTHON_EVAL_SYMBOL) or (
                name.startswith(f"{function.dso}+") and name in map(self._get_cold_eval_name, dsos)
            )
            return EVAL if is_eval else INTERPRETER
        # The trampolines of -X perf, and the code of CPython's JIT, which has no symbols.
        return INTERPRETER if name.startswith(("py::", "[anon]+")) else FOREIGN

    def _get_cold_eval_name(self, dso: Dso) -> str:
        if dso not in self._cold_eval_names:
            try:
                address = self._find_cold_eval(dso)
            except SymbolLoadError, OSError, ValueError:
                address = 0
            self._cold_eval_names[dso] = f"{dso.name}+{address:#x}"
        return self._cold_eval_names[dso]

    def _find_cold_eval(self, dso: Dso) -> int:
        """Return the address of _PyEval_EvalFrameDefault.cold in a stripped x86-64 file, or 0.

        GCC moves the unlikely blocks there, so it is the function that most conditional jumps lead out to.
        """
        elf = dso.load_elf()
        symbols = elf.symbols
        names = symbols.get_names(np.arange(len(symbols.starts)))
        if elf.machine != "EM_X86_64" or not elf.reopen or not dso.cpython:
            return 0
        index = names.index(PYTHON_EVAL_SYMBOL)
        start, end = int(symbols.starts[index]), int(symbols.ends[index])
        offset = next(
            (s.offset + start - s.address for s in elf.segments if 0 <= start - s.address < s.size), -1
        )
        with elf.reopen() as file:
            code = np.frombuffer(read_file_range(file, offset, min(end - start, _MAX_EVAL_BYTES)), np.uint8)
        jumps = np.flatnonzero((code[:-5] == 0x0F) & (code[1:-4] >> 4 == 8))  # jcc rel32
        displacements = code[jumps[:, None] + np.arange(2, 6)].view("<i4").ravel()
        targets = (jumps + 6 + displacements).astype(np.uint64) + np.uint64(start)
        starts, ends = self._symbolizer.get_function_ranges(dso)
        functions = np.searchsorted(starts, targets, "right") - 1
        functions = functions[(targets < ends[functions]) & (starts[functions] != start)]
        counts = Counter(starts[functions].tolist()).most_common(1)
        return next((address for address, count in counts if count >= _MIN_COLD_JUMPS), 0)
