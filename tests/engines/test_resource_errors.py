"""Resource limits and broken dependencies give the correct count or one clear error, and leak no files or processes."""

import gzip
import json
import os
import signal
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests.tool import (
    PAGE_FAULT_OPTIONS,
    PROGRAM,
    Report,
    make_program_with_compiler,
    read_until,
    run_cli,
    send_input,
    start_process,
    wait_for_exit,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("needs_root")

AS_JSON = (*PAGE_FAULT_OPTIONS, "--format", "json")
API_SCRIPT = """
import sys
from bpftrace_perf import api
try:
    print(api.run("profile", sys.argv[2:], events=["page-faults"], period=1).render("json"))
except api.Failure as failure:
    sys.exit(f"bpftrace-perf: {failure}")
"""
COMMANDS = {
    "profile": (*PROGRAM, "profile", *AS_JSON),
    "profile -g": (*PROGRAM, "profile", "-g", *AS_JSON),
    "top": (*PROGRAM, "top", "--batch", "--by", "symbol", *AS_JSON),
    "agent": (
        *PROGRAM,
        "agent",
        "--view=profile",
        "--dir=history",
        "--budget=off",
        "--by=symbol",
        *PAGE_FAULT_OPTIONS,
    ),
    "stat": (*PROGRAM, "stat", "-e", "page-faults"),
    "api": (sys.executable, "-c", API_SCRIPT),
}


def drop_capabilities(*capabilities):
    dropped = ",".join(f"-{name}" for name in capabilities)
    return "setpriv", "--bounding-set", dropped, "--inh-caps", dropped


def limit_tasks(count):
    """Return a command prefix that limits the task count.

    Root is exempt, so it switches to an unused uid that can still read the checkout.
    """
    user, capabilities = 60_000 + os.getpid() % 5_000, "+bpf,+perfmon,+dac_override"
    identity = (
        f"--reuid={user}",
        f"--regid={user}",
        "--clear-groups",
        f"--inh-caps={capabilities}",
        f"--ambient-caps={capabilities}",
    )
    limits = "prlimit", f"--nproc={count}", "env", "OPENBLAS_NUM_THREADS=1", "XDG_CACHE_HOME=/dev/null"
    return *limits, "setpriv", *identity


def wrap_in_shell(script):
    return "bash", "-c", script, "-"


NO_BPF = drop_capabilities("bpf", "sys_admin")  # makes the profiler write a warning
FULL_CACHE = """
mkdir disk; mount -t tmpfs -o size=4k none disk; head -c 4096 /dev/zero >disk/filler
XDG_CACHE_HOME=$PWD/disk "$@" && test -z "$(ls -A disk/bpftrace-perf)"
"""
TOLERATED_FAULTS = {
    "closed standard error": ("profile", (*wrap_in_shell('exec 2> >(:); wait $!; exec "$@"'), *NO_BPF)),
    "full standard error": ("top", (*wrap_in_shell('exec "$@" 2>/dev/full'), *NO_BPF)),
    "full cache": ("profile", ("unshare", "--mount", *wrap_in_shell(FULL_CACHE))),
    "missing home": ("profile", wrap_in_shell('exec env -u XDG_CACHE_HOME HOME="$PWD/gone" "$@"')),
    "no CAP_SYS_ADMIN": ("profile -g", drop_capabilities("sys_admin")),
    "no CAP_BPF": ("agent", NO_BPF),
    "no CAP_PERFMON": ("api", drop_capabilities("perfmon", "sys_admin")),
    "no access to other processes": (
        "profile -g",
        drop_capabilities("syslog", "sys_ptrace", "dac_read_search"),
    ),
}
FATAL_FAULTS = {
    "no process": ("stat", limit_tasks(1), "ulimit -u"),
    "no process for the API": ("api", limit_tasks(1), "ulimit -u"),
    "no thread": ("profile", limit_tasks(2), "ulimit -u"),
    "no thread for the agent": ("agent", limit_tasks(2), "ulimit -u"),
    "no address space for numpy": ("top", ("prlimit", f"--as={64 << 20}"), "ulimit -v"),
    "no descriptor for the agent": ("agent", ("prlimit", "--nofile=6"), "ulimit -n"),
}


def list_session_processes(session):
    processes = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, _, session_id, *_ = stat.read_text().rpartition(")")[2].split()
            processes += [stat.parent] * (int(session_id) == session and state != "Z")
    return processes


@pytest.fixture
def run(faults, tmp_path):
    """Return a function that profiles 500 faults, and checks that it leaves only history files in its directory."""
    directory = tmp_path / "current"
    directory.mkdir()
    directory.chmod(0o777)
    (directory / "history").mkdir()
    (directory / "history").chmod(0o777)

    def run(*command, **options):
        with start_process(*command, "--", faults, "hot", 500, cwd=directory, **options) as process:
            finished = wait_for_exit(process)
            wait_until(lambda: not list_session_processes(process.pid))
        assert "Traceback" not in finished.stderr
        assert not [path for path in directory.rglob("*") if path.is_file() and path.suffix != ".gz"]
        stored = [gzip.decompress(path.read_bytes()) for path in directory.glob("history/*")]
        texts = finished.stdout.splitlines() if "top" in command else filter(None, [finished.stdout])
        finished.sample_count = sum(map(count_touch_samples, stored or texts))
        return finished

    return run


def count_touch_samples(text):
    return Report(json.loads(text)).samples("symbol")["touch"]


@pytest.mark.parametrize("fault", TOLERATED_FAULTS)
def test_count_is_exact_despite_the_fault(run, fault):
    command, wrapper = TOLERATED_FAULTS[fault]
    finished = run(*wrapper, *COMMANDS[command])
    assert (finished.returncode, finished.sample_count) == (0, 500), finished.stderr


@pytest.mark.parametrize("fault", FATAL_FAULTS)
def test_error_names_the_exhausted_limit(run, fault):
    command, wrapper, expected_hint = FATAL_FAULTS[fault]
    finished = run(*wrapper, *COMMANDS[command])
    assert (finished.returncode, finished.stdout) == (1, "")
    assert expected_hint in finished.stderr.rpartition("bpftrace-perf: ")[2]


def test_lowest_accepted_descriptor_limit_gives_the_exact_count(run):
    assert run(*COMMANDS["profile -g"]).sample_count == 500  # and its program is now cached
    failing_limit, passing_limit = 6, 70 + 8 * os.cpu_count()
    while passing_limit - failing_limit > 1:
        limit = (failing_limit + passing_limit) // 2
        finished = run("prlimit", f"--nofile={limit}", *COMMANDS["profile -g"])
        if finished.returncode:
            assert (finished.stdout, "ulimit -n" in finished.stderr) == ("", True)
            failing_limit = limit
        else:
            assert finished.sample_count == 500, finished.stderr
            passing_limit = limit


def make_python_with_fake_bcc(module_source, directory):
    """Return a Python interpreter in which `import bcc` runs `module_source`."""
    (directory / "bcc.py").write_text(f"import os, sys, time\n{module_source}\n")
    python = directory / "python"
    python.write_text(f'#!/bin/sh\nshift\nPYTHONPATH="{directory}" exec "{sys.executable}" -B "$@"\n')
    python.chmod(0o755)
    return python


def make_fake_bcc_source(instructions):
    return (
        "class BPF:\n def __init__(self, **_): pass\n"
        f" def dump_func(self, name): return {{'on_sample': {instructions!r}}}[name]"
    )


BROKEN_BCC = {
    "undefined symbol": "raise AttributeError('libbcc.so.0: undefined symbol: bpf_module_create_b')",
    "killed by signal 9": "os.kill(os.getpid(), 9)",
    "not a program": make_fake_bcc_source(b"garbage"),
    "verifier rejected": make_fake_bcc_source(bytes([0x95, *[0] * 7])),  # returns without a value
    "version 0.18 is installed, and the minimum is 0.26": "__version__ = '0.18.0'",
    "timed out": "time.sleep(600)",
}


@pytest.mark.parametrize("cause", BROKEN_BCC)
def test_broken_bcc_falls_back_to_the_raw_engine_and_caches_nothing(run, tmp_path, cause):
    overrides = {"_COMPILE_TIMEOUT_S": 0.2} if cause == "timed out" else {}
    program = make_program_with_compiler(make_python_with_fake_bcc(BROKEN_BCC[cause], tmp_path), **overrides)
    finished = run(*program, "profile", *AS_JSON, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)})
    assert (finished.returncode, finished.sample_count) == (0, 500)
    assert cause in finished.stderr.partition("using the raw engine: ")[2]
    assert not list(tmp_path.glob("bpftrace-perf/program-*"))


