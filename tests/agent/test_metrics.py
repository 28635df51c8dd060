"""The Prometheus metrics of synthetic reports with known sums."""

import json
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from bpftrace_perf.agent.credentials import Credentials
from bpftrace_perf.agent.metrics import Exporter
from bpftrace_perf.agent.server import serve
from bpftrace_perf.query.views import VIEWS
from bpftrace_perf.symbols.containers import parse_container_and_unit
from tests.agent.prometheus import find_free_port, run_prometheus, run_promtool, send_request
from tests.formats.synthetic_reports import LOADS, make_load_sample, make_synthetic_report
from tests.tool import REPOSITORY, wait_until

RULES_PATH = REPOSITORY / "packaging/prometheus-rules.yml"
CONTAINER_ID = "0123456789ab" + "c" * 52
WEB_CGROUP, DOCKER_CGROUP = "/system.slice/web.service", f"/system.slice/docker-{CONTAINER_ID}.scope"
AGENT_METRICS = {"cpu_seconds": 0.5, "cost_share": 0.001, "budget_share": 0.005, "history_errors": 0}


class FakeClockExporter(Exporter):
    def __init__(self, *arguments):
        self.now = 0
        super().__init__(*arguments, clock=lambda: self.now)

    def publish_after(self, seconds, *reports):
        self.now += seconds
        self.publish(reports, AGENT_METRICS)

    def get_series(self):
        families = text_string_to_metric_families(self.render_exposition().decode())
        samples = [sample for family in families for sample in family.samples]
        values = {(sample.name, *sorted(sample.labels.items())): sample.value for sample in samples}
        assert len(values) == len(samples)
        return values

    def get_values_by_label(self, name, label):
        metric_name = f"bpftrace_perf_{name}"
        return {
            dict(key[1:]).get(label): value
            for key, value in self.get_series().items()
            if key[0] == metric_name
        }


def make_page_fault_report(**periods):
    samples = [{"symbol": symbol, "period": period} for symbol, period in periods.items()]
    return make_synthetic_report("profile", {"page-faults": samples}, ["symbol"])


def make_cpu_time_report(*samples):
    rows = [{"cgroup": cgroup, "symbol": symbol, "period": period} for cgroup, symbol, period in samples]
    return make_synthetic_report("profile", {"cpu-clock": rows}, ["cgroup", "symbol"])


def make_branch_report(predicted, mispredicted):
    """Return a `branches` report, with 100 further records whose prediction is unknown."""
    report = make_synthetic_report("profile", {"cycles": [{"symbol": "parse", "period": 1}]}, ["symbol"])
    [event] = report.events
    counts = {"count": predicted + mispredicted + 100, "judged": predicted + mispredicted}
    for family, count in (counts | {"mispredicted": mispredicted}).items():
        for column in ("samples", "period"):
            event.rows.table.values[f"{family}.{column}"] = event.rows["samples"] * count
    return replace(report, view=VIEWS["branches"])


def test_prometheus_gets_the_known_sums(tmp_path):
    special_symbol = 'a"b\\c\nd\udcff}'
    exporter, port = Exporter(), find_free_port()
    for _ in range(2):
        cpu_report = make_cpu_time_report(
            (WEB_CGROUP, "parse", 3 * 10**9),
            (DOCKER_CGROUP, "parse", 10**9),
            (DOCKER_CGROUP, special_symbol, 5 * 10**8),
        )
        [event] = cpu_report.events
        cpu_report = replace(cpu_report, events=(replace(event, lost={"ring_full": 7}),))
        exporter.publish(
            [cpu_report, make_synthetic_report("mem", {"loads": LOADS}), make_branch_report(75, 25)],
            AGENT_METRICS,
        )
    with serve(exporter, str(port), 1000, Credentials()), run_prometheus(port, tmp_path) as query:
        run_promtool("check", "metrics", input=send_request(port, "/metrics")[1])
        assert query("bpftrace_perf_cpu_seconds_total") == {"": 9}
        assert query("bpftrace_perf_cgroup_cpu_seconds_total", "unit", "container") == {
            "web.service,": 6,
            f"docker-{CONTAINER_ID}.scope,0123456789ab": 3,
        }
        by_symbol = query("sum by (symbol) (bpftrace_perf_symbol_cpu_seconds_total)", "symbol")
        assert by_symbol == {"parse": 8, 'a"b\\c\\nd\\udcff}': 1}
        assert query("bpftrace_perf_level_wait_cycles_total", "level") == {
            "RAM": 15000,
            "L2": 2000,
            "L3": 3000,
        }
        assert query("bpftrace_perf_latency_cycles_sum / bpftrace_perf_latency_cycles_count") == {"": 100}
        assert query("histogram_quantile(0.75, bpftrace_perf_latency_cycles_bucket)") == {"": 63}
        rate = "bpftrace_perf_mispredicted_branch_weight_total / bpftrace_perf_judged_branch_weight_total"
        assert query(rate) == {"": 0.25}
        assert query("bpftrace_perf_lost_samples_total > 0", "view", "cause") == {"profile,ring_full": 14}
        assert query("bpftrace_perf_agent_cpu_seconds_total") == {"": 0.5}
        exporter.publish([make_cpu_time_report((WEB_CGROUP, "parse", 10**9))], AGENT_METRICS)
        wait_until(lambda: query("bpftrace_perf_cpu_seconds_total") == {"": 10})


