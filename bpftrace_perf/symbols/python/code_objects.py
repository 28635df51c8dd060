"""Parses the copy of a code object. Its content comes from the target's memory, and is untrusted."""

from bisect import bisect_right
from functools import cached_property

from bpftrace_perf.abi.python_frames import CODE_HEADER, DSO_NAME
from bpftrace_perf.binary.cpython import decode_line_table
from bpftrace_perf.model.aggregate import UNKNOWN
from bpftrace_perf.model.frames import Function

_ENCODINGS = {2: "utf-16-le", 4: "utf-32-le"}  # by PyUnicode_KIND
_PACKAGE_FILES = ("__init__.py", "__main__.py")


class CodeObject:
    def __init__(self, record: bytes) -> None:
        """`record` is a code record, or empty if that was lost."""
        _, self._first_line, name_bytes, path_bytes, _, name_kind, path_kind = CODE_HEADER.unpack_from(
            record.ljust(CODE_HEADER.size, b"\0")
        )
        content = record[CODE_HEADER.size :]
        self.path = _decode_string(content[name_bytes : name_bytes + path_bytes], path_kind)
        self._line_table = content[name_bytes + path_bytes :]
        name = _decode_string(content[:name_bytes], name_kind) or UNKNOWN
        self.function = Function(name + self._describe_source(name), DSO_NAME, "python", file=self.path)

    def get_line(self, instruction_index: int) -> int:
        """Return 0 if it is unknown. An instruction that the compiler added has the line of the one before it."""
        ends, lines = self._line_ranges
        index = bisect_right(ends, instruction_index)
        return lines[index] if index < len(lines) else 0

    @cached_property
    def _line_ranges(self) -> tuple[list[int], list[int]]:
        ends, lines = decode_line_table(self._line_table, self._first_line)
        line = max(self._first_line, 0)
        for index, own_line in enumerate(lines):
            lines[index] = line = own_line or line
        return ends, lines

    def _describe_source(self, name: str) -> str:
        """Return the suffix for code without a name of its own, such as `<module>` or `f.<locals>.<lambda>`."""
        if not name.endswith(">"):
            return ""
        components = self.path.split("/")
        file = "/".join(components[-2:] if components[-1] in _PACKAGE_FILES else components[-1:])
        return f" ({file})" if name == "<module>" else f" ({file}:{self._first_line})"


def _decode_string(content: bytes, kind: int) -> str:
    """A lone surrogate, as in a path that is not UTF-8, becomes an escape sequence."""
    return content.decode(_ENCODINGS.get(kind, "latin-1"), "backslashreplace")
