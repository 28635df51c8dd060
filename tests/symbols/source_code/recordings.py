"""Writes recordings with samples at given addresses of a real file."""

import subprocess

from elftools.elf.elffile import ELFFile

from tests.records.reading import run_in_process
from tests.records.writer import ANY_BRANCH, DEFAULT_SAMPLE_TYPE, Event, PerfDataWriter, SampleBit
from tests.workloads import SOURCES

BASE = 0x500000000
_USER_CONTEXT = (1 << 64) - 512
_SAMPLE_TYPE = (
    DEFAULT_SAMPLE_TYPE
    | SampleBit.ADDR
    | SampleBit.CPU
    | SampleBit.CALLCHAIN
    | SampleBit.BRANCH_STACK
    | SampleBit.WEIGHT
    | SampleBit.DATA_SRC
)


def make_event(precise_ip):
    return Event(
        _SAMPLE_TYPE, branch_type=ANY_BRANCH, bits=(("sample_id_all", 1), ("precise_ip", precise_ip))
    )


def write_sample_recording(path, program, samples, writer=None, known_as=None, precise_ip=0):
    """In `samples`, `ip`, `addr`, `chain` and `branches` are ELF addresses of `program`."""
    writer = writer or PerfDataWriter("<", make_event(precise_ip))
    with open(program, "rb") as file:
        records = [
            writer.mmap(known_as or str(program), BASE + load["p_vaddr"], load["p_memsz"], load["p_offset"])
            for load in ELFFile(file).iter_segments("PT_LOAD")
        ]
    for sample in samples:
        ip = BASE + sample.get("ip", 0)
        relocated = {"ip": ip, "addr": BASE + sample.get("addr", 0)}
        relocated["chain"] = [_USER_CONTEXT, ip, *(BASE + address for address in sample.get("chain", ()))]
        relocated["branches"] = [(BASE + a, BASE + b, flags) for a, b, flags in sample.get("branches", ())]
        records.append(writer.sample(**{"data_src": 0} | sample | relocated))
    path.write_bytes(writer.file(b"".join(records)))
    return path


def run_on_recording(command, recording, *options):
    return run_in_process(*command.split(), "-i", recording, "--symfs", "/", *options)


def read_nm_symbols(program):
    """Return (address, size, type) by demangled name, from nm."""
    listing = subprocess.check_output(["llvm-nm-14", "-SC", "--defined-only", program], text=True)
    rows = (line.split(None, 3) for line in listing.splitlines())
    return {name: (int(address, 16), int(size, 16), kind) for address, size, kind, name in rows}


def read_mnemonics(program, function):
    """Return the mnemonics of `function` by address, from objdump."""
    command = "llvm-objdump-14", f"--disassemble-symbols={function}", "--no-show-raw-insn", program
    rows = (
        line.split() for line in subprocess.check_output(command, text=True).splitlines() if line[:1] == " "
    )
    start, size, _ = read_nm_symbols(program)[function]
    return {address: row[1] for row in rows if (address := int(row[0].rstrip(":"), 16)) < start + size}


def find_line_number(text, source="fields.c"):
    [line_number] = (
        n for n, line in enumerate((SOURCES / source).read_text().split("\n"), 1) if text in line
    )
    return line_number