def test_example_rules_evaluate_on_the_exported_metrics(tmp_path):
    exporter, history = FakeClockExporter(), {}
    for minute in range(25):
        cpu_report = make_cpu_time_report((WEB_CGROUP, "parse", 45 * 10**9), (WEB_CGROUP, "send", 15 * 10**9))
        cpu_report = replace(cpu_report, events=(replace(cpu_report.events[0], lost={"ring_full": 1}),))
        exporter.publish(
            [cpu_report, make_synthetic_report("mem", {"loads": LOADS}), make_branch_report(75, 25)],
            AGENT_METRICS | {"cost_share": 0.01, "history_errors": minute},
        )
        for (name, *labels), value in exporter.get_series().items():
            selector = ",".join(f'{label}="{text}"' for label, text in [*labels, ("instance", "a")])
            history.setdefault(f"{name}{{{selector}}}", []).append(f"{value:f}")
    expected = {
        'unit:bpftrace_perf_cpu_seconds:rate5m{unit="web.service"}': 1,
        'symbol:bpftrace_perf_cpu_seconds:share5m{symbol="parse"}': 0.75,
        'level:bpftrace_perf_wait_cycles:share5m{level="RAM"}': 0.75,
        "instance:bpftrace_perf_latency_cycles:p99_5m": 500.76,  # 24/25 of the way from 255 to 511
        "instance:bpftrace_perf_mispredictions:ratio5m": 0.25,
        'count(ALERTS{alertstate="firing"})': 3,
        'count(ALERTS{alertname=~"Profiler(LosesSamples|OverBudget|CannotWriteHistory)"})': 3,
    }
    checks = [
        {
            "expr": f"round(100 * sum({text}))",
            "eval_time": "24m",
            "exp_samples": [{"value": round(100 * value)}],
        }
        for text, value in expected.items()
    ]
    series = [{"series": name, "values": " ".join(values)} for name, values in history.items()]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(RULES_PATH)], "tests": [test]}))
    run_promtool("check", "rules", RULES_PATH)
    run_promtool("test", "rules", tmp_path / "test.yml")


def test_cached_exposition_equals_the_text_format_of_prometheus_client():
    exporter, memory_report = FakeClockExporter(), make_synthetic_report("mem", {"loads": LOADS})
    for periods in ({'a "quoted" \\ name': 10**12, "é": 1}, {"é": 2, "added name": 3}):
        exporter.publish_after(60, make_page_fault_report(**periods), memory_report)
        text = exporter.render_exposition()
        metrics = list(text_string_to_metric_families(text.decode()))
        assert text == generate_latest(SimpleNamespace(collect=metrics.copy))
    expected = {'a "quoted" \\ name': 10**12, "é": 3, "added name": 3}
    assert expected.items() <= exporter.get_values_by_label("symbol_events_total", "symbol").items()


def test_series_beyond_max_series_are_counted_in_other():
    exporter, periods = FakeClockExporter(40), {f"f{n}": n for n in range(1, 101)}
    for _ in range(3):
        exporter.publish_after(10, make_page_fault_report(**periods))
    exported = exporter.get_values_by_label("symbol_events_total", "symbol")
    assert len(exporter.get_series()) == 40
    assert sum(exported.values()) == 3 * 5050
    del exported["[other]"]
    assert exported == {f"f{100 - n}": 3 * (100 - n) for n in range(len(exported))}


