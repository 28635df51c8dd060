"""Python functions in live runs. Each page fault is a sample, so the counts are exact."""

import os
import re
import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.skips import skip_unavailable
from tests.tool import REPOSITORY, Tool, read_until, start_process, wait_for_exit, wait_until
from tests.workloads import ARENA, PAGE

pytestmark = pytest.mark.usefixtures("needs_root")
TOOL = Tool("bpf")
SCRIPT = REPOSITORY / "tests/workloads/python_faults.py"
MODULE = "<module> (python_faults.py)"
IN_ARENA = "--where", f"addr >= {ARENA} and addr < {ARENA + 4000 * PAGE}"
SCENARIOS = [
    "lines",
    "methods",
    "generators",
    "coroutines",
    "without_gil",
    "threads",
    "callbacks",
    "größe",
    "recursion",
    "reuse",
    "fork",
]
LINES = {
    match[1]: f"{SCRIPT.name}:{number}"
    for number, text in enumerate(SCRIPT.read_text().splitlines(), 1)
    if (match := re.search(r"# line: (\w+)", text))
}
# Further interpreters to test, separated by colons.
INTERPRETERS = [sys.executable, *filter(None, os.environ.get("TEST_PYTHONS", "").split(":"))]


def make_command(*scenarios, python=sys.executable):
    return python, SCRIPT, ARENA, *scenarios


def get_warnings(report):
    return [warning for warning in report["notes"] if "Python" in warning]


@pytest.fixture(scope="module", params=INTERPRETERS)
def report(request):
    if os.geteuid():
        pytest.skip("loading BPF programs needs root")
    keys = "dso,symbol,line,stack"
    return TOOL.faults(*IN_ARENA, "--by", keys, "--", *make_command(*SCENARIOS, python=request.param))


def count_stacks_from(report, function):
    """Samples by the frames from the outermost `function` on, in the stacks that have it."""
    counts = Counter()
    for stack, count in report.samples("stack").items():
        if function in stack:
            counts[stack[stack.index(function) :]] += count
    return counts


def test_interpreter_time_goes_to_the_innermost_function_and_line(report):
    touch_count = 100 + 40 + 21 + 23 + 24 + 25 + 10 + 50 + 2
    assert report.samples("symbol", "line", dso="[python]") == {
        ("lines", LINES["first"]): 2 * 30,
        ("lines", LINES["second"]): 2 * 60,
        ("touch", LINES["touch"]): touch_count,
    }
    assert not get_warnings(report)


def test_native_code_keeps_its_symbol_and_its_python_caller_without_the_gil(report):
    assert report.samples("dso")["libc.so.6"] == 2 * 22
    callers = Counter()
    for stack, count in report.samples("stack", dso="libc.so.6").items():
        callers[stack[stack.index("without_gil") - 1]] += count
    assert callers == {MODULE: 22, "threads.<locals>.second": 22}


def test_stacks_have_no_frames_of_the_interpreter_between_functions(report):
    assert count_stacks_from(report, "methods") == {("methods", "Record.__init__", "touch"): 100}
    assert count_stacks_from(report, "generators") == {("generators", "produce", "touch"): 40}
    assert count_stacks_from(report, "größe") == {("größe", "计算", "𠀀", "touch"): 25}
    assert not any("_PyEval_EvalFrame" in frame for stack in report.samples("stack") for frame in stack)


def test_each_thread_has_its_own_stack(report):
    first = "threads.<locals>.first"
    assert count_stacks_from(report, first) == {(first, "touch"): 23, (first, "lines"): 90}
    assert not any(MODULE in stack for stack in report.samples("stack") if first in stack)


def test_coroutine_is_below_its_event_loop(report):
    [(stack, count)] = count_stacks_from(report, "coroutines").items()
    assert (stack[-2:], count) == (("handle", "touch"), 21)
    assert "BaseEventLoop._run_once" in stack


def test_native_frames_are_between_a_caller_and_its_callback(report):
    [(stack, count)] = count_stacks_from(report, "callbacks").items()
    assert (stack[-2:], count) == (("compare", "touch"), 24)
    assert any("qsort" in frame for frame in stack)


