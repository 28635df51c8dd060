import subprocess
import sys
from collections import Counter

import pytest

from tests.records.reading import read_report
from tests.records.writer import DEFAULT_SAMPLE_TYPE, Event, PerfDataWriter, SampleBit
from tests.tool import PAGE_FAULT_OPTIONS, Tool
from tests.workloads import PAGE

EXPECTED_PAGE_COUNTS = {"initialised": 11, "zeroed": 12, "private_to_file": 13, "[heap]": 14, "[stack]": 15}
EXPECTED_PAGE_COUNTS |= {"[anon]": 16, "table.db": 17 + 3 + 3}


@pytest.fixture(params=["-pie", "-no-pie"])
def command(request, workloads, tmp_path):
    (tmp_path / "table.db").write_bytes(bytes(17 * PAGE))
    return workloads.build(f"data{request.param}", "data.c", request.param), tmp_path / "table.db"


def test_each_memory_type_is_symbolized(tool, command):
    assert (
        tool.faults("--by", "symbol,data", "--", *command).samples("data", symbol="touch")
        == EXPECTED_PAGE_COUNTS
    )


def test_each_memory_type_is_symbolized_without_aslr(tool, command):
    report = tool.faults("--by", "symbol,data", "--", "setarch", "-R", *command)
    assert report.samples("data", symbol="touch") == EXPECTED_PAGE_COUNTS


def test_each_memory_type_is_symbolized_in_a_recording(needs_root, command, tmp_path):
    record = "perf", "record", "-qN", "-d", *PAGE_FAULT_OPTIONS, "-o", tmp_path / "perf.data"
    subprocess.run([*record, *command], check=True)
    assert (
        read_report(tmp_path / "perf.data", "symbol,data").samples("data", symbol="touch")
        == EXPECTED_PAGE_COUNTS
    )


def test_shared_memory_has_one_owner_at_any_address(tool, command):
    report = tool.faults(
        "--by", "owner,page", "--where", "symbol == touch and data == table.db", "--", *command
    )
    page_counts = Counter(
        (owner.startswith("table.db"), count) for (owner, _), count in report.samples("owner", "page").items()
    )
    assert page_counts == {(True, 2): 3, (False, 1): 17}


def test_numa_nodes_come_from_the_recorded_memory_topology(tmp_path):
    writer, block = PerfDataWriter("<", Event(DEFAULT_SAMPLE_TYPE | SampleBit.PHYS_ADDR)), 128 << 20
    writer.features[22] = writer.words(1, block, 2, 0, 64, 64, 0b0101, 3, 64, 64, 0b1010)
    addresses = [PAGE, 2 * block + PAGE, block, 3 * block + PAGE, 3 * block, 9 * block, 0]
    (tmp_path / "perf.data").write_bytes(
        writer.file(b"".join(writer.sample(phys_addr=address) for address in addresses))
    )
    assert read_report(tmp_path / "perf.data", "node").samples("node") == {0: 2, 3: 3, None: 2}
    assert read_report(tmp_path / "perf.data", "node", "--where", "node == 3").totals["samples"] == 3


WITH_128_BYTE_LINES = """
from bpftrace_perf.cli import main
from bpftrace_perf.kernel import machine
read_text = machine.read_text
machine.read_text = lambda path: "128" if path.endswith("coherency_line_size") else read_text(path)
main()
"""


@pytest.mark.parametrize("engine", ["bpf", "raw"])
def test_cache_line_size_comes_from_sysfs(needs_root, engine):
    tool = Tool(engine, (sys.executable, "-c", WITH_128_BYTE_LINES))
    script = f"import mmap\npages = mmap.mmap(-1, 300 * {PAGE})\nfor page in range(300): pages[page * {PAGE} + 0xC9] = 1"
    report = tool.faults(
        "--by", "cacheline,offset", "--where", "offset == 0x49", "--", sys.executable, "-S", "-c", script
    )
    page_offsets = Counter(int(row["keys"]["cacheline"], 16) % PAGE for row in report.event["rows"])
    assert page_offsets[0x80] >= 300 and all(offset % 128 == 0 for offset in page_offsets)
