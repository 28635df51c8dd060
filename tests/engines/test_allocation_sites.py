"""alloc_site, and the names of thread memory. Each page count is set in tests/workloads/allocations.cpp."""

import subprocess

import pytest

from bpftrace_perf.model.frames import Function
from bpftrace_perf.symbols.allocator_frames import is_allocator_frame
from tests.records.reading import read_report
from tests.tool import PAGE_FAULT_OPTIONS, Tool, read_until, run_cli, send_input, start_process, wait_for_exit

EXPECTED_SITES = {
    "map_first (2 MiB)": 11,
    "map_adjacent (1 MiB)": 12,
    "map_again (1 MiB)": 13,
    "map_shared (1 MiB)": 14,
    "large_malloc (48 MiB)": 15,
    "grow_block (96 MiB)": 16,
    "new_array (40 MiB)": 17,
    "reserve_vector (40 MiB)": 18,
    "extend_break (1 MiB of heap)": 19,
    "start_worker (4 MiB)": 21 + 22,
}
EXPECTED_DATA = {"[shared]": 14, "[heap]": 19, "[thread stack]": 21, "[tls]": 22}


@pytest.fixture(scope="module")
def program(workloads):
    return workloads.build("allocations", "allocations.cpp", "-O2", "-fomit-frame-pointer")


def test_each_mapping_has_its_caller_and_size(tool, program):
    report = tool.faults("--by", "symbol,alloc_site,data", "--", program)
    assert report.samples("alloc_site", symbol="touch") == EXPECTED_SITES
    assert EXPECTED_DATA.items() <= report.samples("data", symbol="touch").items()


@pytest.mark.full
@pytest.mark.parametrize("flags", [("-O0",), ("-O2", "-static-pie", "-Wl,--no-dynamic-linker")])
def test_allocator_frames_in_the_executable_are_skipped(needs_root, workloads, flags):
    program = workloads.build(f"allocations{len(flags)}", "allocations.cpp", *flags)
    report = Tool("raw").faults("--by", "symbol,alloc_site", "--", program)
    assert report.samples("alloc_site", symbol="touch") == EXPECTED_SITES


def test_memory_mapped_before_attaching_is_unknown(needs_root, program):
    tool = Tool("bpf")
    with start_process(program, "attached") as target:
        read_until(target.stdout, "ready\n")
        with tool.attached("--by", "symbol,alloc_site,data", "-p", target.pid) as profiler:
            send_input(target)
            target.wait()
            report = tool.parse_report(wait_for_exit(profiler))
    assert report.samples("alloc_site", "data", symbol="touch") == {
        ("[unknown]", "[anon]"): 11,
        ("large_malloc (48 MiB)", "[anon]"): 15,
        ("[unknown]", "[thread stack]"): 21,
        ("[unknown]", "[tls]"): 22 + 23,
    }


def test_a_recording_has_thread_memory_but_no_allocation_sites(needs_root, program, tmp_path):
    recording = tmp_path / "perf.data"
    subprocess.run(["perf", "record", "-qNd", *PAGE_FAULT_OPTIONS, "-o", recording, program], check=True)
    assert (
        EXPECTED_DATA.items() <= read_report(recording, "symbol,data").samples("data", symbol="touch").items()
    )
    result = run_cli("profile", "-i", recording, "--by", "alloc_site")
    assert result.returncode and "alloc_site needs a live run" in result.stderr


@pytest.mark.parametrize(
    ("name", "dso", "is_skipped"),
    [
        ("fopen", "libc.so.6", True),
        ("sysmalloc_mmap.constprop.0", "app", True),
        ("__libc_calloc", "app", True),
        ("operator new[]", "app", True),
        ("alloc::raw_vec::finish_grow", "app", True),
        ("<T as alloc::vec::spec_from_elem::SpecFromElem>::from_elem", "app", True),
        ("__rust_alloc_zeroed", "app", True),
        ("zmalloc", "redis-server", True),
        ("alloc_table", "app", False),
        ("big_malloc", "app", False),
        ("<app::Table as core::default::Default>::default", "app", False),
        ("load", "libcrypto.so.3", False),
    ],
)
def test_only_allocator_frames_are_skipped(name, dso, is_skipped):
    assert is_allocator_frame(Function(name, dso)) == is_skipped
