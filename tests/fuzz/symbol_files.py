"""Seeds and invariants for the parsers of jitdump files, zip archives, DWARF and C++20 names."""

import io
from contextlib import suppress
from functools import partial

import numpy as np

from bpftrace_perf.binary.demangling import demangle, demangle_signature
from bpftrace_perf.binary.dwarf.code_index import CodeIndex
from bpftrace_perf.binary.dwarf.inlines import InlineReader
from bpftrace_perf.binary.dwarf.line_programs import find_discarded_code_end
from bpftrace_perf.binary.elf import read_elf
from bpftrace_perf.binary.jitdump import JitDump, find_line
from bpftrace_perf.errors import ProfilerError, SymbolLoadError
from bpftrace_perf.symbols.files.archives import list_mappable_members
from tests.fuzz import mutation
from tests.symbols.files import get_command_output
from tests.symbols.writers import encode_header, encode_lines, encode_load, encode_move, write_archive
from tests.workloads import SOURCES, Workloads

_ADDRESSES = np.array([*range(0x1000, 0x1800, 29), 0, 2**64 - 1], np.uint64)


def make_jit_dumps(directory):
    lines = encode_lines(0x1000, [(0, 3, b"app.js"), (16, 4, b"\xff")])
    loads = encode_load(5, 0x1000, "first", 200, 1) + encode_load(9, 0x1040, "second", 32, 2)
    return [encode_header() + lines + loads + encode_move(12, 0x1000, 0x1200, 200, 1)]


def check_jit_dump(content, directory, rng):
    """Reading the file incrementally gives the same result as reading it once."""
    path, times = directory / "jit-7.dump", np.arange(len(_ADDRESSES), dtype=np.uint64) % np.uint64(15)
    path.write_bytes(content[: rng.randint(0, len(content))])
    with open(path, "rb") as file:
        incremental_dump, dump = JitDump(file), JitDump(file)
        incremental_dump.read_new_records()
        path.write_bytes(content)
        incremental_dump.read_new_records()
        dump.read_new_records()
        functions = dump.find(_ADDRESSES, times, np.asarray)
        assert (functions == incremental_dump.find(_ADDRESSES, times, np.asarray)).all()
        for function, address in zip(functions.tolist(), _ADDRESSES.tolist(), strict=True):
            if function >= 0:
                assert dump.get_start(function) <= address and isinstance(dump.read_name(function), str)
                assert find_line(dump.read_lines(function), address - dump.get_start(function))[1] >= 0


def make_archives(directory):
    write_archive(directory / "seed.apk", [Workloads(directory).library("touch")])
    return [(directory / "seed.apk").read_bytes()]


def mutate_archive(content, rng):
    return mutation.mutate_bytes(content, rng, [(0, 64), (max(len(content) - 100, 0), 100)])


def check_archive(content, directory, rng):
    for member in list_mappable_members(io.BytesIO(content)):
        with suppress(SymbolLoadError):
            elf = member.read_elf(partial(io.BytesIO, content))
            assert all(segment.offset >= member.offset for segment in elf.segments)


def build_dwarf_files(directory):
    """Return two programs, and the .dwp file of the program `split`."""
    for name, flags in {"plain": "-gdwarf-5", "split": "-gdwarf-4 -gsplit-dwarf"}.items():
        get_command_output("gcc", "-O2", *flags.split(), SOURCES / "fields.c", "-o", name, cwd=directory)
    get_command_output("dwp", "-e", "split", cwd=directory)
    return [(directory / name).read_bytes() for name in ("plain", "split", "split.dwp")]


def check_dwarf(content, directory, rng):
    """The worker reports any exception as a corrupt file. So the reader must only end, with well-typed results."""
    (path := directory / "mutated").write_bytes(content)
    is_package = not read_elf(io.BytesIO(content), with_symbols=False).segments
    paths = (directory / "split", path) if is_package else (path, directory / "split.dwp")
    with open(paths[0], "rb") as program, open(paths[1], "rb") as package:
        try:
            index, reader, locations = CodeIndex(program.fileno()), InlineReader(program.fileno()), []
            reader.attach_file(package.fileno())
            find_discarded_code_end(index.file)
            for address in _ADDRESSES.tolist():
                locations += [call[1:] for call in reader.get_inlined_calls(address)[0]]
                if unit := index.find_unit(address):
                    locations.append(reader.get_line_table(unit).find_line(address) or ("", 0))
        except MemoryError:
            raise
        except Exception as error:
            raise ProfilerError(str(error)) from error
    assert all(isinstance(file, str) and isinstance(line, int) for file, line in locations)


def make_mangled_names(directory):
    return [b"_Z8requiredIiEvT_Q4trueIS0_E", b"_ZNKW3mod5ThingltEi", b"_ZZNK1S1fEvENKUlTyT_E_clIiEEDaS0_"]


def check_mangled_name(content, directory, rng):
    name = content.decode(errors="backslashreplace")
    assert isinstance(demangle(name), str) and isinstance(demangle_signature(name), str)
