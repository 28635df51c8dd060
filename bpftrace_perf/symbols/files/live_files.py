"""Opens the files behind the mappings of running processes.

A path can be replaced at any time, and a file can be overwritten in place. A file is therefore identified by
its inode, size and mtime, and is pinned when first seen: a small file by a copy, any other by a descriptor.
Pins expire, after which a file is reopened only if its identity is unchanged.
"""

import io
import os
import resource
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import IO, TYPE_CHECKING, NamedTuple

from bpftrace_perf.binary.cpython import read_interpreter
from bpftrace_perf.binary.elf import Elf, InvalidElfError, read_elf
from bpftrace_perf.errors import SymbolLoadError
from bpftrace_perf.kernel import machine, procfs
from bpftrace_perf.kernel.descriptors import create_memfd
from bpftrace_perf.kernel.root_directories import open_regular
from bpftrace_perf.records.sideband import KERNEL_PID, Mmap
from bpftrace_perf.symbols.dso import VDSO_NAME, Dso, make_unreadable_dso
from bpftrace_perf.symbols.dynamic_code import DynamicCodeDso, JitDumpDso, is_jit_dump
from bpftrace_perf.symbols.files.debug_files import DebugSearchPaths, OpenPath, attach_debug_files
from bpftrace_perf.symbols.files.executed_files import ExecutedFiles, may_be_temporary
from bpftrace_perf.symbols.files.live_kernel import make_ksymbol_dso
from bpftrace_perf.symbols.files.mapped_files import check_copy_up, open_mapped, to_mmap_device
from bpftrace_perf.symbols.files.perf_maps import LivePerfMaps, is_anonymous, may_hold_jit_code
from bpftrace_perf.symbols.files.process_roots import (
    RootDirectoryCache,
    RootId,
    get_paths_in_root,
)
from bpftrace_perf.symbols.files.vdso import read_own_vdso

if TYPE_CHECKING:
    from bpftrace_perf.symbols.files.archives import ArchiveMember

_MAX_COPY_BYTES = 8 << 20
_COPY_BUFFER_BYTES = 32 << 20
_MAX_PINNED_FDS = 1024
_ZIP_MAGIC = b"PK\x03\x04"
_PIN_DURATION_S = 30  # a descriptor keeps a deleted file on disk
_FILE_CHANGED_MESSAGE = "the file changed on disk before it could be read"


class _FileId(NamedTuple):
    device: int
    inode: int
    size: int
    mtime_ns: int


def _get_file_id(file: int | str) -> _FileId:
    status = os.stat(file)
    return _FileId(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)


class _FileCopyBuffer:
    """Copies of the most recent small files, in a ring buffer in a memfd, outside the profiler's address
    space.
    """

    def __init__(self) -> None:
        self.fd = create_memfd()
        self._written = 0

    def add(self, fd: int, file_id: _FileId) -> int | None:
        """Copy `fd`, and return the copy's offset counted from the first byte ever written, or None on
        failure.
        """
        if self._written % _COPY_BUFFER_BYTES + file_id.size > _COPY_BUFFER_BYTES:
            self._written += -self._written % _COPY_BUFFER_BYTES
        start, self._written = self._written, self._written + file_id.size
        with suppress(OSError):
            os.lseek(self.fd, start % _COPY_BUFFER_BYTES, os.SEEK_SET)
            if os.sendfile(self.fd, fd, 0, file_id.size) == file_id.size and _get_file_id(fd) == file_id:
                return start
        return None

    def read(self, start: int | None, size: int) -> bytes | None:
        if start is None:
            return None
        content = os.pread(self.fd, size, start % _COPY_BUFFER_BYTES)
        return content if self._written <= start + _COPY_BUFFER_BYTES else None


