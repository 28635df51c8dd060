"""CPython's layouts and line tables, against the interpreter that runs the tests."""

import argparse
import ctypes
import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import CodeType

import pytest

from bpftrace_perf.binary.cpython import decode_line_table, parse_layout, read_interpreter

DEBUG_OFFSETS = bytes((ctypes.c_char * 2048).in_dll(ctypes.pythonapi, "_PyRuntime"))


def iterate_code_objects(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iterate_code_objects(constant)


def test_line_tables_agree_with_the_interpreter():
    for code in iterate_code_objects(argparse.__loader__.get_code("argparse")):
        ends, lines = decode_line_table(code.co_linetable, code.co_firstlineno)
        decoded = [
            line for start, end, line in zip([0, *ends], ends, lines, strict=False) for _ in range(start, end)
        ]
        assert decoded == [line or 0 for line, *_ in code.co_positions()]


def test_layout_locates_the_members_of_a_code_object():
    layout, code = parse_layout(DEBUG_OFFSETS), iterate_code_objects.__code__
    assert layout.version == sys.hexversion
    assert ctypes.c_void_p.from_address(id(code) + layout.code_qualname).value == id(code.co_qualname)
    assert ctypes.c_int.from_address(id(code) + layout.code_first_line).value == code.co_firstlineno
    copies = code.replace(), code.replace()
    first_version, second_version = (
        ctypes.c_uint32.from_address(id(copy) + layout.code_version).value for copy in copies
    )
    assert second_version == first_version + 1


@pytest.mark.full
def test_free_threaded_layout_agrees_with_the_headers(tmp_path):
    """Checks the two values that _Py_DebugOffsets lacks, for a build that need not be installed."""
    source = """
        #include <Python.h>
        #include <pycore_interpframe.h>
        #include <pycore_runtime_init.h>
        #include <pycore_runtime.h>
        #include <pycore_tstate.h>
        struct { long version_offset; PyASCIIObject string; _Py_DebugOffsets offsets; } values = {
            offsetof(PyCodeObject, co_version), { .state.kind = 1 }, _Py_DebugOffsets_INIT(_Py_Debug_Cookie)
        };
        long string_bytes = sizeof(PyASCIIObject);
    """
    include = sysconfig.get_path("include")
    flags = (
        "-DPy_BUILD_CORE",
        "-DPy_GIL_DISABLED",
        *(f"-I{include}/{name}" for name in ("", "internal", "internal/mimalloc")),
    )
    command = "gcc", "-shared", "-fPIC", *flags, "-xc", "-", "-o", tmp_path / "values.so"
    subprocess.run(command, input=source, text=True, check=True)
    library = ctypes.CDLL(tmp_path / "values.so")
    content = bytes((ctypes.c_char * 900).in_dll(library, "values"))
    layout = parse_layout(content[8 + ctypes.c_long.in_dll(library, "string_bytes").value :])

    assert layout.code_thread_copies > 0
    assert layout.code_version == int.from_bytes(content[:8], "little")
    assert 1 << layout.string_kind_shift == int.from_bytes(content[8 + layout.string_state :][:4], "little")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (bytes(2048), "older than CPython 3.13"),
        (DEBUG_OFFSETS[:10] + b"\x63" + DEBUG_OFFSETS[11:], "CPython 3.99 is not recognized"),
        (DEBUG_OFFSETS[:200] + bytes(8) + DEBUG_OFFSETS[200:], "is not recognized"),
        (DEBUG_OFFSETS[:200] + DEBUG_OFFSETS[208:], "is not recognized"),
        (DEBUG_OFFSETS[:300], "is not recognized"),
    ],
    ids=["no cookie", "newer", "added member", "removed member", "truncated"],
)
def test_other_layouts_are_rejected(content, message):
    with pytest.raises(ValueError, match=message):
        parse_layout(content)


@pytest.mark.parametrize("path", ["/bin/sh", __file__, os.devnull])
def test_other_files_are_not_interpreters(path):
    content = Path(path).read_bytes()
    assert read_interpreter(lambda offset, size: content[offset : offset + size], len(content)) is None
