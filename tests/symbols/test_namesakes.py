"""Functions that share a name. Each call faults a known number of pages, so the expected counts are exact."""

import csv
import json
import random
import re
import subprocess
from unittest.mock import Mock

import numpy as np
import pytest

from bpftrace_perf.binary.namesakes import NamesakeIndex
from bpftrace_perf.binary.symbol_table import build_symbol_table
from bpftrace_perf.formats.json_reader import load_reports
from bpftrace_perf.model.aggregate import StringTable
from bpftrace_perf.top.view_state import TableModel, ViewState
from tests.formats.test_pprof import run_pprof
from tests.tool import run_cli

TOUCH = "for (int n = 0; n < count; n++) ((volatile char *)pages)[n * 65536] = 1;"
STATIC_SOURCE = f"""static void helper(char *pages, int count) {{
    {TOUCH}
}}
void NAME(char *pages, int count) {{ helper(pages, count); }}
"""
MAIN_SOURCE = """#include <sys/mman.h>
void first(char *, int), second(char *, int);
static char *map_pages(void) {
    char *pages = (char *)mmap(0, 1 << 26, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(pages, 1 << 26, MADV_NOHUGEPAGE);
    return pages;
}
int main(void) { first(map_pages(), 300); second(map_pages(), 100); }
"""
OVERLOAD_SOURCE = f"""void helper(char *pages, int count) {{ {TOUCH} }}
void helper(char *pages, long count) {{ {TOUCH} }}
void first(char *pages, int count) {{ helper(pages, count); }}
void second(char *pages, int count) {{ helper(pages, (long)count); }}
"""
FAULTS = ("-e", "page-faults:u", "-c", "1")


def make_static_sources(first_path, second_path):
    return {
        first_path: STATIC_SOURCE.replace("NAME", "first"),
        second_path: STATIC_SOURCE.replace("NAME", "second"),
    }


def build_program(directory, sources, name="app", compiler="gcc"):
    sources = sources | {"main.c": MAIN_SOURCE}
    for path, text in sources.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_text(text)
    subprocess.run([*compiler.split(), "-g", *sources, "-o", name], cwd=directory, check=True)
    return directory / name


def get_output(*arguments):
    finished = run_cli(*arguments)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def save_profile(path, program, *options):
    get_output("profile", *FAULTS, *options, "-o", path, "--", program)
    return path


def get_rows(text, key="symbol", name="helper"):
    return [row for row in json.loads(text)["events"][0]["rows"] if row["keys"][key] == name]


def get_samples(text, *arguments):
    return sorted((row.get("function"), row["samples"]) for row in get_rows(text, *arguments))


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build_program(tmp_path_factory.mktemp("static"), make_static_sources("a.c", "b.c"))


@pytest.fixture(scope="module")
def saved(program):
    return save_profile(program.with_name("saved.json"), program, "-g")


def test_static_functions_have_a_row_each_in_every_format(saved):
    assert get_samples(saved.read_text()) == [("a.c", 300), ("b.c", 100)]
    assert re.search(r"300 .* helper +a\.c\n(.*\n)*.* 100 .* helper +b\.c\n", get_output("show", saved))
    rows = csv.DictReader(get_output("show", saved, "--format", "csv").splitlines())
    assert {row["function"]: row["samples"] for row in rows if row["symbol"] == "helper"} == {
        "a.c": "300",
        "b.c": "100",
    }
    assert all("function" not in row for row in get_rows(saved.read_text(), "symbol", "main"))


def test_show_preserves_rows_and_merging_sums_each_function(saved):
    assert (
        json.loads(get_output("show", saved, "--format", "json"))["events"]
        == json.loads(saved.read_text())["events"]
    )
    assert get_samples(get_output("show", saved, saved, "--format", "json")) == [("a.c", 600), ("b.c", 200)]


