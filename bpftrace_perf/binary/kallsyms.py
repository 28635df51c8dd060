"""Parses the kernel's function symbols from the text of /proc/kallsyms."""

import re

import numpy as np

from bpftrace_perf.binary.symbol_table import NO_SYMBOLS, SymbolTable, select_best_aliases
from bpftrace_perf.util.arrays import Column, Indices, UInt64Array

_TEXT_END_SYMBOLS = ("_etext", "_einittext")
_MAX_FUNCTION_BYTES = np.uint64(1 << 17)  # a larger gap lies between modules
_CHUNK_BYTES = 1 << 17  # parsing all at once would set the peak memory use of a run
_PAGE_BYTES = np.uint64(4096)


def parse_kallsyms(text: bytes) -> SymbolTable:
    """Parse lines of the form `ADDRESS TYPE NAME`. An optional `\\t[MODULE]` suffix stays part of the name."""
    first_address = re.match(rb"\s*([0-9a-fA-F]{8}|[0-9a-fA-F]{16}) ", text)
    if not first_address:
        return NO_SYMBOLS
    digits = len(first_address[1])
    text = text.replace(b"\r\n", b"\n") + b"\n" * (not text.endswith(b"\n"))  # usually makes no copy
    chunks, offset = [], 0
    try:
        while offset < len(text):
            end = text.find(b"\n", offset + _CHUNK_BYTES) + 1 or len(text)
            chunks.append(_parse_chunk(np.frombuffer(text, np.uint8, end - offset, offset), digits))
            offset = end
    except ValueError:  # not hexadecimal
        return NO_SYMBOLS
    starts, symbol_types, lengths, characters = map(np.concatenate, zip(*chunks, strict=True))
    del chunks
    if not starts.any():  # kptr_restrict
        return NO_SYMBOLS
    names, strings = np.cumsum(lengths) - lengths, characters.tobytes()
    selected = select_best_aliases(
        starts, names, strings, (symbol_types | 0x20 == ord("w")) * 2 + (symbol_types == ord("t")), b"\n"
    )
    next_starts = np.append(starts[selected][1:], starts[selected][-1:] + _PAGE_BYTES)
    ends = np.where(
        next_starts - starts[selected] > _MAX_FUNCTION_BYTES, starts[selected] + _PAGE_BYTES, next_starts
    )
    for marker in _TEXT_END_SYMBOLS:
        if address := find_symbol_address(text, marker):
            ends[starts[selected] == address] = 0
    return SymbolTable(starts[selected], ends, names[selected], strings, b"\n")


def _parse_chunk(characters: Column, digits: int) -> tuple[UInt64Array, Column, Indices, Column]:
    """Return the addresses, types, name lengths and name bytes of the text symbols. The rest is half the
    input or more.
    """
    ends = np.flatnonzero(characters == ord("\n")) + 1
    lines = np.append(0, ends[:-1])
    prefixes = characters.take(lines[:, None] + np.arange(digits + 2), mode="clip")
    symbol_types, lengths = prefixes[:, digits + 1], ends - lines - (digits + 3)
    is_code = (symbol_types | 0x20 == ord("t")) | (symbol_types | 0x20 == ord("w"))
    is_code &= (prefixes[:, digits] == ord(" ")) & (lengths > 1)
    lengths *= is_code
    runs = np.stack([ends - lines - lengths, lengths], axis=1).ravel()
    names = characters[np.tile([False, True], len(lines)).repeat(runs)]
    addresses = np.frombuffer(
        bytes.fromhex(prefixes[is_code, :digits].tobytes().decode()), f">u{digits // 2}"
    )
    return addresses.astype(np.uint64), symbol_types[is_code], lengths[is_code], names


def strip_trailing_spaces(text: bytes) -> bytes:
    """Remove the trailing spaces that copying from a terminal adds to lines."""
    return re.sub(rb"(?m) (?<!  ) *+(?=\r?$)", b"", text)


def find_invalid_line(text: bytes) -> int | None:
    """Return the number of the first invalid line. Skipping it would attribute its function to the previous
    symbol.
    """
    digits = 8 if re.match(rb"\s*+\w{8} ", text) else 16
    line = rb"[0-9a-fA-F]{%d} \S [^\r\n]++|[ \t]*+" % digits
    match = re.search(rb"(?m)^(?!(?:%b)\r?$)" % line, text)
    return match and text.count(b"\n", 0, match.start()) + 1


def find_symbol_address(text: bytes, symbol: str) -> int | None:
    end = re.search(rb" " + re.escape(symbol.encode(errors="replace")) + rb"\r?\n", text) if symbol else None
    match = end and re.search(rb"([0-9a-fA-F]{8,16}) \w$", text[max(end.start() - 18, 0) : end.start()])
    return int(match[1], 16) if match else None
