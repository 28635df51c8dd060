"""The scheduler states of a thread, as the key `state` names them, and the sample fields of a wait."""

from enum import IntEnum

from bpftrace_perf.abi.callchain import MIN_CONTEXT_MARKER
from bpftrace_perf.abi.sample_fields import Bits, Labels


class ThreadState(IntEnum):
    """Each value is also the index of its label."""

    RUNNING = 1
    RUNNABLE = 2  # waiting for a CPU: preempted, woken or new
    SLEEPING = 3
    UNINTERRUPTIBLE = 4
    # Sleeping or uninterruptible, and then runnable: a context-switch record does not tell them apart.
    BLOCKED = 5


STATE = Labels("state", [(Bits("state", 0, 3).equals(state), state.name.lower()) for state in ThreadState])
WAIT = Bits("wait")  # the length of a wait, in nanoseconds
WAIT_FIELDS = frozenset(("state", "wait"))
# The whole callchain of a thread that has not run yet. It is a context marker that the kernel does not use.
NEW_THREAD_MARKER = MIN_CONTEXT_MARKER + 128
