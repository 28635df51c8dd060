"""`stat` on this machine's software events."""

import csv
import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from bpftrace_perf.events.pmu_events.database import PmuEventDatabase
from bpftrace_perf.events.pmu_events.entries import read_event
from bpftrace_perf.stat.catalog import EventCatalog
from bpftrace_perf.stat.counting import GroupReading, Row
from bpftrace_perf.stat.group_probing import CounterSource
from bpftrace_perf.stat.run import compute_mean_and_relative_error
from bpftrace_perf.stat.scaling import CountScaler, scale_count
from tests.skips import skip_unavailable
from tests.tool import PROGRAM, read_until, run_cli, send_input, start_process, wait_for_exit

pytestmark = pytest.mark.usefixtures("needs_root")

PAGES = 20_000
TOUCH = f"""
import mmap
def touch():
    pages = mmap.mmap(-1, {PAGES} * 4096)
    pages.madvise(mmap.MADV_NOHUGEPAGE)
    for page in range({PAGES}):
        pages[page * 4096] = 1
"""
WORKLOAD = (sys.executable, "-S", "-c", TOUCH + "touch()")


def run_stat(*arguments):
    result = run_cli("stat", "--format", "json", *arguments)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def get_counts(report):
    return {counter["event"]: counter["value"] for counter in report["counters"]}


def test_software_events_and_the_tsc_agree_with_perf(tmp_path):
    if not os.path.exists("/sys/bus/event_source/devices/msr/events/tsc"):
        skip_unavailable("there is no msr PMU")
    events = "page-faults,task-clock,msr/tsc/"
    actual = get_counts(run_stat("-e", events, "--", *WORKLOAD))
    subprocess.run(["perf", "stat", "-x,", "-o", tmp_path / "perf", "-e", events, *WORKLOAD], check=True)
    faults, milliseconds, ticks = (
        float(row[0]) for row in csv.reader((tmp_path / "perf").read_text().splitlines()[2:])
    )

    assert actual["page-faults"] == pytest.approx(faults, rel=0.005)
    assert actual["msr/tsc/"] / actual["task-clock"] == pytest.approx(ticks / milliseconds / 1e6, rel=0.02)


def test_running_process_with_old_and_new_threads_is_counted_once():
    script = TOUCH + (
        "import threading\nold = threading.Thread(target=lambda: (input(), touch()))\nold.start()\n"
        "print('ready', flush=True)\nold.join()\nnew = threading.Thread(target=touch)\nnew.start()\nnew.join()\n"
        "print('done', flush=True)\ninput()"
    )
    timer = ("sh", "-c", "echo counting; exec cat")
    with start_process(sys.executable, "-S", "-c", script) as target:
        read_until(target.stdout, "ready\n")
        with start_process(
            *PROGRAM, "stat", "--format=json", "-e", "{faults,cs}", "-p", target.pid, *timer
        ) as tool:
            read_until(tool.stderr, "counting\n")
            send_input(target)
            read_until(target.stdout, "done\n")
            report = json.loads(wait_for_exit(tool).stdout)

    assert get_counts(report)["faults"] == pytest.approx(2 * PAGES, abs=200)


def test_interval_and_cpu_counts_sum_to_the_total():
    result = run_cli("stat", "--format=csv", "-e", "faults", "-I", "10", "--by", "cpu", "--", *WORKLOAD)
    rows = [row for row in csv.DictReader(result.stdout.splitlines()) if row["name"] == "faults"]

    aggregated = get_counts(run_stat("-e", "faults", "--", *WORKLOAD))["faults"]
    assert sum(int(row["value"] or 0) for row in rows) == pytest.approx(aggregated, abs=50)
    assert all(row["cpu"] and (row["value"] == "") == (row["status"] == "not counted") for row in rows)


