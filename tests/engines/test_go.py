"""Names, lines and stacks of Go programs, from their pclntab."""

import os
import re
import subprocess

import pytest

from bpftrace_perf.binary.go.pclntab import read_pclntab
from tests.skips import skip_unavailable
from tests.tool import Tool
from tests.unwind.test_tables import load_elf
from tests.workloads.go import build_go_program

MAIN = r"runtime\.goexit runtime\.main main\.main main\."
CGO = r"main\._Cfunc_\w+ runtime\.cgocall runtime\.asmcgocall"
# By workload: a pattern that selects stacks, and the pattern that they must match.
STACKS = {
    "leaf": (r"main\.main main\.spinInLeaf$", rf"{MAIN}spinInLeaf"),
    "memmove": (r"(copyBytes|main\.main) runtime\.memmove$", rf"{MAIN}copyBytes runtime\.memmove"),
    "cgo": (r"spin_in_c$", rf"{MAIN}callC {CGO} call_c spin_in_c"),
    "callback": (
        r"_cgoexp.*spinInLeaf$",
        rf"{MAIN}callThroughC {CGO} call_back spinInCallback crosscall2 runtime\.cgocallback .*spinInLeaf",
    ),
    "vdso": (r"time\.now \S*(vdso|clock_gettime)", rf"{MAIN}readClock time\.Now .*"),
    "systemstack": (
        r"ReadMemStats\.func1",
        rf"{MAIN}useSystemStack runtime\.ReadMemStats runtime\.systemstack .*",
    ),
    "morestack": (
        r"copystack runtime\.(memmove|stackalloc)",
        r"runtime\.goexit .*(main\.recurse|runtime\.\w+) runtime\.morestack runtime\.newstack .*",
    ),
    "mcall": (r"runtime\.gosched_m", rf"({MAIN}yieldProcessor (runtime\.Gosched )?)?runtime\.mcall .*"),
    "signal": (r"runtime\.sigtrampgo", r"runtime\.(goexit|mstart|mcall|morestack) .* runtime\.sigtramp .*"),
}
REPEATED = ["signal"] * 8 + ["systemstack"] * 2  # their selectors match about 5 and 14 samples in each run
BUILDS = {
    "default": (),
    "pie": ("-buildmode=pie",),
    "lld": ("-buildmode=pie", "-ldflags=-linkmode=external -extldflags=-fuse-ld=lld"),
}


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.full] * bool(BUILDS[name])) for name in BUILDS],
)
def program(request, tmp_path_factory):
    if os.uname().machine != "x86_64":
        skip_unavailable("the workload has x86-64 instructions")
    return build_go_program(tmp_path_factory.mktemp("go") / "program", *BUILDS[request.param])


def strip_program(program):
    subprocess.run(["llvm-objcopy-14", "--strip-all-gnu", program, f"{program}.stripped"], check=True)
    return program.with_suffix(".stripped")


def test_stacks_cross_the_runtimes_stack_switches(needs_root, program):
    report = Tool("bpf").report(
        "profile", "-e", "cpu-clock:u", "-F", 4999, "--by", "stack", "--", program, 80, *STACKS, *REPEATED
    )
    stacks = [
        (" ".join(stack).replace(".abi0", ""), count) for stack, count in report.samples("stack").items()
    ]
    for name, (selector, expected) in STACKS.items():
        selected = [(stack, count) for stack, count in stacks if re.search(selector, stack)]
        wrong = [(stack, count) for stack, count in selected if not re.fullmatch(expected, stack)]
        assert selected, name
        # The runtime's state is inconsistent for a few instructions of each switch.
        assert sum(count for _, count in wrong) <= 2 + sum(count for _, count in selected) / 10, (name, wrong)


def test_stripped_program_has_names_and_lines(needs_root, program):
    arguments = "-e", "cpu-clock:u", "--by", "symbol,line", "--", strip_program(program), 50, "leaf"
    keys = Tool("raw").report("profile", *arguments).event["rows"][0]["keys"]
    assert keys["symbol"] == "main.spinInLeaf"
    assert keys["line"] in ("main.go:18", "main.go:22", "main.go:23")


def test_frames_of_a_stripped_program_match_its_dwarf(program):
    table = read_pclntab(load_elf(strip_program(program).read_bytes()))
    addresses = [
        int(start + end) // 2 for start, end in zip(table.bounds[:-1:3], table.bounds[1::3], strict=False)
    ]
    listing = subprocess.check_output(
        ["llvm-symbolizer-14", f"--obj={program}"], input="\n".join(map(hex, addresses)), text=True
    )
    compared_count = inlined_count = 0
    for frames, block in zip(table.find_frames(addresses), listing.strip().split("\n\n"), strict=True):
        expected = re.findall(r"(.+)\n(.+):(\d+):\d+", block)
        # In files that cgo rewrites, the call lines in Go 1.19's DWARF ignore //line directives.
        if frames and all(path.endswith(".go") and "go_stacks" not in path for _, path, _ in expected):
            assert [(os.path.basename(path), line) for _, path, line in frames] == [
                (os.path.basename(path), int(line)) for _, path, line in expected
            ]
            # The pclntab abbreviates type arguments.
            assert [name.partition("[")[0] for name, _, _ in frames[:-1]] == [
                name.partition("[")[0] for name, _, _ in expected[:-1]
            ]
            compared_count, inlined_count = compared_count + 1, inlined_count + (len(frames) > 1)
    assert compared_count > 300 and inlined_count > 30
