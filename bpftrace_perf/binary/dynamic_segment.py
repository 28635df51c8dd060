"""Locates the dynamic symbol table of an ELF file without section headers, from PT_DYNAMIC."""

import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_DT_NULL, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ = 0, 4, 5, 6, 10
_DT_GNU_HASH, _DT_VERSYM = 0x6FFFFEF5, 0x6FFFFFF0
_MAX_CHAIN_BYTES = 1 << 16

# Reads at most `size` bytes at an ELF address. Raises ValueError if the address is not in the file.
AddressReader = Callable[[int, int], bytes]


class SymbolSections(NamedTuple):
    """The contents of a symbol table and of the sections that it links to."""

    symbols: bytes
    strings: bytes
    versions: bytes = b""  # .gnu.version


def read_dynamic_symbols(dynamic: bytes, read: AddressReader, order: str, word_bytes: int) -> SymbolSections:
    """`dynamic` is the content of PT_DYNAMIC. Raises ValueError if it describes no symbol table."""
    entries = np.frombuffer(dynamic, f"{order}u{word_bytes}", len(dynamic) // (2 * word_bytes) * 2)
    values: dict[int, int] = {}
    for tag, value in entries.reshape(-1, 2).tolist():
        if tag == _DT_NULL:
            break
        values[tag] = value
    try:
        if _DT_GNU_HASH in values:
            count = _count_gnu_hash_symbols(values[_DT_GNU_HASH], read, order, word_bytes)
        else:
            _, count = struct.unpack(f"{order}II", read(values[_DT_HASH], 8))
        return SymbolSections(
            read(values[_DT_SYMTAB], count * (24 if word_bytes == 8 else 16)),
            read(values[_DT_STRTAB], values[_DT_STRSZ]),
            read(values[_DT_VERSYM], 2 * count) if _DT_VERSYM in values else b"",
        )
    except (KeyError, struct.error) as error:
        raise ValueError("PT_DYNAMIC describes no symbol table") from error


def _count_gnu_hash_symbols(address: int, read: AddressReader, order: str, word_bytes: int) -> int:
    """The last symbol ends the chain of the highest bucket. Bit 0 of a chain entry marks that end."""
    bucket_count, first_hashed, bloom_words = map(int, struct.unpack(f"{order}III", read(address, 12)))
    buckets_address = address + 16 + bloom_words * word_bytes
    last_chain = int(np.frombuffer(read(buckets_address, 4 * bucket_count), f"{order}u4").max(initial=0))
    if last_chain < first_hashed:
        return first_hashed
    chain = read(buckets_address + 4 * (bucket_count + last_chain - first_hashed), _MAX_CHAIN_BYTES)
    return last_chain + int(np.argmax(np.frombuffer(chain, f"{order}u4", len(chain) // 4) & 1)) + 1