def test_recursion_is_complete_up_to_the_limit_and_then_marked(report):
    assert count_stacks_from(report, "recursion") == {("recursion", *["recurse"] * 901, "touch"): 5}
    assert report.samples("stack")[("[incomplete]", *["recurse"] * 1023, "touch")] == 5


def test_reused_code_address_gets_the_new_name(report):
    names = [*(f"generated_{index}" for index in range(50)), "in_child", "in_parent"]
    assert count_stacks_from(report, "run_renamed") == {("run_renamed", name, "touch"): 1 for name in names}


def test_functions_need_no_stacks_in_a_running_process_in_a_pid_namespace():
    with start_process("unshare", "--pid", "--fork", *make_command("wait", "threads")) as target:
        read_until(target.stdout, "ready\n")
        [pid] = Path(f"/proc/{target.pid}/task/{target.pid}/children").read_text().split()
        with TOOL.attached(*IN_ARENA, "-p", pid) as profiler:
            assert wait_for_exit(target, "\n").returncode == 0
            report = TOOL.parse_report(wait_for_exit(profiler))
    assert report.samples("symbol", dso="[python]") == {"touch": 23, "lines": 90}


def test_interpreter_is_found_when_a_shell_starts_it_through_the_loader():
    """The interpreter is then a library of the process, as libpython is."""
    command = "sh", "-c", '"$@"', "sh", "/lib64/ld-linux-x86-64.so.2", *make_command("sleep", "lines", "fork")
    if not os.path.exists(command[4]):
        skip_unavailable("the loader is not that of x86-64")
    assert TOOL.faults(*IN_ARENA, "--", *command).samples("symbol") == {"lines": 90, "touch": 2}


def test_waits_have_python_stacks_also_if_they_began_before_the_run():
    with start_process(*make_command("wait", "sleep")) as target:
        read_until(target.stdout, "ready\n")
        wait_until(
            lambda: Path(f"/proc/{target.pid}/syscall").read_text().split()[1:2] == ["0x0"]
        )  # read(0, ...)
        command = "sh", "-c", "echo sampling; exec cat"
        with TOOL.start("offcpu", "--format", "json", "-g", "-p", target.pid, "--", *command) as profiler:
            read_until(profiler.stderr, "sampling\n")
            assert wait_for_exit(target, "\n").returncode == 0
            report = TOOL.parse_report(wait_for_exit(profiler))
    functions = {stack[1] for stack in count_stacks_from(report, MODULE)}
    assert functions >= {"wait", "sleep"}


def test_native_only_shows_the_interpreter():
    report = TOOL.faults(*IN_ARENA, "--native-only", "--", *make_command("lines"))
    [(dso, count)] = report.samples("dso").items()
    assert re.match(r"(lib)?python3", dso) and count == 90
    assert not get_warnings(report)


@pytest.mark.full
@pytest.mark.parametrize(
    ("engine", "python", "reason"),
    [("raw", sys.executable, "only the BPF engine"), ("bpf", "python3.11", "older than CPython 3.13")],
)
def test_missing_frames_are_explained_once(engine, python, reason):
    if not shutil.which(python):
        skip_unavailable(f"{python} is not installed")
    report = Tool(engine).report("profile", "--", python, "-c", "for _ in range(3_000_000): pass")
    [warning] = get_warnings(report)
    assert reason in warning
    assert "[python]" not in report.samples("dso")


@pytest.mark.full
def test_names_survive_when_records_are_emitted_again():
    """Each drain starts a new generation, and only two are kept."""
    script = (
        "from bpftrace_perf import cli; from bpftrace_perf.engines.bpf import python_reader; "
        "python_reader._GENERATION_BYTES = 0; cli.main()"
    )
    scenarios = ["methods", "sleep"] * 4
    report = Tool("bpf", (sys.executable, "-c", script)).faults(
        *IN_ARENA, "-g", "--", *make_command(*scenarios)
    )
    assert count_stacks_from(report, "methods") == {("methods", "Record.__init__", "touch"): 400}
