import math
import random
import re
from collections import defaultdict

import pytest

from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.events.pmu_events.database import load_event_database
from bpftrace_perf.events.pmu_events.mapfile import list_models
from bpftrace_perf.stat.expression import parse_expression
from tests.events.table_samples import get_real_database_path

VALUES = {"one": 1, "two": 2, "lost": math.nan, "4k_pages": 4, "cpu/a-b,c=1/k": 7}
LITERALS = {"smt_on": 1, "core_wide": 0, "cpuid": "0x00000000411fd493"}


def evaluate(text):
    return parse_expression(text).evaluate(VALUES.__getitem__, LITERALS, VALUES.__contains__, lambda _: 3)


# The rules are those of tools/perf/util/expr.y and expr.l.
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(one-1)*2 + (two/2)%2 - -4", 5),
        ("8 - 3 - 2", 3),
        ("8 / 4 * 2", 4),
        ("-7.9 % 4.9", -3),
        ("1-1 | 2", 1),
        ("2 & 4", 1),
        ("2 ^ 4", 0),
        ("1 | 1 ^ 1", 1),
        ("1 ^ 1 & 0", 1),
        ("0 & 0 < 1", 0),
        ("3 > 2 > 1", 0),
        ("1 + 1 > 1", 1),
        ("5 if 0 else 6 if 0 else 7", 7),
        ("5 if 1 else 6 if 0 else 7", 5),
        ("min(1, 2) + max(10, 20)", 21),
        ("d_ratio(1, 2) + d_ratio(2.5, 0)", 0.5),
        (".5 + 2. + 1e1 + 25e-2", 12.75),
        (r"4k_pages + cpu@a\-b\,c\=1@k", 11),
        ("#SMT_on + source_count(one) + has_event(two) + has_event(three)", 5),
        ("strcmp_cpuid_str(0x410fd493) + 2 * strcmp_cpuid_str(0x412fd490)", 1),
        ("lost | 1", 1),
        ("lost & 0", 0),
        ("+".join(["one"] * 10_000), 10_000),
    ],
    ids=lambda value: str(value)[:40],
)
def test_expression_evaluates_as_in_perf(text, expected):
    assert evaluate(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "1/0",
        "1%0",
        "NaN",
        "#what",
        "lost*0",
        "lost>1",
        "min(lost,1)",
        "max(1,lost)",
        "1 if lost else 2",
        "lost|0",
        "lost&1",
        "lost^1",
    ],
)
def test_unknown_values_propagate_as_nan(text):
    assert math.isnan(evaluate(text))


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("a if #smt_on else b", "a"),
        ("a if #core_wide < 1 & #smt_on else b", "a"),
        ("a / b if has_event(a) else 0", ""),
        ("a if b > 0 else c", "a b c"),
        ("a if #what else b", "a b"),
        ("a + 0 * slots / source_count(c)", "a slots c"),
    ],
)
def test_referenced_names_exclude_dead_branches(text, names):
    assert parse_expression(text).get_referenced_names(LITERALS, VALUES.__contains__) == set(names.split())


@pytest.mark.parametrize(
    "text",
    [
        *[
            "",
            "a +",
            "(a",
            "a b",
            "a if b",
            "min(a)",
            "has_event()",
            "a >= b",
            "a == b",
            "!a",
            "__import__('os')",
            "a[0]",
            "#",
        ],
        "(" * 5000 + "1" + ")" * 5000,
        "-" * 5000 + "1",
        "1 if 1 else " * 5000 + "1",
        "1+" * 60_000 + "1",
    ],
    ids=lambda text: text[:20],
)
def test_invalid_formula_is_rejected(text):
    with pytest.raises(ProfilerError, match="cannot read the formula"):
        parse_expression(text)


class Number(float):
    """Gives Python's operators perf's meaning, so that Python's parser can be the oracle."""


for _name in ("add", "sub", "mul", "lt", "gt"):
    setattr(Number, f"__{_name}__", lambda a, b, name=_name: Number(getattr(float, f"__{name}__")(a, b)))
Number.__truediv__ = lambda a, b: Number(float(a) / float(b))


def evaluate_with_python(text, values):
    def translate_token(match):
        token = match[0]
        if token in ("if", "else", "min", "max", "d_ratio", "source_count", "has_event"):
            return token
        is_number = re.fullmatch(r"[\d.]+(e-?\d+)?", token)
        key = token.lower() if token[0] == "#" else token.replace("\\", "").replace("@", "/")
        return f"N({token if is_number else values[key]})"

    text = re.sub(r"strcmp_cpuid_str\(\w+\)", "0", text)
    source = re.sub(r"[\d.]+e-\d+|(?:[\w.:@?#=]|\\.)+", translate_token, text)
    functions = {"d_ratio": lambda a, b: a / b if b else Number(0), "N": Number}
    functions |= {"source_count": lambda _: Number(3), "has_event": lambda _: Number(1)}
    return float(eval(source.replace("&", " and ").replace("|", " or "), functions))


@pytest.mark.parametrize("layout", ["linux", "intel-perfmon"])
def test_every_real_formula_agrees_with_python(layout):
    directory, rng, compared_count = get_real_database_path(layout), random.Random(1), 0
    values = defaultdict(lambda: rng.uniform(0.01, 2))
    literals = {"smt_on": 1, "core_wide": 0, "num_cpus": 8, "num_cpus_online": 8, "num_cores": 4, "slots": 5}
    literals |= {"num_dies": 2, "num_packages": 2, "system_tsc_freq": 2e9, "has_pmem": 1}
    values |= {f"#{name}": value for name, value in literals.items()}
    for model in list_models(directory):
        by_pmu = load_event_database(directory, model).metrics_by_pmu.values()
        texts = {
            text
            for metrics in by_pmu
            for m in metrics.values()
            for text in (m.expression, m.threshold)
            if text
        }
        for text in sorted(texts):
            actual = parse_expression(text).evaluate(
                values.__getitem__, literals | {"cpuid": "other"}, lambda _: True, lambda _: 3
            )
            try:
                expected = evaluate_with_python(text, values)
            except ZeroDivisionError:
                continue
            assert actual == pytest.approx(expected, rel=1e-12), text
            compared_count += 1
    assert compared_count > 1000
