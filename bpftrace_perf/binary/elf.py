"""Reads an ELF file's segments and sections, and its symbols in bulk with numpy."""

import io
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cache, partial
from typing import IO, Any, NamedTuple

import numpy as np

from bpftrace_perf.binary import elf_headers, plt
from bpftrace_perf.binary.dynamic_segment import SymbolSections, read_dynamic_symbols
from bpftrace_perf.binary.elf_headers import ElfHeaders, ProgramHeader, SectionHeader
from bpftrace_perf.binary.symbol_table import (
    NO_SYMBOLS,
    STB_LOCAL,
    STB_WEAK,
    SharedAddresses,
    SymbolTable,
    merge_symbol_tables,
    select_best_aliases,
)
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.records.sideband import decode_c_string
from bpftrace_perf.util.arrays import BoolMask, Column, Indices, UInt64Array
from bpftrace_perf.util.table import argsort_integers

_SYMBOL_LAYOUTS = {
    64: [("name", "u4"), ("info", "u1"), ("other", "u1"), ("section", "u2"), ("value", "u8"), ("size", "u8")],
    32: [("name", "u4"), ("value", "u4"), ("size", "u4"), ("info", "u1"), ("other", "u1"), ("section", "u2")],
}
_STT_NOTYPE, _STT_OBJECT, _STT_FUNC, _STT_FILE, _STT_GNU_IFUNC = 0, 1, 2, 4, 10
_SHF_EXECINSTR = 4
_PF_X = 1
_SHN_LORESERVE = 0xFF00
_VERSYM_HIDDEN = 0x8000
_MAX_COMMENT_BYTES = _MAX_DYNAMIC_BYTES = 1 << 16
_MAX_NOTE_SECTIONS, _MAX_NOTE_BYTES = 16, 1 << 16  # note segments or sections
_NT_GNU_BUILD_ID, _MAX_BUILD_ID_BYTES = 3, 64
_MAX_SECTION_BYTES = 1 << 30
_MAX_SECTION_NAME_BYTES = 64


FileOpener = Callable[[], AbstractContextManager[IO[bytes]]]  # may raise SymbolLoadError


class Segment(NamedTuple):
    offset: int
    size: int
    address: int


class Elf(NamedTuple):
    symbols: SymbolTable = NO_SYMBOLS
    segments: tuple[Segment, ...] = ()
    entry: int = 0
    build_id: str = ""
    variables: Callable[[], SymbolTable] = lambda: NO_SYMBOLS  # sorted on first use
    machine: str = ""  # such as EM_X86_64
    sections: Mapping[str, Segment] = {}  # by name, without SHT_NOBITS
    code_segments: tuple[Segment, ...] = ()  # the executable segments
    byte_order: str = "<"
    address_bytes: int = 8
    interpreter: str = ""  # PT_INTERP, such as ld.so
    reopen: FileOpener | None = None  # opens the same file again
    open_debug: Callable[[], FileOpener | None] = lambda: None  # the separate debug file
    # Opens the dwz supplementary file.
    open_supplement: Callable[[FileOpener], FileOpener | None] = lambda _: None
    # Finds the .dwp and .dwo files that may have the split unit with this .dwo path.
    find_split_files: Callable[[str], Iterable[FileOpener]] = lambda _: ()
    find_debug_package: Callable[[], str] = str  # how to install it, if a distribution has the file
    # For a member of an archive, `reopen` and the file offsets are the archive's.
    open_member: FileOpener | None = None
    read_siblings: Callable[[], Iterable[Elf]] = tuple  # the archive's other ELF files, without symbols
    warnings: Sequence[Diagnostic] = ()  # for the report

    def contains_offsets(self, file_offsets: UInt64Array) -> BoolMask:
        """Return whether each file offset is in a segment. A segment's .bss counts as following it in the
        file.
        """
        inside = np.zeros(len(file_offsets), bool)
        for offset, size, _ in self.segments:
            inside |= file_offsets - np.uint64(offset) < size
        return inside

    def offsets_to_addresses(self, file_offsets: UInt64Array) -> UInt64Array:
        """Convert `file_offsets` to ELF virtual addresses, which the symbols use."""
        for offset, size, address in self.segments[-1:]:  # the code, which takes precedence
            if ((relative_offsets := file_offsets - np.uint64(offset)) < size).all():
                return relative_offsets + np.uint64(address)
        addresses = file_offsets.copy()
        for offset, size, address in self.segments:
            inside = file_offsets - np.uint64(offset) < size
            addresses[inside] = file_offsets[inside] - np.uint64(offset) + np.uint64(address)
        return addresses


class InvalidElfError(Exception):
    pass


