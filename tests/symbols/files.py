"""Builds stripped programs, and recordings with samples at given addresses in a file."""

import re
import subprocess
from pathlib import Path

from tests.records.reading import read_report
from tests.records.writer import USER_MODE, PerfDataWriter, encode_c_string
from tests.tool import TIMEOUT_S

BASE = 0x10000000


def get_command_output(*command, **options):
    return subprocess.check_output(list(map(str, command)), text=True, timeout=TIMEOUT_S, **options)


def read_build_id(program):
    return re.search(r"Build ID: (\w+)", get_command_output("readelf", "--notes", program))[1]


def get_debug_file_path(program):
    """Return the build-id path of the debug file of `program`, relative to a root directory."""
    build_id = read_build_id(program)
    return f"usr/lib/debug/.build-id/{build_id[:2]}/{build_id[2:]}.debug"


def split_debug_file(program, stripped, debug, is_linked=True):
    for path in (stripped, debug):
        path.parent.mkdir(parents=True, exist_ok=True)
    get_command_output("objcopy", "--only-keep-debug", program, debug)
    get_command_output(
        "objcopy", "--strip-all", *[f"--add-gnu-debuglink={debug}"] * is_linked, program, stripped
    )


def read_code_segments(program):
    """Return (offset, address, size) of each executable segment."""
    listing = get_command_output("readelf", "--wide", "--segments", program)
    matches = re.findall(r"LOAD +(\w+) (\w+) \w+ (\w+) \w+ R E", listing)
    return [[int(number, 16) for number in numbers] for numbers in matches]


def add_build_id(writer, path, build_id):
    body = writer.pack("i24s", -1, bytes.fromhex(build_id)) + encode_c_string(str(path), 64)
    writer.features[2] = writer.record(0, body, USER_MODE)


def write_recording(path, mapped, ips, *, start=BASE, length=1 << 30, build_id=None, pid=7):
    writer = PerfDataWriter("<")
    if build_id:
        add_build_id(writer, mapped, build_id)
    records = [writer.mmap(str(mapped), start, length, pid=pid)]
    Path(path).write_bytes(writer.file(b"".join(records + [writer.sample(ip=ip, pid=pid) for ip in ips])))
    return path


def report_addresses(directory, program, addresses, *options, mapped=None):
    """Return the report for one sample at each ELF address of `program`, with the key `address` added."""
    [(offset, address, _)] = read_code_segments(program)
    bias = BASE + offset - address
    ips = [elf_address + bias for elf_address in addresses]
    report = read_report(
        write_recording(directory / "perf.data", mapped or program, ips), "ip,symbol", *options
    )
    for row in report.event["rows"]:
        row["keys"]["address"] = int(row["keys"]["ip"], 16) - bias
    return report


def symbolize_addresses(directory, program, addresses):
    return dict(
        report_addresses(directory, program, addresses, "--symfs", "/").samples("address", "symbol").keys()
    )
