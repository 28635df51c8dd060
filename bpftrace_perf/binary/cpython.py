"""Reads the struct layouts of a CPython build from its ELF file, and decodes line tables.

From 3.13, the section .PyRuntime starts with `_Py_DebugOffsets`, which is initialized statically and survives
stripping.
"""

import struct
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from bpftrace_perf.abi.python_frames import COPY_BYTES
from bpftrace_perf.binary.elf_headers import PT_LOAD, ElfHeaders

_PF_X = 1
_RUNTIME_SECTION = b".PyRuntime\0"
_MAX_SECTION_NAMES_BYTES = 1 << 16
_COOKIE = b"xdebugpy"
_MAX_STRUCT_BYTES = 1 << 24

# The members of _Py_DebugOffsets up to the last that is used. `name:14` exists from Python 3.14 on.
_DEBUG_OFFSETS = {
    "header": "cookie version free_threaded",
    "runtime": "size finalizing interpreters_head",
    "interpreter": "size id next threads_head threads_main:14 gc imports_modules sysdict builtins ceval_gil "
    "gil_state gil_enabled gil_locked gil_holder code_object_generation:14 tlbc_generation:14",
    "thread": "size prev next interp current_frame base_frame:15 last_profiled_frame:15 last_profiled_frame_seq:15 "
    "thread_id native_thread_id datastack_chunk status holds_gil:15 gil_requested:15 current_exception:15 "
    "exc_state:15",
    "exception": "exc_value:15",
    "frame": "size previous executable instr_ptr localsplus owner stackpointer:14 tlbc_index:14",
    "code": "size filename name qualname linetable firstlineno argcount localsplusnames localspluskinds "
    "co_code_adaptive co_tlbc:14",
    "object": "size ob_type",
    "type": "size tp_name tp_repr tp_flags tp_basicsize:15 tp_dictoffset:15",
    "heap_type": "size:15 ht_cached_keys:15",
    "tuple": "size ob_item ob_size",
    "list": "size ob_item ob_size",
    "set": "size:14 used:14 table:14 mask:14",
    "dict": "size ma_keys ma_values",
    "float": "size ob_fval",
    "long": "size lv_tag ob_digit",
    "bytes": "size ob_size ob_sval",
    "unicode": "size state length asciiobject_size",
}
_MINOR_VERSIONS = range(13, 16)
_DEBUG_OFFSETS_BYTES = 8 * sum(len(members.split()) for members in _DEBUG_OFFSETS.values())


class Layout(NamedTuple):
    """Byte offsets of struct members, in the order of struct python_interpreter in bpf/python_records.h."""

    version: int  # PY_VERSION_HEX
    runtime_interpreters: int
    interpreter_next: int
    interpreter_threads: int
    thread_next: int
    thread_frame: int
    thread_native_id: int
    thread_status: int
    frame_previous: int
    frame_executable: int
    frame_instruction: int
    frame_owner: int  # the last member that is read
    frame_copy_index: int  # tlbc_index
    code_filename: int
    code_qualname: int
    code_linetable: int
    code_first_line: int
    code_version: int
    code_thread_copies: int  # co_tlbc; 0 unless the build is free-threaded
    code_instructions: int
    object_type: int
    type_name: int
    bytes_size: int
    bytes_content: int
    string_length: int
    string_state: int
    string_characters: int  # of a compact ASCII string
    string_kind_shift: int  # of the bit field `kind` in the state; `compact` and `ascii` follow it


class Interpreter(NamedTuple):
    """An ELF file that contains CPython. The addresses are ELF virtual addresses."""

    layout: Layout | None
    error: str  # why `layout` is None
    runtime_address: int
    code_offset: int  # the file offset of `start_code`
    # The values that the kernel sets in mm_struct if this file is the executable.
    start_code: int
    end_code: int
    end_data: int


def read_interpreter(read: Callable[[int, int], bytes], file_size: int) -> Interpreter | None:
    """Return None if the file is not CPython. `read` takes an offset and a size."""
    try:
        return _read_interpreter(ElfHeaders(read, file_size))
    except ValueError, IndexError, StopIteration, OSError:
        return None


def _read_interpreter(elf: ElfHeaders) -> Interpreter | None:
    if (elf.address_bytes, elf.byte_order) != (8, "little"):
        return None
    names_section = elf.sections[elf.names_index]
    names = bytes(elf.read_range(names_section.offset, min(names_section.size, _MAX_SECTION_NAMES_BYTES)))
    if _RUNTIME_SECTION not in names:
        return None
    runtime = next(
        section for section in elf.sections if names.startswith(_RUNTIME_SECTION, section.name_offset)
    )
    loads = sorted(
        (segment for segment in elf.segments if segment.type == PT_LOAD), key=attrgetter("address")
    )
    code = [segment for segment in loads if segment.flags & _PF_X]
    end_code, end_data = (segment.address + segment.file_size for segment in (code[-1], loads[-1]))
    extents = runtime.address, code[0].offset, code[0].address, end_code, end_data
    content = bytes(elf.read_range(runtime.offset, min(runtime.size, _DEBUG_OFFSETS_BYTES)))
    try:
        return Interpreter(parse_layout(content), "", *extents)
    except ValueError as error:
        return Interpreter(None, str(error), *extents)


