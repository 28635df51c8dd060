"""A model of an LBR in call-stack mode, running a synthetic program whose true stacks are known."""

import random
from collections import Counter
from typing import NamedTuple

from tests.lab.script import FUNCTIONS, Branch, Sample, SymbolAddress

SLOTS, DEPTH = 32, 100
# Each program, with the maximum number of calls and returns between two samples.
RUNS = (("tree", 24), ("tree", 80), ("shared helpers", 400), ("recursion", 80))


class Lbr:
    """A call overwrites the next slot of the ring, and a return clears the top one."""

    def __init__(self):
        self.slots, self.top, self.calls = [None] * SLOTS, 0, []

    def push_call(self, branch):
        self.top = (self.top + 1) % SLOTS
        self.slots[self.top] = branch
        self.calls.append(branch)

    def pop_call(self):
        self.slots[self.top] = None
        self.top = (self.top - 1) % SLOTS
        self.calls.pop()

    def take_sample(self):
        """Return the sample that intel_pmu_lbr_read_64 would read, and the true stack, outermost first."""
        records = [self.slots[(self.top - age) % SLOTS] for age in range(SLOTS)]
        records = tuple(records[: [*records, None].index(None)])
        ip = self.calls[-1].to
        true_stack = (*(call.from_.symbol for call in self.calls), ip.symbol)
        return Sample(ip=ip, branches=records, hw_idx=self.top), true_stack


def _make_call(program, path):
    """`path` is the callee index at each depth. Paths with equal function ids are the same function."""

    def get_function_id(path):
        if program == "shared helpers" and len(path) % 20 >= 14:
            return len(path) % 20
        if program == "recursion" and 40 <= len(path) < 50:
            return path[:40]
        return path

    def make_address(seed, function):
        return SymbolAddress(
            random.Random(repr(function)).choice(FUNCTIONS), random.Random(repr(seed)).randrange(1, 250)
        )

    caller, callee = get_function_id(path[:-1]), get_function_id(path)
    return Branch(make_address((caller, callee, "site"), caller), make_address(callee, callee))


def generate_samples(program, max_gap, count):
    """Return `count` samples, at most `max_gap` steps apart, of repeated calls to DEPTH and returns."""
    rng, lbr, path, samples = random.Random(1), Lbr(), (), []
    target_depth, countdown = DEPTH, 1
    while len(samples) < count:
        if len(path) == target_depth:
            target_depth = rng.choice([0, DEPTH - rng.randint(1, 40)]) if target_depth == DEPTH else DEPTH
        if len(path) < target_depth:
            path += (rng.randrange(3) if len(path) % 10 == 3 else 0,)
            lbr.push_call(_make_call(program, path))
        else:
            path = path[:-1]
            lbr.pop_call()
        if not (countdown := countdown - 1):
            if lbr.slots[lbr.top]:  # for an empty LBR, perf prints whatever lies next in the record
                samples.append(lbr.take_sample())
            countdown = rng.randint(1, max_gap)
    return samples


class Score(NamedTuple):
    complete: int
    incorrect: int  # stacks with a frame that the true stack lacks; truncated stacks are in neither count


def score_stacks(stacks, true_stacks):
    outcomes = Counter(
        "complete"
        if stack == true_stack
        else "truncated"
        if stack == true_stack[-len(stack) :]
        else "incorrect"
        for stack, true_stack in zip(stacks, true_stacks, strict=True)
    )
    return Score(outcomes["complete"], outcomes["incorrect"])
