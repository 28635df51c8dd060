"""Equivalence of the engines, and automatic engine selection."""

import json
import random

import pytest

from tests.lab.cache import run_command
from tests.lab.data_sources import L1_LOAD, L3_LOAD, LEVELS, RAM_LOAD
from tests.lab.expected import WEIGHT_PARTS, assert_rows, build_branch_rows, build_sample_rows
from tests.lab.script import FUNCTIONS, MAX_BRANCHES, Branch, Sample, SymbolAddress, pack_weights
from tests.lab.views import ENGINES, Views, create_views, get_only_event, index_rows_by_key, sum_by_key

TRACING = "/sys/kernel/tracing"
ROUNDS = 37


def generate_samples():
    rng = random.Random(7)

    def make_address():
        return SymbolAddress(rng.choice(FUNCTIONS), rng.randrange(4))

    def make_branch():
        is_mispredicted = rng.random() < 0.2
        return Branch(
            make_address(), make_address(), is_mispredicted, not is_mispredicted, cycles=rng.randrange(50)
        )

    paths = [tuple(rng.choices(FUNCTIONS, k=rng.randint(1, 6))) for _ in range(20)]
    return [
        Sample(
            ip=make_address(),
            addr=SymbolAddress("table", rng.randrange(65536)),
            period=rng.randint(1, 10**6),
            weight=pack_weights(rng.randrange(2000), rng.randrange(300), rng.randrange(20)),
            data_src=rng.choice([L1_LOAD, L3_LOAD, RAM_LOAD]),
            branches=tuple(make_branch() for _ in range(rng.randint(1, MAX_BRANCHES))),
            callers=path,
        )
        for path in paths
        for _ in range(25)
    ]


# For each command line: the keys to index by, and a function that builds the expected rows.
CALLS = {
    "mem": (
        ("symbol", "level"),
        lambda stream: build_sample_rows(stream, lambda s: (s.ip.symbol, LEVELS[s.data_src]), ["latency"]),
    ),
    "stages": (("symbol",), lambda stream: build_sample_rows(stream, lambda s: s.ip.symbol, WEIGHT_PARTS)),
    "branches --by from_symbol,to_symbol": (
        ("from_symbol", "to_symbol"),
        lambda stream: build_branch_rows(
            stream, lambda make_branch: (make_branch.from_.symbol, make_branch.to.symbol)
        ),
    ),
    "profile --call-graph fp": (
        ("stack",),
        lambda stream: build_sample_rows(stream, lambda s: ("main", *s.callers, s.ip.symbol)),
    ),
}


@pytest.mark.parametrize("call", CALLS)
def test_all_engines_give_equal_rows(guest, call):
    stream = generate_samples()
    workload = guest.emit_command(stream)
    bpf, raw, file = (
        get_only_event(create_views(guest, engine).report(call, workload)) for engine in ENGINES
    )

    assert bpf["rows"] == raw["rows"] == file["rows"]
    assert bpf["totals"] == raw["totals"] == file["totals"]
    keys, build_rows = CALLS[call]
    actual = index_rows_by_key(bpf, *keys)
    if keys == ("stack",):
        actual = {stack[stack.index("main") :]: row for stack, row in actual.items()}
    assert_rows(actual, build_rows(stream))


def run_with_auto_engine(guest, call, command):
    return json.loads(guest.tool(*call.split(), "--format", "json", "--", *command, check=True).stdout)


def test_auto_selects_raw_only_if_bpf_lacks_page_sizes(guest):
    workload = guest.emit_command([Sample(addr=SymbolAddress("table"))] * 3)
    report = run_with_auto_engine(guest, "mem --by page_size,cacheline", workload)
    event = get_only_event(report)

    reasons = [note for note in report["notes"] if "raw" in note and "page sizes" in note]
    assert (event["engine"], len(reasons)) == {"6.1": ("raw", 1), "6.12": ("bpf", 0)}[guest.series]
    assert sum_by_key(event, "page_size") == {4096: 3}


