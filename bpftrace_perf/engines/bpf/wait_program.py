"""The defines that turn bpf/waits.c into one query's programs, and the layouts that user space shares with them."""

from contextlib import closing
from functools import cache

from bpftrace_perf.abi.thread_states import ThreadState
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.kernel import machine
from bpftrace_perf.kernel.btf import Btf
from bpftrace_perf.kernel.syscalls import MACHINE
from bpftrace_perf.query.query import Query
from bpftrace_perf.unwind.blocked_threads import REGISTER_COUNT

THREAD_FIELDS = (  # struct thread
    *("pid", "tid", "cpu", "cgroup", "comm", "comm_tail", "image", "stack", "python"),
    *("state", "start_time", "wakeup_time", "unsampled_ns", "epoch"),
)
NEW_THREAD_STACK = 1  # a value of `stack`; 0 means no stack
INITIAL_STACK_WORDS = 40
KERNEL_STACK_CACHE_BYTES = 128 << 10
_MEMBERS = {
    "TASK_STATE": ("task_struct", "__state"),
    "TASK_EXIT_STATE": ("task_struct", "exit_state"),
    "TASK_ON_CPU": ("task_struct", "on_cpu"),
    "TASK_CPU": ("task_struct", "thread_info.cpu"),
    "TASK_CGROUPS": ("task_struct", "cgroups"),
    "CSS_SET_CGROUP": ("css_set", "dfl_cgrp"),
    "CGROUP_NODE": ("cgroup", "kn"),
    "CGROUP_PARENT": ("cgroup", "self.parent"),  # `self` is the first member, so this is the parent's address
    "KERNFS_NODE_ID": ("kernfs_node", "id"),
}


@cache
def read_scheduler_types() -> tuple[dict[str, int], int]:
    """Return the offsets of _MEMBERS, and the BTF id that a task iterator attaches to."""
    offsets = {}
    with closing(Btf()) as btf:
        for name, (struct, member) in _MEMBERS.items():
            if (offset := btf.get_member_offset(struct, member)) is None:
                raise ProfilerError(f"this kernel's struct {struct} has no {member}.")
            offsets[name] = offset
        return offsets, btf.find_function_id("bpf_iter_task")


def make_wait_defines(query: Query, cpus: tuple[int, ...], map_index: int, is_timer: bool) -> str:
    """Return the text that follows the defines of generate_program(), some of which it replaces."""
    ranges = zip(
        (cpu for cpu in cpus if cpu - 1 not in cpus),
        (cpu for cpu in cpus if cpu + 1 not in cpus),
        strict=True,
    )
    cpu_test = " || ".join(f"(cpu) - {first}U <= {last - first}U" for first, last in ranges)
    defines: dict[str, int | str] = {
        **read_scheduler_types()[0],
        **{f"STATE_{state.name}": state.value for state in ThreadState},
        "ON_TIMER": int(is_timer),
        "MEASURES_WALL_TIME": int(query.is_wall),
        "IS_TARGET_CPU(cpu)": 1 if cpus == machine.get_online_cpus() else f"({cpu_test})",
        "WAITS_MAP_INDEX": map_index,
        "NEW_THREAD_STACK": NEW_THREAD_STACK,
        "INITIAL_STACK_WORDS": INITIAL_STACK_WORDS,
        "REGISTER_BYTES": 8 * REGISTER_COUNT,
        "KERNEL_STACK_CACHE_BYTES": KERNEL_STACK_CACHE_BYTES,
        "CACHES_KERNEL_STACKS": int(not is_timer and MACHINE == "x86_64"),
    }
    text = ""
    if not is_timer:  # a tracepoint's context has no registers
        text = "#undef USES_KERNEL_CALLCHAIN\n#undef REGS_LINK_REGISTER\n"
        defines |= {"USES_KERNEL_CALLCHAIN": 1}
    return text + "".join(f"#define {name} {value}\n" for name, value in defines.items())
