"""Agent tests that need system-wide sampling, a PMU, CPU hotplug, a full disk, a sysctl or a clock change."""

import gzip
import json
import shlex
import signal

import pytest

from tests.lab.data_sources import L3_LOAD
from tests.lab.script import CYCLES, MEM_LOADS, Sample, SymbolAddress, pack_weights
from tests.tool import Report, wait_until

CPU1_ONLINE_PATH = "/sys/devices/system/cpu/cpu1/online"
MAX_SAMPLE_RATE = "/proc/sys/kernel/perf_event_max_sample_rate"
AGENT_ARGUMENTS = ("agent", "--budget", "off", "--interval", "0.5")
CYCLES_BY_CPU = ("-e", "cycles", "--by", "symbol,cpu", "--engine", "raw")


def load_reports(directory, view="profile"):
    paths = sorted(directory.glob(f"*-{view}.*.gz"))
    return [Report(json.loads(gzip.decompress(path.read_bytes()))) for path in paths]


def wait_for_two_reports(directory):
    count = len(load_reports(directory))
    wait_until(lambda: len(load_reports(directory)) >= count + 2)


def emit_samples(guest, cpu, symbol, count):
    guest.run(
        ["taskset", "-c", str(cpu), *guest.emit_command([Sample(SymbolAddress(symbol))] * count)], check=True
    )


def stop_agent(agent):
    agent.send_signal(signal.SIGTERM)
    result = agent.wait()
    assert result.returncode == 0, result.stderr
    return result.stderr


def sum_samples(reports, *keys):
    return sum((report.samples(*keys) for report in reports[1:]), reports[0].samples(*keys))


def test_default_is_system_wide_with_all_supported_views(guest):
    directory = guest.create_directory()
    loads = [
        Sample(SymbolAddress("lookup"), weight=pack_weights(70), data_src=L3_LOAD, config=MEM_LOADS)
    ] * 30
    command = shlex.join(guest.emit_command([*loads, *[Sample(SymbolAddress("scan"), config=CYCLES)] * 20]))
    cgroup = "/sys/fs/cgroup/brief"
    with guest.start_tool("agent", "--dir", str(directory)) as agent:
        agent.wait_for_output("sampling profile, mem, branches,")
        guest.run(f"mkdir {cgroup}; (echo 0 >{cgroup}/cgroup.procs; {command}); rmdir {cgroup}", check=True)
        stop_agent(agent)

    assert sum_samples(load_reports(directory), "cgroup", "symbol") == {("/brief", "scan"): 20}
    assert load_reports(directory)[0].event["sampling"]["frequency"] == 19
    reports = load_reports(directory, "mem")
    assert sum_samples(reports, "cgroup", "symbol", "level") == {("/brief", "lookup", "L3"): 30}


@pytest.mark.full
def test_cpu_hotplug_ends_a_long_interval(guest):
    options = "--budget", "off", "--interval", "1d", "-F", "19", "--dir", str(guest.create_directory())
    with guest.start_tool("agent", *CYCLES_BY_CPU, *options, "--", "sleep", "1000") as agent:
        try:
            agent.wait_for_output("with a report every")
            guest.write(CPU1_ONLINE_PATH, "0")
            agent.wait_for_output("reopening the events")
            stop_agent(agent)
        finally:
            guest.write(CPU1_ONLINE_PATH, "1")


