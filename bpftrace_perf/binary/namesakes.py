"""Finds the symbols of one table that share a name, such as static functions of different source files."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from bpftrace_perf.binary.symbol_table import MAX_NAME_BYTES, SymbolTable
from bpftrace_perf.util.arrays import BoolMask, Column, Indices, UInt64Array
from bpftrace_perf.util.table import mix_hash

GLOBAL_SCOPE = "[global]"  # in place of a file: ELF records the file of local symbols only
_INTERNAL_LINKAGE = re.compile(r"L\d|_GLOBAL__N_")  # `static`, or an anonymous namespace, in a mangled name
_WORD_BYTES = 8
_BLOCK_SYMBOLS = 8192  # malloc reuses temporary arrays of this length, so they cause no page faults
_MAX_COMPARED_SLOTS = 16  # for more, a table lookup is faster
_LOW_BITS = 0x0101010101010101
_MAX_UNFILTERED_CANDIDATES = 200  # decoding this many names costs as much as comparing one more word
_MANGLED_PREFIX = int.from_bytes(b"_Z", "little")

Qualifier = tuple[str, int]  # Function.file and Function.ordinal


class NamesakeIndex:
    """Compares names a word at a time, so the cost depends little on the size of the string table."""

    def __init__(self, table: SymbolTable) -> None:
        self._table = table
        strings = table.strings
        if len(strings) < _WORD_BYTES:
            strings = strings.ljust(_WORD_BYTES, table.terminator)
        self._words = np.ndarray(len(strings) - _WORD_BYTES + 1, "<u8", strings, strides=(1,))  # at each byte
        self._slots_by_offset: dict[int, Column] = {} if table.name_slots is None else {0: table.name_slots}

    def get_slots(self, offset: int) -> Column:
        """Return for each symbol a hash of the word at `offset` in its name, which is arbitrary past its end."""
        if offset not in self._slots_by_offset:
            slots = np.empty(len(self._table.name_offsets), np.uint16)
            for start in range(0, len(slots), _BLOCK_SYMBOLS):
                offsets = self._table.name_offsets[start : start + _BLOCK_SYMBOLS] + offset
                words = (
                    self._words[np.minimum(offsets, len(self._words) - 1)]
                    if offset
                    else self._read_words(offsets, None)[0]
                )
                slots[start : start + _BLOCK_SYMBOLS] = _compute_slots(words)
            self._slots_by_offset[offset] = slots
        return self._slots_by_offset[offset]

    def get_qualifiers(self, symbols: Indices, names: Sequence[str]) -> dict[int, Qualifier]:
        """Return qualifiers by symbol index, valid for `symbols`, which have `names`. A unique name has none."""
        queried_by_offset = defaultdict(list)
        for symbol, name in zip(symbols.tolist(), names, strict=True):
            if _can_have_namesakes(name):
                queried_by_offset[_choose_filter_offset(name)].append(symbol)
        if not queried_by_offset:
            return {}
        is_queried, is_candidate = np.zeros((2, len(self._table.starts)), bool)
        for offset, queried in queried_by_offset.items():
            is_queried[queried] = True
            is_candidate |= _match_slots(self.get_slots(offset), np.array(queried))
        candidates = self._filter_candidates(np.flatnonzero(is_candidate), is_queried)
        symbols_by_name = defaultdict(list)
        for symbol, name in zip(candidates.tolist(), self._table.get_names(candidates), strict=True):
            symbols_by_name[_strip_clone_suffix(name)].append(symbol)
        qualifiers: dict[int, Qualifier] = {}
        for name, namesakes in symbols_by_name.items():
            if len(namesakes) > 1 and _can_have_namesakes(name):
                qualifiers |= self._qualify_symbols(name, namesakes)
        return qualifiers

    def _read_words(self, offsets: Indices, is_mangled: BoolMask | None) -> tuple[UInt64Array, BoolMask]:
        """Return the word at each offset, zeroed from the end of the name on, and whether the name ends in it.

        A mangled name ends before its clone suffix. If `is_mangled` is None, `offsets` are the starts of names.
        """
        clipped = np.minimum(offsets, len(self._words) - 1)
        words: UInt64Array = self._words[clipped]
        overhanging = np.flatnonzero(clipped != offsets)
        shifts = 8 * (offsets[overhanging] - clipped[overhanging])
        words[overhanging] >>= shifts.view(np.uint64)
        if is_mangled is None:
            is_mangled = words.astype(np.uint16) == _MANGLED_PREFIX
        end_flags = _mark_matching_bytes(words, self._table.terminator)
        if is_mangled.any():
            end_flags |= _mark_matching_bytes(words, b".") * is_mangled
        has_ended: BoolMask = (end_flags != 0) | (offsets >= len(self._table.strings))
        end_flags &= -end_flags
        end_flags >>= np.uint64(7)
        end_flags -= np.uint64(1)
        words &= end_flags
        return words, has_ended

    def _filter_candidates(self, symbols: Indices, is_queried: BoolMask) -> Indices:
        """Drop most of `symbols` whose name no queried symbol has. The address order is kept."""
        if len(symbols) <= _MAX_UNFILTERED_CANDIDATES:
            return symbols
        hashes, has_ended = self._read_words(self._table.name_offsets[symbols], None)
        is_mangled = hashes.astype(np.uint16) == _MANGLED_PREFIX
        is_selected, candidates = np.ones(len(symbols), bool), []
        for offset in range(_WORD_BYTES, MAX_NAME_BYTES, _WORD_BYTES):
            candidates.append(symbols[is_selected & has_ended])
            pending = np.flatnonzero(is_selected & ~has_ended)
            symbols, is_mangled = symbols[pending], is_mangled[pending]
            queried_rows = np.flatnonzero(is_queried[symbols])
            if len(symbols) - len(queried_rows) <= _MAX_UNFILTERED_CANDIDATES:
                break
            words, has_ended = self._read_words(self._table.name_offsets[symbols] + offset, is_mangled)
            hashes = mix_hash(hashes[pending]) + words
            is_selected = _match_slots(_compute_slots(hashes.copy()), queried_rows)
        ordered: Indices = np.sort(np.concatenate([*candidates, symbols]))
        return ordered

    def _qualify_symbols(self, name: str, symbols: list[int]) -> dict[int, Qualifier]:
        table = self._table
        file_indices = (
            [-1] * len(symbols) if table.file_indices is None else table.file_indices[symbols].tolist()
        )
        # The parts and clones of a C++ function (.cold, .isra.0) have one demangled name, and are one function.
        is_mangled = name.startswith("_Z")
        function_ids = file_indices if is_mangled else symbols
        files = dict(zip(function_ids, map(table.get_file_name, file_indices), strict=True))
        if len(files) == 1 or (is_mangled and not all(files.values())):
            return {}
        totals, ordinals = Counter(files.values()), Counter[str]()
        qualifiers = {}
        for function_id, file in files.items():
            ordinals[file] += 1
            qualifiers[function_id] = (
                (file, ordinals[file]) if totals[file] > 1 else (file or GLOBAL_SCOPE, 0)
            )
        return dict(zip(symbols, map(qualifiers.__getitem__, function_ids), strict=True))


def _strip_clone_suffix(name: str) -> str:
    return name.partition(".")[0] if name.startswith("_Z") else name


def _choose_filter_offset(name: str) -> int:
    """Return the offset of a selective word in `name`. Mangled names start with namespaces that many share."""
    if not (name.startswith("_Z") and name.isascii()):
        return 0
    length = len(_strip_clone_suffix(name))
    return next((offset for offset in (32, 16) if offset + _WORD_BYTES <= length), 0)


def _can_have_namesakes(name: str) -> bool:
    if name.startswith("_Z"):
        return "L" in name and bool(_INTERNAL_LINKAGE.search(_strip_clone_suffix(name)))
    return "@" not in name  # one import may have a stub in several PLT sections


def _compute_slots(hashes: UInt64Array) -> Column:
    """Reduce `hashes`, which are overwritten, to 16 bits."""
    mixed = mix_hash(mix_hash(hashes))
    return mixed.astype(np.uint16)


def _match_slots(slots: Column, queried_rows: Indices) -> BoolMask:
    if len(queried_rows) <= _MAX_COMPARED_SLOTS:
        is_match = np.zeros(len(slots), bool)
        for slot in slots[queried_rows]:
            is_match |= slots == slot
        return is_match
    is_queried_slot = np.zeros(1 << 16, bool)
    is_queried_slot[slots[queried_rows]] = True
    return is_queried_slot.take(slots)


def _mark_matching_bytes(words: UInt64Array, character: bytes) -> UInt64Array:
    """Return words whose lowest set bit is the top bit of the first byte that equals `character`, or 0."""
    differences = words ^ np.uint64(_LOW_BITS * ord(character))
    flags: UInt64Array = differences - np.uint64(_LOW_BITS)
    flags &= np.invert(differences, out=differences)
    flags &= np.uint64(_LOW_BITS << 7)
    return flags
