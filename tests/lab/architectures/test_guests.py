"""The product on the POWER and Arm PMUv3 drivers, against the same guest's perf and the workload's known answers.

QEMU counts cycles and instructions and records POWER's branches. It marks no instruction, so POWER's memory events
open and take no sample. Its cycles are host time, so only counts of instructions and page faults are compared.
"""

import gzip
import json
import os
import signal
from collections import Counter
from functools import partial

import pytest

from scripts.hardware_check.checks import AGREES, CHECKS, NOT_CHECKED
from tests.lab.architectures import images, oracle, stacks
from tests.lab.architectures.images import PPC64LE, PYTHON
from tests.lab.debian_packages import fetch_program
from tests.lab.machine import CHECKOUT
from tests.lab.matrix import (
    TARGETS,
    VIEW_NAMES,
    assert_refused,
    find_supplied_fields,
    get_rows,
    parse_report,
    run_on_target,
    sum_rows,
)
from tests.lab.views import ENGINES, LIVE_ENGINES
from tests.records.reading import run_in_process

PAGE_COUNT = 50
MAX_ATTEMPT_COUNT = 5
CALLERS = ("main", "call_outer", "call_middle")
MARKED_INSTRUCTIONS = "record -e cpu/event=0x401e0/ --data --weight"
PERF_OPTIONS = {
    "profile": "record",
    "branches": "record -b",
    "hazards": MARKED_INSTRUCTIONS,
} | dict.fromkeys(("mem", "stages", "c2c"), "mem record")


def is_power(guest):
    return guest.architecture == PPC64LE


def get_workload(guest, mode):
    counts = {"spin": 20_000_000, "branches": 2_000_000, "faults": PAGE_COUNT}
    return str(guest.workload), mode, str(counts[mode])


def run_view(guest, engine, view, options, perf_options, command):
    """Return a live engine's report, or the file engine's of the guest's perf recording."""
    arguments = [view, *options, "--format", "json"]
    if engine == "file":
        recording = oracle.record_workload(guest, f"record {perf_options}", command)
        return parse_report(run_in_process(*arguments, "-i", recording, "--binary", guest.workload))
    return parse_report(guest.tool(*arguments, "--engine", engine, "--", *command), engine)


def repeat_until_sampled(run):
    """Return the first result of `run` that has rows of the workload's hot functions.

    On a loaded host QEMU delivers cycle overflows late, and the kernel can then choose a period longer than the run.
    """
    for _ in range(MAX_ATTEMPT_COUNT):
        result = run()
        if result.returncode or "spin_loop" in result.stdout or "add_three" in result.stdout:
            break
    return result


def select_loop_branches(counts, min_count):
    """Return the branches between take_branches and its callees. Those of its loop repeat."""
    functions = ("take_branches", "add_one", "add_two", "add_three")
    return {
        ends
        for ends, count in counts.items()
        if count >= min_count and all(end.startswith(functions) for end in ends)
    }


# The first test, so that a view is the first perf user after boot.
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("engine", LIVE_ENGINES)
@pytest.mark.parametrize("view", VIEW_NAMES)
def test_view_with_default_options_equals_perf(guest, view, engine, target):
    is_sampled = view in ("profile", "branches")
    workload = get_workload(guest, {"profile": "spin", "branches": "branches"}.get(view, "faults"))
    run = partial(run_on_target, guest, [view, "--engine", engine, "--format", "json"], target, workload)
    result = repeat_until_sampled(run) if is_sampled else run()
    recording = oracle.record_workload(guest, PERF_OPTIONS[view], workload)

    assert (recording is not None) == (view == "profile" or is_power(guest))
    if recording is None:
        assert_refused(result)
        return
    report = parse_report(result, engine)
    if not is_sampled:
        assert (get_rows(report), oracle.run_script(guest, recording, "ip")) == ([], "")
    elif view == "profile":
        [(expected_symbol, _)] = oracle.count_symbols(guest, recording).most_common(1)
        counts = sum_rows(report, ("comm", "dso", "symbol"))
        workload_counts = Counter({key: count for key, count in counts.items() if key[1] == "workload"})
        assert workload_counts.most_common(1)[0][0] == ("workload", "workload", expected_symbol)
        assert (expected_symbol, report["events"][0]["event"].partition(":")[0]) == ("spin_loop", "cycles")
    else:
        expected_branches = select_loop_branches(oracle.count_branches(guest, recording), 2)
        counts = sum_rows(report, ("from_code", "to_code"), "count")
        assert select_loop_branches(counts, 2) <= expected_branches <= select_loop_branches(counts, 1)
        assert len(expected_branches) == 7  # three calls, three returns and the loop


