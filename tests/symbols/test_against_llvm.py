"""Compares symbolization with llvm-symbolizer and objdump, at many addresses of real programs."""

import json
import platform
import re
import subprocess
from collections import defaultdict
from pathlib import Path

import pytest

from tests.skips import skip_unavailable
from tests.symbols.files import get_command_output, symbolize_addresses
from tests.workloads import SOURCES

LIBRARIES = Path(f"/usr/lib/{platform.machine()}-linux-gnu")


def read_functions(program):
    """Return the names of each function by (start, size)."""
    functions = defaultdict(set)
    listing = get_command_output("readelf", "--wide", "--symbols", program)
    for start, size, name in re.findall(r": (\w+) +(\w+) FUNC .* \d+ ([^\s@]+)\S*$", listing, re.MULTILINE):
        if int(size, 0):
            functions[int(start, 16), int(size, 0)].add(name)
    return functions


def compare_with_llvm(directory, program, demangle_all):
    """Return our names and the mismatches. Any alias matches. `demangle_all` gives the expected demangled
    names.
    """
    aliases = {
        start + offset: names
        for (start, size), names in read_functions(program).items()
        for offset in (0, size // 2, size - 1)
    }
    options = "--no-inlines", "--no-demangle", "--output-style=JSON", f"--obj={program}"
    json_lines = get_command_output(
        "llvm-symbolizer-14", *options, input="\n".join(map(hex, aliases))
    ).splitlines()
    llvm_names = [json.loads(json_line)["Symbol"][0]["FunctionName"] for json_line in json_lines]
    mangled = sorted({*llvm_names}.union(*aliases.values()))
    demangled = dict(zip(mangled, demangle_all(mangled), strict=True))
    actual = {
        address: name.partition(" (ambiguous: ")[0]
        for address, name in symbolize_addresses(directory, program, aliases).items()
    }
    mismatches = {
        (actual[address], demangled[name])
        for (address, names), name in zip(aliases.items(), llvm_names, strict=True)
        if name not in names or actual[address] not in map(demangled.get, names)
    }
    return set(actual.values()), mismatches


def demangle_with_cxxfilt(names):
    return get_command_output("c++filt", "--no-params", "--no-verbose", input="\n".join(names)).splitlines()


def test_libpython_symbols_match_llvm(tmp_path):
    names, mismatches = compare_with_llvm(tmp_path, LIBRARIES / "libpython3.11.so.1.0", list)
    assert "_PyEval_EvalFrameDefault" in names and len(names) > 1000
    assert not mismatches


def test_cpp_symbols_match_llvm(tmp_path, workloads):
    names, mismatches = compare_with_llvm(
        tmp_path, workloads.build("library-calls", "library_calls.cpp"), demangle_with_cxxfilt
    )
    assert "(anonymous namespace)::Shape::operator<" in names and len(names) > 200
    assert not any(name.startswith("_Z") for name in names)
    # LLVM and binutils format expressions in template arguments differently.
    assert len(mismatches) < len(names) / 50


@pytest.mark.parametrize("mangling", [(), ("-Csymbol-mangling-version=v0",)], ids=["default", "v0"])
def test_rust_symbols_match_llvm(tmp_path, mangling):
    if subprocess.run("rustc --version", shell=True, capture_output=True).returncode:
        skip_unavailable("there is no rustc")
    program = tmp_path / "names"
    get_command_output("rustc", *mangling, "-Cstrip=debuginfo", "-o", program, SOURCES / "names.rs")
    names, mismatches = compare_with_llvm(tmp_path, program, demangle_with_cxxfilt)
    assert "names::main" in names and len(names) > 200
    assert not mismatches


def read_objdump_stubs(objdump, program):
    listing = get_command_output(objdump, "--disassemble", program)
    return {int(start, 16): name for start, name in re.findall(r"(?m)^(\w+) <(\S+@plt)>:$", listing)}


@pytest.mark.parametrize("flags", ["", "-Wl,-z,now", "-fcf-protection -Wl,-z,ibtplt", "-fuse-ld=gold", "-s"])
def test_plt_stubs_match_objdump(tmp_path, workloads, flags):
    program = workloads.build(f"plt{flags}", "faults.c", *flags.split())
    stubs = read_objdump_stubs("objdump", program)
    assert {"mmap@plt", "pthread_create@plt"} <= set(stubs.values())
    expected = {start + offset: name for start, name in stubs.items() for offset in (0, 5)}
    assert symbolize_addresses(tmp_path, program, expected) == expected


def test_lazy_ibt_stubs_match_their_relocations(tmp_path, workloads):
    program = workloads.build("plt-ibt", "faults.c", "-fcf-protection", "-Wl,-z,ibtplt")
    imports = re.findall(
        r"JUMP_SLOT +\w+ (\w+)", get_command_output("readelf", "--wide", "--relocs", program)
    )
    listing = get_command_output("objdump", "--disassemble", "--section=.plt", program)
    pushes = {
        int(offset, 16): int(index, 16) for offset, index in re.findall(r"(\w+):.*push +\$(\w+)", listing)
    }
    assert len(pushes) == len(imports) > 10
    assert symbolize_addresses(tmp_path, program, pushes) == {
        offset: f"{imports[n]}@plt" for offset, n in pushes.items()
    }


def test_ifunc_stubs_are_named_after_their_resolvers(tmp_path, workloads):
    """objdump does not name a static program's stubs, but shows the slot of each."""
    program = workloads.build("plt-static", "kernel_faults.c", "-static-pie")
    relocations = re.findall(
        r"(\w+) .*IRELATIVE +(\w+)", get_command_output("readelf", "--wide", "--relocs", program)
    )
    resolvers = {int(slot, 16): int(resolver, 16) for slot, resolver in relocations}
    names_by_address = defaultdict(set)
    for address, _, name in map(str.split, get_command_output("nm", "--defined-only", program).splitlines()):
        names_by_address[int(address, 16)].add(f"{name}@plt")
    listing = get_command_output("objdump", "--disassemble", "--section=.plt", program)
    jumps = {
        int(offset, 16): int(slot, 16) for offset, slot in re.findall(r"(\w+):.*jmp +\*.*# (\w+)", listing)
    }
    stubs = {offset: names_by_address[resolvers[slot]] for offset, slot in jumps.items() if slot in resolvers}
    names = symbolize_addresses(tmp_path, program, stubs)
    assert "strlen@plt" in names.values()
    assert all(names[offset] in stubs[offset] for offset in stubs)


def test_cpp_stubs_are_demangled(tmp_path, workloads):
    program = workloads.build("library-calls", "library_calls.cpp")
    stubs = {name: start for start, name in read_objdump_stubs("objdump", program).items()}
    assert list(symbolize_addresses(tmp_path, program, [stubs["_Znwm@plt"]]).values()) == ["operator new@plt"]


@pytest.mark.parametrize("flags", ["", "-z force-bti -z pac-plt --no-warnings"])
def test_arm64_stubs_match_objdump(tmp_path, flags):
    calls = "".join(f"bl function{n}\n" for n in range(600))  # their slots fill more than a page
    get_command_output("aarch64-linux-gnu-as", "-o", tmp_path / "calls.o", input=calls)
    get_command_output(
        "aarch64-linux-gnu-ld", "-shared", *flags.split(), "-o", tmp_path / "calls", tmp_path / "calls.o"
    )
    stubs = read_objdump_stubs("aarch64-linux-gnu-objdump", tmp_path / "calls")
    expected = {start + offset: name for start, name in stubs.items() for offset in (0, 12)}
    assert len(stubs) == 600
    assert symbolize_addresses(tmp_path, tmp_path / "calls", expected) == expected