def test_report_without_functions_merges_and_compares_by_name(saved, tmp_path):
    report = json.loads(saved.read_text())
    del report["events"][0]["functions"]
    for row in report["events"][0]["rows"]:
        row.pop("function", None), row.pop("function_indices", None)
    (older := tmp_path / "older.json").write_text(json.dumps(report))
    assert get_samples(get_output("show", older, saved, "--by", "symbol", "--format", "json")) == [
        (None, 800)
    ]
    [row] = get_rows(get_output("diff", older, saved, "--format", "json"))
    assert (row["cost"]["before"], row["cost"]["after"]) == (400, 400)


def test_inconsistent_function_indices_are_rejected(saved, tmp_path):
    (path := tmp_path / "bad.json").write_text(saved.read_text().replace('"function_indices"', '"other"'))
    assert "`function_indices` does not agree" in run_cli("show", path).stderr


def test_diff_matches_functions_across_builds(saved, tmp_path):
    sources = dict(reversed(make_static_sources("a.c", "b.c").items()))  # swaps the addresses
    after = save_profile(tmp_path / "after.json", build_program(tmp_path, sources, "renamed"), "-g")
    rows = get_rows(get_output("diff", saved, after, "--format", "json"))
    assert sorted((row["function"], row["cost"]["before"], row["cost"]["after"]) for row in rows) == [
        ("a.c", 300, 300),
        ("b.c", 100, 100),
    ]


@pytest.mark.parametrize(
    ("sources", "compiler", "expected"),
    [
        ({"a.c": OVERLOAD_SOURCE}, "g++", ["helper(char*, int)", "helper(char*, long)"]),
        (make_static_sources("a.c", "b.c"), "g++", ["a.c", "b.c"]),
        (make_static_sources("a/util.c", "b/util.c"), "gcc", ["#1", "#2"]),
    ],
)
def test_function_member_has_signature_file_or_ordinal(sources, compiler, expected, tmp_path):
    path = save_profile(tmp_path / "a.json", build_program(tmp_path, sources, compiler=compiler))
    assert get_samples(path.read_text()) == list(zip(expected, (300, 100), strict=True))


@pytest.mark.parametrize("build_id", ["sha1", "none"])
def test_ordinals_are_dropped_unless_build_ids_are_equal(build_id, tmp_path):
    sources, compiler = make_static_sources("a/util.c", "b/util.c"), f"gcc -Wl,--build-id={build_id}"
    before, after = (
        save_profile(tmp_path / f"{name}.json", build_program(tmp_path / name, ordered, compiler=compiler))
        for name, ordered in (("old", sources), ("new", dict(reversed(sources.items()))))
    )

    def get_costs(*paths):
        rows = get_rows(get_output("diff", *paths, "--format", "json"))
        return sorted((row["cost"]["before"], row["cost"]["after"]) for row in rows)

    assert get_costs(before, after) == [(400, 400)]
    assert get_samples(get_output("show", before, after, "--format", "json")) == [(None, 800)]
    assert get_samples(get_output("show", before, "--format", "json")) == [("#1", 300), ("#2", 100)]
    if build_id != "none":
        assert get_costs(before, before) == [(100, 100), (300, 300)]
        merged = get_output("show", before, before, "--format", "json")
        assert get_samples(merged) == [("#1", 600), ("#2", 200)]


def test_findings_include_the_qualifier(saved):
    output = get_output("show", saved)
    assert "in helper() [a.c]" in output
    assert "in helper() [b.c]" in output


def test_source_files_with_one_name_have_a_row_each_and_match_across_directories(tmp_path):
    paths = []
    for directory in (tmp_path / "old", tmp_path / "new"):
        program = build_program(
            directory, make_static_sources(f"{directory}/a/util.c", f"{directory}/b/util.c")
        )
        paths.append(save_profile(directory / "a.json", program, "--by", "line"))
    assert get_samples(paths[0].read_text(), "line", "util.c:2") == [("a/util.c", 300), ("b/util.c", 100)]
    rows = get_rows(get_output("diff", *paths, "--format", "json"), "line", "util.c:2")
    assert sorted((row["cost"]["before"], row["cost"]["after"]) for row in rows) == [(100, 100), (300, 300)]


