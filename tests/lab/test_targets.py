"""System-wide, CPU and cgroup targets, which tests may sample only in the guest."""

import shlex
import signal
import sys

import pytest

from tests.lab.script import Sample, SymbolAddress
from tests.lab.views import get_only_event, sum_by_key

CGROUPS = "/sys/fs/cgroup"
PROFILE_CALL = "profile -e cycles --by cgroup,cpu,symbol"
# The number of samples to emit, by cgroup, CPU and symbol.
SAMPLE_COUNTS = {
    ("/shop", 0, "lookup"): 10,
    ("/shop", 1, "insert"): 20,
    ("/shop/db", 1, "scan"): 30,
    ("/shopping", 0, "parse"): 40,
}


def build_emit_script(guest):
    commands = []
    for (cgroup, cpu, symbol), count in SAMPLE_COUNTS.items():
        emit = shlex.join(guest.emit_command([Sample(SymbolAddress(symbol))] * count))
        commands += [f"mkdir -p {CGROUPS}{cgroup}", f"echo $$ >{CGROUPS}{cgroup}/cgroup.procs"]
        commands += [f"taskset -c {cpu} {emit}"]
    return " && ".join(commands)


def start_profile(guest, views, call):
    """Start a run whose command only signals that sampling has started, and then sleeps."""
    arguments = views.build_arguments(f"{call} --format json")
    return guest.start_tool(*arguments, "--", "sh", "-c", "echo sampling-started; exec sleep 600")


def stop_profile(views, tool):
    tool.send_signal(signal.SIGINT)
    return get_only_event(views.parse_report(tool.wait().stdout))


@pytest.mark.parametrize(
    ("target", "symbols"),
    [
        ("-a", {"lookup", "insert", "scan", "parse"}),
        ("-C 1", {"insert", "scan"}),
        (f"--cgroup {CGROUPS}/shop", {"lookup", "insert", "scan"}),
        ("--cgroup shop -C 0", {"lookup"}),
    ],
)
def test_target_includes_only_matching_processes(guest, views, target, symbols):
    guest.run(f"mkdir -p {CGROUPS}/shop", check=True)
    with start_profile(guest, views, f"{PROFILE_CALL} {target}") as tool:
        tool.wait_for_output("sampling-started")
        guest.run(build_emit_script(guest), check=True)
        event = stop_profile(views, tool)

    assert sum_by_key(event) == {key: count for key, count in SAMPLE_COUNTS.items() if key[2] in symbols}


def test_preexisting_process_is_symbolized(guest, views):
    start_file = guest.create_directory() / "go"
    blocked_command = guest.emit_command([Sample(SymbolAddress("serve"))] * 7, "--after", start_file)
    with guest.start(blocked_command) as emitter, start_profile(guest, views, f"{PROFILE_CALL} -a") as tool:
        tool.wait_for_output("sampling-started")
        start_file.touch()
        emitter.wait()
        event = stop_profile(views, tool)

    assert sum_by_key(event, "cgroup", "symbol") == {("/", "serve"): 7}


def test_kernel_threads_have_kernel_stacks_and_no_user_part(guest, views):
    # A kworker destroys each network namespace.
    busy_kworker = "for i in $(seq 60); do unshare --net true; done; sleep 0.5"
    event = get_only_event(views.report("profile -a -g -e cpu-clock -F 99", ["sh", "-c", busy_kworker]))

    stacks = sum_by_key(event, "comm", "stack")
    workers = [stack for comm, stack in stacks if comm.startswith("kworker") and "worker_thread" in stack]
    assert workers, stacks
    assert all(stack[0].startswith("ret_from_fork") and "kthread" in stack for stack in workers), workers
    assert any(comm.startswith("swapper") and "do_idle" in stack for comm, stack in stacks)


@pytest.mark.full
def test_task_filter_loads_in_a_pid_namespace(guest):
    profile = [
        sys.executable,
        "-m",
        "bpftrace_perf",
        "profile",
        "--engine",
        "bpf",
        "-e",
        "cpu-clock",
        "-F",
        "99",
    ]
    command = ["sh", "-c", "for i in $(seq 20); do /bin/true; done"]
    result = guest.run(["unshare", "-pf", "--mount-proc", *profile, "-g", "--", *command], timeout=200)
    assert result.returncode == 0, result.stderr
    assert " true " in result.stdout
