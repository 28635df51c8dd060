"""The fallback to the raw engine, its behavior under resource limits, and the output of --dry-run."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.skips import skip_unavailable
from tests.tool import PAGE_FAULT_OPTIONS, PROGRAM, REPOSITORY, Tool, make_program_with_compiler, run_cli

pytestmark = pytest.mark.usefixtures("needs_root")
RAW = Tool("raw")
NOBODY = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups")
FALLBACK_PREFIX = "using the raw engine: "


def read_perf_sysctl(name):
    return int(Path(f"/proc/sys/kernel/perf_event_{name}").read_text())


@pytest.fixture(scope="module")
def public_directory(faults):
    """A world-readable directory with the package and a workload. pytest's temporary directories are private."""
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(REPOSITORY / "bpftrace_perf", f"{directory}/bpftrace_perf")
        shutil.copytree(REPOSITORY / "bpf", f"{directory}/bpftrace_perf/bpf")
        shutil.copy(faults, f"{directory}/app")
        os.chmod(directory, 0o755)
        yield directory


@pytest.fixture
def as_nobody(public_directory):
    if read_perf_sysctl("paranoid") > 2:
        skip_unavailable("kernel.perf_event_paranoid lets no ordinary user profile")
    if run_cli("-c", "import numpy", program=(*NOBODY, sys.executable), cwd=public_directory).returncode:
        skip_unavailable("this Python is private to its owner")

    def run(*arguments, limits=()):
        program = ("prlimit", *limits, *NOBODY, *PROGRAM)
        return run_cli(
            *arguments, program=program, cwd=public_directory, env=os.environ | {"HOME": public_directory}
        )

    return run


def make_profile_arguments(program, *options):
    return "profile", "--format", "json", *PAGE_FAULT_OPTIONS, *options, "--", program, "hot", "500"


def check_fallback(run, program, cause):
    finished = run(*make_profile_arguments(program))
    assert RAW.parse_report(finished).samples("symbol")["touch"] == 500
    [line] = [line for line in finished.stderr.splitlines() if FALLBACK_PREFIX in line]
    reason = line.partition(FALLBACK_PREFIX)[2].rstrip(".")
    assert cause in reason
    rejected = run(*make_profile_arguments(program, "--engine", "bpf"))
    assert (rejected.returncode, rejected.stdout) == (1, "")
    assert reason in rejected.stderr
    [plan] = json.loads(run(*make_profile_arguments(program, "--dry-run")).stdout)["events"]
    assert (plan["engine"], plan["why_not_bpf"].rstrip(".")) == ("raw", reason)


def test_unprivileged_user_profiles_their_own_command(as_nobody):
    check_fallback(as_nobody, "./app", "root")


@pytest.mark.parametrize("event", ["page-faults", "page-faults:u"])
def test_unprivileged_user_gets_stacks(as_nobody, event):
    finished = as_nobody("profile", "--format", "json", "-g", "-e", event, "-c1", "--", "./app", "hot", "500")
    stacks = RAW.parse_report(finished).samples("stack", symbol="touch")
    assert sum(count for stack, count in stacks.items() if "main" in stack) == 500


@pytest.mark.parametrize(
    ("options", "cause"),
    [(("-e", "context-switches"), "only in kernel code"), (("-e", "page-faults", "--by", "node"), "`node`")],
)
def test_error_names_the_feature_that_needs_privilege(as_nobody, options, cause):
    if read_perf_sysctl("paranoid") < 2:
        skip_unavailable("kernel.perf_event_paranoid lets every user sample the kernel")
    rejected = as_nobody("profile", *options, "--", "./app", "sleep", "1")
    assert (rejected.returncode, rejected.stdout) == (1, "")
    assert cause in rejected.stderr
    assert "CAP_PERFMON" in rejected.stderr


def test_error_does_not_suggest_mounting_a_mounted_tracefs(as_nobody):
    is_mounted = " tracefs " in Path("/proc/self/mounts").read_text()
    finished = as_nobody("profile", "-e", "sched:sched_switch", "--", "./app")
    assert not is_mounted or "mount -t" not in finished.stderr