@pytest.mark.parametrize("engine", ENGINES)
def test_stacks_have_each_caller_once(guest, engine):
    options = ("-g", "--by", "stack", "-e", "page-faults") + (() if engine == "file" else ("-c", "1"))
    report = run_view(
        guest, engine, "profile", options, "-e page-faults -c 1 -g", get_workload(guest, "faults")
    )
    stack_counts = Counter()
    for row in get_rows(report):
        stack = row["keys"]["stack"]
        if row["samples"] and "main" in stack:
            stack_counts[tuple(stack[stack.index("main") :])] += row["samples"]

    assert stack_counts[*CALLERS, "touch_in_leaf"] == PAGE_COUNT
    assert stack_counts[*CALLERS, "touch_in_leaf_with_frame"] == PAGE_COUNT
    assert stack_counts[*CALLERS, "touch_around_call"] == 2 * PAGE_COUNT
    assert stack_counts[*CALLERS, *["touch_recursively"] * 3] == PAGE_COUNT
    if engine != "file":  # the host has neither the guest's libc nor its kallsyms
        [(stack, count)] = [(stack, count) for stack, count in stack_counts.items() if "vfs_read" in stack]
        assert (stack[:4], stack[-3:-1], count) == (
            (*CALLERS, "touch_in_kernel"),
            ("vfs_read", "read_zero"),
            PAGE_COUNT,
        )
        assert len(set(stack)) == len(stack)


@pytest.mark.parametrize("engine", ENGINES)
def test_stacks_without_frame_pointers_are_unwound(guest, engine):
    program = images.build_workload(guest.architecture, "-fomit-frame-pointer")
    command, options = (str(program), "faults", "10"), ("-e", "page-faults:u", "--call-graph", "dwarf,16384")
    arguments = ("profile", "--by", "stack", "--format", "json")
    if engine == "file":
        recording = guest.create_directory() / "perf.data"
        # With SVE, perf's default registers include VG, which a software event cannot sample.
        registers = () if is_power(guest) else ("--user-regs=x29,lr,sp,pc",)
        record = ("perf", "record", "-N", "--no-bpf-event", "-c", "1", "-m", "8M", *options, *registers)
        guest.run([*record, "-o", recording, "--", *command], check=True)
        sources = ("--symfs", images.fetch_root(guest.architecture), "--binary", program)
        report = parse_report(run_in_process(*arguments, "-i", recording, *sources))
    else:
        report = parse_report(
            guest.tool(*arguments, *options, "-c", "1", "--engine", engine, "--", *command), engine
        )
    stack_counts = Counter()
    for row in get_rows(report):
        if "main" in (stack := row["keys"]["stack"]):
            assert stack[0] != "[incomplete]" and stack.index("main") >= 2, stack
            stack_counts[tuple(stack[stack.index("main") :])] += row["samples"]

    assert stack_counts[*CALLERS, "touch_in_leaf"] == stack_counts[*CALLERS, "touch_in_leaf_with_frame"] == 10
    assert stack_counts[*CALLERS, "touch_around_call"] == 20
    assert stack_counts[*CALLERS, *["touch_recursively"] * 3] == 10
    if engine != "file":  # the host does not have the guest's vDSO
        [stack] = [stack for stack in stack_counts if stack[-2:] == ("handle_signal", "touch_in_leaf")]
        assert (stack[:4], len(stack)) == ((*CALLERS, "signal_from_sized_frame"), 8)


@pytest.mark.parametrize("engine", LIVE_ENGINES)
@pytest.mark.parametrize("program", ["python", "xz", "short-lived"])
def test_stacks_of_debians_programs_are_complete_by_default(guest, program, engine):
    command = {
        "python": (PYTHON, "-S", "-c", "import json; json.dumps(sorted(range(30_000), key=str))"),
        "xz": (images.fetch_xz(guest.architecture), "-T2", "-1", "--stdout", "/usr/bin/dash"),
        "short-lived": stacks.SHORT_LIVED_COMMAND,
    }[program]
    if program == "xz":
        command = ("sh", "-c", 'exec "$@" >/dev/null', "sh", *command)

    stacks.assert_complete(
        stacks.profile_stacks(guest, "-e", "cpu-clock", "--engine", engine, "--", *command)
    )


