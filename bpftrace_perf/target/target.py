"""The tasks or CPUs to profile."""

from typing import TYPE_CHECKING, NamedTuple

from bpftrace_perf.errors import ProfilerError, UsageError
from bpftrace_perf.kernel import machine, procfs

if TYPE_CHECKING:  # the module imports numpy, which `stat` starts without
    from bpftrace_perf.model.result import TargetType


class Target(NamedTuple):
    """If any other target is given, `command` only determines the duration, as in perf."""

    command: tuple[str, ...] = ()
    pids: tuple[int, ...] = ()
    tids: tuple[int, ...] = ()
    cgroup: str | None = None
    cpus: tuple[int, ...] | None = None
    system_wide: bool = False
    duration: float | None = None
    command_stdout: int = 1
    # /proc no longer links these to the target once their parent has exited.
    known_descendants: tuple[int, ...] = ()

    def list_pids(self) -> list[int]:
        return procfs.list_process_tree([*self.pids, *self.known_descendants])

    @property
    def is_per_cpu(self) -> bool:
        """Whether the events sample every task on some CPUs, instead of following tasks."""
        return not (self.pids or self.tids) and (self.system_wide or bool(self.cgroup) or bool(self.cpus))

    @property
    def follows_command(self) -> bool:
        return not (self.is_per_cpu or self.pids or self.tids)

    def default_to_system_wide(self) -> Target:
        """Return a system-wide target if none was given, for the subcommands with that default."""
        return self._replace(system_wide=True) if self.follows_command and not self.command else self

    def get_target_cpus(self) -> tuple[int, ...]:
        online = machine.get_online_cpus()
        if offline_cpus := sorted(set(self.cpus or ()) - set(online)):
            raise UsageError(
                f"-C {offline_cpus[0]}: CPU {offline_cpus[0]} is not online (online CPUs: {_format_cpu_list(online)})"
            )
        return self.cpus or online

    def validate(self) -> None:
        if self.follows_command and not self.command:
            raise UsageError(
                "no target to profile: give a command after --, or -p PID, --cgroup PATH, -C CPUS or -a"
            )
        self.get_target_cpus()
        for task in (*self.pids, *self.tids):
            process = procfs.get_tgid(task)
            if process is None:
                raise ProfilerError(f"there is no process or thread {task}.")
            if task in self.pids and process != task:
                raise UsageError(f"{task} is a thread of process {process}: use -p {process} or --tid {task}")


def _format_cpu_list(cpus: tuple[int, ...]) -> str:
    """Return `cpus` in the kernel's list format, such as 0-3,6."""
    firsts = [cpu for cpu in cpus if cpu - 1 not in cpus]
    lasts = [cpu for cpu in cpus if cpu + 1 not in cpus]
    ranges = zip(firsts, lasts, strict=True)
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges)


def get_target_type(target: Target) -> TargetType:
    if target.follows_command:
        return "command"
    return "tasks" if not target.is_per_cpu else "cgroup" if target.cgroup else "cpus"
