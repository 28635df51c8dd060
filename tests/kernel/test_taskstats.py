import os
import signal
from contextlib import closing
from pathlib import Path

from bpftrace_perf.kernel.taskstats import TaskStats
from tests.tool import start_process, wait_until


def test_times_match_schedstat_of_all_threads(needs_root, faults):
    with (
        closing(TaskStats()) as stats,
        start_process("taskset", "-c", min(os.sched_getaffinity(0)), faults, "threads", 3, 10**9) as target,
    ):
        tasks = Path(f"/proc/{target.pid}/task")

        def sum_schedstat(field):
            return sum(int(path.read_text().split()[field]) for path in tasks.glob("*/schedstat"))

        wait_until(lambda: sum_schedstat(1) > 10**8)
        target.send_signal(signal.SIGSTOP)
        os.waitpid(target.pid, os.WUNTRACED)
        wait_until(lambda: stats.read(target.pid)[:2] == (sum_schedstat(0), sum_schedstat(1)))
        is_accounting = Path("/proc/sys/kernel/task_delayacct").read_text() == "1\n"
        assert [delay is not None for delay in stats.read(target.pid)[2:]] == [is_accounting] * 2
        target.kill()
        target.wait()
        assert stats.read(target.pid) is None