def parse_layout(content: bytes) -> Layout:
    """Parse `_Py_DebugOffsets`. Raise ValueError, with a message for the user, if it is not recognized."""
    if not content.startswith(_COOKIE):
        raise ValueError("it is older than CPython 3.13")
    words = struct.unpack_from(f"<{_DEBUG_OFFSETS_BYTES // 8}Q", content.ljust(_DEBUG_OFFSETS_BYTES, b"\0"))
    version, is_free_threaded = words[1:3]
    major, minor = version >> 24, version >> 16 & 0xFF
    error = ValueError(f"the layout of this build of CPython {major}.{minor} is not recognized")
    if major != 3 or minor not in _MINOR_VERSIONS or is_free_threaded > 1:
        raise error
    names = [
        f"{struct_name}.{name}"
        for struct_name, members in _DEBUG_OFFSETS.items()
        for name, _, first_minor in (member.partition(":") for member in members.split())
        if minor >= int(first_minor or 0)
    ]
    offsets: dict[str, int] = dict(zip(names, words, strict=False))

    def get_offset(name: str, alignment: int = 8, limit: int = _MAX_STRUCT_BYTES) -> int:
        offset, size = offsets.get(name, 0), offsets[f"{name.partition('.')[0]}.size"]
        if offset % alignment or not offset < min(size, limit):
            raise error
        return offset

    frame_owner = get_offset("frame.owner", 1, COPY_BYTES)
    code_instructions = get_offset("code.co_code_adaptive", 2, COPY_BYTES)
    string_characters = get_offset("unicode.asciiobject_size", 8, COPY_BYTES)
    layout = Layout(
        version=version,
        runtime_interpreters=get_offset("runtime.interpreters_head"),
        interpreter_next=get_offset("interpreter.next"),
        interpreter_threads=get_offset("interpreter.threads_head"),
        thread_next=get_offset("thread.next"),
        thread_frame=get_offset("thread.current_frame"),
        thread_native_id=get_offset("thread.native_thread_id"),
        thread_status=get_offset("thread.status", 4),
        frame_previous=get_offset("frame.previous", 8, frame_owner),
        frame_executable=get_offset("frame.executable", 8, frame_owner),
        frame_instruction=get_offset("frame.instr_ptr", 8, frame_owner),
        frame_owner=frame_owner,
        frame_copy_index=get_offset("frame.tlbc_index", 4, frame_owner),
        code_filename=get_offset("code.filename", 8, code_instructions),
        code_qualname=get_offset("code.qualname", 8, code_instructions),
        code_linetable=get_offset("code.linetable", 8, code_instructions),
        code_first_line=get_offset("code.firstlineno", 4, code_instructions),
        code_version=get_offset("code.localsplusnames", 8, code_instructions) - 4,  # co_version precedes it
        code_thread_copies=get_offset("code.co_tlbc", 8, code_instructions),
        code_instructions=code_instructions,
        object_type=get_offset("object.ob_type", 8, code_instructions),
        type_name=get_offset("type.tp_name"),
        bytes_size=get_offset("bytes.ob_size"),
        bytes_content=get_offset("bytes.ob_sval"),
        string_length=get_offset("unicode.length", 8, string_characters),
        string_state=get_offset("unicode.state", 8, string_characters),
        string_characters=string_characters,
        string_kind_shift=8 if is_free_threaded and minor >= 14 else 2,  # `interned` then has its own byte
    )
    # A pre-release with other members shifts the words that follow, which breaks these relations.
    object_size = offsets["object.size"]
    if (
        layout.code_version < 0
        or {layout.bytes_size, layout.string_length, offsets["list.ob_size"]} != {object_size}
        or layout.thread_native_id != offsets["thread.thread_id"] + 8
        or layout.code_qualname != offsets["code.name"] + 8
    ):
        raise error
    return layout


def decode_line_table(table: bytes, first_line: int) -> tuple[list[int], list[int]]:
    """Decode `co_linetable`. Return the end of each range of code units, and its line, or 0 if it has none.

    Only an entry's first byte has its top bit set. That byte holds a 4-bit form, and the length less 1.
    """
    ends: list[int] = []
    lines: list[int] = []
    end, line = 0, first_line
    for offset, first_byte in enumerate(table):
        if first_byte < 0x80:
            continue
        form = first_byte >> 3 & 0xF
        if form in (13, 14):  # a signed varint follows
            line += _read_signed_varint(table[offset + 1 : offset + 7])
        elif form in (11, 12):
            line += form - 10
        end += (first_byte & 7) + 1
        ends.append(end)
        lines.append(0 if form == 15 or not 0 < line < 1 << 31 else line)
    return ends, lines


def _read_signed_varint(content: bytes) -> int:
    value = 0
    for index, byte in enumerate(content):
        value |= (byte & 0x3F) << 6 * index
        if not byte & 0x40:
            break
    return -(value >> 1) if value & 1 else value >> 1
