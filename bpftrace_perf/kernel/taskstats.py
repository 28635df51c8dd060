"""CPU time and delay accounting of processes, from the kernel's taskstats."""

import os
import time
from functools import cached_property
from typing import Any, NamedTuple

from bpftrace_perf.kernel import procfs
from bpftrace_perf.kernel.machine import read_text


class Delays(NamedTuple):
    """Nanoseconds, summed over a process's threads. None is "not accounted"."""

    on_cpu: int
    run_queue: int | None
    block_io: int | None
    swap: int | None


def _is_accounting() -> bool:
    """Before Linux 5.14 there is no sysctl, and accounting is on unless `nodelayacct` is on the kernel command line."""
    setting = read_text("/proc/sys/kernel/task_delayacct")
    return setting == "1" if setting else "nodelayacct" not in read_text("/proc/cmdline").split()


def _get_ticks_since_boot() -> int:
    return int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK"))


class TaskStats:
    """Must be read from one thread, and not from one that runs an asyncio loop: pyroute2 runs its own."""

    def __init__(self) -> None:
        since_boot = "delayacct" in read_text("/proc/cmdline").split() or not os.path.exists(
            "/proc/sys/kernel/task_delayacct"
        )
        self._accounting_since = (
            None if not _is_accounting() else 0 if since_boot else _get_ticks_since_boot()
        )

    def read(self, pid: int) -> Delays | None:
        """Return None if process `pid` has exited or the request fails, as it does without CAP_NET_ADMIN."""
        stats = self._request_stats(pid)
        if stats is None:
            return None
        if not _is_accounting():
            self._accounting_since = None
        elif self._accounting_since is None:
            self._accounting_since = _get_ticks_since_boot()
        # Delay counters are allocated at fork, so a task that predates task_delayacct=1 always reads 0.
        is_accounted = self._accounting_since is not None and (
            stats["blkio_count"] or stats["swapin_count"] or _was_started_since(pid, self._accounting_since)
        )
        return Delays(
            stats["cpu_run_virtual_total"],
            stats["cpu_delay_total"]
            if stats["cpu_count"]
            else None,  # from sched_info, independent of task_delayacct
            stats["blkio_delay_total"] if is_accounted else None,
            stats["swapin_delay_total"] if is_accounted else None,
        )

    def close(self) -> None:
        if self.__dict__.get("_socket"):
            self._socket.close()

    @cached_property
    def _socket(self) -> Any:
        from pyroute2.netlink import exceptions, taskstats  # this import doubles start-up time

        socket = taskstats.TaskStats()
        try:
            socket.bind()
        except exceptions.NetlinkError, OSError:
            socket.close()
            return None
        return socket

    def _request_stats(self, pid: int) -> Any:
        from pyroute2.netlink import NLM_F_REQUEST, exceptions, taskstats

        request = taskstats.tcmd()  # get_pid_stat() would cover only the main thread
        request["cmd"], request["version"] = taskstats.TASKSTATS_CMD_GET, 1
        request["attrs"].append(["TASKSTATS_CMD_ATTR_TGID", pid])
        try:
            if not self._socket:
                return None
            (reply,) = self._socket.nlm_request(request, self._socket.prid, msg_flags=NLM_F_REQUEST)
        except exceptions.NetlinkError, OSError:
            return None
        return reply.get_nested("TASKSTATS_TYPE_AGGR_TGID", "TASKSTATS_TYPE_STATS")


def _was_started_since(pid: int, tick: int) -> bool:
    return (start_ticks := procfs.get_start_ticks(pid)) is not None and start_ticks >= tick