def test_unprivileged_user_gets_the_tracepoints_or_an_error(as_nobody):
    finished = as_nobody("list", "tracepoints")
    assert "sched:sched_switch" in finished.stdout or "cannot list the tracepoints" in finished.stderr


def test_missing_bcc_falls_back_to_the_raw_engine(faults, tmp_path):
    bare_python = tmp_path / "python"
    bare_python.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')  # sees no installed package
    bare_python.chmod(0o755)
    options = {
        "program": make_program_with_compiler(bare_python),
        "env": os.environ | {"XDG_CACHE_HOME": str(tmp_path)},
    }
    check_fallback(lambda *arguments: run_cli(*arguments, **options), faults, "bcc")


def test_ring_buffers_fit_a_memlock_limit_of_zero(as_nobody):
    finished = as_nobody(*make_profile_arguments("./app"), limits=["--memlock=0"])
    assert RAW.parse_report(finished).samples("symbol")["touch"] == 500


def test_low_soft_descriptor_limit_is_raised(faults):
    report = RAW.with_wrapper("prlimit", "--nofile=12:").faults("--", faults, "hot", "500")
    assert report.samples("symbol")["touch"] == 500


@pytest.mark.parametrize("limit", [6, 9, 12, 15, 18])
def test_low_hard_descriptor_limit_suffices_or_is_named(limit, faults):
    finished = run_cli(
        *make_profile_arguments(faults, "--engine", "raw"), program=("prlimit", f"--nofile={limit}", *PROGRAM)
    )
    assert "Traceback" not in finished.stderr
    if "ulimit -n" not in finished.stderr:
        assert RAW.parse_report(finished).samples("symbol")["touch"] == 500


def test_frequency_above_the_maximum_is_lowered():
    max_frequency = read_perf_sysctl("max_sample_rate")
    report = RAW.report("profile", "-F", max_frequency + 1, "--", "true")
    assert read_perf_sysctl("max_sample_rate") <= report.event["sampling"]["frequency"] <= max_frequency
    assert any("perf_event_max_sample_rate" in warning for warning in report["notes"])


def test_dry_run_shows_the_plan_and_runs_nothing(tool, tmp_path):
    arguments = "--dry-run", *PAGE_FAULT_OPTIONS, "--by", "addr", "--", "touch", tmp_path / "ran"
    [plan] = json.loads(tool.run("profile", "--format", "json", *arguments).stdout)["events"]
    source = {"raw": "PERF_SAMPLE_ADDR", "bpf": "perf_sample_data.addr"}[tool.engine]
    assert (plan["engine"], plan["fields"]["addr"]) == (tool.engine, source)
    assert {"type": 1, "config": "0x2", "sample_period": 1}.items() <= plan["attr"].items()
    text = tool.run("profile", *arguments).stdout
    assert f"page-faults: {tool.engine} engine" in text
    assert f"addr from {source}" in text
    assert not (tmp_path / "ran").exists()


def test_doctor_reports_what_works_without_privilege(as_nobody):
    diagnosis = json.loads(as_nobody("doctor", "--format", "json").stdout)
    assert (diagnosis["kernel"], diagnosis["perf_event_paranoid"]) == (
        os.uname().release,
        read_perf_sysctl("paranoid"),
    )
    [symbol] = [
        finding
        for finding in diagnosis["findings"]
        if (finding["view"], finding["field"]) == ("profile", "symbol")
    ]
    assert (symbol["answer"], symbol["engine"]) == ("yes", "raw")
    table = as_nobody("doctor").stdout
    assert ["profile", "symbol", "yes", "raw"] in [line.split()[:4] for line in table.splitlines()]
    assert symbol["plan"]["why_not_bpf"] in table


def test_alloc_site_says_that_it_needs_root(as_nobody):
    result = as_nobody("profile", *PAGE_FAULT_OPTIONS, "--by", "alloc_site", "--", "true")
    assert (
        result.returncode and "alloc_site needs the tracepoints" in result.stderr and "root" in result.stderr
    )
