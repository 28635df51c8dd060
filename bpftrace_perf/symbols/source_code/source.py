"""Provides the source information that a query needs: lines, inlined frames and the function to annotate."""

from bpftrace_perf.model.aggregate import StringTable
from bpftrace_perf.model.annotated_function import AnnotatedFunction
from bpftrace_perf.query.query import Query
from bpftrace_perf.symbols.dso import Dso
from bpftrace_perf.symbols.locations import ResolvedAddresses, SampleTimes
from bpftrace_perf.symbols.source_code.dwarf import LINES_WORKER, require_package
from bpftrace_perf.symbols.source_code.functions import InstructionResolver
from bpftrace_perf.symbols.source_code.lines import DsoLines, LineResolver
from bpftrace_perf.symbols.symbolizer import Symbolizer
from bpftrace_perf.util.arrays import UInt64Array


class SourceResolver:
    def __init__(self, symbolizer: Symbolizer, string_table: StringTable, query: Query) -> None:
        """Raises ProfilerError if `query` needs drgn and it is not installed, so before sampling starts."""
        self._spaces = symbolizer.spaces
        self.lines = LineResolver(self._spaces, symbolizer.dynamic_code, string_table, query)
        self._instructions = InstructionResolver(symbolizer, string_table, query.annotated_function)
        self.expand_frames = self.lines.expand_frames if query.inlines or query.resolves_locations else None
        has_lines = self._has_lines = any(key.kind == "line" for key in query.resolved_keys)
        self._warns_of_missing_dwarf = has_lines or query.inlines
        if has_lines or query.inlines or query.annotated_function:
            require_package("drgn", "the key `line`" if has_lines else "--inline")
            LINES_WORKER.start()
        inlines_code = "no_lines_or_inlined_frames" if has_lines else "no_inlined_frames"
        self.warning_code = inlines_code if query.inlines else "no_source_lines"

    def get_errors(self) -> dict[Dso, str]:
        if not self._warns_of_missing_dwarf:  # a Location's line is optional
            return self.lines.get_reader_errors()
        return self.lines.get_errors(with_gaps=self._has_lines)

    def resolve_instructions(
        self, pids: UInt64Array, times: SampleTimes, addresses: UInt64Array, locations: ResolvedAddresses
    ) -> UInt64Array:
        return self._instructions.resolve_instructions(pids, times, addresses, locations.symbol)

    def get_functions(self) -> tuple[AnnotatedFunction[DsoLines], ...]:
        return tuple(self._instructions.functions.values())
