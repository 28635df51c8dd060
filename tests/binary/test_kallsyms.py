import random
from collections import defaultdict
from pathlib import Path

import pytest

from bpftrace_perf.binary.kallsyms import parse_kallsyms
from tests.columns import make_uint64_array

KALLSYMS = b"""\
0000000000000000 A fixed_percpu_data
ffffffff81000000 T _stext
ffffffff81000000 T startup_64
ffffffff81000100 t local_function
ffffffff81000200 W weak_function
ffffffff81000300 T _etext
ffffffff82000000 D some_data
ffffffffc0200000 t later\t[second]
ffffffffc0000000 t earlier\t[first]
"""


@pytest.mark.parametrize(
    ("address", "name"),
    [
        (0x10, None),
        (0xFFFFFFFF81000000, "startup_64"),
        (0xFFFFFFFF810000FF, "startup_64"),
        (0xFFFFFFFF81000100, "local_function"),
        (0xFFFFFFFF810002FF, "weak_function"),
        (0xFFFFFFFF81000300, None),
        (0xFFFFFFFF82000000, None),
        (0xFFFFFFFFC0000010, "earlier\t[first]"),
        (0xFFFFFFFFC0100000, None),
        (0xFFFFFFFFC0200010, "later\t[second]"),
    ],
)
def test_address_resolves_to_symbol(address, name):
    symbols = parse_kallsyms(KALLSYMS)
    [symbol] = symbols.find(make_uint64_array([address]))
    assert (symbols.get_name(symbol) if symbol >= 0 else None) == name


@pytest.mark.parametrize("text", [b"", b"nonsense\n", b"0000000000000000 T hidden\n" * 3])
def test_hidden_or_missing_addresses_give_no_symbols(text):
    assert parse_kallsyms(text).find(make_uint64_array([0, 0xFFFFFFFF81000000])).tolist() == [-1, -1]


@pytest.mark.usefixtures("needs_root")
def test_running_kernel_symbols_match_kallsyms():
    text = Path("/proc/kallsyms").read_text()
    aliases = defaultdict(set)
    for address, kind, name in (line.split(" ", 2) for line in text.splitlines()):
        if kind in "tTwW":
            aliases[int(address, 16)].add(name)
    functions = [address for address, names in aliases.items() if not names & {"_etext", "_einittext"}]
    addresses = random.Random(0).sample(functions, 2000)
    symbols = parse_kallsyms(text.encode())
    for address, symbol in zip(addresses, symbols.find(make_uint64_array(addresses)), strict=True):
        assert symbol >= 0 and symbols.get_name(symbol) in aliases[address]
