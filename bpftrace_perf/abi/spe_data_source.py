"""Translates an Arm SPE load or store to a perf_mem_data_src word.

The data source packet is implementation defined, so its meaning depends on the core's MIDR. The architected event
bits supply the fields that it does not determine.
"""

from collections.abc import Mapping
from enum import IntFlag
from functools import cache
from typing import NamedTuple

import numpy as np

from bpftrace_perf.util.arrays import BoolMask, UInt64Array


class Event(IntFlag):
    """Bits of the Events packet."""

    L1_ACCESS = 1 << 2
    L1_REFILL = 1 << 3
    TLB_ACCESS = 1 << 4
    TLB_WALK = 1 << 5
    NOT_TAKEN = 1 << 6
    MISPREDICTED = 1 << 7
    LLC_ACCESS = 1 << 8
    LLC_MISS = 1 << 9
    REMOTE_ACCESS = 1 << 10
    L2_ACCESS = 1 << 19
    L2_MISS = 1 << 20
    DATA_MODIFIED = 1 << 21
    RECENTLY_FETCHED = 1 << 22
    DATA_SNOOPED = 1 << 23


class Core(NamedTuple):
    """The CPU properties that determine how its SPE records are decoded."""

    midr: int = 0
    supported_events: int = 0  # caps/event_filter


def _make_level(level_bits: int, level_number: int) -> int:
    return level_bits << 5 | level_number << 33


# Members of union perf_mem_data_src, shifted into position.
_LOAD, _STORE = 2, 4
_HIT, _MISS = 2 << 5, 4 << 5
_L1, _LFB, _L2, _L3 = _make_level(0x8, 1), _make_level(0x10, 12), _make_level(0x20, 2), _make_level(0x40, 3)
_RAM, _IO, _NO_LEVEL = _make_level(0x80, 13), _make_level(0x1000, 10), _make_level(1, 15)
_SNOOP_UNKNOWN, _SNOOP_NONE, _SNOOP_HIT, _HITM = (bit << 19 for bit in (1, 2, 4, 0x10))
_SNOOP_MASK = 0x1F << 19
_TLB_HIT, _TLB_WALK = 0x22 << 26, 0x24 << 26
_REMOTE, _PEER = 1 << 37, 2 << 38
LOCKED = 2 << 24

_L1_HIT, _L2_HIT, _LOCAL_RAM = (level | _HIT | _SNOOP_NONE for level in (_L1, _L2, _RAM))
_PEER_CORE, _PEER_CLUSTER = _L2 | _HIT | _PEER, _L3 | _HIT | _PEER
_SYSTEM_CACHE = _L3 | _HIT | _SNOOP_HIT
_OTHER_SOCKET = _NO_LEVEL | _REMOTE | _PEER
_HISILICON_PEER_CLUSTER = _make_level(0x400, 3) | _HIT | _PEER
_HISILICON_OTHER_SOCKET = _make_level(0x800, 11) | _REMOTE | _PEER

# Each maps a load's data source payload to its level and snoop bits.
_COMMON_ENCODING = {
    0x0: _L1_HIT,
    0x8: _L2_HIT,
    0x9: _PEER_CORE,
    0xA: _PEER_CLUSTER,  # the core's own cluster
    0xB: _SYSTEM_CACHE,
    0xC: _PEER_CLUSTER,
    0xD: _OTHER_SOCKET,
    0xE: _LOCAL_RAM,
}
_AMPERE_ONE_ENCODING = {
    0x0: _PEER_CORE,
    0x3: _SYSTEM_CACHE,
    0x5: _OTHER_SOCKET,
    0x7: _LOCAL_RAM,
    0x8: _L1_HIT,
    0x9: _L2_HIT,
}
_HISILICON_ENCODING = {
    0: _PEER_CORE,
    1: _PEER_CORE | _HITM,
    2: _SYSTEM_CACHE,
    3: _L3 | _HIT | _HITM,
    4: _HISILICON_PEER_CLUSTER,
    5: _HISILICON_PEER_CLUSTER | _HITM,
    6: _HISILICON_OTHER_SOCKET,
    7: _HISILICON_OTHER_SOCKET | _HITM,
    8: _LOCAL_RAM,
    9: _make_level(0x100, 13) | _HIT | _REMOTE,
    13: _IO | _HIT | _SNOOP_NONE,
    16: _L2_HIT,
    17: _L2 | _HIT | _HITM,
    18: _L1_HIT,
}
_NEOVERSE_PARTS = (0xD0C, 0xD49, 0xD40, 0xD4F, 0xD84)  # N1, N2, V1, V2, V3
_CORTEX_A_PARTS = (0xD4B, 0xD4D, 0xD81, 0xD89, 0xD87)  # A78C, A715, A720, A720AE, A725
_CORTEX_X_PARTS = (0xD44, 0xD4C, 0xD4E, 0xD82, 0xD85)  # X1, X1C, X3, X4, X925
# By MIDR implementer and part number.
_ENCODINGS: Mapping[tuple[int, int], Mapping[int, int]] = {
    **{(0x41, part): _COMMON_ENCODING for part in (*_NEOVERSE_PARTS, *_CORTEX_A_PARTS, *_CORTEX_X_PARTS)},
    (0x4E, 0x010): _COMMON_ENCODING,  # NVIDIA Olympus
    (0xC0, 0xAC4): _AMPERE_ONE_ENCODING,
    (0x48, 0xD06): _HISILICON_ENCODING,  # HIP12
}

