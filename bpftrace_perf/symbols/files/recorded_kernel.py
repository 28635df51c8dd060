"""Symbols for a recording's kernel, modules and BPF programs. A kallsyms file must match the recorded kernel."""

import os
import re
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

import numpy as np

from bpftrace_perf.abi.sample_fields import ALL_BITS, KERNEL_START
from bpftrace_perf.binary.elf import Elf, Segment
from bpftrace_perf.binary.kallsyms import (
    find_invalid_line,
    find_symbol_address,
    parse_kallsyms,
    strip_trailing_spaces,
)
from bpftrace_perf.binary.symbol_table import SymbolTable, build_symbol_table
from bpftrace_perf.errors import ProfilerError, SymbolLoadError
from bpftrace_perf.kernel import machine
from bpftrace_perf.kernel.procfs import Region
from bpftrace_perf.kernel.root_directories import open_regular
from bpftrace_perf.records import features
from bpftrace_perf.records.perf_data import Recording
from bpftrace_perf.records.sideband import Mmap
from bpftrace_perf.symbols.dso import KERNEL_NAME, Dso
from bpftrace_perf.symbols.files.live_kernel import make_kernel_dso
from bpftrace_perf.symbols.files.recorded_builds import (
    get_buildid_cache_path,
    is_same_build_id,
    matches_local_feature,
)

_X86_TEXT_WITHOUT_KASLR = 0xFFFFFFFF81000000
_MAX_KALLSYMS_BYTES = 128 << 20
_MAX_IMAGE_BYTES = 128 << 20  # a larger mapping may include modules
_REFERENCE_SEARCH_BYTES = 32 << 10  # only per-CPU symbols precede _text and _stext


