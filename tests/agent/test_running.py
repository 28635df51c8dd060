"""The agent, run as a user runs it, on processes that the test starts."""

import gzip
import json
import signal
import socket
import stat
import sys
import time
import urllib.request
from contextlib import contextmanager

import pytest

from tests.tool import (
    PAGE_FAULT_OPTIONS,
    PROGRAM,
    Report,
    read_until,
    run_cli,
    send_input,
    start_process,
    wait_for_exit,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("needs_root")
EXACT_COUNT_OPTIONS = (*PAGE_FAULT_OPTIONS, "--budget", "off", "--interval", 0.1)


def load_stored_reports(directory):
    return [Report(json.loads(gzip.decompress(path.read_bytes()))) for path in sorted(directory.glob("*.gz"))]


def show_history(directory, *options):
    result = run_cli("show", "--dir", directory, "--format", "json", *options)
    assert result.returncode == 0, result.stderr
    return Report(json.loads(result.stdout))


@contextmanager
def start_agent(target, *options, program=PROGRAM):
    read_until(target.stdout, "ready\n")
    with start_process(*program, "agent", *options, "-p", target.pid) as agent:
        agent.startup_log = read_until(agent.stderr, "with a report every")
        yield agent


def test_faults_add_up_exactly_in_the_history_and_the_metrics(tool, faults, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    steps = ["hot", 3000, "child", 500, "sleep", 40] * 20
    directory = tmp_path / "history"

    def scrape_touch_count():
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
            lines = response.read().decode().splitlines()
        return sum(
            float(line.split()[-1]) for line in lines if 'symbol="touch"' in line and "symbol_events_" in line
        )

    with (
        start_process(faults, "wait", "ready", *steps, "wait", "done") as target,
        start_agent(
            target,
            *EXACT_COUNT_OPTIONS,
            "--engine",
            tool.engine,
            "--dir",
            directory,
            "--listen",
            port,
            "--no-auth",
        ) as agent,
    ):
        send_input(target)
        read_until(target.stdout, "done\n")
        wait_until(lambda: scrape_touch_count() >= 70_000)
        assert scrape_touch_count() == 70_000
        agent.terminate()
        assert wait_for_exit(agent).returncode == 0

    assert show_history(directory).samples("symbol")["touch"] == 70_000
    assert sum(bool(report.totals["samples"]) for report in load_stored_reports(directory)) > 3
    assert {stat.S_IMODE(path.stat().st_mode) for path in directory.iterdir()} == {0o600}
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700


def test_estimate_stays_accurate_when_the_budget_changes_the_period(tool, faults, tmp_path):
    steps = ["hot", 10_000, "sleep", 60] * 50
    options = ["-e", "page-faults", "-c", "10", "--interval", "0.3", "--budget", "1"]
    result = tool.run("agent", *options, "--dir", tmp_path, "--", faults, *steps, "exit", 3)

    assert result.returncode == 3
    assert "of the configured rate" in result.stderr
    periods = [report.event["sampling"]["period"] for report in load_stored_reports(tmp_path)]
    assert periods[0] == 10 < max(periods)
    rows = show_history(tmp_path, "--by", "symbol").event["rows"]
    [touch] = [row for row in rows if row["keys"]["symbol"] == "touch"]
    assert touch["samples"] < 50_000
    # A run leaves less than one period unsampled on each CPU.
    assert touch["period"] == pytest.approx(500_000, abs=5000 + 4 * sum(set(periods)))


def test_sighup_applies_a_valid_config_and_rejects_an_invalid_one(faults, tmp_path):
    config, directory = tmp_path / "agent.toml", tmp_path / "history"
    text = f'dir = "{directory}"\nbudget = "off"\n[[view]]\nevents = "page-faults"\nperiod = %s\n'
    config.write_text(text % 1)
    steps = ["wait", "ready", "hot", "5000", "wait", "one", "hot", "7000", "wait", "two"]
    with start_process(faults, *steps) as target, start_agent(target, "--config", config) as agent:
        send_input(target)
        read_until(target.stdout, "one\n")
        config.write_text(text % '"often"')
        agent.send_signal(signal.SIGHUP)
        read_until(agent.stderr, f"keeping the old settings: {config}:5: period")
        wait_until(lambda: load_stored_reports(directory))
        config.write_text(text % 1 + 'by = "symbol,pid"')
        agent.send_signal(signal.SIGHUP)
        wait_until(lambda: len(load_stored_reports(directory)) == 2)
        send_input(target)
        read_until(target.stdout, "two\n")
        agent.terminate()
        assert wait_for_exit(agent).returncode == 0

    assert [report.samples("symbol")["touch"] for report in load_stored_reports(directory)] == [5000, 0, 7000]
    assert load_stored_reports(directory)[-1].event["by"] == ["symbol", "pid"]


def test_session_over_the_cache_limit_is_replaced(faults, tmp_path):
    small_cache_agent = (
        # Without reading files ahead for the unwinder, a run starts with empty caches.
        "from bpftrace_perf.engines.bpf.unwind_table_manager import UnwindTableManager; UnwindTableManager.preload = lambda *_: None; "
        "import bpftrace_perf.agent.session_worker as s, bpftrace_perf.cli as c; s.MIN_CACHE_GROWTH_BYTES = 0; c.main()"
    )
    program = sys.executable, "-c", small_cache_agent
    steps = [
        "wait",
        "ready",
        "paths",
        "256",
        "8",
        "4",
        "wait",
        "one",
        "paths",
        "256",
        "8",
        "4",
        "wait",
        "two",
    ]

    with (
        start_process(faults, *steps) as target,
        start_agent(target, *EXACT_COUNT_OPTIONS, "--dir", tmp_path, program=program) as agent,
    ):
        wait_until(lambda: load_stored_reports(tmp_path))
        send_input(target)
        read_until(target.stdout, "one\n")
        # A new run has read no file yet, and so knows no build id.
        wait_until(
            lambda: (
                any(report["build_ids"] for report in load_stored_reports(tmp_path))
                and not load_stored_reports(tmp_path)[-1]["build_ids"]
            )
        )
        send_input(target)
        wait_for_exit(target)
        assert wait_for_exit(agent).returncode == 0

    assert show_history(tmp_path).samples("symbol")["touch"] == 2 * 256 * 4


def test_sigkill_loses_only_the_open_interval_and_the_next_agent_warns(faults, tmp_path):
    with start_process(faults, "wait", "ready", "hot", 900, "wait", "ready", "wait", "end") as target:
        with start_agent(target, *EXACT_COUNT_OPTIONS, "--dir", tmp_path) as agent:
            second = run_cli("agent", "--dir", tmp_path, "-p", target.pid)
            assert (second.returncode, "another agent" in second.stderr) == (1, True)
            send_input(target)
            wait_until(
                lambda: (
                    sum(report.samples("symbol")["touch"] for report in load_stored_reports(tmp_path)) == 900
                )
            )
            agent.kill()
        with start_agent(target, *EXACT_COUNT_OPTIONS, "--dir", tmp_path) as agent:
            assert "was killed" in agent.startup_log
            agent.terminate()
            wait_for_exit(agent)

    assert show_history(tmp_path).samples("symbol")["touch"] == 900
    assert "has no data for" in run_cli("show", "--dir", tmp_path).stderr


def test_orphan_is_still_sampled_after_the_events_are_reopened(faults, tmp_path):
    config, directory = tmp_path / "agent.toml", tmp_path / "history"
    text = (
        f'dir = "{directory}"\nbudget = "off"\ninterval = 1\n[[view]]\nevents = "page-faults"\nperiod = 1\n'
    )
    config.write_text(text)
    orphan = f"{faults} wait alone hot 7000 wait done <&3 &"
    script = f"exec 3<&0; echo ready; read go; ({orphan}); exec sleep 600"
    with start_process("sh", "-c", script) as target, start_agent(target, "--config", config) as agent:
        send_input(target)
        read_until(target.stdout, "alone\n")
        report_count = len(load_stored_reports(directory))
        wait_until(lambda: len(load_stored_reports(directory)) > report_count + 1)
        config.write_text(text + 'by = "symbol,pid"')
        agent.send_signal(signal.SIGHUP)
        wait_until(lambda: load_stored_reports(directory)[-1].event["by"] == ["symbol", "pid"])
        send_input(target)
        read_until(target.stdout, "done\n")
        agent.terminate()
        assert wait_for_exit(agent).returncode == 0

    assert sum(report.samples("symbol")["touch"] for report in load_stored_reports(directory)) == 7000


# The agent, with a sleep in the middle of each swap of events, as if it were preempted there.
PREEMPTED_AGENT = """
import time, types
from bpftrace_perf import cli
from bpftrace_perf.agent import event_swap
from bpftrace_perf.kernel import perf_event
def disable_and_sleep(fd):
    perf_event.disable(fd)
    time.sleep(0.02)
event_swap.perf_event = types.SimpleNamespace(disable=disable_and_sleep, enable=perf_event.enable)
cli.main()
"""


@pytest.mark.parametrize("is_preempted", [False, True])
def test_every_fault_during_an_event_swap_is_sampled_or_counted_as_lost(tool, faults, tmp_path, is_preempted):
    program = (sys.executable, "-c", PREEMPTED_AGENT) if is_preempted else PROGRAM
    config, directory = tmp_path / "agent.toml", tmp_path / "history"
    text = (
        f'dir = "{directory}"\nbudget = "off"\n[[view]]\nevents = "page-faults"\nperiod = 1\nstacks = false\n'
    )
    config.write_text(text + 'by = "symbol"')
    reload_count, faults_per_batch = 6, 20_000
    steps = ["wait", "ready", *["hot", faults_per_batch, "wait", "more"] * 2000]
    with (
        start_process(faults, *steps) as target,
        start_agent(target, "--config", config, "--engine", tool.engine, program=program) as agent,
    ):
        batch_count = 0

        def run_fault_batch():
            nonlocal batch_count
            send_input(target)
            read_until(target.stdout, "more\n")
            batch_count += 1

        for reload in range(reload_count):
            config.write_text(text + ('by = "symbol"' if reload % 2 else 'by = "symbol,pid"'))
            agent.send_signal(signal.SIGHUP)
            while len(list(directory.glob("*.gz"))) <= reload:
                run_fault_batch()
        agent.terminate()
        assert wait_for_exit(agent).returncode == 0

    reports = load_stored_reports(directory)
    sampled = sum(report.samples("symbol")["touch"] for report in reports)
    lost = sum(report.totals["lost"] for report in reports)
    assert not any("may be in no report" in note for report in reports for note in report["notes"])
    assert (
        sampled <= batch_count * faults_per_batch <= sampled + lost <= batch_count * faults_per_batch + 20
    )  # some faults are not in touch()
    assert not is_preempted or sum(report.event["lost"].get("event_swap", 0) for report in reports) > 0


def test_warns_when_no_rate_fits_the_budget(faults, tmp_path):
    options = "-e", "cpu-clock", "-F", 4, "--budget", 0.0001, "--interval", 0.1, "--dir", tmp_path
    with (
        start_process(faults, "wait", "ready", "wait", "done") as target,
        start_agent(target, *options) as agent,
    ):
        read_until(agent.stderr, "switching to 1/4 of the configured rate")
        read_until(agent.stderr, "over the budget even at the lowest rate: the cost was")
        agent.terminate()
        assert wait_for_exit(agent).returncode == 0

    assert load_stored_reports(tmp_path)[-1].event["sampling"]["frequency"] == 1
    assert "lowered the sample rate to 1/4" in run_cli("show", "--dir", tmp_path).stderr


def test_target_that_exits_while_the_events_are_reopened_is_not_an_error(faults, tmp_path):
    script = """
import os, signal, bpftrace_perf.agent.service as service, bpftrace_perf.cli as cli
from bpftrace_perf.agent.session_manager import SessionManager
from bpftrace_perf.agent.session_worker import SessionWorker
service._EXIT_TIMEOUT_S = 60  # on a loaded machine, the last batch can take longer than the default
replace_sessions = SessionManager.replace_sessions
def kill_command_and_replace(manager, *arguments):
    os.kill(manager._command.pid, signal.SIGKILL)
    manager._command.wait(60)
    return replace_sessions(manager, *arguments)
SessionManager.replace_sessions = kill_command_and_replace
SessionWorker.exceeds_cache_limit = lambda _: True
cli.main()
"""
    options = *EXACT_COUNT_OPTIONS, "--engine", "raw", "--dir", tmp_path, "--", faults, "sleep", 60_000
    with start_process(sys.executable, "-c", script, "agent", *options) as agent:
        result = wait_for_exit(agent)
    assert result.returncode == 128 + signal.SIGKILL
    assert "cannot reopen" not in result.stderr


def test_idle_agent_drains_soon_after_a_side_band_record(faults, tmp_path):
    """Only a drain reports progress. The idle interval is a minute, and the normal one is shortened here."""
    script = """
import os, bpftrace_perf.agent.session_worker as worker, bpftrace_perf.cli as cli
from bpftrace_perf.engines.sideband_applier import SidebandApplier
worker._POLL_CONFIG = worker._POLL_CONFIG._replace(max_drain_interval_ns=50_000_000, sideband_poll_delay_s=0.01)
get_interval, apply_batch = worker.SessionWorker._get_idle_drain_interval_ns, SidebandApplier.apply_batch
def log_interval(self):
    os.write(1, b"idle\\n" * bool(interval := get_interval(self)))  # atomic, as two threads write
    return interval
def log_batch(self, result):
    os.write(1, b"records\\n" * bool(result.sideband_batch.record_batches))
    apply_batch(self, result)
worker.SessionWorker._get_idle_drain_interval_ns, SidebandApplier.apply_batch = log_interval, log_batch
cli.main()
"""
    options = (
        "--view",
        "profile",
        "--engine",
        "raw",
        "--no-stacks",
        "--budget",
        "off",
        "--interval",
        3600,
        "--dir",
        tmp_path,
    )
    with (
        start_process(faults, "wait", "ready", "child", 1, "wait", "done") as target,
        start_agent(target, *options, program=(sys.executable, "-c", script)) as agent,
    ):
        read_until(agent.stdout, "idle\n")
        start_time = time.monotonic()
        send_input(target)
        read_until(agent.stdout, "records\n")
        assert time.monotonic() - start_time < 50
