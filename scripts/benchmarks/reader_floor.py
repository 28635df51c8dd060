"""The least that a reader in Python does: import, scan the recording once, and load the sampled files' symbols.

Usage: reader_floor.py RECORDING TABLES, where TABLES is a JSON list of [path, symbols, strings], and each of the last
two is the [offset, size] of a section.
"""

import json
import os
import sys

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import click  # noqa: F401
import numpy as np

_CHUNK_WORDS = 1 << 18
_WORDS_PER_SYMBOL = 3  # in Elf64_Sym, the second of which is the address

words = np.empty(_CHUNK_WORDS, np.uint64)
with open(sys.argv[1], "rb") as recording:
    while size := recording.readinto(words.data):
        words[: size // 8].max(initial=0)
tables = []
for path, (symbols_offset, symbols_size), (strings_offset, strings_size) in json.loads(sys.argv[2]):
    symbols = np.fromfile(path, np.uint64, symbols_size // 8, offset=symbols_offset)
    strings = np.fromfile(path, np.uint8, strings_size, offset=strings_offset)
    tables.append((np.sort(symbols[1::_WORDS_PER_SYMBOL]), strings))
os._exit(0)