@pytest.fixture
def uprobe(guest):
    """A uprobe on the emitter's `scan`, whose file offset equals its address."""
    symbols = map(str.split, run_command("nm", "--defined-only", guest.emitter).splitlines())
    [offset] = [address for address, _, name in symbols if name == "scan"]
    guest.run(f"echo 'p:lab/scan {guest.emitter}:0x{offset}' >>{TRACING}/uprobe_events", check=True)
    yield "lab:scan"
    # An event that has just been closed may hold the probe a little longer.
    guest.run(f"until echo -:lab/scan >>{TRACING}/uprobe_events; do sleep 0.2; done", timeout=20, check=True)


@pytest.fixture
def tracepoint():
    return "syscalls:sys_enter_write"


@pytest.mark.parametrize(
    ("kind", "expected"), [("tracepoint", {"emit": 3 * ROUNDS}), ("uprobe", {"scan": 2 * ROUNDS})]
)
def test_trace_events_without_stacks_are_counted_by_raw_and_refused_by_bpf(request, guest, kind, expected):
    call = f"profile -e {request.getfixturevalue(kind)} --by symbol"
    three_writes = [Sample(callers=path) for path in [("scan",), ("parse",), ("serve", "scan")]]
    workload = guest.emit_command(three_writes, "--repeat", ROUNDS)

    assert sum_by_key(get_only_event(Views(guest, "raw").report(call, workload))) == expected
    auto_event = get_only_event(run_with_auto_engine(guest, call, workload))
    assert (auto_event["engine"], sum_by_key(auto_event)) == ("raw", expected)
    bpf_result = guest.tool(*Views(guest, "bpf").build_arguments(call), "--", *workload)
    assert (bpf_result.returncode, bpf_result.stdout) == (1, "")
    assert "tracepoint" in bpf_result.stderr
    assert "raw engine" in bpf_result.stderr


@pytest.fixture
def kprobe(guest):
    guest.run(f"echo 'p:lab/write ksys_write' >>{TRACING}/kprobe_events", check=True)
    yield "lab:write"
    guest.run(f"until echo -:lab/write >>{TRACING}/kprobe_events; do sleep 0.2; done", timeout=20, check=True)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["tracepoint", "uprobe", "kprobe"])
def test_trace_events_have_equal_stacks_in_both_engines(request, guest, kind):
    call = f"profile -e {request.getfixturevalue(kind)} --by symbol,stack"
    three_writes = [Sample(callers=path) for path in [("scan",), ("parse",), ("serve", "scan")]]
    workload = guest.emit_command(three_writes, "--repeat", ROUNDS)
    bpf_rows, raw_rows = (
        sorted((row["keys"]["symbol"], row["keys"]["stack"], row["samples"]) for row in event["rows"])
        for event in (
            get_only_event(Views(guest, engine).report(call, workload)) for engine in ("bpf", "raw")
        )
    )
    assert bpf_rows == raw_rows
    assert sum(sample_count for *_, sample_count in bpf_rows) == (2 if kind == "uprobe" else 3) * ROUNDS


@pytest.mark.full
@pytest.mark.parametrize(("cpu", "expected_count"), [(0, 0), (1, ROUNDS)])
def test_probe_stacks_are_limited_to_the_target_cpus(guest, uprobe, cpu, expected_count):
    workload = ["taskset", "-c", "1", *guest.emit_command([Sample(callers=("scan",))], "--repeat", ROUNDS)]
    event = get_only_event(Views(guest, "bpf").report(f"profile -e {uprobe} -g -C {cpu}", workload))
    assert event["totals"]["samples"] == expected_count


def test_program_compiled_in_guest_runs(guest):
    """In every other test, the host compiles the program."""
    guest_compile_env = {"LAB_HOST_COMPILER": "", "XDG_CACHE_HOME": "/tmp/empty-cache"}
    views = Views(guest, "bpf")
    workload = guest.emit_command([Sample(SymbolAddress("scan"), weight=9, data_src=L3_LOAD)] * 5)
    result = guest.tool(
        *views.build_arguments("mem --format json"), "--", *workload, env=guest_compile_env, check=True
    )

    assert sum_by_key(get_only_event(views.parse_report(result.stdout))) == {("scan", "L3"): 5}