@pytest.mark.parametrize("engine", LIVE_ENGINES)
def test_stacks_cross_callbacks_signals_and_the_vdso(guest, engine):
    program = images.build_workload(guest.architecture, "-fomit-frame-pointer", images.STACK_WORKLOAD_SOURCE)
    stacks.assert_known_stacks(guest, engine, program, stacks.C_STACKS)


@pytest.mark.parametrize("engine", LIVE_ENGINES)
def test_stacks_of_a_stripped_go_program(guest, engine):
    # The raw engine copies the heap above a goroutine's stack too, which is more than an emulated CPU can read.
    options = ("--call-graph", "dwarf,4096") * (engine == "raw")
    program = images.build_go_workload(guest.architecture)
    stacks.assert_known_stacks(guest, engine, program, stacks.GO_STACKS, *options)


def test_stacks_of_a_tracepoint(guest):
    program = images.build_workload(guest.architecture, "-fomit-frame-pointer", images.STACK_WORKLOAD_SOURCE)
    event = stacks.profile_stacks(guest, "-e", "syscalls:sys_enter_setitimer", "--", program, 300, "timer")

    assert event["trust"]["incomplete_stacks"] == 0 < event["trust"]["stacks"]
    assert all("main run_timer setitimer" in stack for stack in stacks.count_stacks(event))


def test_stat_counts_equal_perf(guest):
    workload = (str(guest.workload), "spin", "1000000")
    tolerances = {"page-faults": 10} | ({"instructions": 2} if is_power(guest) else {})
    results = list(
        CHECKS["counts"]._replace(tolerances=tolerances).run(guest, workload, guest.create_directory())
    )
    default_counters = json.loads(guest.tool("stat", "--format", "json", "--", *workload, check=True).stdout)

    assert [result.outcome for result in results] == [AGREES] * len(tolerances), results
    assert any(counter["event"] == "cycles" and counter["value"] for counter in default_counters["counters"])


def test_stat_topdown_is_refused_as_by_perf(guest):
    assert guest.run(["perf", "stat", "--topdown", "true"]).returncode
    assert_refused(guest.tool("stat", "--topdown", "--", "true"))


@pytest.mark.parametrize("engine", LIVE_ENGINES)
def test_top_batch_shows_the_workload(guest, engine):
    workload = get_workload(guest, "spin")
    result = repeat_until_sampled(partial(guest.tool, "top", "--batch", "--engine", engine, "--", *workload))

    assert (result.returncode, "spin_loop" in result.stdout) == (0, True), result.stderr


def test_agent_stores_each_supported_view(guest):
    directory = guest.create_directory()
    with guest.start_tool("agent", "--dir", directory) as agent:
        agent.wait_for_output("with a report every")
        guest.run(get_workload(guest, "branches"), check=True)
        agent.send_signal(signal.SIGTERM)
        result = agent.wait()
    reports = [json.loads(gzip.decompress(path.read_bytes())) for path in directory.glob("*.gz")]
    sampled_views = {report["view"] for report in reports if get_rows(report)}

    assert result.returncode == 0, result.stderr
    assert {report["view"] for report in reports} == (
        {"profile", "mem", "branches"} if is_power(guest) else {"profile"}
    )
    assert sampled_views == ({"profile", "branches"} if is_power(guest) else {"profile"})


def test_doctor_equals_the_views(guest):
    findings = json.loads(guest.tool("doctor", "--format", "json").stdout)["findings"]
    answers = {view: {} for view in (*VIEW_NAMES, "offcpu")}
    for finding in findings:
        answers[finding["view"]][finding["field"]] = finding["answer"]

    assert set(answers.pop("profile").values()) == {"yes"}
    assert set(answers.pop("offcpu").values()) == {"yes"}
    # The first test shows that c2c takes no sample on POWER, and is refused on arm64.
    assert answers.pop("c2c") == {"hitm": "could not tell" if is_power(guest) else "no"}
    for view, fields in answers.items():
        workload = get_workload(guest, "branches" if view == "branches" else "faults")
        supplied_fields = find_supplied_fields(guest, view, list(fields), "--", *workload)
        assert {field for field, answer in fields.items() if answer == "yes"} == supplied_fields
        assert (set(fields.values()) == {"no"}) == (not is_power(guest)), fields
        assert supplied_fields == (
            {"from", "to", "mispredicted"} if view == "branches" and is_power(guest) else set()
        )


