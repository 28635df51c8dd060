"""Output that the command line produces only with a hardware PMU, so these tests call the renderers."""

from bpftrace_perf.agent.metrics import Exporter
from bpftrace_perf.formats.json_reader import load_reports
from bpftrace_perf.formats.stat import render_stat_csv
from bpftrace_perf.formats.stat_json import render_stat_json
from bpftrace_perf.kernel.taskstats import Delays
from bpftrace_perf.model.aggregate import StringTable
from bpftrace_perf.stat.counting import Row
from bpftrace_perf.stat.run import StatResult
from bpftrace_perf.stat.scaling import Count, MetricValue
from bpftrace_perf.target.target import Target
from tests.golden.snapshots import (
    assert_json_matches,
    assert_metric_names_match,
    assert_text_matches,
    get_recording_options,
    get_stdout,
)


def test_stat_per_cpu_topdown_output():
    row = Row("/app", 3)
    count = Count(row, "cycles", 200.0, "", 100, 20, 10, 0, "counted", 0.25, (150.0, 250.0))
    metric = MetricValue(row, "tma_backend_bound", 60.0, "%", "cpu_core", True, 1, None, (0,), 0.5, 0.125)
    result = StatResult([count], [metric], 1e9, 2.0, 2.5, 1.5, 0.25, Delays(4, 3, 2, None), 0, False, 2, 0.01)
    assert_json_matches(
        "stat-topdown.json.txt", "".join(render_stat_json(result, Target(("app",)), [], False))
    )
    assert_text_matches("stat-topdown.csv", "".join(render_stat_csv(result, True)))


def test_mem_and_branches_metric_names(tmp_path):
    exporter, path = Exporter(), tmp_path / "report.json"
    for view, recording, keys in (
        ("mem", "chase", "symbol,level"),
        ("branches", "filter", "from_symbol,to_symbol"),
    ):
        path.write_text(get_stdout(view, *get_recording_options(recording), "--by", keys, "--format", "json"))
        exporter.publish(list(load_reports(str(path), StringTable())), {})
    assert_metric_names_match("metrics-hardware.txt", exporter.render_exposition().decode())