@pytest.mark.parametrize(
    ("command", "signal_number", "status"),
    [
        ("profile", signal.SIGINT, 128 + signal.SIGINT),
        ("top", signal.SIGTERM, -signal.SIGTERM),
        ("agent", signal.SIGTERM, 0),
    ],
)
def test_signal_during_compilation_kills_bcc_and_never_starts_the_command(
    tmp_path, command, signal_number, status
):
    program = make_program_with_compiler(
        make_python_with_fake_bcc("open('compiling', 'w'); time.sleep(600)", tmp_path)
    )
    program = "env", "--default-signal=INT", *program  # a shell's background job ignores it
    command_line = *program, *COMMANDS[command][len(PROGRAM) :], "--", "touch", "started"
    with start_process(
        *command_line, cwd=tmp_path, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    ) as process:
        wait_until((tmp_path / "compiling").exists)
        process.send_signal(signal_number)
        finished = wait_for_exit(process)
        wait_until(lambda: not list_session_processes(process.pid))
    assert (finished.returncode, finished.stdout, finished.stderr.strip()) == (status, "", "")
    assert not (tmp_path / "started").exists()


def test_two_profilers_share_a_target_a_corrupt_cache_and_an_output_file(faults, tmp_path):
    options = {"cwd": tmp_path, "env": os.environ | {"XDG_CACHE_HOME": str(tmp_path)}}
    command_line = *COMMANDS["profile -g"], "--engine", "bpf", "-o", "report.json"
    assert run_cli("--", faults, program=command_line, **options).returncode == 0
    cached = sorted(tmp_path.glob("bpftrace-perf/*"))
    for path in cached:
        content = path.read_bytes()
        path.unlink()
        if path.name.startswith("program-"):
            path.write_bytes(content[:-100] + bytes(92) + content[-8:])
        else:
            os.mkfifo(path)

    with (
        start_process(faults, "wait", "ready", "hot", 500, "wait", "done") as target,
        ExitStack() as exit_stack,
    ):
        read_until(target.stdout, "ready\n")
        attach_command = *command_line, "-p", target.pid, "--", "sh", "-c", "echo sampling; exec cat"
        profilers = [exit_stack.enter_context(start_process(*attach_command, **options)) for _ in range(2)]
        for profiler in profilers:
            read_until(profiler.stdout, "sampling\n")
        send_input(target)
        read_until(target.stdout, "done\n")
        for profiler in profilers:
            assert wait_for_exit(profiler).returncode == 0
            assert count_touch_samples((tmp_path / "report.json").read_text()) == 500
    assert sorted(os.listdir(tmp_path)) == ["bpftrace-perf", "report.json"]
    assert not list(tmp_path.glob("bpftrace-perf/*.*"))  # temporary files