@pytest.mark.parametrize(
    ("name", "function"), [("profile", "spin_loop"), ("branches", "take_branches"), ("mem", ""), ("c2c", "")]
)
def test_hardware_check(guest, name, function, monkeypatch):
    monkeypatch.setenv(
        "PATH", str(fetch_program("sid", "linux-perf", "usr/bin/perf").parent), prepend=os.pathsep
    )
    workload = get_workload(guest, {"profile": "spin", "branches": "branches"}.get(name, "faults"))
    check = CHECKS[name]._replace(function=function or "touch_*")
    results = list(check.run(guest, workload, guest.create_directory()))

    if name == "profile" or (name == "branches" and is_power(guest)):
        # The known answers are of other programs on real hardware, and shares of host time vary between runs.
        compared = [result for result in results if not result.subject.startswith("known answer")]
        assert [result.detail.startswith("perf ") for result in compared] == [True] * 3, results
        assert compared[0].outcome == AGREES, results  # both tools read perf's file
    else:
        assert [result.outcome for result in results] == [NOT_CHECKED], results


@pytest.mark.parametrize("engine", ENGINES)
def test_branch_targets(guest, engine):
    workload = get_workload(guest, "branches")
    if not is_power(guest):
        assert oracle.record_workload(guest, PERF_OPTIONS["branches"], workload) is None
        assert_refused(guest.tool("branches", "--targets", "--", *workload))
        return
    period = ["-c", "200000"]  # at a frequency, the kernel can choose a period longer than the run
    options = ["--targets", *period * (engine != "file")]
    report = run_view(guest, engine, "branches", options, " ".join(["-b", *period]), workload)
    counts = sum_rows(report, ("from_symbol", "to_symbol"), "count")
    call_counts = {target: count for (source, target), count in counts.items() if source == "take_branches"}

    assert call_counts.keys() == {"add_two", "add_three"}
    assert call_counts["add_two"] > 1.5 * call_counts["add_three"]
    assert all(row["keys"]["from"] and row["keys"]["to"] for row in get_rows(report))


@pytest.mark.parametrize("engine", LIVE_ENGINES)
def test_every_period_is_a_sample_or_a_drop(guest, engine):
    """Until it tested for a marked event, POWER's driver dropped all of these samples, as SIER is 0 in QEMU."""
    event, period = ("instructions:u", 100_000) if is_power(guest) else ("page-faults", 1)
    workload = (str(guest.workload), "spin", "1000000")
    recording = oracle.record_workload(guest, f"record -e {event} -c {period} --data", workload)
    sample_count = len(oracle.run_script(guest, recording, "ip").split())
    lost_count = 0 if sample_count else oracle.count_lost_samples(guest, recording)
    options = ("-e", event, "-c", period, "--by", "level", "--engine", engine, "--format", "json")
    [report] = json.loads(guest.tool("profile", *options, "--", *workload, check=True).stdout)["events"]

    assert report["totals"]["samples"] == pytest.approx(sample_count, rel=0.15)
    assert report["lost"] == ({"dropped_by_pmu": pytest.approx(lost_count, rel=0.15)} if lost_count else {})


def test_sampled_address_equals_the_callchain_with_the_guests_own_bcc(guest):
    """Runs as on Linux 6.1, which fills in perf_sample_data after the program. Debian's POWER 6.1 has no BTF."""
    script = (
        "from bpftrace_perf import cli; from bpftrace_perf.engines.bpf import offsets; "
        "old_offsets = offsets.get_kernel_offsets()._replace(prepares_samples=False); "
        "offsets.get_kernel_offsets = lambda: old_offsets; cli.main()"
    )
    options = ("-e", "cycles", "--by", "symbol,stack", "--engine", "bpf", "--format", "json")
    command = [PYTHON, "-c", script, "profile", *options, "--", *get_workload(guest, "spin")]
    rows = get_rows(parse_report(guest.run(command, env={"PYTHONPATH": str(CHECKOUT)}, timeout=900), "bpf"))
    keys = [row["keys"] for row in rows if row["samples"]]

    assert "spin_loop" in {key["symbol"] for key in keys}
    assert [key["symbol"] for key in keys] == [key["stack"][-1] for key in keys]