def test_max_series_holds_and_counters_are_monotonic_under_churn():
    exporter, rng, previous_series = FakeClockExporter(150), random.Random(1), {}
    for step in range(60):
        groups = [f"/job{step // 4 + rng.randrange(8)}.scope" for _ in range(50)]
        samples = [(group, f"f{rng.randrange(30)}", rng.randrange(1, 10**9)) for group in groups]
        loads = [rng.choice(LOADS) | {"cgroup": group} for group in groups]
        exporter.publish_after(
            60,
            make_cpu_time_report(*samples),
            make_synthetic_report("mem", {"loads": loads}, ["cgroup", "symbol", "level"]),
        )
        now = exporter.get_series()
        assert len(now) <= 150
        assert all(
            now[key] >= previous_series[key]
            for key in now.keys() & previous_series.keys()
            if key[0].startswith("bpf")
        )
        previous_series = now
    assert exporter.get_values_by_label("latency_cycles_count", "cgroup").keys() >= {"[other]"}


def test_heavier_series_evicts_a_lighter_series():
    exporter, steady = FakeClockExporter(30), {f"f{n}": 10 for n in range(40)}
    for _ in range(50):
        exporter.publish_after(10, make_page_fault_report(**steady))
    for _ in range(30):
        exporter.publish_after(10, make_page_fault_report(**steady, hot=100))
    assert "hot" in exporter.get_values_by_label("symbol_events_total", "symbol")


def test_idle_series_expire_and_resume():
    exporter = FakeClockExporter()
    exporter.publish_after(
        60, make_page_fault_report(brief=5, lasting=1), make_synthetic_report("mem", {"loads": LOADS})
    )
    for _ in range(15):
        assert "brief" in exporter.get_values_by_label("symbol_events_total", "symbol")
        exporter.publish_after(60, make_page_fault_report(lasting=1))
    assert exporter.get_values_by_label("symbol_events_total", "symbol") == {"lasting": 16}
    assert exporter.get_values_by_label("events_total", "view") == {"profile": 21}
    exporter.publish_after(60, make_page_fault_report(brief=1))
    assert exporter.get_values_by_label("symbol_events_total", "symbol") == {"lasting": 16, "brief": 6}


def test_unmeasured_latency_is_not_exported():
    exporter = FakeClockExporter()
    exporter.publish_after(
        1,
        make_synthetic_report(
            "mem", {"both": [*LOADS, make_load_sample("put", level="L1", latency=0, op="store")]}
        ),
    )
    assert exporter.get_values_by_label("events_total", "op") == {"load": 100, "store": 1}
    assert exporter.get_values_by_label("wait_cycles_total", "op") == {"load": 10000}


def test_each_latency_is_within_its_bound():
    exporter, latencies = FakeClockExporter(), [1, 7, 8, 15, 16, 255, 256, 8191, 8192, 60000]
    exporter.publish_after(
        1,
        make_synthetic_report(
            "mem", {"loads": [make_load_sample("f", level="L1", latency=n) for n in latencies]}
        ),
    )
    buckets = exporter.get_values_by_label("latency_cycles_bucket", "le")
    assert len(buckets) == 12
    assert buckets == {bound: sum(n <= float(bound) for n in latencies) for bound in buckets}


def test_idle_intervals_export_zero_and_equal_truncated_labels_are_summed():
    exporter = FakeClockExporter()
    exporter.publish_after(1, make_page_fault_report(), make_synthetic_report("mem", {"loads": []}))
    assert exporter.get_values_by_label("events_total", "view") == {"profile": 0, "mem": 0}
    exporter.publish_after(1, make_page_fault_report(**{"x" * 400 + "a": 1, "x" * 400 + "b": 2}))
    assert exporter.get_values_by_label("symbol_events_total", "symbol") == {"x" * 400: 3}


@pytest.mark.parametrize(
    ("path", "container", "unit"),
    [
        ("/", "", ""),
        (f"/docker/{CONTAINER_ID}", CONTAINER_ID[:12], ""),
        (f"/kubepods/burstable/pod12-34/{CONTAINER_ID}", CONTAINER_ID[:12], ""),
        (
            f"/kubepods.slice/kubepods-pod1.slice/cri-containerd-{CONTAINER_ID}.scope",
            CONTAINER_ID[:12],
            f"cri-containerd-{CONTAINER_ID}.scope",
        ),
        (
            f"/machine.slice/libpod-{CONTAINER_ID}.scope/container",
            CONTAINER_ID[:12],
            f"libpod-{CONTAINER_ID}.scope",
        ),
        (f"/machine.slice/libpod-conmon-{CONTAINER_ID}.scope", "", f"libpod-conmon-{CONTAINER_ID}.scope"),
        ("/user.slice/user-1000.slice/user@1000.service/app.slice/x.service", "", "user@1000.service"),
    ],
)
def test_containers_and_units_come_from_the_path(path, container, unit):
    assert parse_container_and_unit(path) == (container, unit)