def test_repeats_give_the_mean_and_its_error(tmp_path):
    script = TOUCH + f"import os\nif os.path.exists(mark := '{tmp_path}/ran'): touch()\nopen(mark, 'w')"
    report = run_stat("-e", "faults", "-r", "2", "--", sys.executable, "-S", "-c", script)

    [faults] = report["counters"]
    assert report["runs"] == 2
    assert faults["spread"] * faults["value"] == pytest.approx(PAGES / 2, abs=100)
    assert compute_mean_and_relative_error([2, 4, None, 6]) == pytest.approx((4, 2 / 3**0.5 / 4))


def test_threads_sharing_a_cpu_have_run_queue_delay():
    script = (
        "import hashlib, os, threading\nos.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
        "for _ in range(3): threading.Thread(target=hashlib.pbkdf2_hmac, args=('sha512', b'', b'', 400_000)).start()"
    )
    report = run_stat("-e", "task-clock", "--", sys.executable, "-S", "-c", script)

    if report["waiting"] is None:
        skip_unavailable("taskstats does not answer here")
    assert report["waiting"]["on_cpu"] == pytest.approx(get_counts(report)["task-clock"], rel=0.2)
    assert report["waiting"]["run_queue"] > report["waiting"]["on_cpu"]  # two wait while one runs


ONE_CPU = ("taskset", "-c", str(min(os.sched_getaffinity(0))))
BUSY = "perl -e '1 while (times)[0] < 0.15'"


@pytest.mark.parametrize(
    "script",
    [
        f"({BUSY} &) | cat & ({BUSY} &) | cat & ({BUSY} &) | cat; wait",  # orphans that exit during the run
        f"for n in 1 2 3; do {BUSY} & done; exec perl -e 'sub states {{ map `cat /proc/$_/stat`, split q( ), "
        "`cat /proc/$$/task/$$/children` } sleep 1 until 3 == grep /perl. Z/, states'",  # zombies
        "for n in 1 2 3; do timeout 1 perl -e '1 while 1' >/dev/null 2>&1 & done; sleep 0.7",  # still running
    ],
    ids=("exited", "zombie", "running"),
)
def test_delays_include_unreaped_descendants(script):
    report = run_stat("-e", "task-clock", "--", *ONE_CPU, "sh", "-c", script)
    task_clock_ns = get_counts(report)["task-clock"]

    assert report["waiting"]["on_cpu"] == pytest.approx(task_clock_ns, rel=0.25)
    assert report["user_time"] + report["system_time"] == pytest.approx(task_clock_ns / 1e9, rel=0.3)
    assert report["waiting"]["run_queue"] > report["waiting"]["on_cpu"]  # two wait while one runs


def test_orphans_are_reaped_while_the_command_runs(tmp_path):
    pid_file = tmp_path / "pid"
    kill_previous = (
        f"if [ -e {pid_file} ]; then p=$(cat {pid_file}); kill $p; while kill -0 $p; do :; done; exit; fi"
    )
    script = f"{kill_previous}; sleep 60 >/dev/null 2>&1 & echo $! >{pid_file}"
    assert run_stat("-r", 2, "-e", "task-clock", "--", "sh", "-c", script)["runs"] == 2


def test_idle_runs_count_in_the_mean(tmp_path):
    start, done = tmp_path / "start", tmp_path / "done"
    for fifo in (start, done):
        os.mkfifo(fifo)
    script = (
        f"{TOUCH}print('ready', flush=True)\nopen('{start}').read()\ntouch()\nopen('{done}', 'w')\ninput()"
    )
    first_run_only = f"[ ! -e {start} ] || {{ : >{start}; rm {start}; cat {done}; }}"
    with start_process(sys.executable, "-S", "-c", script) as target:
        read_until(target.stdout, "ready\n")
        report = run_stat("-r", 4, "-e", "page-faults", "-p", target.pid, "--", "sh", "-c", first_run_only)

    assert get_counts(report)["page-faults"] == pytest.approx(PAGES / 4, rel=0.02)


