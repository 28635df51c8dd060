import json
import math
import os
import random
import re
import subprocess
import sys
from collections import defaultdict

import pytest

from bpftrace_perf.errors import ProfilerError, UsageError
from bpftrace_perf.events.hybrid import parse_hybrid_event
from bpftrace_perf.events.pmu_events.database import load_event_database
from bpftrace_perf.events.pmu_events.mapfile import list_models
from bpftrace_perf.events.pmu_events.vendor_names import VendorEventResolver
from bpftrace_perf.events.syntax import parse_event
from bpftrace_perf.stat.expression import parse_expression
from tests.events.table_samples import (
    LINUX,
    LOADS,
    PERFMON,
    get_real_database_path,
    make_intel_pmus,
    write_files,
)
from tests.tool import REPOSITORY, run_cli


@pytest.fixture
def linux(tmp_path):
    write_files(tmp_path / "linux/tools/perf/pmu-events/arch/x86", LINUX)
    return str(tmp_path / "linux")


@pytest.mark.parametrize(
    ("cpu_model", "model"),
    [
        ("GenuineIntel-6-55-4", "early"),
        ("GenuineIntel-6-55-7", "late"),
        ("genuineintel-6-8f", "late"),
        ("Early", "early"),
        ("0x00000000413fd0c1", "little"),
        ("arm/little", "little"),
    ],
)
def test_mapfile_selects_the_model(linux, cpu_model, model):
    assert load_event_database(linux, cpu_model).model == model


def test_event_and_metric_fields_are_parsed(linux):
    tables = load_event_database(linux, "late")
    terms = "event=0xcd,umask=0x1,ldlat=64"
    expected = ("LOADS.SLOW", "Loads that dawdle", "cpu", terms, {1, 2, 3}, None, True, (0x3F6,), 64, 1, "")
    assert tables.events["loads.slow"] == expected
    metric = tables.metrics["slow_share"]
    assert (metric.scale, metric.unit, metric.level, metric.groups) == (100, "%", 1, ("Mem", "TopdownL1"))
    assert load_event_database(linux, "little").events["cpu_cycles"][1:4] == ("Ticks", "cpu", "event=0x11")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_bom_utf16_crlf_and_uppercase_names_are_accepted(tmp_path, linux, encoding):
    for name, content in LINUX.items():
        path = tmp_path / "copy" / name.upper()
        path.parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str) else json.dumps(content, indent=1)
        path.write_text(text, encoding, newline="\r\n")
    assert load_event_database(str(tmp_path / "copy"), "late") == load_event_database(linux, "late")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "not JSON"),
        ("[" * 100_000, "not JSON"),
        ([1], "not a list of events"),
        ([LOADS | {"UMask": "lots"}], "in 'LOADS.SLOW', UMask is 'lots'"),
        ([{"ArchStdEvent": "X"}], "defines this standard event"),
        ([{"MetricName": "m", "Formula": "a", "Events": [3]}], "wrong kind"),
    ],
    ids=range(6),
)
def test_error_names_the_invalid_file(tmp_path, content, cause):
    with pytest.raises(ProfilerError, match=f"bad.json: .*{cause}"):
        load_event_database(write_files(tmp_path, {"bad.json": content}))


def test_error_names_a_mapfile_with_semicolons(tmp_path):
    with pytest.raises(ProfilerError, match=r"mapfile\.csv: no line has the form"):
        load_event_database(write_files(tmp_path, {"mapfile.csv": LINUX["mapfile.csv"].replace(",", ";")}))


