"""Finds stripped symbols and DWARF, in a separate debug file or in the file's MiniDebugInfo."""

import io
import os
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import IO, NamedTuple

from bpftrace_perf.binary.elf import Elf, FileOpener, InvalidElfError, read_elf, read_file_range
from bpftrace_perf.binary.go.pclntab import read_go_symbols
from bpftrace_perf.binary.symbol_table import merge_symbol_tables
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.errors import SymbolLoadError
from bpftrace_perf.kernel.root_directories import open_regular
from bpftrace_perf.symbols.files import debuginfod
from bpftrace_perf.util.resource_errors import to_profiler_error

DEBUG_DIRECTORY = "/usr/lib/debug"
MAX_MINI_DEBUG_INFO_BYTES = 64 << 20  # decompressed
_MAX_CHECKSUM_BYTES = 2 << 30
_MAX_DEBUGLINK_BYTES, _MAX_DEBUGALTLINK_BYTES = 512, 8192
_SYMBOL_SECTIONS, _DWARF_SECTIONS = (".symtab",), (".debug_info", ".zdebug_info")

OpenPath = Callable[[str], IO[bytes]]  # may raise OSError


class DebugSearchPaths(NamedTuple):
    """Where to search for the debug file of a mapped file."""

    open: OpenPath  # opens a path in the process's root directory
    paths: Sequence[str]  # the candidate paths of the mapped file in that root
    extra_paths: Sequence[str] = ()  # candidate debug files in the profiler's root


class _DebugLink(NamedTuple):
    """.gnu_debuglink or .gnu_debugaltlink."""

    name: str
    checksum: int | None


def attach_debug_files(elf: Elf, search_paths: DebugSearchPaths) -> Elf:
    finder = _DebugFileFinder(elf._replace(symbols=Elf().symbols), search_paths)
    open_known_debug = elf.open_debug
    elf = elf._replace(
        open_debug=cache(lambda: open_known_debug() or finder.find(_DWARF_SECTIONS)),
        open_supplement=cache(finder.find_supplement),
        find_split_files=finder.find_split_files,
        find_debug_package=cache(finder.find_debug_package),
        warnings=finder.warnings,
    )
    if ".symtab" in elf.sections or (elf.code_segments and not elf.reopen):  # the latter is a debug file
        return elf
    if opener := finder.find(_SYMBOL_SECTIONS):
        with suppress(SymbolLoadError, InvalidElfError), opener() as file:
            debug = read_elf(file)
            return elf._replace(
                symbols=merge_symbol_tables(debug.symbols, elf.symbols), variables=debug.variables
            )
    elf = elf._replace(symbols=merge_symbol_tables(elf.symbols, read_go_symbols(elf)))
    try:
        # MiniDebugInfo holds only the functions that .dynsym lacks.
        if content := _decompress_xz(_read_section(elf, ".gnu_debugdata", MAX_MINI_DEBUG_INFO_BYTES)):
            return elf._replace(
                symbols=merge_symbol_tables(elf.symbols, read_elf(io.BytesIO(content)).symbols)
            )
    except SymbolLoadError, InvalidElfError:
        pass
    except ModuleNotFoundError as error:  # lzma is optional in CPython
        finder.warnings.append(Diagnostic("debugdata_unreadable", reason=str(to_profiler_error(error))))
    return elf


def read_debug_file(build_id: str, search_paths: DebugSearchPaths) -> Elf | None:
    """Return the debug file of a program that is itself missing."""
    if opener := _DebugFileFinder(Elf(build_id=build_id), search_paths).find(_SYMBOL_SECTIONS):
        with suppress(SymbolLoadError, InvalidElfError), opener() as file:
            return read_elf(file)._replace(reopen=opener)
    return None


def _read_section(elf: Elf, name: str, max_bytes: int) -> bytes:
    section = elf.sections.get(name)
    if section and elf.reopen and section.size <= max_bytes:
        with suppress(SymbolLoadError, OSError, ValueError), elf.reopen() as file:
            return read_file_range(file, section.offset, section.size)
    return b""


def _decompress_xz(compressed: bytes) -> bytes:
    if compressed:
        import lzma

        with suppress(lzma.LZMAError):
            decompressor = lzma.LZMADecompressor(lzma.FORMAT_XZ, memlimit=2 * MAX_MINI_DEBUG_INFO_BYTES)
            content = decompressor.decompress(compressed, MAX_MINI_DEBUG_INFO_BYTES)
            return content if decompressor.eof else b""
    return b""


