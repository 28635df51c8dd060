"""`diff` as a gate: normalization, row matching, unfit input and output formats."""

import csv
import io
import json
import re
import time

import pytest

from bpftrace_perf.agent.history import History
from bpftrace_perf.model.aggregate import StringTable
from tests.records.reading import run_in_process
from tests.tool import PAGE_FAULT_OPTIONS, run_cli
from tests.views.diff_inputs import (
    MILLISECOND,
    make_attached_report,
    make_legacy_report,
    make_report,
    parse_saved_report,
    run_diff,
)

BASE = {"parse": 4000, "render": 4000}
PASSED, REGRESSION, WRONG_CALL, NOT_COMPARABLE = range(4)


@pytest.fixture
def gate(tmp_path):
    def run_gate(before, after, *options):
        """Return the exit status and the JSON output."""
        finished = run_diff(tmp_path, before, after, "--fail-over", 5, "--format", "json", *options)
        return finished.returncode, json.loads(finished.stdout or "null")

    return run_gate


def get_costs(result):
    """Return each row's cost before and after, in milliseconds."""
    return {
        tuple(map(str, row["keys"].values())): (
            row["cost"]["before"] / MILLISECOND,
            row["cost"]["after"] / MILLISECOND,
        )
        for row in result["events"][0]["rows"]
    }


@pytest.mark.parametrize(
    ("after", "normalize", "expected"),
    [
        ({"parse": 8000, "render": 8000}, (), REGRESSION),
        ({"parse": 8000, "render": 8000}, ("--normalize", "total"), PASSED),
        ({"parse": 1000, "render": 4000}, (), PASSED),
        ({"parse": 1000, "render": 4000}, ("--normalize", "total"), REGRESSION),
        ({"parse": 2000, "render": 6000}, (), REGRESSION),
        (BASE | {"log": 60}, (), PASSED),
        (BASE | {"log": 200}, (), REGRESSION),
    ],
)
def test_gate_of_commands(gate, after, normalize, expected):
    assert gate(make_report(BASE), make_report(after), *normalize)[0] == expected


@pytest.mark.parametrize("convert", [dict, make_legacy_report])
def test_commands_are_compared_per_run_and_other_targets_per_second(gate, convert):
    doubled = {symbol: 2 * count for symbol, count in BASE.items()}
    for make, normalization, expected in ((make_report, "none", 100), (make_attached_report, "time", 0)):
        _, result = gate(convert(make(BASE, duration=10)), convert(make(doubled, duration=20)))
        [event] = result["events"]
        assert (result["normalize"], event["unit"]) == (normalization, "nanoseconds")
        assert event["total"]["change"] == expected


def test_normalize_overrides_the_default(gate):
    before, after = make_attached_report(BASE, duration=10), make_attached_report(BASE, duration=5)
    assert gate(before, after)[1]["events"][0]["total"]["after"] == 1600 * MILLISECOND
    assert (gate(before, after)[0], gate(before, after, "--normalize", "none")[0]) == (REGRESSION, PASSED)