def test_missing_database_is_an_error_only_if_requested(tmp_path, linux, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    assert not load_event_database().events
    with pytest.raises(UsageError, match=r"no tables for other\. It has early, late, little"):
        load_event_database(linux, "other")


@pytest.mark.parametrize(
    ("text", "config", "config1", "precise"),
    [
        ("stalls.all", 0x40004A3, 0, 0),
        ("LOADS.SLOW:upp", 0x1CD, 64, 2),
        ("LOADS.SLOW/ldlat=9/p", 0x1CD, 9, 1),
        ("cpu/cmask=1,STALLS.ALL,edge/", 0x10404A3, 0, 0),
    ],
)
def test_vendor_names_are_encoded(tmp_path, linux, text, config, config1, precise):
    attr = parse_event(
        text, make_intel_pmus(tmp_path / "sys", cpu=4), VendorEventResolver(linux, "late")
    ).attr
    assert (attr.type, attr.config, attr.config1, attr.precise_ip) == (4, config, config1, precise)


def test_each_core_type_uses_its_own_event_code(tmp_path):
    pmus = make_intel_pmus(tmp_path / "sys", cpu_core=4, cpu_atom=10)
    vendor = VendorEventResolver(write_files(tmp_path / "perfmon", PERFMON), "GenuineIntel-6-97-2")

    def parse_per_core(text):
        return [(e.name, e.attr.type, e.attr.config & 0xFF) for e in parse_hybrid_event(text, pmus, vendor)]

    assert parse_per_core("stalls.all:u") == [
        ("cpu_atom/stalls.all/u", 10, 0x71),
        ("cpu_core/stalls.all/u", 4, 0xA3),
    ]
    assert parse_per_core("loads.slow") == [("cpu_core/loads.slow/", 4, 0xCD)]


def test_kernel_event_names_do_not_load_the_database(tmp_path):
    pmus, missing_database = make_intel_pmus(tmp_path, cpu=4), VendorEventResolver("/nowhere")
    for text in ("cycles:upp", "r1a8", "cpu/event=0x3c,inv/u", "cpu/cycles/", "cpu/r1a8/"):
        assert parse_event(text, pmus, missing_database).pmu.name == "cpu"


def test_list_and_profile_use_the_tables_option(tmp_path, linux):
    output = run_cli("list", "--tables", linux, "--cpu-model", "late", "dawdl").stdout
    assert "LOADS.SLOW" in output and "slow_share" in output and "STALLS.ALL" not in output
    one_model = write_files(tmp_path / "one", {"a.json": [LOADS]})
    result = run_cli("profile", "--tables", one_model, "-e", "loads.slov", "--", "true")
    assert result.returncode == 2 and "the nearest is 'LOADS.SLOW'" in result.stderr


def parse_with_libpfm(pmu, directory, texts):
    """Parse `texts` in a subprocess, as libpfm4 reads LIBPFM_FORCE_PMU only once."""
    program = """if True:
        import json, sys
        from bpftrace_perf.errors import ProfilerError
        from bpftrace_perf.events.syntax import parse_event
        from bpftrace_perf.kernel import libpfm, pmus
        results = {"": dict(libpfm.iter_core_events())}
        for text in json.load(sys.stdin):
            try:
                attr = parse_event(text, pmus.find_pmus(sys.argv[1])).attr
                results[text] = [attr.type, attr.config, attr.config1, attr.flags]
            except ProfilerError:
                pass
        print(json.dumps(results))"""
    environment = os.environ | {"LIBPFM_FORCE_PMU": pmu, "XDG_DATA_HOME": str(directory)}
    options = {"input": json.dumps(texts), "env": environment, "cwd": REPOSITORY, "text": True}
    return json.loads(subprocess.check_output([sys.executable, "-c", program, directory], **options))


def test_libpfm_names_are_encoded(tmp_path):
    pmus = make_intel_pmus(tmp_path, cpu=4)
    equivalent_terms = {  # the codes are from Intel's manual
        "UOPS_ISSUED.ANY": "cpu/event=0x0e,umask=1/",
        "uops_issued:any:c=2:i:upp": "cpu/event=0x0e,umask=1,cmask=2,inv/upp",
        "skl::UOPS_ISSUED:ANY:k": "cpu/event=0x0e,umask=1/k",
        "cpu/UOPS_ISSUED.ANY,cmask=3/": "cpu/event=0x0e,umask=1,cmask=3/",
        "MEM_TRANS_RETIRED:LOAD_LATENCY:ldlat=50:p": "cpu/event=0xcd,umask=1,ldlat=50/p",
    }
    actual = parse_with_libpfm("skl", tmp_path, [*equivalent_terms, "UOPS_ISSUED:NOTHING"])
    assert "issued" in actual.pop("")["UOPS_ISSUED.ANY"].lower()
    attrs = {text: parse_event(terms, pmus).attr for text, terms in equivalent_terms.items()}
    assert actual == {text: [a.type, a.config, a.config1, a.flags] for text, a in attrs.items()}


def test_real_events_agree_between_the_layouts(tmp_path):
    pmus = make_intel_pmus(tmp_path, cpu=4)
    linux, perfmon = (
        VendorEventResolver(get_real_database_path(name), "sapphirerapids")
        for name in ("linux", "intel-perfmon")
    )
    names = linux.tables.events_by_pmu["cpu"].keys() & perfmon.tables.events.keys()
    assert len(names) > 350
    for name in names:
        assert parse_event(name, pmus, linux).attr == parse_event(name, pmus, perfmon).attr, name
        assert linux.tables.events[name][4:6] == perfmon.tables.events[name][4:6], name


@pytest.mark.parametrize("layout", ["linux", "intel-perfmon"])
def test_real_top_down_nodes_form_a_tree(layout):
    for model in list_models(get_real_database_path(layout)):
        for metrics in load_event_database(get_real_database_path(layout), model).metrics_by_pmu.values():
            for metric in metrics.values():
                if metric.level and metric.level > 1:
                    assert metrics[metric.parent.lower()].level == metric.level - 1, (model, metric.name)


def evaluate_topdown_metrics(tables, counts):
    literals = {"smt_on": 1, "core_wide": 1, "num_cpus_online": 8, "num_cores": 4, "num_packages": 2}
    literals |= {"num_dies": 2, "has_pmem": 0, "system_tsc_freq": 2e9}

    def get_value(name):
        if metric := tables.metrics.get(name.lower()):
            return parse_expression(metric.expression).evaluate(get_value, literals, bool, lambda _: 4)
        parts = set(re.split("[/,]", name.lower().replace("edge=1", "edge"))) - {"cpu"}
        return counts[frozenset(parts)]

    return {name: get_value(name) * metric.scale for name, metric in tables.metrics.items() if metric.level}


def test_perfmon_formulas_agree_with_linux():
    """Linux's formulas are generated from the same spreadsheet by Intel's converter."""
    rng = random.Random(2)
    counts = defaultdict(lambda: rng.uniform(1e9, 2e9), {frozenset(["duration_time"]): 0.7})
    linux, perfmon = (
        evaluate_topdown_metrics(load_event_database(get_real_database_path(name), "sapphirerapids"), counts)
        for name in ("linux", "intel-perfmon")
    )
    revised = {"tma_mem_bandwidth", "tma_mem_latency", "tma_lock_latency", "tma_split_loads"}  # other events
    names = linux.keys() & perfmon.keys() - revised
    assert len(names) > 100
    assert {name for name in names if not math.isclose(linux[name], perfmon[name], rel_tol=1e-9)} == set()
