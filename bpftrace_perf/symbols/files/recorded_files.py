"""Finds the files behind a recording's mappings. A file is used only if it is known to be the recorded build."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import IO, NamedTuple

from bpftrace_perf.binary.elf import Elf, InvalidElfError, read_elf
from bpftrace_perf.errors import ProfilerError, SymbolLoadError
from bpftrace_perf.kernel import procfs
from bpftrace_perf.kernel.procfs import Region
from bpftrace_perf.kernel.root_directories import RootDirectory, open_regular
from bpftrace_perf.records import features
from bpftrace_perf.records.perf_data import Recording
from bpftrace_perf.records.sideband import KERNEL_PID, Mmap
from bpftrace_perf.symbols.dso import VDSO_NAME, Dso, make_unreadable_dso
from bpftrace_perf.symbols.dynamic_code import DynamicCodeDso, is_jit_dump
from bpftrace_perf.symbols.files.debug_files import (
    DebugSearchPaths,
    OpenPath,
    attach_debug_files,
    read_debug_file,
)
from bpftrace_perf.symbols.files.debug_only import align_debug_file
from bpftrace_perf.symbols.files.perf_maps import RecordedPerfMaps, is_anonymous, may_hold_jit_code
from bpftrace_perf.symbols.files.process_roots import get_foreign_root_id, open_process_root
from bpftrace_perf.symbols.files.recorded_builds import (
    get_buildid_cache_path,
    is_same_build_id,
    matches_local_feature,
)
from bpftrace_perf.symbols.files.recorded_kernel import RecordedKernel
from bpftrace_perf.symbols.files.vdso import read_own_vdso

_ARCHIVE_SUFFIXES = (".apk", ".apex", ".aar", ".jar", ".zip", ".whl", ".par", ".pyz")
_MISSING_COPY_MESSAGE = "not found here; put a copy beside the recording, or under --symfs"


class SymbolSources(NamedTuple):
    """The values of --symfs, --kallsyms and --binary."""

    symfs: str | None = None
    kallsyms: str | None = None
    binaries: tuple[str, ...] = ()


def _open_file(open_path: OpenPath, path: str) -> IO[bytes]:
    try:
        return open_path(path)
    except OSError:
        raise SymbolLoadError("the file cannot be opened") from None


def _read_file(path: str, open_path: OpenPath = open_regular) -> Elf | None:
    reopen = partial(_open_file, open_path, path)
    with suppress(SymbolLoadError, InvalidElfError), reopen() as file:
        return read_elf(file)._replace(reopen=reopen)
    return None


def _exists(path: str, open_path: OpenPath) -> bool:
    with suppress(OSError), open_path(path):
        return True
    return False


class RecordedFiles:
    def __init__(self, recording: Recording, sources: SymbolSources) -> None:
        self._recording, self._sources = recording, sources
        self._dsos: dict[tuple[object, ...], Dso] = {}
        self._read_cached = cache(_read_file)
        for path in sources.binaries:
            if self._read_cached(path) is None:
                raise ProfilerError(
                    f"--binary {path} is {'not an ELF file' if os.path.isfile(path) else 'not a file'}."
                )
        if sources.symfs and not os.path.isdir(sources.symfs):
            raise ProfilerError(f"--symfs {sources.symfs} is not a directory.")
        self._open_local: OpenPath = partial(_open_in_root, sources.symfs) if sources.symfs else open_regular
        self._kernel = RecordedKernel(recording, sources.kallsyms)

    def resolve(self, mapping: Mmap) -> tuple[Mmap, Dso]:
        if mapping.pid == KERNEL_PID:
            return self._kernel.resolve(mapping)
        path = mapping.region.path
        if is_anonymous(path):
            return mapping, self._dsos.setdefault((path,), DynamicCodeDso(path, self._perf_maps))
        identity: tuple[object, ...] = path, mapping.region.inode, mapping.build_id
        if path.endswith(_ARCHIVE_SUFFIXES):
            identity += (mapping.region.offset,)
        elif path == VDSO_NAME:
            identity += (mapping.region.start >> 32 == 0,)  # a 32-bit process has another
        if identity not in self._dsos:
            self._dsos[identity] = self._create_dso(mapping)
        return mapping, self._dsos[identity]

    def _create_dso(self, mapping: Mmap) -> Dso:
        path = mapping.region.path
        if is_jit_dump(path):
            return self._open_jit_dump(mapping)
        if path.endswith(_ARCHIVE_SUFFIXES):
            return self._open_archive_member(mapping)
        if may_hold_jit_code(mapping.region) and not (
            mapping.build_id or path in self._recording.header.build_ids
        ):
            return DynamicCodeDso(path, self._perf_maps, partial(self._load_optional_elf, mapping))
        return Dso(path, lambda: self._load_elf(mapping))

    def _load_optional_elf(self, mapping: Mmap) -> Elf:
        with suppress(SymbolLoadError):
            return self._load_elf(mapping)
        return Elf()

    def _iterate_copies(self, mapping: Mmap) -> Iterator[tuple[OpenPath, str]]:
        """Yield the existing candidates for a file that has no build id: the user's, then the recorded inode."""
        path = mapping.region.path.removesuffix(" (deleted)")
        name, open_in_process = os.path.basename(path), self._get_opener(mapping.pid)
        candidates: list[tuple[OpenPath, str]] = [(self._open_local, path)] * bool(self._sources.symfs)
        candidates += [(open_copy, name) for open_copy in self._list_sibling_openers()]
        with suppress(OSError), open_in_process(path) as file:
            if os.fstat(file.fileno()).st_ino == mapping.region.inode and self._is_local_host:
                candidates.append((open_in_process, path))
        return (candidate for candidate in candidates if _exists(candidate[1], candidate[0]))

    def _open_jit_dump(self, mapping: Mmap) -> Dso:
        from bpftrace_perf.symbols.files.jit_dumps import open_recorded_dump  # rarely needed

        for open_path, path in self._iterate_copies(mapping):
            with suppress(OSError):
                return open_recorded_dump(
                    mapping.region.path, open_path(path), self._recording.header, mapping.time
                )
        dso = make_unreadable_dso(mapping.region.path, _MISSING_COPY_MESSAGE)
        dso.load_elf()  # reports the error, because no sample is in this mapping
        return dso

    def _open_archive_member(self, mapping: Mmap) -> Dso:
        from bpftrace_perf.symbols.files.archives import list_mappable_members  # rarely needed

        for open_path, path in self._iterate_copies(mapping):
            with suppress(OSError), open_path(path) as file:
                for member in list_mappable_members(file):
                    if member.contains_offset(mapping.region.offset):
                        return Dso(
                            member.format_path(mapping.region.path),
                            partial(member.read_elf, partial(_open_file, open_path, path)),
                            add_debug_info=partial(self._attach_debug_files, mapping),
                        )
        return make_unreadable_dso(mapping.region.path, _MISSING_COPY_MESSAGE)

    def _list_sibling_openers(self) -> list[OpenPath]:
        """/tmp is world-writable, so the files next to a recording in /tmp are not trusted."""
        directory = os.path.dirname(os.path.abspath(self._recording.name))
        is_trusted = os.path.isfile(self._recording.name) and os.path.realpath(directory) != "/tmp"
        return [partial(_open_in_root, directory)] if is_trusted else []

    @cached_property
    def _perf_maps(self) -> RecordedPerfMaps:
        copy_openers: list[OpenPath] = []
        if self._sources.symfs:
            copy_openers.append(lambda name: self._open_local(f"/tmp/{name}"))
        copy_openers += self._list_sibling_openers()
        return RecordedPerfMaps(copy_openers, self._is_current_boot, self._is_running)

    def _load_elf(self, mapping: Mmap) -> Elf:
        region = mapping.region
        header_build_ids = self._recording.header.build_ids.get(region.path, [])
        build_ids = [mapping.build_id] if mapping.build_id else header_build_ids
        if region.path == VDSO_NAME:
            # perf 7.2 records no build id for it, and ours is the 64-bit one.
            is_own = not build_ids and region.start >> 32 and self._kernel.is_running
            elf = read_own_vdso() if is_own else _find_vdso(build_ids, self._sources.binaries)
        elif not region.path.startswith("/"):
            return Elf()
        else:
            try:
                elf = self._find_mapped_file(mapping, build_ids)
            except SymbolLoadError:
                debug = self._find_debug_file(mapping, build_ids)
                if not (aligned := debug and align_debug_file(debug, region)):
                    raise
                elf = aligned
        return self._attach_debug_files(mapping, elf)

    def _make_search_paths(self, mapping: Mmap, build_id: str) -> DebugSearchPaths:
        extra_paths = [*self._sources.binaries, f"{get_buildid_cache_path(build_id)}/debug"]
        paths = [mapping.region.path.removesuffix(" (deleted)")]
        return DebugSearchPaths(self._get_opener(mapping.pid), paths, extra_paths)

    def _attach_debug_files(self, mapping: Mmap, elf: Elf) -> Elf:
        return attach_debug_files(elf, self._make_search_paths(mapping, elf.build_id))

    def _find_debug_file(self, mapping: Mmap, build_ids: list[str]) -> Elf | None:
        name = os.path.basename(mapping.region.path.removesuffix(" (deleted)"))
        for path in self._sources.binaries:
            elf = self._read_cached(path)
            if elf and not _has_code(elf):
                is_match = any(is_same_build_id(recorded, elf.build_id) for recorded in build_ids)
                if is_match if build_ids else os.path.basename(path) in (name, f"{name}.debug"):
                    return elf
        if len(build_ids) != 1:
            return None
        return read_debug_file(build_ids[0], self._make_search_paths(mapping, build_ids[0]))

    def _get_opener(self, pid: int) -> OpenPath:
        """If the recorded process `pid` is still running in a container, open paths in its root."""
        if not self._sources.symfs and self._is_running(pid):
            with suppress(OSError):
                if get_foreign_root_id(pid):
                    return lambda path: open_process_root(pid).open(path)
        return self._open_local

    def _is_running(self, pid: int) -> bool:
        start_time = procfs.get_start_time_ns(pid) if self._is_current_boot else None
        return start_time is not None and start_time <= (self._recording.mtime_ns or start_time)

    @property
    def _is_local_host(self) -> bool:
        return matches_local_feature(self._recording, features.HOSTNAME, os.uname().nodename)

    @cached_property
    def _is_current_boot(self) -> bool:
        boot_time = procfs.get_boot_time_ns()
        return self._is_local_host and (self._recording.mtime_ns or boot_time) >= boot_time

    def _find_mapped_file(self, mapping: Mmap, build_ids: list[str]) -> Elf:
        region, sources = mapping.region, self._sources
        path = region.path.removesuffix(" (deleted)")
        read_local = partial(_read_file, open_path=self._open_local)
        if len(build_ids) == 1:
            cached = get_buildid_cache_path(build_ids[0])
            openers = dict.fromkeys((self._open_local, self._get_opener(mapping.pid)))
            for elf in _filter_code_files(
                map(self._read_cached, sources.binaries),
                map(_read_file, (f"{cached}/elf", cached)),
                (_read_file(path, opener) for opener in openers),
            ):
                if is_same_build_id(build_ids[0], elf.build_id):
                    return elf
            user_paths = [name for name in sources.binaries if _has_code(self._read_cached(name))]
            if _exists(path, self._open_local) or os.path.basename(path) in map(os.path.basename, user_paths):
                raise SymbolLoadError(
                    "the local file is another build; give the recorded one with --binary or --symfs"
                )
        else:  # no unique build id was recorded: trust the user's options, or an unchanged inode
            same_name_paths = [
                name for name in sources.binaries if os.path.basename(name) == os.path.basename(path)
            ]
            is_trusted = sources.symfs or self._is_unchanged(region)
            for elf in _filter_code_files(
                map(self._read_cached, same_name_paths), map(read_local, [path] if is_trusted else [])
            ):
                if not build_ids or any(is_same_build_id(recorded, elf.build_id) for recorded in build_ids):
                    return elf
            if _exists(path, self._open_local):
                raise SymbolLoadError(
                    "no build id was recorded; if the local files are the recorded ones, pass --symfs /"
                )
        raise SymbolLoadError(
            "not found here; give a copy with --binary or --symfs, or unpack `perf archive` in ~/.debug"
        )

    def _is_unchanged(self, region: Region) -> bool:
        if not self._is_local_host or not os.path.isfile(region.path):
            return False
        status = os.stat(region.path)
        return status.st_ino == region.inode and status.st_ctime_ns <= (
            self._recording.mtime_ns or status.st_ctime_ns
        )


def _open_in_root(directory: str, path: str) -> IO[bytes]:
    """`directory` may be a container's root, so absolute symlinks resolve inside it."""
    return RootDirectory(directory).open(path)


def _has_code(elf: Elf | None) -> bool:
    """False for a debug file, whose segments do not give the code's offsets in the mapped file."""
    return elf is not None and (
        ".text" in elf.sections or not elf.sections.keys() & {".symtab", ".debug_info"}
    )


def _filter_code_files(*candidates: Iterable[Elf | None]) -> Iterator[Elf]:
    return (elf for elfs in candidates for elf in elfs if elf is not None and _has_code(elf))


def _find_vdso(build_ids: list[str], user_paths: Sequence[str]) -> Elf:
    candidate_paths = [
        *user_paths,
        *(get_buildid_cache_path(build_id) + name for build_id in build_ids for name in ("/vdso", "")),
    ]
    for elf in _filter_code_files(map(_read_file, candidate_paths), [read_own_vdso()] if build_ids else []):
        if any(is_same_build_id(recorded, elf.build_id) for recorded in build_ids):
            return elf
    return Elf()
