"""The code and lines of a JIT-compiled function for `annotate`, from its jitdump file."""

from contextlib import suppress

from bpftrace_perf.binary.elf import Elf
from bpftrace_perf.binary.jitdump import LineEntry, find_line
from bpftrace_perf.model.annotated_function import AnnotatedFunction
from bpftrace_perf.symbols.dso import Dso
from bpftrace_perf.symbols.dynamic_code import JitDumpDso
from bpftrace_perf.symbols.source_code.lines import DsoLines, SourceFrame
from bpftrace_perf.symbols.source_code.source_files import get_file_origin


class _JitLines(DsoLines):
    def __init__(self, dso: Dso, start: int, entries: list[LineEntry]) -> None:
        super().__init__(dso, with_inlined_calls=False)
        self._start, self._entries = start, entries

    def get_frames(self, addresses: list[int]) -> list[tuple[SourceFrame, ...]]:
        lines = (find_line(self._entries, address - self._start) for address in addresses)
        return [(SourceFrame(None, file, line),) if file else () for file, line in lines]

    @property
    def error(self) -> str:
        return "" if self._entries else "it has no lines for this function"


def read_jit_function(
    dso: JitDumpDso, function_index: int, name: str, label: str, max_bytes: int
) -> AnnotatedFunction[DsoLines]:
    dump, start = dso.dump, dso.dump.get_start(function_index)
    elf = Elf(machine=dump.machine, byte_order=dump.byte_order)
    lines = _JitLines(Dso(dso.path, lambda: elf), start, dump.read_lines(function_index))
    function = AnnotatedFunction[DsoLines](name, label, start, True, lines)
    with suppress(OSError), open(dump.fd, "rb", closefd=False) as file:
        function.code = dump.read_code(function_index, max_bytes)
        function.origin = get_file_origin(dso.path, file)
    return function
