"""`profile`: events, symbols and stacks, with a PMU and without."""

import re

import pytest

from tests.lab.cache import run_command
from tests.lab.machine import CHECKOUT
from tests.lab.script import CYCLES, INSTRUCTIONS, Sample, SymbolAddress
from tests.lab.views import also_from_a_recording, get_only_event, sum_by_key

BUSY_LOOP = ["sh", "-c", "i=0; while [ $i -lt 20000 ]; do i=$((i+1)); done"]


def find_kernel_address(guest, symbol):
    return int(guest.run(["grep", "-m1", f" {symbol}$", "/proc/kallsyms"], check=True).stdout.split()[0], 16)


def test_default_is_cycles_at_maximum_precision(guest, views):
    samples = [Sample(SymbolAddress("scan", 255), period=1, config=CYCLES)] * 50
    samples += [Sample(find_kernel_address(guest, "vfs_read") + 5, period=20, config=CYCLES)] * 3
    samples += [
        Sample(SymbolAddress("lookup"), period=89, config=CYCLES),
        Sample(0x10, period=1, config=CYCLES),
    ]
    event = get_only_event(views.play("profile", samples))

    assert guest.last_attr().items() >= {"type": 0, "config": 0, "freq": 1, "precise_ip": 2}.items()
    assert list(sum_by_key(event, "symbol", member="share").items()) == [
        ("lookup", 0.445),
        ("vfs_read", 0.3),
        ("scan", 0.25),
        ("[unknown]", 0.005),
    ]
    assert sum_by_key(event)["emitter", "emitter", "scan"] == 50
    assert event["trust"]["unnamed"] == 1


def test_each_event_syntax_gets_only_matching_samples(guest, views):
    samples = [Sample(SymbolAddress("lookup"), config=CYCLES)] * 2 + [
        Sample(SymbolAddress("scan"), config=INSTRUCTIONS)
    ] * 3
    samples += [Sample(SymbolAddress("parse"), config=0x1A2)] * 4 + [
        Sample(SymbolAddress("flush"), config=0x0284_10D1)
    ] * 5
    samples += [Sample(find_kernel_address(guest, "vfs_read"), config=CYCLES)]
    expected = {
        "cycles:u": {"lookup": 2},
        "cycles:k": {"vfs_read": 1},
        "cpu/instructions/": {"scan": 3},
        "r1a2:p": {"parse": 4},
        "cpu/event=0xd1,umask=0x10,edge,inv,cmask=2/": {"flush": 5},
        "branch-misses": {},
    }
    first, *others = expected
    report = views.play(f"profile -e {first} -e {','.join(others)}", samples)

    assert {event["event"]: sum_by_key(event, "symbol") for event in report["events"]} == expected


def test_unsupported_precision_is_rejected(guest, views):
    result = guest.tool(*views.build_arguments("profile -e cycles:ppp"), "--", "true")

    assert (result.returncode, result.stdout) == (1, "")
    assert "cycles:ppp" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    "event", ["cycles", "cycles:pp", "cycles:pp --call-graph fp", "cycles:upp --call-graph fp"]
)
def test_stacks_run_from_main_to_the_sampled_function(views, event):
    paths = {("serve",): 3, ("serve", "scan"): 5, ("parse", "insert") * 20: 2}
    samples = [
        Sample(SymbolAddress("lookup", 9), callers=path)
        for path, count in paths.items()
        for _ in range(count)
    ]
    event_report = get_only_event(views.play(f"profile -g -e {event}", samples))

    sample_counts = sum_by_key(event_report, "stack")
    stacks = {stack[stack.index("main") :]: count for stack, count in sample_counts.items()}
    assert stacks == {("main", *path, "lookup"): count for path, count in paths.items()}
    assert event_report["trust"]["incomplete_stacks"] == 0


@also_from_a_recording
def test_throttling_is_counted_and_warned_about(views):
    report = views.play("profile", [Sample(), Sample(throttle=True), Sample(), Sample(throttle=True)])
    event = get_only_event(report)

    assert (event["totals"]["samples"], event["trust"]["throttled"]) == (4, 2)
    assert any("throttled" in note for note in report["notes"])


def test_table_lists_symbols_by_share(views):
    table = views.table(
        "profile", [Sample(SymbolAddress("scan"), period=1)] * 3 + [Sample(SymbolAddress("lookup"), period=9)]
    )

    assert re.search(r"75\.0% +1 +emitter +emitter +lookup\n *25\.0% +3 +emitter +emitter +scan\n", table), (
        table
    )


def test_without_pmu_profile_uses_cpu_clock_and_other_views_fail(guest, views):
    with guest.without_pmu():
        report = views.report("profile", BUSY_LOOP)
        error_results = [
            guest.tool(*views.build_arguments(view), "--", "true") for view in ("mem", "stages", "branches")
        ]

    assert get_only_event(report)["event"] == "cpu-clock"
    assert sum_by_key(get_only_event(report), "comm")["sh"] > 0
    assert any("cpu-clock" in note for note in report["notes"])
    for result in error_results:
        assert (result.returncode, result.stdout) == (1, "")
        assert "PMU" in result.stderr
        assert "Traceback" not in result.stderr


def test_libraries_reusing_one_address_are_attributed_separately(guest, views):
    directory = guest.create_directory()
    compiler = ("gcc", "-O1", "-fno-omit-frame-pointer", "-pthread", CHECKOUT / "tests/workloads/faults.c")
    run_command(*compiler, "-o", directory / "faults")
    for name in ("first", "other"):
        run_command(*compiler, "-shared", "-fPIC", f"-DTOUCH={name}", "-o", directory / f"{name}.so")
    steps = ["hot", 1000]
    for name, faults in [("first", 300), ("other", 500), ("first", 70)]:
        steps += ["library", directory / f"{name}.so", name, faults]
    arguments = views.build_arguments("profile -e page-faults -c 1 --format json")
    result = guest.tool(*arguments, "--", directory / "faults", *steps, check=True)

    [_] = set(re.findall(r"^0x\w+$", result.stderr, re.MULTILINE))
    counts = sum_by_key(get_only_event(views.parse_report(result.stdout)), "dso", "symbol")
    expected = {("faults", "touch"): 1000, ("first.so", "first"): 370, ("other.so", "other"): 500}
    assert {key: counts.get(key) for key in expected} == expected, counts