def read_elf(file: IO[bytes], with_symbols: bool = True) -> Elf:
    try:
        headers = ElfHeaders(partial(read_file_range, file), file.seek(0, io.SEEK_END))
        return _parse_elf(headers, file, with_symbols)
    except MemoryError:
        raise
    except Exception as error:  # a corrupt file raises many exception types
        raise InvalidElfError(str(error)) from error


def _parse_elf(elf: ElfHeaders, file: IO[bytes], with_symbols: bool) -> Elf:
    program_headers, sections = elf.segments, elf.sections
    loads = sorted(
        (p for p in program_headers if p.type == elf_headers.PT_LOAD), key=lambda p: p.flags & _PF_X
    )
    # A debug file may keep the program headers of the original file, whose offsets are then invalid.
    note_ranges = [(s.offset, s.size) for s in sections if s.type == elf_headers.SHT_NOTE]
    note_ranges += [(p.offset, p.file_size) for p in program_headers if p.type == elf_headers.PT_NOTE]
    order = elf.struct_order
    segments = tuple(Segment(p.offset, p.memory_size, p.address) for p in loads)
    parsed = Elf(
        segments=segments,
        entry=elf.entry,
        build_id=_read_build_id(file, note_ranges, order),
        machine=elf.machine,
        sections=_index_sections_by_name(elf, file, sections)
        or _locate_eh_frame(file, program_headers, segments),
        code_segments=tuple(segment for segment, p in zip(segments, loads, strict=True) if p.flags & _PF_X),
        byte_order=order,
        address_bytes=elf.address_bytes,
    )
    if not with_symbols:
        return parsed
    loaders = (p for p in program_headers if p.type == elf_headers.PT_INTERP and p.file_size < 4096)
    with suppress(ValueError):  # a debug file has only the header
        loader = next((decode_c_string(read_file_range(file, p.offset, p.file_size)) for p in loaders), "")
        parsed = parsed._replace(interpreter=loader)
    functions, resolvers, build_variables = _read_symbols(parsed, file, sections, program_headers)
    if parsed.machine in plt.MACHINES and elf.address_bytes == 8 and order == "<":
        with suppress(ValueError):  # the symbols are usable without PLT stubs
            functions = merge_symbol_tables(functions, _read_plt_stubs(parsed, file, resolvers))
    # The merged string table starts with the original, which can then be freed.
    return parsed._replace(symbols=functions, variables=cache(partial(build_variables, functions.strings)))


def _read_build_id(file: IO[bytes], note_ranges: list[tuple[int, int]], order: str) -> str:
    # n_type and the name follow n_namesz and n_descsz.
    signature = struct.pack(f"{order}I4s", _NT_GNU_BUILD_ID, b"GNU")
    for start, size in note_ranges[:_MAX_NOTE_SECTIONS]:
        with suppress(ValueError):
            content = read_file_range(file, start, min(size, _MAX_NOTE_BYTES))
            if (offset := content.find(signature, 8)) >= 0:
                name_size, id_size = struct.unpack_from(f"{order}II", content, offset - 8)
                if name_size == 4 and id_size <= _MAX_BUILD_ID_BYTES:
                    return content[offset + 8 : offset + 8 + id_size].hex()
    return ""


