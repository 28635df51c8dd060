"""--where has Python's precedence, so Python is the oracle."""

import random
from contextlib import suppress

import numpy as np
import pytest

from bpftrace_perf.errors import UsageError
from bpftrace_perf.query.filters import evaluate_filter, split_filter
from bpftrace_perf.query.where import parse_where
from tests.columns import BOUNDARY_VALUES, make_uint64_array

VALUES = {"pid": range(4), "cpu": range(4), "addr": BOUNDARY_VALUES, "symbol": ["a", "b c", "d"]}


def make_random_expression(rng, depth):
    if not depth:
        field = rng.choice(list(VALUES))
        comparison = rng.choice(["==", "!=", "<", "<=", ">", ">="][: 2 if field == "symbol" else 6])
        return f"{field} {comparison} {rng.choice(VALUES[field])!r}"
    shape = rng.choice(["not {}", "({})", "{} and {}", "{} or {}", "({} or {})"])
    return shape.format(*(make_random_expression(rng, rng.randrange(depth)) for _ in range(2)))


@pytest.mark.parametrize("seed", range(10))
def test_filter_matches_python_before_and_after_splitting(seed):
    rng = random.Random(seed)
    samples = [{field: rng.choice(values) for field, values in VALUES.items()} for _ in range(60)]
    columns = {
        field: make_uint64_array(sample[field] for sample in samples) for field in ("pid", "cpu", "addr")
    }

    def match_names(test):
        return np.array([test.accepts(sample["symbol"]) for sample in samples])

    for text in (make_random_expression(rng, 6) for _ in range(30)):
        code = compile(text, "where", "eval")
        expected = [eval(code, {}, sample) for sample in samples]
        assert evaluate_filter(parse_where(text), columns, match_names).tolist() == expected, text

        pre_aggregation, predicates, post_aggregation = split_filter(parse_where(text))
        mask = evaluate_filter(pre_aggregation, columns) if pre_aggregation else np.ones(len(samples), bool)
        if post_aggregation:
            bits = make_uint64_array([0] * len(samples))
            for index, predicate in enumerate(predicates):
                bits |= make_uint64_array(evaluate_filter(predicate, columns)) << np.uint64(index)
            mask = mask & evaluate_filter(post_aggregation, {"predicate_bits": bits}, match_names)
        assert mask.tolist() == expected, text


# From linux/perf_event.h: a load (2) that hit (2 << 5) in L1 (8 << 5) or in local RAM (0x80 << 5).
SAMPLES = {
    "data_src": make_uint64_array([0x142, 0x1042, 0x1042, 0]),
    "weight": make_uint64_array([5 | 9 << 32, 300, 100 | 7 << 48, 0]),
    "addr": make_uint64_array([0x1000, 0x1FFF, 0x2000, 0x2040]),
}


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("latency > 200 and level == RAM", [1]),
        ("latency>200&&level=ram||!(addr>0x1000)", [0, 1]),
        ("latency < 200", [0, 2]),  # a weight of 0 was not measured
        ("weight2 == 9 or weight3 == 7", [0, 2]),
        ("level ~ 'L*'", [0]),
        ("level == unknown", [3]),
        ("op != load", [3]),
        ("page == 0x1000", [0, 1]),
        ("cacheline == 0x2000", [2]),
    ],
)
def test_filter_selects_rows_by_sample_field(text, rows):
    assert np.flatnonzero(evaluate_filter(parse_where(text), SAMPLES)).tolist() == rows


@pytest.mark.parametrize(
    "text",
    [
        *("", "pid", "pid ==", "pid == 1 and", "(pid == 1", "pid == 1)", "pid == 1 cpu == 2", "pid ~ 1"),
        *("pid == -1", "pid == 1.5", f"pid == {1 << 64}", "comm < a", "comm == 'a", "pid == 1; return 0"),
        pytest.param("(" * 500 + "pid == 1" + ")" * 500, id="deep"),
        pytest.param(" or ".join(["pid == 1"] * 5000), id="long"),
    ],
)
def test_malformed_filter_raises_usage_error(text):
    with pytest.raises(UsageError):
        parse_where(text)


def test_no_text_crashes_the_parser():
    rng = random.Random(0)
    pieces = ["pid", "comm", "level", "L1", "1", "0x", " ", " and ", "not ", "==", *"()!~<='\"&|[*\0²"]
    for _ in range(1000):
        with suppress(UsageError):
            parse_where("".join(rng.choices(pieces, k=rng.randrange(8))))
