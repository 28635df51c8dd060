"""Diagnostics: their templates, their JSON members, and the migration of stored sentences."""

import ast
import json
from pathlib import Path
from string import Formatter

import pytest

import bpftrace_perf
from bpftrace_perf.diagnostics import TEMPLATES, Diagnostic
from bpftrace_perf.model.stored_diagnostics import migrate_note
from tests.records.reading import run_in_process
from tests.views.diff_inputs import make_report

VALUES_BY_FORMAT_SPEC = {"": "app", "list": ("a", "b"), "more": 2, "d": 4000, ",": 12345}


def get_format_specs(code):
    return {name: spec for _, name, spec, _ in Formatter().parse(TEMPLATES[code]) if name}


def show_reports(directory, *reports):
    path = directory / "reports.json"
    path.write_text("\n".join(map(json.dumps, reports)))
    result = run_in_process("show", path, "--format", "json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_literal_codes_in_the_source_match_their_templates():
    sources = (path.read_text() for path in Path(bpftrace_perf.__file__).parent.rglob("*.py"))
    trees = (ast.parse(source) for source in sources if "Diagnostic(" in source)
    calls = [
        node
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "Diagnostic"
    ]
    literal_calls = [call for call in calls if isinstance(call.args[0], ast.Constant)]
    assert len(literal_calls) > 50
    for call in literal_calls:
        code = call.args[0].value
        names = {keyword.arg for keyword in call.keywords}
        if code in ("no_source_text", "source_modified"):  # completed once all their files are known
            names |= {"file", "omitted_count"}
        assert names == set(get_format_specs(code)), code


def test_every_sentence_migrates_to_its_diagnostic():
    for code in TEMPLATES:
        specs = get_format_specs(code)
        parameters = {name: VALUES_BY_FORMAT_SPEC.get(spec, 2.5) for name, spec in specs.items()}
        diagnostic = Diagnostic(code, **parameters)
        assert migrate_note(str(diagnostic)) == diagnostic


@pytest.mark.parametrize(
    ("note", "expected"),
    [
        ("sampling user code only: kernel code needs root or CAP_PERFMON", Diagnostic("sampling_user_only")),
        (
            "counting user code only: the kernel's share needs root or CAP_PERFMON",
            Diagnostic("counting_user_only"),
        ),
        ("the merged reports sampled different privilege levels", Diagnostic("mixed_privilege_levels")),
        (
            "to stay within its CPU budget, the agent lowered the sample rate to 1/4 of the configured rate",
            Diagnostic("rate_lowered", divisor=4),
        ),
        (
            "cycles:P: 1,200 samples had no branch records",
            Diagnostic("no_branch_records", count=1200, scope="cycles:P"),
        ),
        ("some {other} sentence", Diagnostic("unclassified", text="some {other} sentence")),
    ],
)
def test_stored_sentence_gets_its_code_and_keeps_its_text(note, expected):
    migrated = migrate_note(note, ["cycles:P"])
    assert (migrated, str(migrated)) == (expected, note)


def test_identity_ignores_counts_but_not_digits_in_names():
    assert Diagnostic("throttled", count=1).identity == Diagnostic("throttled", count=2000).identity
    first, second = (Diagnostic("event_not_scheduled", event=name) for name in ("r01", "r02"))
    assert first.identity != second.identity


def test_old_and_new_reports_merge_into_one_note(tmp_path):
    notes = ["no symbols for a, b: stripped"]
    parameters = {"dsos": ["a", "b"], "omitted_count": 0, "reason": "stripped"}
    diagnostics = [{"code": "no_symbols", "parameters": parameters}]
    old, new = make_report({}, notes=notes), make_report({}, notes=notes, diagnostics=diagnostics)
    merged = show_reports(tmp_path, old, new)
    assert (merged["notes"], merged["diagnostics"]) == (notes, diagnostics)


@pytest.mark.parametrize(("code", "expected_code"), [("future", "future"), ("rate_lowered", "unclassified")])
def test_unknown_code_or_parameters_keep_the_sentence(code, expected_code, tmp_path):
    report = make_report({}, notes=["a sentence"], diagnostics=[{"code": code, "parameters": {"x": 1}}])
    shown = show_reports(tmp_path, report)
    assert (shown["notes"], shown["diagnostics"][0]["code"]) == (["a sentence"], expected_code)
