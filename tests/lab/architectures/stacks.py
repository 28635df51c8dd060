"""The stacks that stack_workload.c and go_workload/ are known to have, and assertions on a profile's stacks."""

import json
import math
import re
from collections import Counter

# dash starts these by vfork. After a fork, POWER's kernel cannot read a stack page until the child has touched it.
SHORT_LIVED_COMMAND = ("sh", "-c", "for _ in 1 2 3 4 5; do ls /; sed s/a/b/ /etc/passwd; done >/dev/null")
_LIBC = r"( libc\.so\.6\+\w+)"
_SIGNAL_FRAME = r"__kernel_(sigtramp_rt64|rt_sigreturn)"
# By workload: a pattern that selects stacks, and the pattern that they must match.
C_STACKS = {
    "sort": (r"compare_values", rf".* main run_sort( qsort(_r)?)+{_LIBC}+ compare_values( spin_loop)?"),
    "signal": (r"handle_signal", rf".* main run_signal kill {_SIGNAL_FRAME} handle_signal( spin_loop)?"),
    "timer": (
        r"handle_timer",
        rf".* main run_timer( wait_in_leaf| setitimer)? {_SIGNAL_FRAME} handle_timer( spin_loop)?",
    ),
    "clock": (r"run_clock.*(kernel|vdso)", r".* main run_clock clock_gettime( \S*(kernel|vdso)\S*)+"),
    "thread": (r"start_thread_work", r"(libc\.so\.6\+\w+ ){2}start_thread_work( spin_loop)?"),
}
_GO_MAIN = r"runtime\.goexit runtime\.main main\.main"
GO_STACKS = {
    "leaf": (r"(main\.main|runLeaf) main\.spinInLeaf$", rf"{_GO_MAIN} main\.runLeaf main\.spinInLeaf"),
    "copy": (r"(main\.main|runCopy) runtime\.memmove$", rf"{_GO_MAIN} main\.runCopy runtime\.memmove"),
    "calls": (
        r"callWith\w+( main\.\w+)?$",
        rf"{_GO_MAIN} main\.runCalls main\.callWithLargeFrame( main\.callWithSmallFrame( main\.spinInLeaf)?)?",
    ),
    "sort": (r"runSort\.func1$", rf"{_GO_MAIN} main\.runSort sort\.Slice( sort\.\w+)+ main\.runSort\.func1"),
}


def profile_stacks(guest, *arguments):
    """Samples may be lost: an emulated CPU can be too slow for the default frequency."""
    result = guest.tool(
        "profile", "-g", "--by", "stack", "--format", "json", *arguments, timeout=600, check=True
    )
    [event] = json.loads(result.stdout)["events"]
    return event


def count_stacks(event):
    return Counter(
        {" ".join(row["keys"]["stack"]): row["samples"] for row in event["rows"] if row["samples"]}
    )


def assert_complete(event):
    """At least 99% of the stacks are complete, within 5 standard errors."""
    stack_count, incomplete_count = event["trust"]["stacks"], event["trust"]["incomplete_stacks"]
    incomplete_stacks = [item for item in count_stacks(event).most_common() if "[incomplete]" in item[0]]
    print(f"{incomplete_count} of {stack_count} stacks are incomplete")

    assert stack_count > 100
    assert incomplete_count <= stack_count / 100 + 5 * math.sqrt(stack_count / 100), incomplete_stacks[:5]


def assert_known_stacks(guest, engine, program, patterns, *extra_options):
    """The frequency is low enough for an emulated CPU to copy every stack."""
    options = ("-e", "cpu-clock:u", "-F", 199, "--engine", engine, *extra_options)
    counts = count_stacks(profile_stacks(guest, *options, "--", program, 1500, *patterns))
    for name, (selector, expected) in patterns.items():
        selected = Counter({stack: count for stack, count in counts.items() if re.search(selector, stack)})
        wrong = Counter(
            {stack: count for stack, count in selected.items() if not re.fullmatch(expected, stack)}
        )
        print(f"{name}: {wrong.total()} of {selected.total()} stacks are wrong")

        assert selected, name
        assert wrong.total() <= 1 + selected.total() / 100, (name, wrong)
