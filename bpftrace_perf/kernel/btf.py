"""The running kernel's struct layouts, read through libbpf."""

import ctypes
import errno
import marshal
import os
from collections.abc import Callable
from functools import cache
from typing import Any

from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.kernel.boot_cache import BootCacheEntry
from bpftrace_perf.util.resource_errors import to_profiler_error

_STRUCT, _UNION, _FUNCTION = 4, 5, 12
_VMLINUX = "/sys/kernel/btf/vmlinux"


class Btf:
    """Caches the results of queries until the next boot, because parsing the BTF takes 25 ms."""

    def __init__(self) -> None:
        if not os.path.exists(_VMLINUX):
            raise ProfilerError(f"this kernel has no BTF ({_VMLINUX}); it needs CONFIG_DEBUG_INFO_BTF.")
        self._entry = BootCacheEntry("btf")
        content = self._entry.read()
        self._results: dict[tuple[str, ...], Any] = marshal.loads(content) if content else {}
        self._parsed: _ParsedBtf | None = None

    def close(self) -> None:
        if self._parsed:
            self._parsed.close()
            self._entry.write(marshal.dumps(self._results))

    def get_member_offset(self, struct: str, path: str) -> int | None:
        """The byte offset of a member such as "context.tlb_gen", or None if this kernel lacks it."""
        offset: int | None = self._run_query(_ParsedBtf.get_member_offset, struct, path)
        return offset

    def get_struct_size(self, struct: str) -> int:
        return int(self._run_query(_ParsedBtf.get_struct_size, struct))

    def find_function_id(self, name: str) -> int:
        return int(self._run_query(_ParsedBtf.find_function_id, name))

    def _run_query(self, method: Callable[..., int | None], *arguments: str) -> Any:
        key = method.__name__, *arguments
        if key not in self._results:
            self._parsed = self._parsed or _ParsedBtf()
            self._results[key] = method(self._parsed, *arguments)
        return self._results[key]


class _ParsedBtf:
    def __init__(self) -> None:
        try:
            self._libbpf = libbpf = ctypes.CDLL("libbpf.so.1", use_errno=True)
        except OSError as error:
            if "No such file" not in str(error):
                raise ProfilerError(f"libbpf cannot be loaded: {to_profiler_error(error)}") from None
            raise ProfilerError("libbpf is not installed; on Debian: apt install python3-bpfcc") from None
        libbpf.btf__parse_raw.restype = ctypes.c_void_p
        libbpf.btf__type_by_id.restype = ctypes.POINTER(ctypes.c_uint32)
        libbpf.btf__name_by_offset.restype = ctypes.c_char_p
        self._btf = ctypes.c_void_p(libbpf.btf__parse_raw(_VMLINUX.encode()))
        if not self._btf:
            if (error_number := ctypes.get_errno()) in (errno.ENOMEM, errno.EMFILE):
                raise OSError(error_number, os.strerror(error_number))
            raise ProfilerError(f"libbpf cannot parse {_VMLINUX}; try a newer libbpf.")
        self._members = cache(self._read_members)
        self._struct = cache(self._find_struct)

    def close(self) -> None:
        self._libbpf.btf__free(self._btf)

    def get_member_offset(self, struct: str, path: str) -> int | None:
        type_id, offset = self._struct(struct), 0
        for name in path.split("."):
            if type_id < 0 or name not in self._members(type_id):
                return None
            type_id, member_offset = self._members(type_id)[name]
            offset += member_offset
        return offset

    def get_struct_size(self, struct: str) -> int:
        return int(self._libbpf.btf__resolve_size(self._btf, self._struct(struct)))

    def find_function_id(self, name: str) -> int:
        return int(self._libbpf.btf__find_by_name_kind(self._btf, name.encode(), _FUNCTION))

    def _find_struct(self, name: str) -> int:
        return int(self._libbpf.btf__find_by_name_kind(self._btf, name.encode(), _STRUCT))

    def _read_members(self, type_id: int) -> dict[str, tuple[int, int]]:
        """Map member names to (type id, byte offset). Anonymous structs and unions are flattened."""
        # struct btf_type is three u32 values, and so is each struct btf_member that follows it.
        type_data = self._libbpf.btf__type_by_id(
            self._btf, self._libbpf.btf__resolve_type(self._btf, type_id)
        )
        members: dict[str, tuple[int, int]] = {}
        if type_data[1] >> 24 & 0x1F not in (_STRUCT, _UNION):
            return members
        for index in range(3, 3 + 3 * (type_data[1] & 0xFFFF), 3):
            name_offset, member_type, bit_offset = type_data[index : index + 3]
            offset = (bit_offset & 0xFFFFFF) // 8
            if name_offset:
                members[self._libbpf.btf__name_by_offset(self._btf, name_offset).decode()] = (
                    member_type,
                    offset,
                )
            else:
                members |= {
                    name: (nested_type, offset + nested_offset)
                    for name, (nested_type, nested_offset) in self._members(member_type).items()
                }
        return members