def _read_plt_stubs(elf: Elf, file: IO[bytes], resolvers: SymbolTable) -> SymbolTable:
    def read_section(name: str) -> bytes:
        return read_file_range(file, *elf.sections[name][:2]) if name in elf.sections else b""

    def read_records(name: str, layout: np.dtype[Any]) -> Column:
        data = read_section(name)
        return np.frombuffer(data, layout, len(data) // layout.itemsize)

    present = [name for name in plt.SECTIONS if name in elf.sections]
    if not 0 < sum(elf.sections[name].size for name in present) <= plt.MAX_SECTION_BYTES:
        return NO_SYMBOLS
    imports = read_records(".dynsym", np.dtype(_SYMBOL_LAYOUTS[64]).newbyteorder("<"))["name"]
    return plt.build_stub_symbols(
        elf.machine,
        [(elf.sections[name].address, read_section(name)) for name in present],
        read_records(".rela.plt", plt.RELOCATION),
        read_records(".rela.dyn", plt.RELOCATION),
        imports,
        read_section(".dynstr"),
        resolvers,
    )


def _locate_eh_frame(
    file: IO[bytes], program_headers: list[ProgramHeader], loads: tuple[Segment, ...]
) -> dict[str, Segment]:
    """Locate .eh_frame by PT_GNU_EH_FRAME in a file without section headers. A zero length terminates its
    entries.
    """
    for program_header in (p for p in program_headers if p.type == elf_headers.PT_GNU_EH_FRAME):
        header = read_file_range(file, program_header.offset, 8)
        address = program_header.address + 4 + int.from_bytes(header[4:], "little", signed=True)
        for offset, size, start in loads:
            if header[:2] == b"\x01\x1b" and 0 <= address - start < size:  # DW_EH_PE_pcrel | DW_EH_PE_sdata4
                end = min(offset + size, file.seek(0, io.SEEK_END))
                return {
                    ".eh_frame": Segment(offset + address - start, end - offset - address + start, address)
                }
    return {}


def _index_sections_by_name(
    elf: ElfHeaders, file: IO[bytes], sections: list[SectionHeader]
) -> dict[str, Segment]:
    if not sections:
        return {}
    names = sections[elf.names_index]
    strings = read_file_range(file, names.offset, names.size)
    return {
        decode_c_string(strings[header.name_offset : header.name_offset + _MAX_SECTION_NAME_BYTES]): Segment(
            header.offset, header.size, header.address
        )
        for header in sections
        if header.type not in (elf_headers.SHT_NULL, elf_headers.SHT_NOBITS)
    }


def read_file_range(file: IO[bytes], start: int, size: int) -> bytes:
    if not 0 <= size <= _MAX_SECTION_BYTES or start + size > file.seek(0, io.SEEK_END):
        raise ValueError("a section lies outside the file")
    file.seek(start)
    return file.read(size)


def _read_symbol_sections(
    elf: Elf, file: IO[bytes], sections: list[SectionHeader], program_headers: list[ProgramHeader]
) -> SymbolSections | None:
    def read_section(header: SectionHeader | None) -> bytes:
        return read_file_range(file, header.offset, header.size) if header else b""

    def read_address(address: int, size: int) -> bytes:
        for header in program_headers:
            if (
                header.type == elf_headers.PT_LOAD
                and 0 <= (offset := address - header.address) < header.file_size
            ):
                return read_file_range(file, header.offset + offset, min(size, header.file_size - offset))
        raise ValueError(f"address {address:#x} is in no segment")

    by_type = {section.type: section for section in sections}
    if table := by_type.get(elf_headers.SHT_SYMTAB) or by_type.get(elf_headers.SHT_DYNSYM):
        versions = None if elf_headers.SHT_SYMTAB in by_type else by_type.get(elf_headers.SHT_GNU_VERSYM)
        return SymbolSections(*map(read_section, (table, sections[table.link], versions)))
    for header in (p for p in program_headers if p.type == elf_headers.PT_DYNAMIC):
        with suppress(ValueError):
            dynamic = read_file_range(file, header.offset, min(header.file_size, _MAX_DYNAMIC_BYTES))
            return read_dynamic_symbols(dynamic, read_address, elf.byte_order, elf.address_bytes)
    return None


def _has_folding_linker(elf: Elf, file: IO[bytes]) -> bool:
    """gold, lld and mold, which support identical code folding, each leave their name in the file."""
    offset, size, _ = elf.sections.get(".comment", (0, 0, 0))
    with suppress(ValueError):
        comment = read_file_range(file, offset, min(size, _MAX_COMMENT_BYTES))
        return ".note.gnu.gold-version" in elf.sections or b"LLD " in comment or b"mold " in comment
    return False


def _read_symbols(
    elf: Elf, file: IO[bytes], sections: list[SectionHeader], program_headers: list[ProgramHeader]
) -> tuple[SymbolTable, SymbolTable, Callable[[bytes], SymbolTable]]:
    """Return the functions, the IFUNC resolvers among them, and a builder of the variables from the string table."""
    if (contents := _read_symbol_sections(elf, file, sections, program_headers)) is None:
        return NO_SYMBOLS, NO_SYMBOLS, lambda _: NO_SYMBOLS
    strings = contents.strings if contents.strings.endswith(b"\0") else contents.strings + b"\0"
    section_types = {section.type for section in sections}
    layout = np.dtype(_SYMBOL_LAYOUTS[8 * elf.address_bytes]).newbyteorder(
        "<" if elf.byte_order == "<" else ">"
    )
    symbols = np.frombuffer(contents.symbols, layout, len(contents.symbols) // layout.itemsize)
    versions = np.frombuffer(
        contents.versions.ljust(2 * len(symbols), b"\0"), f"{elf.byte_order}u2", len(symbols)
    )
    is_obsolete = versions >= _VERSYM_HIDDEN

    code_ends = np.zeros(elf_headers.MAX_SECTIONS, np.uint64)
    code_ends[: len(sections)] = [
        header.address + header.size if header.flags & _SHF_EXECINSTR else 0 for header in sections
    ]
    if not section_types & {
        elf_headers.SHT_SYMTAB,
        elf_headers.SHT_DYNSYM,
    }:  # the symbols' section indices mean nothing
        code_ends[1:_SHN_LORESERVE] = max((load.address + load.size for load in elf.code_segments), default=0)
    name_offsets: Column = np.minimum(symbols["name"], len(strings) - 1)
    first_characters: Column = np.frombuffer(strings, np.uint8).take(name_offsets)
    symbol_types = symbols["info"] & 0xF
    # Exclude Arm mapping symbols, such as $x.
    is_label = (symbol_types == _STT_NOTYPE) & (first_characters != ord("$"))
    is_function = (symbol_types == _STT_FUNC) | (symbol_types == _STT_GNU_IFUNC) | is_label
    is_function &= symbols["value"] < code_ends[symbols["section"]]
    is_function &= first_characters != 0
    if (
        elf_headers.SHT_SYMTAB not in section_types
    ):  # .dynsym alone does not show where a symbol of size 0 ends
        is_function &= symbols["size"] > 0
    functions = symbols.compress(is_function)  # indexing a structured array is several times slower
    if elf.machine == "EM_ARM":
        functions["value"] -= functions["value"] & 1  # the Thumb bit
    is_object = (symbol_types == _STT_OBJECT) & (first_characters != 0)
    is_object &= (symbols["size"] > 0) & (symbols["section"] > 0)
    objects, is_obsolete_object = symbols.compress(is_object), is_obsolete[is_object]
    is_resolver, is_obsolete_function = functions["info"] & 0xF == _STT_GNU_IFUNC, is_obsolete[is_function]
    resolvers = _build_symbol_table(
        functions[is_resolver], strings, is_obsolete_function[is_resolver], code_ends
    )
    # An STT_FILE symbol precedes the local symbols of its translation unit.
    file_symbols = np.flatnonzero(symbol_types == _STT_FILE)
    file_indices = np.searchsorted(file_symbols, np.flatnonzero(is_function)) - 1
    file_indices[functions["info"] >> 4 != STB_LOCAL] = -1
    function_table = _build_symbol_table(functions, strings, is_obsolete_function, code_ends, file_indices)
    return (
        function_table._replace(
            file_name_offsets=symbols["name"][file_symbols].astype(np.intp),
            shared_addresses=_find_shared_addresses(
                functions.compress(~is_obsolete_function), strings, _has_folding_linker(elf, file)
            ),
        ),
        resolvers,
        partial(_build_symbol_table, objects, is_obsolete=is_obsolete_object),
    )


def _find_shared_addresses(functions: Column, strings: bytes, linker_folds: bool) -> SharedAddresses:
    sized = np.flatnonzero(functions["size"])
    sized_values: Column = functions["value"].take(sized)
    order: Indices = sized.take(argsort_integers(sized_values))
    is_repeated = np.diff(functions["value"].take(order)) == 0
    is_shared = np.append(is_repeated, False) | np.append(False, is_repeated)
    shared_indices: Indices = order[is_shared[: len(order)]]
    shared = functions[shared_indices]
    bindings = shared["info"].astype(np.intp) >> 4
    return SharedAddresses(
        shared["value"].astype(np.uint64), shared["name"].astype(np.intp), bindings, strings, linker_folds
    )


def _build_symbol_table(
    symbols: Column,
    strings: bytes,
    is_obsolete: BoolMask,
    section_ends: UInt64Array | None = None,
    file_indices: Indices | None = None,
) -> SymbolTable:
    starts = symbols["value"].astype(np.uint64)
    bindings = symbols["info"] >> 4
    binding_ranks = (symbols["size"] == 0) * 8 + is_obsolete * 4
    binding_ranks += (bindings == STB_WEAK) * 2 + (bindings == STB_LOCAL)
    selected = select_best_aliases(starts, symbols["name"].astype(np.intp), strings, binding_ranks)
    symbols, starts = symbols.take(selected), starts[selected]

    # A symbol that starts inside a function is only a label in it.
    ends = starts + symbols["size"]
    outermost = np.ones(len(starts), bool)
    outermost[1:] = ends[1:] > np.maximum.accumulate(ends)[:-1]
    outermost[1:] |= starts[1:] >= np.maximum.accumulate(ends)[:-1]
    symbols, starts, ends = symbols.compress(outermost), starts[outermost], ends[outermost]
    if section_ends is not None:
        ends = np.where(symbols["size"] > 0, ends, section_ends[symbols["section"]])
    file_indices = None if file_indices is None else file_indices[selected[outermost]]
    table = SymbolTable(starts, ends, symbols["name"].astype(np.intp), strings, file_indices=file_indices)
    return table._replace(unsized_starts=starts[symbols["size"] == 0])
