"""Merging Python frames into native stacks. A frame is a character, and stacks are innermost first."""

import numpy as np

from bpftrace_perf.symbols.python.interleaving import PythonStacks, interleave_stacks
from bpftrace_perf.symbols.python.native_frames import EVAL, FOREIGN, INTERPRETER
from bpftrace_perf.util.table import RaggedArray

# Native: E is the evaluation function, I another of the interpreter, and ? the marker of an incomplete stack.
# Python: | ends a group, so a stack without a final | is truncated.
CASES = [
    ("XIEIYIEIZ", "ab|c|", "XabYcIZ"),
    ("IEIEIZ", "", "IEIEIZ"),
    ("EIYEIZ", "a|", "YaIZ"),  # the inner call is in its prologue
    ("XI?", "a|b|", "Xab?"),
    ("XEY?", "a|b|", "XaYb?"),
    ("XIIIZI", "a|b|", "XabZI"),  # no call is recognized
    ("", "a|", "a"),
    ("EYEIEZ", "a|b", "aYb?"),
    ("E?", "a|b", "ab?"),
    ("X", "", "X"),
]


def encode(stacks):
    return RaggedArray.from_lengths(
        np.array(list("".join(stacks).encode()), np.uint64), np.array(list(map(len, stacks)), np.intp)
    )


def test_groups_replace_their_native_calls():
    native, python, expected = zip(*CASES, strict=True)
    roles = np.array([{"E": EVAL, "I": INTERPRETER}.get(frame, FOREIGN) for frame in "".join(native)])
    python_stacks = PythonStacks(
        encode([stack.replace("|", "") for stack in python]),
        np.array(
            [stack[n + 1 : n + 2] == "|" for stack in python for n, frame in enumerate(stack) if frame != "|"]
        ),
        np.array([stack[-1:].isalpha() for stack in python]),
    )
    is_complete = np.array([stack[-1:].isalpha() for stack in native])
    merged = interleave_stacks(encode(native), roles, is_complete, python_stacks, ord("?"))
    text = bytes(merged.words.tolist()).decode()
    assert tuple(text[start : start + length] for start, length in zip(*merged[1:], strict=True)) == expected