class LiveFiles:
    """The reader thread resolves mappings to DSOs, and the main thread loads them."""

    def __init__(self) -> None:
        self._dsos: dict[_FileId, Dso] = {}
        self._last_mapped: dict[_FileId, Mmap] = {}
        self._batch_file_ids: dict[tuple[str, int, int], _FileId] = {}
        self._fileless_dsos: dict[tuple[str, str], Dso] = {}
        self.on_new_file: Callable[[Dso], None] = lambda dso: None
        self._archive_members: dict[_FileId, list[ArchiveMember]] = {}
        self._member_dsos: dict[tuple[_FileId, ArchiveMember], Dso] = {}
        self._jit_dumps: dict[tuple[int, int, int], JitDumpDso] = {}  # by pid, device and inode
        self.on_jit_dumps_changed: Callable[[set[int]], None] = lambda pids: None
        self._roots = RootDirectoryCache()
        add_debug_info = partial(attach_debug_files, search_paths=DebugSearchPaths(open_regular, []))
        self.vdso = Dso(VDSO_NAME, read_own_vdso, add_debug_info=add_debug_info)
        self._perf_maps = LivePerfMaps()
        self._batch_pids: set[int] = set()
        self._copies = _FileCopyBuffer()
        self._pinned_fds: dict[_FileId, int] = {}
        self._pin_times: deque[tuple[float, _FileId]] = deque()
        descriptor_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._max_pinned_fds = min(_MAX_PINNED_FDS, descriptor_limit // 4)
        self._executed_files = ExecutedFiles(min(_MAX_PINNED_FDS, descriptor_limit // 8))
        self.command_pid: int | None = None  # its own files start no watch, which would delay the exit
        self._lock = threading.Lock()

    def close(self) -> None:
        for descriptor in [*self._pinned_fds.values(), self._copies.fd]:
            os.close(descriptor)
        with self._lock:
            self._executed_files.close()
        self._perf_maps.close()
        for dso in self._jit_dumps.values():
            dso.release()
        self._roots = RootDirectoryCache()

    def resolve_mapping(self, mapping: Mmap) -> Dso:
        """A mapping synthesized from /proc has time 0."""
        region = mapping.region
        if region.path == VDSO_NAME and region.start >> 32:  # a 32-bit process has a different vDSO
            return self.vdso
        if mapping.pid == KERNEL_PID:
            return self._fileless_dsos.setdefault(
                (region.path, str(region.end - region.start)), make_ksymbol_dso(region)
            )
        if is_anonymous(region.path) or (may_hold_jit_code(region) and not self._is_elf_or_zip(mapping)):
            if mapping.pid not in self._batch_pids:
                self._batch_pids.add(mapping.pid)
                self._perf_maps.register_process(mapping.pid, mapping.time)
            return self._fileless_dsos.setdefault(
                (region.path, ""), DynamicCodeDso(region.path, self._perf_maps)
            )
        if not region.inode or not region.path.startswith("/"):
            return self._fileless_dsos.setdefault((region.path, ""), Dso(region.path))
        try:
            with self._lock:
                return (
                    self._resolve_jit_dump(mapping)
                    if is_jit_dump(region.path)
                    else self._resolve_file(mapping)
                )
        except (OSError, SymbolLoadError) as error:
            error_message = str(error.strerror if isinstance(error, OSError) else error)
            return self._fileless_dsos.setdefault(
                (region.path, error_message), make_unreadable_dso(region.path, error_message)
            )

    def _open_mapped(self, mapping: Mmap) -> io.BufferedReader:
        try:
            return open_mapped(mapping, self._roots, self._executed_files.open)
        except SymbolLoadError:
            if mapping.time:
                container_roots = (root for _, root in self._roots.list_newest_first())
                self._executed_files.watch_mount_of_missing(mapping.region, container_roots)
            raise

    def _is_elf_or_zip(self, mapping: Mmap) -> bool:
        with suppress(OSError, SymbolLoadError), self._lock, self._open_mapped(mapping) as file:
            return file.read(4) in (b"\x7fELF", _ZIP_MAGIC)
        return False

    def get_jit_dump_pids(self) -> set[int]:
        return {pid for pid, _, _ in list(self._jit_dumps)}

    def _resolve_jit_dump(self, mapping: Mmap) -> Dso:
        from bpftrace_perf.symbols.files.jit_dumps import open_live_dump  # rarely needed

        key = mapping.pid, mapping.region.device, mapping.region.inode
        if key not in self._jit_dumps:
            self._jit_dumps[key] = open_live_dump(mapping.region.path, self._open_mapped(mapping))
            self.on_jit_dumps_changed(self.get_jit_dump_pids())
        return self._jit_dumps[key]

    def _evict_jit_dumps(self) -> None:
        """A process that exits without samples is never symbolized, so its file is closed here."""
        for key, dso in list(self._jit_dumps.items()):
            if not dso.is_in_use and not procfs.list_threads(key[0]):
                dso.expiry_time = dso.expiry_time or time.monotonic() + _PIN_DURATION_S
                if dso.expiry_time < time.monotonic():
                    dso.release()
            if dso.is_released:
                del self._jit_dumps[key]
                self.on_jit_dumps_changed(self.get_jit_dump_pids())

    def resolve_path(self, path: str) -> Dso:
        """Return the DSO for `path`, which no process has mapped yet."""
        status = os.stat(path)
        device = to_mmap_device(status.st_dev)
        return self.resolve_mapping(Mmap(0, 0, procfs.Region(0, 0, 0, device, status.st_ino, path)))

    @property
    def holds_executed_files(self) -> bool:
        """Whether any program that is executed on some mount stays open until evict_expired() releases it."""
        return self._executed_files.is_watching

    def evict_expired(self) -> None:
        """Release expired pins. Call this before each batch of mappings."""
        with self._lock:
            self._batch_file_ids.clear()
            self._batch_pids.clear()
            self._roots.evict_before(time.monotonic() - _PIN_DURATION_S)
            self._close_expired_fds()
            self._evict_jit_dumps()
            self._executed_files.evict_expired()

    def _close_expired_fds(self) -> None:
        expiry_time = time.monotonic() - _PIN_DURATION_S
        while self._pin_times and (
            len(self._pinned_fds) > self._max_pinned_fds or self._pin_times[0][0] < expiry_time
        ):
            if (fd := self._pinned_fds.pop(self._pin_times.popleft()[1], None)) is not None:
                os.close(fd)

    def _resolve_file(self, mapping: Mmap) -> Dso:
        # Every new process maps the same libraries, so one stat() per file serves the whole batch.
        key = mapping.region.path, mapping.region.device, mapping.region.inode
        file_id = self._batch_file_ids.get(key)
        if file_id is None and (file_id := self._find_cached_file_id(mapping)):
            self._batch_file_ids[key] = file_id
        if file_id is None:
            with self._open_mapped(mapping) as file:
                file_id = _get_file_id(file.fileno())
                is_copied_up = not mapping.time and check_copy_up(file.fileno(), mapping)
                if file_id not in self._dsos:
                    if file.read(4) == _ZIP_MAGIC:
                        from bpftrace_perf.symbols.files.archives import list_mappable_members

                        self._archive_members[file_id] = list_mappable_members(file)
                    self._pin_file(file.fileno(), file_id, mapping)
                self._dsos[file_id].is_copied_up |= is_copied_up
        if mapping.time and machine.to_wall_time_ns(mapping.time) < file_id.mtime_ns <= time.time_ns():
            raise SymbolLoadError(_FILE_CHANGED_MESSAGE)
        self._last_mapped[file_id] = mapping
        for member in self._archive_members.get(file_id, ()):
            if member.contains_offset(mapping.region.offset):
                return self._member_dsos[file_id, member]
        return self._dsos[file_id]

    def _find_cached_file_id(self, mapping: Mmap) -> _FileId | None:
        with suppress(OSError):
            file_id = _get_file_id(mapping.region.path)
            key = to_mmap_device(file_id.device), file_id.inode
            if key == (mapping.region.device, mapping.region.inode) and file_id in self._dsos:
                return file_id
        return None

    def _pin_file(self, fd: int, file_id: _FileId, mapping: Mmap) -> None:
        is_temporary = bool(mapping.time) and may_be_temporary(fd)
        if is_temporary and mapping.pid != self.command_pid:
            self._executed_files.watch_mount(fd)
        # A newly started program may exit and be rebuilt in place before its samples are symbolized.
        copy_offset = (
            self._copies.add(fd, file_id) if mapping.time and file_id.size <= _MAX_COPY_BYTES else None
        )
        if copy_offset is None or is_temporary:  # later copies can overwrite this one before it is read
            self._pinned_fds[file_id] = os.dup(fd)
            self._pin_times.append((time.monotonic(), file_id))
            self._close_expired_fds()
        add_debug_info = partial(attach_debug_files, search_paths=self._make_search_paths(file_id, mapping))
        make_dso = partial(Dso, add_debug_info=add_debug_info, file_id=file_id[1:])
        self._dsos[file_id] = make_dso(mapping.region.path, lambda: self._read_elf(file_id, copy_offset))
        for member in self._archive_members.get(file_id, ()):
            read = partial(member.read_elf, partial(self._open_file, file_id, copy_offset))
            self._member_dsos[file_id, member] = make_dso(member.format_path(mapping.region.path), read)
        if file_id not in self._archive_members:
            self._dsos[file_id].cpython = read_interpreter(
                lambda offset, size: os.pread(fd, size, offset), file_id.size
            )
            self.on_new_file(self._dsos[file_id])

    def _make_search_paths(self, file_id: _FileId, mapping: Mmap) -> DebugSearchPaths:
        path = mapping.region.path.removesuffix(" (deleted)")
        try:
            root = self._roots.add_process_root(mapping.pid)
        except OSError:  # the process has exited, so the file was found in a cached root
            roots: dict[RootId | None, OpenPath] = {None: open_regular}
            roots |= {
                root_id: root_directory.open for root_id, root_directory in self._roots.list_newest_first()
            }
            matching_roots = (
                root_id for root_id, open_path in roots.items() if _is_file_at_path(open_path, path, file_id)
            )
            root = next(matching_roots, RootId(0, 0, 0))
        if root is None:
            return DebugSearchPaths(open_regular, [path])

        def open_in_root(path: str) -> IO[bytes]:
            with self._lock:
                root_directory = self._roots.get(root, self._last_mapped.get(file_id, mapping).pid)
            return root_directory.open(path)

        return DebugSearchPaths(open_in_root, get_paths_in_root(mapping.pid, path))

    def _read_elf(self, file_id: _FileId, copy_offset: int | None) -> Elf:
        reopen = partial(self._open_file, file_id, copy_offset)
        try:
            with reopen() as file:
                return read_elf(file)._replace(reopen=reopen)
        except InvalidElfError:
            raise SymbolLoadError("the file is not well-formed ELF") from None

    @contextmanager
    def _open_file(self, file_id: _FileId, copy_offset: int | None) -> Iterator[IO[bytes]]:
        try:
            with ExitStack() as exit_stack:
                with self._lock:
                    content = self._copies.read(copy_offset, file_id.size)
                    pinned_fd = self._pinned_fds.get(file_id) if content is None else None
                    file = (
                        None
                        if pinned_fd is None
                        else exit_stack.enter_context(open(f"/proc/self/fd/{pinned_fd}", "rb"))
                    )
                if content is not None:
                    yield io.BytesIO(content)
                    return
                if file is None:
                    with self._lock:
                        file = exit_stack.enter_context(self._open_mapped(self._last_mapped[file_id]))
                try:
                    yield file
                finally:
                    if _get_file_id(file.fileno()) != file_id:
                        raise SymbolLoadError(_FILE_CHANGED_MESSAGE)
        except OSError as error:
            raise SymbolLoadError(error.strerror) from None


def _is_file_at_path(open_path: OpenPath, path: str, file_id: _FileId) -> bool:
    with suppress(OSError), open_path(path) as file:
        return _get_file_id(file.fileno()) == file_id
    return False
