"""An unknown part of the [unsampled] row matches --where, so dropping the row must not hide it."""

import json

import pytest

from tests.records.reading import run_in_process
from tests.views.diff_inputs import MILLISECOND, make_report, run_diff

WHERE = "--where", "comm == app"


def make_unsampled_report(unsampled_ms):
    report = make_report({"main": 170})
    event = report["events"][0]
    if unsampled_ms:
        keys = dict.fromkeys(event["by"], "[unsampled]")
        event["rows"].append({"keys": keys, "samples": 0, "period": unsampled_ms * MILLISECOND})
        event["totals"]["period"] += unsampled_ms * MILLISECOND
    return report


@pytest.mark.parametrize("run_count", [1, 5])
@pytest.mark.parametrize(
    ("before_ms", "after_ms", "expected_status"), [(150, 1430, 3), (0, 300, 3), (150, 151, 0), (1430, 150, 0)]
)
def test_gate_does_not_pass_if_dropped_row_grew(tmp_path, run_count, before_ms, after_ms, expected_status):
    before, after = ([make_unsampled_report(time_ms)] * run_count for time_ms in (before_ms, after_ms))
    finished = run_diff(tmp_path, before, after, "--fail-over", "5", *WHERE)
    assert finished.returncode == expected_status
    assert "[unsampled]" in finished.stderr


def test_caption_states_unsampled_time_after_saving_and_merging(tmp_path):
    original, filtered = tmp_path / "original.json", tmp_path / "filtered.json"
    original.write_text("\n".join(json.dumps(make_unsampled_report(time_ms)) for time_ms in (0, 1430)))
    assert run_in_process("show", original, *WHERE, "-o", filtered).returncode == 0
    output = " ".join(run_in_process("show", filtered).stdout.split())
    assert "exclude 1.43 s of [unsampled] time" in output
    assert "at least 0.34 s" in output
    output = " ".join(run_in_process("show", original, "--where", "comm != other").stdout.split())
    assert "and 1.43 s of [unsampled] time" in output
