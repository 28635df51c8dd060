"""Compares output with the files in expected/. `UPDATE_GOLDEN=1 pytest tests/golden` rewrites them."""

import json
import os
import re
from pathlib import Path

from tests.tool import REPOSITORY, run_cli

EXPECTED_DIRECTORY = Path(__file__).parent / "expected"
EXAMPLES_DIRECTORY = REPOSITORY / "examples"
_JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}


def get_stdout(*arguments):
    process = run_cli(*arguments, cwd=EXAMPLES_DIRECTORY)
    assert process.returncode == 0, process.stderr
    return process.stdout


def get_recording_options(name):
    return "-i", f"synthetic/{name}.data", "--symfs", "synthetic"


def read_expected(file_name, actual_text):
    path = EXPECTED_DIRECTORY / file_name
    if os.environ.get("UPDATE_GOLDEN"):
        path.write_text(actual_text)
    return path.read_text()


def assert_text_matches(file_name, text):
    text = text.replace(str(REPOSITORY), "REPOSITORY")
    assert text.splitlines() == read_expected(file_name, text).splitlines()


def assert_lines_match(file_name, lines):
    assert_text_matches(file_name, "".join(f"{line}\n" for line in lines))


def _format_json(value, path, depth):
    """Yield a line for each value at `depth`, so that a difference names the row that changed."""
    if not depth or not value or not isinstance(value, dict | list):
        yield f"{path} = {json.dumps(value, sort_keys=True)}"
        return
    for key, child in sorted(value.items()) if isinstance(value, dict) else enumerate(value):
        yield from _format_json(child, f"{path}.{key}", depth - 1)


def assert_json_matches(file_name, text):
    """Compare every value but the release number. Member order and white space are not part of the format."""
    document = json.loads(text)
    if "version" in document:
        document["version"] = "VERSION"
    assert_lines_match(file_name, _format_json(document, "$", 4))


def _collect_types(value, path, opaque_members, types):
    if value is not None or path not in types:
        types[path] = _JSON_TYPES.get(type(value), "null")
    if isinstance(value, list):
        for item in value:
            _collect_types(item, f"{path}[]", opaque_members, types)
    elif isinstance(value, dict):
        for name, member in value.items():
            is_opaque = name in opaque_members and isinstance(member, dict | list)
            _collect_types(type(member)() if is_opaque else member, f"{path}.{name}", opaque_members, types)


def assert_types_match(file_name, document, opaque_members=()):
    """Compare member names and types. Null matches any type, and the contents of `opaque_members` are skipped."""
    types = {}
    _collect_types(document, "$", {"notes", "diagnostics", *opaque_members}, types)
    text = "".join(f"{path} {name}\n" for path, name in sorted(types.items()))
    expected = dict(line.rsplit(" ", 1) for line in read_expected(file_name, text).splitlines())
    assert sorted(types) == sorted(expected)
    known_paths = [path for path in types if "null" not in (types[path], expected[path])]
    assert {path: types[path] for path in known_paths} == {path: expected[path] for path in known_paths}


def assert_metric_names_match(file_name, exposition):
    labels = {}
    for name, text in re.findall(r"^(bpftrace_perf_\w+)(.*)", exposition, re.MULTILINE):
        labels.setdefault(name, set()).update(re.findall(r'[{,](\w+)="', text))
    cgroup_dependent_labels = {"container", "unit"}
    lines = (" ".join([name, *sorted(labels[name] - cgroup_dependent_labels)]) for name in sorted(labels))
    assert_lines_match(file_name, lines)
