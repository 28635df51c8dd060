"""Seeds and checks for the parsers of what is read from a Python process and its executable."""

import ctypes
import struct

from bpftrace_perf.abi.python_frames import CODE_HEADER, COPY_BYTES, INDEX_MASK
from bpftrace_perf.binary.cpython import read_interpreter
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.symbols.python.code_objects import CodeObject


def make_interpreters(directory):
    """Return an ELF file with only the headers that are read, and this interpreter's _Py_DebugOffsets."""
    names = b"\0.PyRuntime\0".ljust(16, b"\0")
    header = struct.pack("<6s26xQQ6xHHHHH", b"\x7fELF\x02\x01", 64, 120, 56, 1, 64, 2, 1)
    segment = struct.pack("<IIQQ8xQ16x", 1, 5, 0, 0x1000, 0x2000)
    sections = struct.pack("<I12xQQQ24x", 1, 0x2000, 264, 1024) + struct.pack("<I12xQQQ24x", 0, 0, 248, 16)
    debug_offsets = bytes((ctypes.c_char * 1024).in_dll(ctypes.pythonapi, "_PyRuntime"))
    return [header + segment + sections + names + debug_offsets]


def check_interpreter(content, directory, rng):
    interpreter = read_interpreter(lambda offset, size: content[offset : offset + size], len(content))
    if not (interpreter and (layout := interpreter.layout)):
        raise ProfilerError("not a supported interpreter")
    assert all(0 <= offset < 1 << 32 for offset in layout)
    assert max(layout.frame_owner, layout.code_instructions, layout.string_characters) < COPY_BYTES


def make_code_records(directory):
    code = check_code_record.__code__
    return [
        CODE_HEADER.pack(0, code.co_firstlineno, len(name), 4, len(code.co_linetable), kind, 1)
        + name
        + b"a.py"
        + code.co_linetable
        for kind, name in ((1, b"<lambda>"), (2, "计算".encode("utf-16-le")), (4, "𠀀".encode("utf-32-le")))
    ]


def check_code_record(content, directory, rng):
    code = CodeObject(content)
    assert code.function.name.encode() + code.path.encode()  # a lone surrogate would raise
    assert all(0 <= code.get_line(index) < 1 << 31 for index in (*range(64), INDEX_MASK))
