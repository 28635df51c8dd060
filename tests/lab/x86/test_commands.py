"""`stat`, `top`, `agent` and `doctor` on every CPU, as the first perf user."""

import gzip
import json
import re
import signal
from collections import Counter, defaultdict
from dataclasses import replace

import pytest

from tests.lab.matrix import assert_refused, find_supplied_fields, get_rows, parse_report, sum_rows
from tests.lab.x86 import oracle
from tests.lab.x86.cpus import get_unsupported_views
from tests.lab.x86.scripts import COUNTED_CYCLES, CYCLE_COUNT, PERIODIC_LOAD

# The shares that pmu_model.c gives, in percent.
TOPDOWN_LEVEL_1 = {"retiring": 40, "bad_speculation": 13.3, "frontend_bound": 20, "backend_bound": 26.7}


def run_stat(guest, *arguments, operations=COUNTED_CYCLES):
    return guest.tool("stat", "--format", "json", *arguments, "--", *guest.emit_command(operations))


def test_stat_counts_at_the_modelled_rates(x86_guest):
    result = run_stat(x86_guest)
    assert result.returncode == 0, result.stderr
    counts = Counter()
    for counter in json.loads(result.stdout)["counters"]:
        counts[re.sub(r"^cpu_\w+/|/$", "", counter["event"])] += counter["value"] or 0

    events_per_100_cycles = {"cycles": 100, "instructions": 150, "branches": 20, "branch-misses": 1}
    assert {event: counts[event] for event in events_per_100_cycles} == {
        event: CYCLE_COUNT // 100 * rate for event, rate in events_per_100_cycles.items()
    }


def test_topdown_equals_perf_and_the_model(x86_guest):
    guest = x86_guest
    operations = [replace(operation, cpu=cpu) for cpu in (0, 1) for operation in COUNTED_CYCLES]
    result = run_stat(guest, "--topdown", operations=operations)
    expected = oracle.count_topdown(guest, operations)
    if guest.is_amd or (guest.cpu_name, guest.series) == (
        "granite_rapids",
        "6.1",
    ):  # no top-down events in sysfs
        assert not expected
        assert_refused(result)
        return

    assert result.returncode == 0, result.stderr
    shares = defaultdict(list)
    for metric in json.loads(result.stdout)["metrics"]:
        shares[metric["name"].removeprefix("tma_")].append(metric["value"])
    for name, share in TOPDOWN_LEVEL_1.items():
        core_type_count = 2 if guest.cpu_name == "alder_lake" else 1
        assert shares[name] == pytest.approx([share] * core_type_count, abs=0.2), name
    if guest.cpu_name == "skylake":  # in the model, perf's shares sum to more than 100%
        return
    compared_names = expected.keys() & shares.keys()
    assert compared_names
    for name in compared_names:
        assert shares[name][0] == pytest.approx(expected[name], abs=0.2), name


def test_top_batch_equals_perf(x86_guest):
    guest, total_path = x86_guest, x86_guest.create_directory() / "total.json"
    workload = guest.emit_command(guest.memory_accesses, "--interval", 2100)  # below top's 499 Hz
    result = guest.tool("top", "--batch", "-a", "-o", total_path, "--", *workload, check=True)

    expected = Counter((symbol,) for symbol in oracle.record_symbols(guest))
    assert sum_rows(json.loads(total_path.read_text()), ("symbol",)) == expected
    assert all(symbol in result.stdout for (symbol,) in expected)


def test_agent_gives_each_default_view_every_sample(x86_guest):
    guest, history_directory = x86_guest, x86_guest.create_directory()
    operations = [replace(PERIODIC_LOAD, repeat=6, cpu=cpu, ip="lookup+4") for cpu in (0, 1)]
    workload = guest.emit_command(operations, "--interval", 55_000)  # below the agent's 19 Hz
    # Under emulation the agent exceeds any budget, and would lower its rate.
    with guest.start_tool("agent", "--dir", history_directory, "--budget", "off") as agent:
        agent.wait_for_output("sampling profile")
        guest.run(workload, check=True)
        agent.send_signal(signal.SIGTERM)
        assert agent.wait().returncode == 0, agent.stderr

    reports = [json.loads(gzip.decompress(path.read_bytes())) for path in history_directory.glob("*.gz")]
    sample_counts = Counter()
    for report in reports:
        sample_counts[report["view"]] += sum_rows(report, ()).total()
    views = {"profile", "mem", "branches"} - get_unsupported_views(guest.cpu_name, guest.series)
    assert sample_counts == dict.fromkeys(views, 12), agent.stderr


@pytest.mark.x86_cpus(default=("sapphire_rapids", "zen3"))
def test_doctor_answers_equal_what_the_views_do(x86_guest):
    guest = x86_guest
    with guest.sample_periodically():
        findings = json.loads(guest.tool("doctor", "--format", "json", check=True).stdout)["findings"]

    assert {finding["answer"] for finding in findings if finding["view"] == "profile"} == {"yes"}
    trials = defaultdict(list)
    for finding in findings:
        if finding["view"] not in ("profile", "c2c", "offcpu") and finding["field"] != "attribution":
            event_options = ("-e", "ibs_fetch//") if finding["event"] == "ibs_fetch//" else ()
            trials[finding["view"], event_options].append(finding)
    assert {view for view, _ in trials} == {"mem", "stages", "branches", "hazards"}
    workload = guest.emit_command(replace(PERIODIC_LOAD, repeat=3, cpu=cpu) for cpu in (0, 1))
    for (view, event_options), trial in trials.items():
        guest.reset_drivers()
        fields = [finding["field"] for finding in trial]
        supplied_fields = find_supplied_fields(guest, view, fields, *event_options, "--", *workload)
        assert {finding["field"] for finding in trial if finding["answer"] == "yes"} == supplied_fields, view

    [hitm_answer] = (finding["answer"] for finding in findings if finding["view"] == "c2c")
    result = guest.tool("c2c", "--format", "json", "--", *guest.emit_command(guest.memory_accesses))
    rows = (
        [] if "c2c" in get_unsupported_views(guest.cpu_name, guest.series) else get_rows(parse_report(result))
    )
    assert (hitm_answer == "yes") == any(row["local_hitm"] for row in rows)
