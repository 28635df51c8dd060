"""unwinding.c, and the stacks that its source implies."""

import re

from tests.workloads import ARENA, PAGE

FLAGS = ("-O2", "-fomit-frame-pointer", "-fno-builtin", "-rdynamic")
IN_ARENA = f"addr >= {ARENA} and addr < {ARENA + 256 * PAGE}"
_LIBC = (
    r"(?:[\w.]*libc\.so\S+|_*(?:libc_start|qsort|msort|clone|start_thread|kill|restore_rt|GI_|clock_get)\S*)"
)
_MAIN = rf"_start (?:{_LIBC} ){{2}}main"

STACKS = {
    "sorting": rf"{_MAIN} sorting (?:{_LIBC} )+compare touch",
    "signalled": rf"{_MAIN} signalled (?:{_LIBC} ){{2}}handler touch",
    "other_stack": rf"(?:{_LIBC} ){{2}}trapping trapped {_LIBC} last_words touch",
    "sized_late": rf"{_MAIN} sized_late variable clobber touch",
    "realigned": rf"{_MAIN} realigned aligned clobber touch",
    "in_vdso": rf"{_MAIN} in_vdso {_LIBC}(?: (?:\[vdso\]\S+|\w*clock_gettime))+",
    "trampoline": rf"{_MAIN} trampoline generated \[anon\]\S* clobber touch",
    "jit": rf"{_MAIN} jit generated \[anon\]\S* clobber touch",
    "coroutine": r"(?:__start_context|libc\.so\S+0) resumed touch",
    "deep": rf"{_MAIN} deep(?: descend){{300}} touch",
    "too_deep": r"\[incomplete\](?: descend){511} touch",
    "undescribed": r"\[incomplete\] bare touch",
}


def get_stacks_by_argument(event, arguments):
    """Return the stack that faulted on each argument's page. `event` is grouped by addr and stack."""
    stacks = {}
    for row in event["rows"]:
        assert row["samples"] == 1
        stacks[(int(row["keys"]["addr"], 16) - ARENA) // PAGE] = " ".join(row["keys"]["stack"])
    return [stacks.get(page_index) for page_index in range(len(arguments))]


def assert_all_stacks_match(event):
    for (name, pattern), stack in zip(STACKS.items(), get_stacks_by_argument(event, STACKS), strict=True):
        assert re.fullmatch(pattern, stack), (name, stack)
    trust = event["trust"]
    assert (trust["incomplete_stacks"], trust["stacks_too_deep"], trust["stacks_without_rule"]) == (2, 1, 1)
    assert trust["stacks_before_table"] == trust["stacks_unreadable"] == 0