class _DebugFileFinder:
    """Searches for debug files in the same order as gdb."""

    def __init__(self, elf: Elf, search_paths: DebugSearchPaths) -> None:
        self._elf, self._search_paths = elf, search_paths
        self.warnings: list[Diagnostic] = []

    def find(self, sections: tuple[str, ...]) -> FileOpener | None:
        """Return an opener for a debug file that has one of `sections`."""
        return self._find(sections, self._elf.build_id, self._read_debuglink())

    def find_supplement(self, open_dwarf: FileOpener) -> FileOpener | None:
        """Return an opener for the dwz supplement, or None if none is linked. Raises SymbolLoadError if it is
        missing.
        """
        with open_dwarf() as file:
            headers = _read_headers(file)._replace(reopen=open_dwarf)
        path, _, build_id = _read_section(headers, ".gnu_debugaltlink", _MAX_DEBUGALTLINK_BYTES).partition(
            b"\0"
        )
        if not path:
            return None
        link = _DebugLink(os.path.normpath(os.fsdecode(path)), None)
        if opener := self._find((*_DWARF_SECTIONS, ".debug_str"), build_id[:64].hex(), link):
            return opener
        raise SymbolLoadError(
            f"its DWARF needs the dwz supplement {os.path.basename(link.name)!r}; "
            "install its debug package, or put that file beside the program"
        )

    def find_debug_package(self) -> str:
        from bpftrace_perf.symbols.files.debug_packages import find_install_command  # rarely needed

        return find_install_command(self._search_paths.open, self._search_paths.paths)

    def find_split_files(self, dwo_path: str) -> Iterator[FileOpener]:
        """Yield the candidates for a split unit. The DWARF reader checks the unit's id."""
        open_in_root, paths, extra_paths = self._search_paths
        name = os.path.basename(dwo_path)
        candidates: list[tuple[OpenPath, str]] = [
            *((open_in_root, f"{prefix}{path}.dwp") for path in paths for prefix in ("", DEBUG_DIRECTORY)),
            *(
                (open_regular, f"{path.removesuffix('.debug').removesuffix('.dwp')}.dwp")
                for path in extra_paths
            ),
            (open_in_root, dwo_path),
            *((open_in_root, f"{os.path.dirname(path)}/{name}") for path in paths),
            *((open_regular, os.path.join(os.path.dirname(path), name)) for path in extra_paths),
        ]
        for open_path, path in dict.fromkeys(candidates):
            with suppress(OSError), open_path(path) as file:
                if ".debug_info.dwo" in _read_headers(file).sections:
                    yield partial(_reopen_file, open_path, path, _get_file_id(file))

    def _find(self, sections: tuple[str, ...], build_id: str, link: _DebugLink | None) -> FileOpener | None:
        for open_path, path, checksum in self._iterate_candidates(build_id, link):
            with suppress(OSError), open_path(path) as file:
                candidate = _read_headers(file)
                if candidate.sections.keys() & sections and _matches_build(
                    candidate, file, build_id, checksum
                ):
                    return partial(_reopen_file, open_path, path, _get_file_id(file))
        return None

    def _iterate_candidates(
        self, build_id: str, link: _DebugLink | None
    ) -> Iterator[tuple[OpenPath, str, int | None]]:
        open_in_root, paths, extra_paths = self._search_paths
        if build_id:
            yield from ((open_regular, path, None) for path in extra_paths)
            # A container controls only hex digits of this path, so it is the only one also tried in the
            # host's root.
            for open_path in (open_in_root, open_regular):
                yield open_path, f"{DEBUG_DIRECTORY}/.build-id/{build_id[:2]}/{build_id[2:]}.debug", None
        if link:
            if link.name.startswith(f"{DEBUG_DIRECTORY}/"):
                yield open_in_root, link.name, link.checksum
            for directory in map(os.path.dirname, paths):
                for search_directory in (directory, f"{directory}/.debug", f"{DEBUG_DIRECTORY}{directory}"):
                    yield open_in_root, f"{search_directory}/{os.path.basename(link.name)}", link.checksum
        try:
            if build_id and (
                path := debuginfod.fetch_debug_file(build_id, lambda f: _read_headers(f).build_id == build_id)
            ):
                yield open_regular, path, None
        except debuginfod.DebuginfodError as error:
            self.warnings[:] = [Diagnostic("debug_files_not_fetched", reason=str(error))]

    def _read_debuglink(self) -> _DebugLink | None:
        content = _read_section(self._elf, ".gnu_debuglink", _MAX_DEBUGLINK_BYTES)
        name = content.partition(b"\0")[0]
        checksum = content[len(name) + 4 & ~3 :][:4]
        if not name or b"/" in name or len(checksum) < 4:
            return None
        return _DebugLink(os.fsdecode(name), *struct.unpack(f"{self._elf.byte_order}I", checksum))


def _matches_build(candidate: Elf, file: IO[bytes], build_id: str, checksum: int | None) -> bool:
    if build_id and candidate.build_id:
        return candidate.build_id == build_id
    size = file.seek(0, io.SEEK_END)
    if checksum is None or size > _MAX_CHECKSUM_BYTES:
        return False
    file.seek(0)
    actual = 0
    for _ in range(0, size, 1 << 20):
        actual = zlib.crc32(file.read(1 << 20), actual)
    return actual == checksum


def _read_headers(file: IO[bytes]) -> Elf:
    try:
        return read_elf(file, with_symbols=False)
    except InvalidElfError:
        return Elf()


def _get_file_id(file: IO[bytes]) -> tuple[int, int]:
    """Return (inode, size). The mtime is excluded because the debuginfod cache updates it."""
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size


@contextmanager
def _reopen_file(open_path: OpenPath, path: str, file_id: tuple[int, int]) -> Iterator[IO[bytes]]:
    try:
        with open_path(path) as file:
            if _get_file_id(file) != file_id:
                raise SymbolLoadError("its debug file changed on disk")
            yield file
    except OSError as error:
        raise SymbolLoadError(f"its debug file: {error.strerror}") from None
