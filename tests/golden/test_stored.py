"""Reports and history that commit 65276cb wrote open with every value intact. They are never regenerated."""

import gzip
import json

import pytest

from bpftrace_perf import api
from tests.tool import REPOSITORY

STORED_PATHS = sorted([*REPOSITORY.glob("tests/formats/stored/*"), *REPOSITORY.glob("tests/agent/history/*")])
RECOMPUTED_MEMBERS = "version", "findings"


def project_onto(actual, stored):
    """Return `actual` without the members that were added after `stored` was written."""
    if isinstance(actual, dict) and isinstance(stored, dict):
        return {name: project_onto(actual[name], stored[name]) for name in stored if name in actual}
    if isinstance(actual, list) and isinstance(stored, list) and len(actual) == len(stored):
        return list(map(project_onto, actual, stored, strict=True))
    return actual


@pytest.mark.parametrize("path", STORED_PATHS, ids=lambda path: path.name)
def test_stored_report_keeps_every_value(path):
    content = path.read_bytes()
    stored = json.loads(gzip.decompress(content) if path.suffix == ".gz" else content)
    for name in RECOMPUTED_MEMBERS:
        stored.pop(name, None)
    assert project_onto(api.load(path).to_dict(), stored) == stored