def test_handles_cpu_hotplug_rate_limit_and_clock_changes(guest):
    directory, max_rate = guest.create_directory(), guest.read(MAX_SAMPLE_RATE)
    with guest.start_tool(*AGENT_ARGUMENTS, *CYCLES_BY_CPU, "-F", "500", "--dir", str(directory)) as agent:
        try:
            agent.wait_for_output("with a report every")
            emit_samples(guest, 1, "lookup", 10)
            guest.write(CPU1_ONLINE_PATH, "0")
            wait_for_two_reports(directory)
            emit_samples(guest, 0, "insert", 20)
            guest.write(CPU1_ONLINE_PATH, "1")
            wait_for_two_reports(directory)
            emit_samples(guest, 1, "scan", 30)
            # The agent never sees the CPU offline, but the kernel has still removed its events.
            guest.run(
                f"kill -STOP {agent.pid}; echo 0 >{CPU1_ONLINE_PATH}; echo 1 >{CPU1_ONLINE_PATH}; kill -CONT {agent.pid}"
            )
            wait_for_two_reports(directory)
            emit_samples(guest, 1, "parse", 40)
            guest.write(MAX_SAMPLE_RATE, "250")
            wait_until(lambda: load_reports(directory)[-1].event["sampling"]["frequency"] == 250)
            guest.run("date -s @$(($(date +%s) + 3600))", check=True)
            wait_for_two_reports(directory)
            stop_agent(agent)
            guest.run("date -s @$(($(date +%s) - 3600))", check=True)
        finally:
            guest.write(CPU1_ONLINE_PATH, "1")
            guest.write(MAX_SAMPLE_RATE, max_rate)

    reports = load_reports(directory)
    assert sum_samples(reports, "symbol", "cpu") == {
        ("lookup", 1): 10,
        ("insert", 0): 20,
        ("scan", 1): 30,
        ("parse", 1): 40,
    }
    assert reports[-1]["start"] - reports[0]["start"] > 3600 > sum(report["duration"] for report in reports)


def test_enospc_drops_intervals_with_a_warning(guest):
    guest.run("mkdir /tmp/small && mount -t tmpfs -o size=1m none /tmp/small", check=True)
    try:
        with guest.start_tool(*AGENT_ARGUMENTS, *CYCLES_BY_CPU, "--dir", "/tmp/small/history") as agent:
            agent.wait_for_output("with a report every")
            guest.run("cat /dev/zero >/tmp/small/filler")
            agent.wait_for_output("No space left on device. That interval is lost")
            guest.run("rm /tmp/small/filler; sleep 1", check=True)
            emit_samples(guest, 0, "serve", 25)
            stop_agent(agent)
        show_result = guest.tool("show", "--dir", "/tmp/small/history", "--format", "json")
    finally:
        guest.run("umount /tmp/small; rmdir /tmp/small")

    assert Report(json.loads(show_result.stdout)).samples("symbol") == {"serve": 25}
    assert "earlier reports could not be saved" in show_result.stderr
    assert "left out" not in show_result.stderr


def test_recreated_cgroup_is_reattached(guest):
    directory, cgroup = guest.create_directory(), "/sys/fs/cgroup/service"

    def emit_in_cgroup(symbol, count):
        command = shlex.join(guest.emit_command([Sample(SymbolAddress(symbol))] * count))
        guest.run(f"echo 0 >{cgroup}/cgroup.procs; exec {command}", check=True)

    guest.run(["mkdir", cgroup], check=True)
    options = "-e", "cycles", "--by", "cgroup,symbol", "--engine", "raw", "--cgroup", "service"
    with guest.start_tool(*AGENT_ARGUMENTS, *options, "--dir", str(directory)) as agent:
        agent.wait_for_output("with a report every")
        emit_in_cgroup("lookup", 10)
        guest.run(["rmdir", cgroup], check=True)
        agent.wait_for_output("the cgroup service was removed")
        wait_for_two_reports(directory)
        guest.run(["mkdir", cgroup], check=True)
        wait_for_two_reports(directory)
        emit_in_cgroup("insert", 20)
        emit_samples(guest, 0, "flush", 5)
        # Recreate the cgroup between two polls, as a service restart does.
        guest.run(f"kill -STOP {agent.pid}; rmdir {cgroup}; mkdir {cgroup}; kill -CONT {agent.pid}")
        wait_for_two_reports(directory)
        emit_in_cgroup("scan", 30)
        stderr = stop_agent(agent)
    guest.run(["rmdir", cgroup], check=True)

    assert "cannot be opened" not in stderr
    expected = {("/service", "lookup"): 10, ("/service", "insert"): 20, ("/service", "scan"): 30}
    assert sum_samples(load_reports(directory), "cgroup", "symbol") == expected