def test_table_event_is_multiplied_by_its_scale_unit():
    entry = {
        "EventName": "LLC_MISSES.MEM_READ",
        "EventCode": "4",
        "UMask": "3",
        "Unit": "iMC",
        "ScaleUnit": "64Bytes",
    }
    table_event = read_event(entry)
    events = {table_event.name.lower(): table_event}
    tables = PmuEventDatabase("", {}, {}, {}, {})._replace(
        events=events, events_by_pmu={table_event.pmu: events}
    )
    event = EventCatalog(tables, {}, is_this_machine=False).resolve_event(table_event.name, "cpu")
    plan = SimpleNamespace(groups=[[event]], requested=[], tool_events=[])
    readings = {(Row(), 0): [GroupReading(enabled=10, running=10, counts=[1000])]}

    [count] = CountScaler(plan, {event.key: CounterSource(())}).compute_counts(Row(), readings, {})

    assert (count.value, count.unit, count.raw) == (64_000, "Bytes", 1000)


def test_ctrl_c_gives_a_partial_report():
    with start_process(
        *PROGRAM, "stat", "--format=json", "--", "sh", "-c", "echo up; exec sleep 100"
    ) as tool:
        read_until(tool.stderr, "up\n")
        os.killpg(tool.pid, signal.SIGINT)
        result = wait_for_exit(tool)

    assert json.loads(result.stdout)["partial"] and result.returncode == 128 + signal.SIGINT


def test_stat_imports_no_numpy_or_bcc_and_keeps_the_exit_status():
    result = run_cli("stat", "--", "false", program=(sys.executable, "-X", "importtime", *PROGRAM[1:]))

    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in modules and not modules & {"numpy", "bcc"}
    assert result.returncode == 1 and "task-clock" in result.stdout


def test_group_instances_are_scaled_by_their_own_times():
    assert scale_count([GroupReading(100, 50, [10]), GroupReading(100, 100, [1])], 0) == 21
    assert scale_count([GroupReading(100, 50, [10]), GroupReading(100, 0, [0])], 0) == 40
    assert scale_count([GroupReading(100, 0, [0])], 0) is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "no target to profile"),
        ("-e {faults true", "do not pair up"),
        ("-e {} true", "needs an event"),
        ("-e fautls true", "'faults'"),
        ("-M icp true", "'ipc'"),
        ("-I 1 true", "milliseconds"),
        ("-r 2 -I 100 true", "does not go with -I"),
        ("--by cgroup true", "goes with -a"),
        ("--by cpus true", "'cpu'"),
    ],
)
def test_usage_errors_exit_with_status_2(arguments, message):
    result = run_cli("stat", *arguments.split())

    assert result.returncode == 2 and message in result.stderr and not result.stdout


def test_repeats_on_changing_cpus_still_add_up(needs_root, tmp_path):
    first, *_, last = sorted(os.sched_getaffinity(0)) * 2
    alternate_cpu = f"cd {tmp_path}; if rm flag; then c={first}; else touch flag; c={last}; fi 2>/dev/null"
    script = f"{alternate_cpu}; exec taskset -c $c {sys.executable} -S -c 'b\"x\" * (8 << 20)'"
    aggregated, by_cpu = (
        run_stat("-r", 4, *extra_options, "-e", "faults", "--", "sh", "-c", script)
        for extra_options in ([], ["-A"])
    )
    total = sum(counter["value"] for counter in by_cpu["counters"])
    assert total == pytest.approx(aggregated["counters"][0]["value"], rel=0.05)


def test_modifier_keeps_the_built_in_ratios():
    assert [metric["name"] for metric in run_stat("-e", "task-clock:u", "--", "true")["metrics"]] == [
        "cpus_utilized"
    ]


def test_report_is_written_after_two_sigterms():
    with start_process(
        *PROGRAM, "stat", "-e", "faults", "--", "sh", "-c", "echo go >&2; exec sleep 60"
    ) as process:
        read_until(process.stderr, "go\n")
        process.send_signal(signal.SIGTERM)
        os.killpg(process.pid, signal.SIGTERM)
        assert "(partial)" in wait_for_exit(process).stdout
