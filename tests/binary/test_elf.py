"""Compares the ELF reader with binutils."""

import io
import re
from collections import defaultdict

import pytest

from bpftrace_perf.binary.demangling import demangle
from bpftrace_perf.binary.elf import read_elf
from tests.columns import make_uint64_array
from tests.symbols.files import get_command_output
from tests.workloads import read_symbol_addresses

BUILDS = {
    "pie": (),
    "fixed": ("-no-pie",),
    "static": ("-static-pie",),
    "stripped-library": ("-fPIC", "-shared", "-s"),
}


@pytest.fixture(params=BUILDS)
def program(request, workloads):
    return workloads.build(f"elf-{request.param}", "kernel_faults.c", *BUILDS[request.param])


def load_elf(path):
    return read_elf(io.BytesIO(path.read_bytes()))


def test_first_and_last_byte_resolve_to_their_function(program):
    aliases = defaultdict(set)
    listing = get_command_output("readelf", "--wide", "--symbols", program)
    for start, size, name in re.findall(r": (\w+) +(\w+) I?FUNC .* \d+ (\S+)$", listing, re.MULTILINE):
        if int(size, 0):
            aliases[int(start, 16)].add(name)
            aliases[int(start, 16) + int(size, 0) - 1].add(name)
    symbols = load_elf(program).symbols
    assert {"touch"} in aliases.values()
    for address, symbol in zip(aliases, symbols.find(make_uint64_array(aliases)), strict=True):
        assert symbol >= 0 and symbols.get_name(symbol) in aliases[address]


def test_build_id_and_file_offsets_match_readelf(program):
    elf = load_elf(program)
    assert f"Build ID: {elf.build_id}\n" in get_command_output("readelf", "--notes", program)
    text = re.search(
        r"\.text +PROGBITS +(\w+) (\w+)", get_command_output("readelf", "--wide", "--sections", program)
    )
    assert elf.offsets_to_addresses(make_uint64_array([int(text[2], 16)])).tolist() == [int(text[1], 16)]


def test_data_address_resolves_to_no_function(workloads):
    program = workloads.build("names", "names.cpp")
    assert load_elf(program).symbols.find(
        make_uint64_array([0, read_symbol_addresses(program)["watched"]])
    ).tolist() == [
        -1,
        -1,
    ]


@pytest.mark.parametrize(
    "name", ["main", "_Z3fooi", "_ZN5store5TableIiE4fillEPcl", "_ZN1a1bC2Ev", "_ZNK1aplERKS_", "_Znonsense"]
)
def test_demangling_matches_cxxfilt(name):
    assert demangle(name) == get_command_output("c++filt", "--no-params", name).strip()