class RecordedKernel:
    def __init__(self, recording: Recording, kallsyms_path: str | None) -> None:
        self._recording, self._kallsyms_path = recording, kallsyms_path
        self._dsos: dict[tuple[object, ...], Dso] = {}
        self._kernel: Region | None = None
        if kallsyms_path and not len(parse_kallsyms(self._user_kallsyms).starts):
            raise ProfilerError(f"--kallsyms {kallsyms_path} has no addresses: copy /proc/kallsyms as root.")

    def resolve(self, mapping: Mmap) -> tuple[Mmap, Dso]:
        """Return `mapping`, adjusted so that its file offsets equal its addresses, and its DSO."""
        region = mapping.region
        if region.path.startswith("[kernel.kallsyms"):
            self._kernel = region
            # Old versions of perf, and perf without access to kernel addresses, record a start of 0.
            start = region.start or (
                region.offset & -(1 << 28) if 0 < region.offset < KERNEL_START else KERNEL_START
            )
            region = region._replace(start=start, end=region.end if region.end > start else 1 << 64)
            if mapping.build_id:
                self._recording.header.build_ids[KERNEL_NAME] = [mapping.build_id]
            dso = self._get_dso((KERNEL_NAME,), KERNEL_NAME, self._load_kernel_symbols)
        elif region.path.startswith("bpf_"):
            symbol = region.start, min(region.end, ALL_BITS), region.path
            dso = Dso(region.path, lambda: Elf(build_symbol_table([symbol])), is_kernel=True)
        else:
            stem = re.sub(r"\.ko(\.\w+)?$", "", os.path.basename(region.path)).strip("[]")
            name = f"[{stem.replace('-', '_')}]"
            dso = self._get_dso((name, region.start), name, lambda: self._load_module_symbols(name, region))
        return mapping._replace(region=region._replace(offset=region.start)), dso

    @property
    def is_running(self) -> bool:
        """Whether this machine runs the recorded kernel: by build id, or else by release and architecture."""
        if self._build_ids:
            return is_same_build_id(self._build_ids[0], _read_running_build_id())
        texts, system = self._recording.header.texts, os.uname()
        return (texts.get(features.OS_RELEASE), texts.get(features.ARCH)) == (system.release, system.machine)

    def _get_dso(self, identity: tuple[object, ...], name: str, read: Callable[[], Elf]) -> Dso:
        return self._dsos.setdefault(identity, Dso(name, read, is_kernel=True))

    @property
    def _build_ids(self) -> list[str]:
        return self._recording.header.build_ids.get(KERNEL_NAME, [])

    @cached_property
    def _user_kallsyms(self) -> bytes:
        path, hint = self._kallsyms_path or "", "Copy /proc/kallsyms again, as root and unchanged."
        try:
            with open(path, "rb") as file:
                content = file.read(_MAX_KALLSYMS_BYTES + 1)
            if len(content) > _MAX_KALLSYMS_BYTES:
                raise ProfilerError(
                    f"--kallsyms {path} is larger than {_MAX_KALLSYMS_BYTES >> 20} MiB. {hint}"
                )
            content = strip_trailing_spaces(content.decode("utf-8-sig").encode())
        except OSError as error:
            raise ProfilerError(f"cannot read --kallsyms {path}: {error.strerror}.") from None
        except UnicodeError:
            raise ProfilerError(f"--kallsyms {path} is not text in UTF-8. {hint}") from None
        if line_number := find_invalid_line(content):
            raise ProfilerError(f"line {line_number} of --kallsyms {path} is not `ADDRESS TYPE NAME`. {hint}")
        return content

    @cached_property
    def _kallsyms(self) -> tuple[SymbolTable, int] | None:
        """The recorded kernel's symbols, and their KASLR offset from the recorded addresses."""
        kernel, build_ids = self._kernel, self._build_ids
        if kernel is None:
            return None
        reference_symbol = kernel.path.partition("]")[2]
        if self._kallsyms_path:
            text = self._user_kallsyms
        elif copied := _read_kcore_kallsyms(self._recording.directory):
            text = copied
        elif build_ids and os.path.isfile(cached := f"{get_buildid_cache_path(build_ids[0])}/kallsyms"):
            text = os.fsencode(machine.read_text(cached))
        elif build_ids and not is_same_build_id(build_ids[0], _read_running_build_id()):
            return None
        else:
            text = os.fsencode(machine.read_text("/proc/kallsyms"))
            if not build_ids and not self._is_current_boot(kernel, reference_symbol, text):
                return None
        symbols, address = parse_kallsyms(text), find_symbol_address(text, reference_symbol)
        if not len(symbols.starts) or not ((kernel.offset and address) or self._kallsyms_path):
            return None
        return symbols, address - kernel.offset if address and kernel.offset else 0

    def _is_current_boot(self, kernel: Region, reference_symbol: str, kallsyms: bytes) -> bool:
        """Fallback without a build id: the recorded kernel starts and ends exactly where the running one
        does.
        """
        has_release = features.OS_RELEASE in self._recording.header.texts
        return (
            matches_local_feature(self._recording, features.OS_RELEASE, os.uname().release)
            and find_symbol_address(kallsyms, reference_symbol) == kernel.offset
            and (
                b"%016x " % kernel.end in kallsyms
                or (has_release and kernel.offset != _X86_TEXT_WITHOUT_KASLR)
            )
        )

    def _read_running_core_symbols(self) -> tuple[SymbolTable, int] | None:
        """Like _kallsyms, from the cache of live runs, if the recorded mapping is only the running kernel's image."""
        kernel, build_ids = self._kernel, self._build_ids
        if self._kallsyms_path or self._recording.directory or not (kernel and build_ids):
            return None
        is_image = kernel.offset and kernel.start and 0 < kernel.end - kernel.start < _MAX_IMAGE_BYTES
        if not (is_image and is_same_build_id(build_ids[0], _read_running_build_id())):
            return None
        with suppress(OSError), open("/proc/kallsyms", "rb") as file:
            if address := find_symbol_address(
                file.read(_REFERENCE_SEARCH_BYTES), kernel.path.partition("]")[2]
            ):
                symbols = make_kernel_dso().load_mapped_elf().symbols
                return (symbols, address - kernel.offset) if len(symbols.starts) else None
        return None

    def _load_kernel_symbols(self) -> Elf:
        if (kallsyms := self._read_running_core_symbols() or self._kallsyms) is None:
            raise SymbolLoadError(
                "it is not the running kernel; give that machine's /proc/kallsyms with --kallsyms"
            )
        symbols, kaslr_offset = kallsyms
        return Elf(
            symbols, (Segment(0, ALL_BITS, kaslr_offset & ALL_BITS),), build_id="".join(self._build_ids[:1])
        )

    def _load_module_symbols(self, name: str, region: Region) -> Elf:
        """Each module is relocated independently on every boot, so kallsyms must be from the recorded boot."""
        symbols, kaslr_offset = self._kallsyms or (None, 0)
        if symbols is not None and not kaslr_offset:
            inside = np.flatnonzero(
                (symbols.starts >= region.start) & (symbols.starts < min(region.end, ALL_BITS))
            )
            if len(inside) and symbols.get_name(int(inside[0])).endswith(f"\t{name}"):
                return Elf(symbols)
        raise SymbolLoadError("modules need the /proc/kallsyms of the recorded boot; give it with --kallsyms")


def _read_kcore_kallsyms(directory: str | None) -> bytes:
    """Return the kallsyms that `perf record --kcore` stored in `directory`, or b""."""
    with suppress(OSError):
        if directory:
            with open_regular(f"{directory}/kcore_dir/kallsyms") as file:
                return file.read(_MAX_KALLSYMS_BYTES)
    return b""


def _read_running_build_id() -> str:
    try:
        with open("/sys/kernel/notes", "rb") as file:
            notes = file.read()
    except OSError:
        return ""
    header = struct.pack("=III4s", 4, 20, 3, b"GNU")  # NT_GNU_BUILD_ID, 20 bytes
    return notes.partition(header)[2][:20].hex()