def test_intervals_of_a_command_are_one_run(gate):
    half = {symbol: count // 2 for symbol, count in BASE.items()}
    _, result = gate([make_report(half, exit_status=None), make_report(half)], make_report(BASE))
    assert (result["runs"], result["events"][0]["total"]["change"]) == ({"before": 1, "after": 1}, 0)


def test_several_reports_on_each_side(tmp_path):
    totals = {"a1": 1000, "a2": 1400, "a3": 1200, "b1": 1500, "b2": 1100}
    for name, count in totals.items():
        (tmp_path / name).write_text(json.dumps(make_report({"parse": count})))
    before, after = sorted(tmp_path.glob("a*")), sorted(tmp_path.glob("b*"))
    assert run_in_process("show", *before, "-o", tmp_path / "merged.json").returncode == 0
    for paths in (before, [tmp_path / "merged.json"]):
        finished = run_in_process("diff", *paths, "--vs", *after, "--fail-over", 5, "--format", "json")
        result = json.loads(finished.stdout)
        assert (finished.returncode, result["noise"], result["runs"]) == (
            PASSED,
            "runs",
            {"before": 3, "after": 2},
        )
        assert get_costs(result) == {("app", "app", "parse"): (1200, 1300)}
        assert "within noise" in finished.stderr
    single = run_in_process("diff", before[0], after[0], "--fail-over", 5)
    assert (single.returncode, "Only sampling noise was judged" in single.stdout) == (REGRESSION, True)


@pytest.mark.parametrize("arguments", ["a --vs", "--vs a b", "a --vs b --vs c", "a b c", "a b --normalize x"])
def test_usage_errors(arguments):
    assert run_in_process("diff", *arguments.split()).returncode == WRONG_CALL


def test_mixed_rates_survive_saving(tmp_path):
    parts = [
        make_attached_report({"parse": 100}, period=period) for period in (MILLISECOND, 1000 * MILLISECOND)
    ]
    (tmp_path / "parts.json").write_text("".join(map(json.dumps, parts)))
    assert run_in_process("show", tmp_path / "parts.json", "-o", tmp_path / "merged.json").returncode == 0
    saved = json.loads(run_in_process("show", tmp_path / "merged.json", "--format", "json").stdout)
    assert saved["events"][0]["rows"][0]["period_squares"] == pytest.approx(100 * (1e6**2 + 1e9**2))


INCOMPARABLE_REPORTS = {
    "signal SIGSEGV": make_report(BASE, exit_status=139),
    "exit status 1": [make_report(BASE), make_report(BASE, exit_status=1), make_report(BASE)],
    "partial": make_report(BASE, partial=True),
    "7 samples of cpu-clock were lost": make_report(BASE, event={"lost": {"ring_full": 7}}),
    "throttled": make_report(BASE, event={"trust": {"throttled": 2}}),
    "same privilege": make_report(BASE, event={"privilege_levels": ["user"]}),
    "user code": make_legacy_report(
        make_report(BASE, notes=["sampling user code only: kernel code needs root"])
    ),
    "different privilege levels": [
        make_report(BASE),
        make_report(BASE, event={"privilege_levels": ["user"]}),
    ],
    "no samples": make_report({}),
    "--duration ended": make_report(BASE, exit_status=None),
    "another target": make_attached_report(BASE),
    "only one side has page-faults": make_report(BASE)
    | {"events": make_report(BASE)["events"] + make_report(BASE, event={"event": "page-faults"})["events"]},
}


@pytest.mark.parametrize("reason", INCOMPARABLE_REPORTS)
def test_incomparable_reports_are_reported_and_never_pass(tmp_path, reason):
    for sides in (
        (make_report(BASE), INCOMPARABLE_REPORTS[reason]),
        (INCOMPARABLE_REPORTS[reason], make_report(BASE)),
    ):
        ungated = run_diff(tmp_path, *sides)
        assert (ungated.returncode, reason in ungated.stdout, reason in ungated.stderr) == (
            PASSED,
            True,
            True,
        )
        assert run_diff(tmp_path, *sides, "--fail-over", 5).returncode == NOT_COMPARABLE


def test_unreadable_input_is_not_a_regression(tmp_path):
    assert run_diff(tmp_path, make_report(BASE), {"view": "profile"}).returncode == NOT_COMPARABLE
    assert (
        run_in_process("diff", tmp_path / "absent.json", tmp_path / "before.json").returncode
        == NOT_COMPARABLE
    )


def test_filter_that_matches_nothing_does_not_pass(gate):
    assert gate(make_report(BASE), make_report(BASE), "--where", "symbol == typo")[0] == NOT_COMPARABLE


def test_output_names_the_filter(tmp_path):
    finished = run_diff(tmp_path, make_report(BASE), make_report(BASE), "--where", "symbol == parse")
    assert "shares are of the samples where symbol == parse" in finished.stdout


def test_event_that_never_occurred_before(gate):
    event = {"event": "major-faults", "unit": "count", "sampling": {"period": 1, "count": 0}}
    never, often = make_report({}, 1, event=event), make_report({"load": 500}, 1, event=event)
    assert [gate(*sides)[0] for sides in ((never, often), (often, never), (never, never))] == [
        REGRESSION,
        0,
        0,
    ]


@pytest.mark.parametrize(
    ("missing_ages", "expected"),
    [((), PASSED), ((1,), PASSED), ((19, 20), NOT_COMPARABLE), ((5,), NOT_COMPARABLE)],
)
def test_history_must_cover_both_spans(tmp_path, missing_ages, expected):
    """Intervals of a minute. The one that started a minute ago may still be open."""
    history, now = History(str(tmp_path), pytest.fail), time.time()
    for age in set(range(1, 21)) - set(missing_ages):
        saved = make_attached_report(BASE, start=now - 60 * age, duration=60)
        history.add(parse_saved_report(saved, StringTable()), 1e9, 1 << 30)
    history.close()
    finished = run_in_process("diff", "--dir", tmp_path, "--since", "10m", "--fail-over", 5)
    assert (finished.returncode, "history covers only" in finished.stderr) == (expected, bool(expected))
    assert "total time ~+0.0% (133.3 to 133.3 ms/s)" in finished.stdout


def make_program_report(name, symbols, build_id=None, command=("sh", "run.sh"), comm=None):
    counts = {(comm or name[:15], name, symbol.format(name)): 1000 for symbol in symbols}
    return make_report(counts, build_ids={f"/bin/{name}": [build_id]} if build_id else {}, command=command)


@pytest.mark.parametrize(
    ("before", "after", "expected_symbols"),
    [
        (
            ("old", ["{}+0x10", "{}+0x20"], "aa"),
            ("new", ["{}+0x10", "{}+0x20"], "aa"),
            {"new+0x10", "new+0x20"},
        ),
        (("old", ["{}+0x10", "{}+0x20"], "aa"), ("new", ["{}+0x18", "{}+0x28"], "bb"), {"new (no symbol)"}),
        (("app", ["{}+0x10"], "aa"), ("app", ["{}+0x18"], "bb"), {"app (no symbol)"}),
        (("a-very-long-name-1", ["f", "g"], "aa"), ("another-long-name-2", ["f", "g"], "bb"), {"f", "g"}),
        (("libz.so.1.2", ["f"], "aa", None, "app"), ("libz.so.1.3", ["f"], "bb", None, "app"), {"f"}),
        (("perl", ["f"], "aa", None, "old.pl"), ("perl", ["f"], "aa", None, "new.pl"), {"f"}),
        (
            ("[anon]", ["{}+0x7f10"], None, None, "node"),
            ("[anon]", ["{}+0x7a20"], None, None, "node"),
            {"[anon] (no symbol)"},
        ),
    ],
)
def test_rows_match_across_renames_and_unnamed_code(gate, before, after, expected_symbols):
    status, result = gate(make_program_report(*before), make_program_report(*after))
    costs = get_costs(result)
    assert (status, {symbol for _, _, symbol in costs}) == (PASSED, expected_symbols)
    assert all(before_cost == after_cost for before_cost, after_cost in costs.values())


def test_unrelated_libraries_are_not_matched(gate):
    before = make_program_report("libz.so", ["inflate"], "aa", comm="app")
    after = make_program_report("libssl.so", ["encrypt"], "bb", comm="app")
    assert {dso for _, dso, _ in get_costs(gate(before, after)[1])} == {"libz.so", "libssl.so"}


def test_unnamed_frames_match_in_stacks(gate):
    sides = [make_report({"f": 1000}) for _ in "ab"]
    for side, frame in zip(sides, ("[anon]+0x7f10", "[anon]+0x7a20"), strict=True):
        side["events"][0]["by"] = ["stack"]
        side["events"][0]["rows"][0]["keys"] = {"stack": ["main", frame, "memcpy"]}
    assert list(get_costs(gate(*sides)[1]).values()) == [(1000, 1000)]


@pytest.mark.parametrize(("key", "values"), [("ip", ("0x55aa1234", "0x56bb7234")), ("pid", (100, 200))])
def test_randomized_keys_are_left_out(gate, key, values):
    sides = [make_report({("parse", value): 1000}, by=("symbol", key)) for value in values]
    status, result = gate(*sides)
    assert (status, get_costs(result)) == (PASSED, {("parse",): (1000, 1000)})
    assert gate(*sides, "--by", key)[0] == NOT_COMPARABLE
    status, result = gate(*(make_report({(value,): 1000}, by=(key,)) for value in values))
    assert (status, get_costs(result)) == (PASSED, {(): (1000, 1000)})


def test_formats_agree(tmp_path):
    sides = make_report(BASE), make_report({"parse": 6000, "render": 4000}, exit_status=1)
    table, as_json, as_csv, page = (
        run_diff(tmp_path, *sides, "--fail-over", 5, "--format", name)
        for name in ("table", "json", "csv", "html")
    )
    assert {finished.returncode for finished in (table, as_json, as_csv, page)} == {NOT_COMPARABLE}
    assert len({finished.stderr for finished in (table, as_json, as_csv, page)}) == 1
    cells = ["4,000.0", "6,000.0", "+50.0%", "50.0%", "60.0%", "+10.0", "app", "app", "parse"]
    summary = "cpu-clock: 8,000 samples, then 10,000; total time +25.0% (8,000.0 to 10,000.0 ms)"
    assert summary in table.stdout and cells in [line.split() for line in table.stdout.splitlines()]

    result = json.loads(as_json.stdout)
    [event] = result["events"]
    assert event["total"] == {"before": 8e9, "after": 1e10, "change": 25, "is_noise": False}
    assert event["rows"][0]["cost"] == {"before": 4e9, "after": 6e9, "change": 50, "is_noise": False}
    assert (result["gate"]["status"], len(result["problems"])) == ("not_comparable", 1)

    row = next(csv.DictReader(io.StringIO(as_csv.stdout)))
    columns = "symbol", "cost_change", "total_change", "cost_is_noise", "noise", "is_comparable"
    assert [row[column] for column in columns] == ["parse", "50.0", "25.0", "False", "sampling", "False"]

    data = json.loads(re.search(r'id="data"[^>]*>(.*?)</script>', page.stdout)[1])
    assert data["findings"][:2] == [summary, f"not comparable: {result['problems'][0]}"]
    assert [column["cells"][0] for column in data["events"][0]["tables"][0]["columns"]] == cells


def make_stat_report(values, runs=1, spread=None, **members):
    counters = [
        {"event": name, "value": value, "unit": "ns" if "clock" in name else "", "spread": spread}
        for name, value in values.items()
    ]
    head = {
        "schema": 1,
        "view": "stat",
        "notes": [],
        "start": 1e9,
        "duration": 1,
        "time": 1,
        "exit_status": 0,
    }
    head |= {"partial": False, "runs": runs, "duration_spread": spread, "counters": counters, "metrics": []}
    return head | members


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (make_stat_report({"task-clock": 1.3e9, "cpu-migrations": 1}, 5, 0.01), REGRESSION),
        (make_stat_report({"task-clock": 1.3e9, "cpu-migrations": 1}, 5, 0.2), PASSED),
        (make_stat_report({"task-clock": 0.5e9, "cpu-migrations": 2}, 5, 0.01), PASSED),
        (make_stat_report({"task-clock": 1e9, "cpu-migrations": 50}, 5, 0.01), REGRESSION),
        (make_stat_report({"task-clock": 1e9, "cpu-migrations": None}), NOT_COMPARABLE),
        (make_stat_report({"task-clock": 1e9}), NOT_COMPARABLE),
        (make_stat_report({"task-clock": 1e9, "cpu-migrations": 1}, exit_status=139), NOT_COMPARABLE),
        (
            make_stat_report({"task-clock": 1e9, "cpu-migrations": 1}, notes=["counting user code only"]),
            NOT_COMPARABLE,
        ),
        (make_report(BASE), NOT_COMPARABLE),
    ],
)
def test_gate_of_stat_reports(gate, after, expected):
    assert gate(make_stat_report({"task-clock": 1e9, "cpu-migrations": 1}, 5, 0.01), after)[0] == expected


