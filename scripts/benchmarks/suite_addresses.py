"""`mem` on a clock: the target's slowdown, the time to the report, and how much memory time gets an address."""

import json
import re
import shutil
import signal
import statistics
import subprocess
import sys
import time

import numpy as np

from scripts.benchmarks.harness import TOOL, Bench, Cost, print_comparison
from scripts.benchmarks.suite_names import NODE_WORKLOAD

_MEM = [TOOL, "mem", "-e", "cpu-clock"]
_SQL = """
create table t(a integer primary key, b text);
with recursive c(x) as (select 1 union all select x + 1 from c limit 1000000)
insert into t select x, hex(randomblob(12)) from c;
create index i on t(b);
select count(*) from t x join t y on y.b = x.b where x.a = y.a + 0;
"""
_PYTHON = """
import json, random
table = {str(n): [n, n / 3] for n in range(500_000)}
keys = random.sample(list(table), len(table))
json.loads(json.dumps([table[key] for key in sorted(keys[::2]) + keys]))
"""


def measure_slowdown(bench: Bench) -> None:
    """The target measures the time that interrupts take from it, as gaps between clock reads."""

    def measure_interrupted_percent() -> float:
        assert target.stdout
        readings = []
        for seconds in (bench.scale, 0):
            target.send_signal(signal.SIGUSR1)
            readings.append(np.array(target.stdout.readline().split(), float))
            time.sleep(seconds)
        interrupted_time, cpu_time = readings[1] - readings[0]
        return float(100 * interrupted_time / cpu_time)

    def measure_added_percent(engine: str) -> float:
        baseline = measure_interrupted_percent()
        command = [*_MEM, "--engine", engine, "-p", str(target.pid), "--", "sh", "-c", "echo >&2; exec cat"]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=subprocess.DEVNULL, stderr=pipe) as profiler:
            assert profiler.stderr and profiler.stderr.readline() == b"\n"
            percent = measure_interrupted_percent()
            profiler.communicate()
        return percent - baseline

    with subprocess.Popen([bench.build("spin.c")], stdout=subprocess.PIPE) as target:
        try:
            assert target.stdout and target.stdout.readline()
            for engine in ("bpf", "raw"):
                percent = statistics.median(measure_added_percent(engine) for _ in range(bench.rounds))
                title = f"mem on a clock, {engine} engine: the target's slowdown"
                print_comparison(title, "%", {"bpftrace-perf": percent, "goal": 2}, {"goal": 1})
        finally:
            target.kill()


def measure_report_time(bench: Bench) -> None:
    if not shutil.which("node"):
        print("\naddresses.report needs node")
        return

    def run_view(view: str) -> Cost:
        bench.run([TOOL, view, "-e", "cpu-clock", "--", "node", "-e", NODE_WORKLOAD, int(3000 * bench.scale)])
        now, match = time.time(), re.search(r"ends at (\d+)", bench.output)
        assert match, bench.output
        return Cost(0, now - int(match[1]) / 1000)

    costs = bench.run_interleaved({"mem": lambda: run_view("mem"), "profile": lambda: run_view("profile")})
    measurements = {name: 1000 * cost.wall for name, cost in costs.items()} | {"goal": 1000}
    print_comparison("node: from the end of sampling to the report", "ms", measurements, {"goal": 1})


def measure_coverage(bench: Bench) -> None:
    print("\nOf CPU time: memory time, and undetermined. Of memory time: exact address, and object only.")
    for name, command in {"sqlite3": [":memory:", _SQL], sys.executable: ["-c", _PYTHON]}.items():
        if not shutil.which(name):
            print(f"  {name} is not installed")
            continue
        bench.run([*_MEM, "--format", "json", "-o", bench.directory / "mem.json", "--", name, *command])
        totals = json.loads((bench.directory / "mem.json").read_text())["events"][0]["totals"]
        cpu, access, exact = (totals[f"{part}_period"] for part in ("cpu", "access", "address"))
        shares = access / cpu, totals["undetermined_period"] / cpu, exact / access
        shares += ((totals["object_period"] - exact) / access,)
        print(f"  {name.rpartition('/')[2]:<12}", *(f"{share:7.1%}" for share in shares))


CASES = {"slowdown": measure_slowdown, "report": measure_report_time, "coverage": measure_coverage}
