"""The systemd unit. Nothing here starts it: setpriv grants its capabilities, to profile a test process."""

import os
import re
import shutil
import sys
import tempfile

import pytest

from tests.skips import skip_unavailable
from tests.tool import (
    PROGRAM,
    REPOSITORY,
    Tool,
    read_until,
    run_cli,
    send_input,
    start_process,
    wait_for_exit,
)

UNIT_PATH = REPOSITORY / "packaging/bpftrace-perf-agent.service"
CAPABILITIES = re.search(r"(?m)^AmbientCapabilities=(.*)", UNIT_PATH.read_text())[1].split()


def test_systemd_analyze_verifies_the_unit(tmp_path):
    installed = tmp_path / UNIT_PATH.name
    script = os.path.join(os.path.dirname(sys.executable), "bpftrace-perf")
    installed.write_text(UNIT_PATH.read_text().replace("/usr/local/bin/bpftrace-perf", script))
    result = run_cli("verify", installed, program=("systemd-analyze",))
    assert (result.returncode, [line for line in result.stderr.splitlines() if UNIT_PATH.name in line]) == (
        0,
        [],
    )
    assert f"\nCapabilityBoundingSet={' '.join(CAPABILITIES)}\n" in UNIT_PATH.read_text()


def make_setpriv_command(capabilities):
    capability_list = ",".join(["-all", *(f"+{name.removeprefix('CAP_').lower()}" for name in capabilities)])
    capability_options = (
        f"--{set_name}={capability_list}" for set_name in ("inh-caps", "ambient-caps", "bounding-set")
    )
    return (
        "setpriv",
        "--reuid=65534",
        "--regid=65534",
        "--clear-groups",
        "--no-new-privs",
        *capability_options,
    )


@pytest.fixture(scope="module")
def home():
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(REPOSITORY / "bpftrace_perf", f"{directory}/bpftrace_perf")
        shutil.copytree(REPOSITORY / "bpf", f"{directory}/bpftrace_perf/bpf")
        os.chown(directory, 65534, 65534)
        yield directory


def can_symbolize_user_and_kernel(capabilities, home, program):
    """Return whether the BPF engine, with `capabilities`, symbolizes the user and kernel code of root's process.

    Only root may read the executable, and as in a container, its mapped path does not exist for the profiler.
    """
    program = shutil.copy(program, f"{home}/app")
    os.chmod(program, 0o700)
    tool = Tool("bpf", (*make_setpriv_command(capabilities), *PROGRAM))
    with start_process(program, "wait", "ready", "hot", "100000", "wait", "done") as target:
        read_until(target.stdout, "ready\n")
        os.unlink(program)
        options = (
            "--format",
            "json",
            "-e",
            "cpu-clock",
            "-p",
            target.pid,
            "--",
            "sh",
            "-c",
            "echo go; exec cat",
        )
        with tool.start("profile", *options, cwd=home, env=os.environ | {"XDG_CACHE_HOME": home}) as sampler:
            while (line := sampler.stderr.readline()) not in ("go\n", ""):
                assert "Traceback" not in line
            send_input(target)
            read_until(target.stdout, "done\n")
            result = wait_for_exit(sampler)
    if result.returncode:
        return False
    symbols = tool.parse_report(result).samples("symbol")
    return "touch" in symbols and any("_fault" in symbol for symbol in symbols)


@pytest.mark.xdist_group("capabilities")
@pytest.mark.parametrize("dropped_capability", [None, *CAPABILITIES])
def test_capabilities_are_sufficient_and_each_is_necessary(needs_root, home, faults, dropped_capability):
    with open("/proc/sys/kernel/perf_event_paranoid") as setting:
        if int(setting.read()) != 2:
            skip_unavailable("the unit is for kernel.perf_event_paranoid at 2")
    if run_cli(
        "-c", "import numpy", program=(*make_setpriv_command([]), sys.executable), cwd=home
    ).returncode:
        skip_unavailable("this Python is private to its owner")
    capabilities = [name for name in CAPABILITIES if name != dropped_capability]
    assert can_symbolize_user_and_kernel(capabilities, home, faults) == (dropped_capability is None)