def test_one_slow_run_does_not_hide_a_regression_in_stat(gate):
    sides = [make_stat_report({"task-clock": 0}, 5) for _ in "ab"]
    for side, values in zip(sides, ([99, 144, 97, 96, 97], [121, 126, 120, 126, 124]), strict=True):
        side["counters"][0]["run_values"] = values
    assert gate(*sides)[0] == REGRESSION


def test_stat_intervals_add_up_and_other_targets_are_per_second(gate):
    attached = {"target": "tasks", "exit_status": None}
    intervals = [make_stat_report({"page-faults": 100 * end}, time=end, **attached) for end in (1, 2, 3)]
    _, result = gate(intervals, make_stat_report({"page-faults": 400}, duration=2, time=2, **attached))
    assert result["events"][0]["rows"][0]["value"] == {
        "before": 200,
        "after": 200,
        "change": 0,
        "is_noise": True,
    }


@pytest.mark.parametrize("command_line", [("profile", *PAGE_FAULT_OPTIONS), ("stat", "-e", "page-faults")])
def test_live_runs_with_known_fault_counts(faults, tmp_path, command_line):
    for name, count in (("base", 3000), ("same", 3000), ("more", 3900)):
        finished = run_cli(
            *command_line, "-r", 2, "-o", tmp_path / f"{name}.json", "--", faults, "hot", count
        )
        assert finished.returncode == 0, finished.stderr
    same, more = (
        run_in_process(
            "diff", tmp_path / "base.json", tmp_path / f"{name}.json", "--fail-over", 5, "--format", "json"
        )
        for name in ("same", "more")
    )
    assert (same.returncode, more.returncode) == (PASSED, REGRESSION)
    row = json.loads(more.stdout)["events"][0]["rows"][0]
    measure = row.get("cost") or row["value"]
    assert measure["after"] - measure["before"] == pytest.approx(900, abs=10)