_CACHES = (
    (_L1, Event.L1_ACCESS, Event.L1_REFILL),
    (_L2, Event.L2_ACCESS, Event.L2_MISS),
    (_L3, Event.LLC_ACCESS, Event.LLC_MISS),
)
_UNKNOWN_SOURCE = 31  # above every code of every encoding
# A table index has event bits 2-10 in bits 0-8, event bits 19-23 in bits 9-13, the source, and the store bit.
_LOW_EVENTS, _HIGH_EVENTS, _SOURCE_SHIFT, _STORE_SHIFT = 0x73C, 0x1F << 19, 14, 19


def _infer_level(events: Event, is_store: bool) -> int:
    """A load has the nearest cache that it hit, or else the farthest that it missed. A store has the farthest."""
    levels = [
        level | (_MISS if miss in events else _HIT)
        for level, access, miss in _CACHES
        if events & (access | miss)
    ]
    if not is_store:
        if Event.RECENTLY_FETCHED in events and _L1 | _HIT not in levels:
            return _LFB | _HIT
        levels = [level for level in levels if level & _HIT][:1] or levels
    return levels[-1] if levels else _NO_LEVEL


class DataSourceTable:
    """Translates each distinct combination of events, source and operation once."""

    def __init__(self, encoding: Mapping[int, int] | None, reports_snoops: bool) -> None:
        self._encoding, self._reports_snoops = encoding, reports_snoops
        # Only the pages that are written take memory.
        self._data_sources = np.zeros(2 << _STORE_SHIFT, np.uint64)

    def translate(
        self, events: UInt64Array, sources: UInt64Array, has_source: BoolMask, is_store: BoolMask
    ) -> UInt64Array:
        keys = (events & _LOW_EVENTS) >> 2 | (events & _HIGH_EVENTS) >> 10
        keys |= np.where(has_source, np.minimum(sources, _UNKNOWN_SOURCE), _UNKNOWN_SOURCE) << _SOURCE_SHIFT
        indices = keys.view(np.int64) | is_store.astype(np.int64) << _STORE_SHIFT
        data_sources = self._data_sources.take(indices)
        if data_sources.all():
            return data_sources
        for index in set(indices[data_sources == 0].tolist()):
            self._data_sources[index] = self._translate_access(
                Event(index << 2 & _LOW_EVENTS | index << 10 & _HIGH_EVENTS),
                index >> _SOURCE_SHIFT & _UNKNOWN_SOURCE,
                bool(index >> _STORE_SHIFT),
            )
        return self._data_sources.take(indices)

    def _translate_access(self, events: Event, source: int, is_store: bool) -> int:
        data_source = 0
        if self._encoding:  # these cores report no source for stores
            data_source = _NO_LEVEL | _SNOOP_UNKNOWN if is_store else self._encoding.get(source, 0)
        data_source = data_source or _infer_level(events, is_store)
        if not data_source & _SNOOP_MASK:
            if Event.DATA_SNOOPED in events:
                data_source |= _HITM if Event.DATA_MODIFIED in events else _SNOOP_HIT
            else:
                data_source |= _SNOOP_NONE if self._reports_snoops else _SNOOP_UNKNOWN
        if Event.REMOTE_ACCESS in events:
            data_source |= _REMOTE
        if events & (Event.TLB_ACCESS | Event.TLB_WALK):
            data_source |= _TLB_WALK if Event.TLB_WALK in events else _TLB_HIT
        return data_source | (_STORE if is_store else _LOAD)


def get_data_source_table(core: Core) -> DataSourceTable:
    """Cores with the same encoding and capabilities share a table."""
    model = core.midr >> 24 & 0xFF, core.midr >> 4 & 0xFFF
    return _create_table(
        model if model in _ENCODINGS else None, bool(core.supported_events & Event.DATA_SNOOPED)
    )


@cache
def _create_table(model: tuple[int, int] | None, reports_snoops: bool) -> DataSourceTable:
    return DataSourceTable(_ENCODINGS[model] if model else None, reports_snoops)
