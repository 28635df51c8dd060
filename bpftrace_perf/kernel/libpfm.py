"""Bindings for the optional libpfm4, which encodes the vendor's event names for the host CPU."""

import ctypes
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any

from bpftrace_perf.abi.perf_event import Attr, Flag

_USER_AND_KERNEL = 0x9  # PFM_PLM3 | PFM_PLM0
_OS_NONE, _OS_PERF_EVENT = 0, 1
_CORE_PMU = 1  # PFM_PMU_TYPE_CORE
_UNIT_MASK = 1  # PFM_ATTR_UMASK
_MAX_PMUS = 4096  # above PFM_PMU_MAX, which grows with each release
_Fields = list[tuple[str, Any]]
_NAMED: _Fields = [("name", c_char_p), ("desc", c_char_p)]
_NAMED_AND_CODED: _Fields = [*_NAMED, ("equiv", c_char_p), ("size", c_size_t), ("code", c_uint64)]


def _make_int_fields(names: str) -> _Fields:
    return [(name, c_int) for name in names.split()]


# These are the first ABI version of each struct, which size=0 selects.
class _EncodeArg(ctypes.Structure):  # pfm_perf_encode_arg_t
    _fields_ = (
        ("attr", c_void_p),
        ("fstr", c_void_p),
        ("size", c_size_t),
        *_make_int_fields("idx cpu flags pad"),
    )


class _PmuInfo(ctypes.Structure):  # pfm_pmu_info_t
    _fields_ = (
        *_NAMED,
        ("size", c_size_t),
        *_make_int_fields("pmu type nevents first_event codes general fixed flags"),
    )


class _EventInfo(ctypes.Structure):  # pfm_event_info_t
    _fields_ = (*_NAMED_AND_CODED, *_make_int_fields("pmu dtype idx nattrs reserved flags"))


class _AttrInfo(ctypes.Structure):  # pfm_event_attr_info_t
    _fields_ = (*_NAMED_AND_CODED, *_make_int_fields("type idx ctrl flags"), ("default", c_uint64 * 2))


@cache
def _load_library() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("libpfm.so.4")
    except OSError:
        return None
    return library if library.pfm_initialize() == 0 else None


def encode_event(name: str) -> Attr | None:
    """Return the attr for a `name` such as INST_RETIRED.ANY_P or icl::UOPS_ISSUED:ANY:c=1, or None if unknown."""
    if not name.isascii() or "," in name or not (library := _load_library()):
        return None
    attr_buffer = (c_uint64 * 32)()  # struct perf_event_attr, padded for newer versions
    argument = _EncodeArg(ctypes.addressof(attr_buffer))
    if library.pfm_get_os_event_encoding(name.encode(), _USER_AND_KERNEL, _OS_PERF_EVENT, byref(argument)):
        return None
    flags = attr_buffer[5] & (Flag.EXCLUDE_USER | Flag.EXCLUDE_KERNEL)
    return Attr(
        attr_buffer[0] & 0xFFFFFFFF,
        attr_buffer[1],
        flags=flags,
        config1=attr_buffer[7],
        config2=attr_buffer[8],
    )


def iter_core_events() -> Iterator[tuple[str, str]]:
    """Yield the name and description of each core PMU event."""
    if not (library := _load_library()):
        return
    for pmu_id in range(_MAX_PMUS):
        pmu = _PmuInfo()
        if library.pfm_get_pmu_info(pmu_id, byref(pmu)) == 0 and pmu.flags & 1 and pmu.type == _CORE_PMU:
            index = pmu.first_event
            while index >= 0:
                yield from _expand_unit_masks(library, index)
                index = library.pfm_get_event_next(index)


def _expand_unit_masks(library: ctypes.CDLL, index: int) -> list[tuple[str, str]]:
    event, names = _EventInfo(), []
    if library.pfm_get_event_info(index, _OS_NONE, byref(event)):
        return []
    for attr_index in range(event.nattrs):
        mask = _AttrInfo()
        if (
            not library.pfm_get_event_attr_info(index, attr_index, _OS_NONE, byref(mask))
            and mask.type == _UNIT_MASK
        ):
            names.append((event.name + b"." + mask.name, mask.desc))
    return [
        (name.decode(), (description or b"").decode(errors="replace"))
        for name, description in names or [(event.name, event.desc)]
    ]