def test_cold_part_of_cpp_function_is_in_its_row(tmp_path):
    source = f"""__attribute__((cold, noipa)) void mark_cold() {{}}
    __attribute__((noipa)) void helper(char *pages, int count) {{
        if (count == 100) {{ mark_cold(); {TOUCH} mark_cold(); }} else {{ {TOUCH} }}
    }}
    void first(char *pages, int count) {{ helper(pages, count); }}
    void second(char *pages, int count) {{ helper(pages, count); }}
    """
    program = build_program(tmp_path, {"a.c": source}, compiler="g++ -O2")
    assert "_Z6helperPci.cold" in subprocess.check_output(["nm", program], text=True)
    assert get_samples(save_profile(tmp_path / "a.json", program).read_text()) == [(None, 400)]


def test_pprof_lists_source_lines_of_leaves_and_callers(program, tmp_path):
    path = save_profile(tmp_path / "a.pprof", program)
    listing = run_pprof(path, "-sample_index=samples", "-list", "helper|first")
    for file, count in (("a.c", 300), ("b.c", 100)):
        assert re.search(
            rf"helper in {program.parent}/{file}\n(.*\n){{1,3}} +{count} +{count} +2: +for", listing
        )
    assert re.search(r"\. +300 +4:void first", listing)
    raw = run_pprof(path, "-raw")
    mapping_id = re.search(rf"(?m)^(\d+): \S+ {program} [0-9a-f]+ ", raw)[1]
    assert re.search(rf"M={mapping_id} main {program.parent}/main.c:8", raw)


def test_pprof_of_saved_report_has_mappings_for_callers(saved, tmp_path):
    get_output("show", saved, "-o", tmp_path / "a.pprof")
    assert re.search(r"M=1 main", run_pprof(tmp_path / "a.pprof", "-raw"))


@pytest.mark.parametrize("seed", range(20))
def test_index_finds_exactly_the_repeated_names(seed):
    generator = random.Random(seed)
    names = [
        "a" * generator.randrange(26) + generator.choice(["b", "c", ".cold"]) + str(generator.randrange(9))
        for _ in range(seed * 80 + 1)
    ]
    index = NamesakeIndex(build_symbol_table((start, start + 1, name) for start, name in enumerate(names)))
    queried = np.arange(len(names))[::-9]
    qualifiers = index.get_qualifiers(queried, [names[symbol] for symbol in queried])
    for symbol in queried.tolist():
        name = names[symbol]
        expected = ("", names[: symbol + 1].count(name)) if names.count(name) > 1 else None
        assert qualifiers.get(symbol) == expected


@pytest.mark.parametrize("length", [1, 20, 40])
def test_mangled_static_functions_are_qualified_by_file_with_their_clones(length):
    name = f"_ZL{length}{'f' * length}v"
    names = [name, f"{name}.cold", *(f"{name}{n}" for n in range(500)), f"{name}.isra.0", "a.cc", "b.cc"]
    table = build_symbol_table((start, start + 1, name) for start, name in enumerate(names))
    table = table._replace(
        file_indices=np.array([0] * 502 + [1] * 3), file_name_offsets=table.name_offsets[-2:]
    )
    for symbol, expected in {0: ("a.cc", 0), 1: ("a.cc", 0), 2: None, 502: ("b.cc", 0)}.items():
        assert (
            NamesakeIndex(table).get_qualifiers(np.array([symbol]), [names[symbol]]).get(symbol) == expected
        )


def test_top_filter_matches_the_function_column(saved):
    [report] = load_reports(str(saved), StringTable())
    rows = report.events[0].rows.regroup(("symbol",))
    snapshot = Mock(intervals=[Mock(events=report.events, rows=[rows])])
    snapshot.setup.query.view, snapshot.setup.order = report.view, report.order
    table = TableModel(snapshot, ViewState(("symbol",), report.order.measure, filter_text="B.C"))
    assert table.rows["samples"][table.order].tolist() == [100]
