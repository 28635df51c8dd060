"""`mem` on a clock, with workloads whose slow instruction is known."""

import json
import os
import shutil
import subprocess

import pytest

from bpftrace_perf import api
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.kernel.machine import read_perf_sysctl
from bpftrace_perf.session import attribution_check
from tests.engines.test_hardware import HAS_PMU
from tests.skips import skip_unavailable
from tests.tool import Tool, run_cli
from tests.workloads import SOURCES

CLOCK = ("-e", "cpu-clock", "-F", 2500)
HEADER = "Addresses are computed from instructions; level, latency and HITM are not measured."


@pytest.fixture(autouse=True)
def needs_x86_64():
    if os.uname().machine != "x86_64":
        skip_unavailable("not x86-64")


@pytest.fixture
def program(workloads):
    return workloads.build("memory_stalls", "memory_stalls.c", "-O2", "-g")


def assert_large_array_dominates(report):
    """At the true 98%, 300 samples have a standard error of 0.8 points."""
    samples = report.samples("data", symbol="sum_arrays")
    assert samples.total() > 300 and samples["large"] >= 0.9 * samples.total(), samples


def test_stall_goes_to_the_large_array(tool, program):
    report = tool.report("mem", *(CLOCK if HAS_PMU else CLOCK[2:]), "-g", "--", program, "sum", 300)
    assert_large_array_dominates(report)
    assert (report.event["by"], report.event["address_source"]) == (
        ["symbol", "data", "stack"],
        "instruction",
    )
    assert report.event["unit"] == "nanoseconds" and all(
        row["latency"] is None for row in report.event["rows"]
    )
    assert report.samples("stack").most_common(1)[0][0][-2:] == ("main", "sum_arrays")
    assert report.totals["period"] == report.totals["access_period"] < report.totals["cpu_period"]
    assert sum(row["share"] for row in report.event["rows"]) == pytest.approx(1)
    assert any("in sum_arrays() on large" in finding for finding in report["findings"])


@pytest.mark.full
def test_clang_build_by_profile(needs_root, tmp_path):
    """Unlike `mem`, `profile` also has the samples without an access, so this is the share of the whole loop."""
    if not shutil.which("clang"):
        skip_unavailable("no clang")
    command = ["clang", "-O2", "-fPIE", "-pie", "-o", tmp_path / "program", SOURCES / "memory_stalls.c"]
    subprocess.run(command, check=True)
    arguments = "--by", "symbol,data", "--", tmp_path / "program", "sum", 400
    assert_large_array_dominates(Tool("bpf").report("profile", *CLOCK, *arguments))


def test_address_keys_and_filter(tool, program):
    keys, where = (
        "data,addr,cacheline,page,offset,op,lock,level",
        "lock == locked and offset > 8 and cpu >= 0",
    )
    report = tool.report("mem", *CLOCK, "--by", keys, "--where", where, "--", program, "atomic", 100)
    row = report.event["rows"][0]
    address = int(row["keys"]["addr"], 16)
    assert row["samples"] > 100 and row["share"] > 0.9
    assert row["keys"] == {
        "data": "counter.value",
        "addr": hex(address),
        "cacheline": hex(address - 24),
        "page": hex(address & -4096),
        "offset": 24,
        "op": "store",
        "lock": "locked",
        "level": None,
    }


def test_arithmetic_is_not_memory_time_without_privilege(needs_root, program):
    if read_perf_sysctl("paranoid", 2) > 2:
        skip_unavailable("kernel.perf_event_paranoid lets no ordinary user profile")
    unprivileged = Tool("raw").with_wrapper("setpriv", "--bounding-set=-all", "--inh-caps=-all")
    report = unprivileged.report("mem", *CLOCK, "--", program, "multiply", 200)
    assert report.samples("symbol")["multiply"] <= 2
    assert report.totals["cpu_period"] >= 0.19e9 and report.totals["access_period"] < 0.02e9


@pytest.fixture(scope="module")
def recording(workloads, tmp_path_factory):
    """It has no records of data mappings, which only `perf record -d` requests."""
    program = workloads.build("memory_stalls", "memory_stalls.c", "-O2", "-g")
    path = tmp_path_factory.mktemp("registers") / "perf.data"
    options = ["-q", "-N", "--no-bpf-event", "-e", "cpu-clock:u", "-F", "2500", "--user-regs", "-o", path]
    subprocess.run(["perf", "record", *options, program, "sum", "300"], check=True)
    return path


def test_recording_with_user_registers(recording):
    report = Tool("file").parse_report(run_cli("mem", "--format", "json", "-i", recording))
    assert_large_array_dominates(report)
    assert "no_data_mappings" in [diagnostic["code"] for diagnostic in report["diagnostics"]]


def test_loads_and_stores_share_one_total_after_saving(recording, tmp_path):
    api.read("mem", recording, by="op,symbol", output=tmp_path / "report.json")
    rows = json.loads(run_cli("show", "--format", "json", tmp_path / "report.json").stdout)["events"][0][
        "rows"
    ]
    assert sum(row["share"] for row in rows) == pytest.approx(1)


def test_text_and_html_state_the_source(recording):
    report = api.read("mem", recording)
    assert report.render().splitlines()[1] == HEADER and "of user-mode CPU time" in report.render()
    assert HEADER in api.read("mem", recording, format="html").render("html")


def test_annotate_marks_the_load_itself(recording):
    lines = run_cli("annotate", "sum_arrays", "--view", "mem", "-i", recording).stdout.splitlines()
    hottest = max(
        (line for line in lines if "(%r" in line and "large" in line),
        key=lambda line: float(line.split("%")[0]),
    )
    assert float(hottest.split("%")[0]) > 85 and ", 4)" in hottest


def test_recording_without_registers_names_the_option(program, tmp_path):
    options = ["-q", "-N", "--no-bpf-event", "-e", "cpu-clock:u", "-o", tmp_path / "perf.data"]
    subprocess.run(["perf", "record", *options, program, "multiply", "5"], check=True)
    result = run_cli("mem", "-i", tmp_path / "perf.data")
    assert result.returncode == 1 and "--user-regs" in result.stderr


def test_filter_on_an_unmeasured_field_is_reported(needs_root):
    result = run_cli("mem", *CLOCK, "--engine", "raw", "--where", "latency > 9", "--", "true")
    assert "supplied no latency" in result.stderr


def test_check_fails_if_samples_skid(monkeypatch, tmp_path):
    sample_loop = attribution_check._sample_loop

    def sample_with_skid(large_address):
        fields, code_address = sample_loop(large_address)
        return fields | {"ip": fields["ip"] + 3}, code_address  # the size of the instruction after the load

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    attribution_check.require_attribution()
    monkeypatch.setattr(attribution_check, "_sample_loop", sample_with_skid)
    attribution_check.require_attribution()  # the pass is cached
    with pytest.raises(ProfilerError, match="do not follow the instruction that stalled"):
        attribution_check.verify_attribution()
    with pytest.raises(ProfilerError, match="do not follow"):
        api.run("mem", ["touch", str(tmp_path / "ran")], events="cpu-clock")
    assert not (tmp_path / "ran").exists()
