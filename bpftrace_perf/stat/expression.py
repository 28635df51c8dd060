"""perf's metric expression language (tools/perf/util/expr.y). NaN means unknown, and propagates."""

import math
import operator
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import NamedTuple

from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.events.pmu_events.cpu_ids import matches_cpuid

MAX_EXPRESSION_LENGTH = 100_000
MAX_NESTING_DEPTH = 150

Literals = Mapping[str, float | str]

_NUMBER = r"(?>[0-9]+\.?[0-9]*|\.[0-9]+)(?:e-?[0-9]++)?"  # atomic, or a long one takes cubic time
_NAME_PART = r"(?:[0-9a-zA-Z_.:@?]|\\[-,=])"
# As in flex, the longer match wins: 1e-3 is a number, and 4k_pages is a name.
# Some tables leave the = of a term for perf's build to escape.
_TOKEN = re.compile(rf"{_NUMBER}(?!{_NAME_PART})|{_NAME_PART}(?:{_NAME_PART}|=)*|#[0-9a-zA-Z_.\-]+|\S")
_IS_NUMBER = re.compile(_NUMBER).fullmatch
_IS_NAME = re.compile(_NAME_PART).match
_PRECEDENCE = {"|": 1, "^": 2, "&": 3, "<": 4, ">": 4, "+": 5, "-": 5, "*": 6, "/": 6, "%": 6}
_UNARY_PRECEDENCE = 7
_BINARY_FUNCTIONS = ("min", "max", "d_ratio")
_NAME_FUNCTIONS = ("source_count", "has_event", "strcmp_cpuid_str")


def _propagate_nan(function: Callable[[float, float], float]) -> Callable[[float, float], float]:
    return lambda a, b: math.nan if math.isnan(a) or math.isnan(b) else float(function(a, b))


def _evaluate_or(a: float, b: float) -> float:
    return 1.0 if abs(a) > 0 or abs(b) > 0 else abs(a + b)  # 0 or NaN


def _evaluate_and(a: float, b: float) -> float:
    return 0.0 if a == 0 or b == 0 else math.nan if math.isnan(a) or math.isnan(b) else 1.0


def _compute_remainder(a: float, b: float) -> float:
    """Return C's integer remainder."""
    return math.fmod(int(a), int(b)) if math.isfinite(a) and math.isfinite(b) and int(b) else math.nan


_OPERATIONS: dict[str, Callable[[float, float], float]] = {
    "|": _evaluate_or,
    "&": _evaluate_and,
    "^": _propagate_nan(lambda a, b: bool(a) != bool(b)),
    "<": _propagate_nan(operator.lt),
    ">": _propagate_nan(operator.gt),
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda a, b: a / b if b else math.nan,
    "%": _compute_remainder,
    "min": _propagate_nan(min),
    "max": _propagate_nan(max),
    "d_ratio": lambda a, b: a / b if b else 0.0,
}


class _Node(NamedTuple):
    kind: str  # number, name, literal, if, chain, or one of _NAME_FUNCTIONS
    text: str = ""
    operands: tuple[_Node, ...] = ()
    # A chain applies these from left to right, so that a long sum is not a deep tree.
    operations: tuple[str, ...] = ()


class _Evaluator(NamedTuple):
    get_value: Callable[[str], float]
    literals: Literals
    has_event: Callable[[str], bool]
    source_count: Callable[[str], float]

    def evaluate_node(self, node: _Node) -> float:
        kind, text, operands, operations = node
        if kind == "chain":
            result = self.evaluate_node(operands[0])
            for operation, operand in zip(operations, operands[1:], strict=True):
                result = _OPERATIONS[operation](result, self.evaluate_node(operand))
            return result
        if kind == "name":
            return float(self.get_value(text))
        if kind == "number":
            return float(text)
        if kind == "if":
            condition = self.evaluate_node(operands[0])
            return math.nan if math.isnan(condition) else self.evaluate_node(operands[1 if condition else 2])
        if kind == "literal":
            literal = self.literals.get(text, math.nan)
            return math.nan if isinstance(literal, str) else float(literal)
        if kind == "strcmp_cpuid_str":
            cpuid = self.literals.get("cpuid")
            return float(matches_cpuid(text, str(cpuid))) if cpuid else math.nan
        return float(self.has_event(text) if kind == "has_event" else self.source_count(text))


def _get_nan(name: str) -> float:
    return math.nan


class Expression(NamedTuple):
    text: str
    root: _Node

    def get_referenced_names(self, literals: Literals, has_event: Callable[[str], bool]) -> set[str]:
        """Return the event and metric names that `evaluate` can look up, even in terms multiplied by 0."""
        static_evaluator = _Evaluator(_get_nan, literals, has_event, _get_nan)
        names, pending = set(), [self.root]
        while pending:
            node = pending.pop()
            if node.kind in ("name", "source_count"):
                names.add(node.text)
            elif node.kind == "if" and not math.isnan(
                condition := static_evaluator.evaluate_node(node.operands[0])
            ):
                pending += node.operands[0], node.operands[1 if condition else 2]
            else:
                pending += node.operands
        return names

    def evaluate(
        self,
        get_value: Callable[[str], float],
        literals: Literals,
        has_event: Callable[[str], bool],
        source_count: Callable[[str], float],
    ) -> float:
        """Literals are named in lower case and without the #. One that is absent is unknown."""
        return _Evaluator(get_value, literals, has_event, source_count).evaluate_node(self.root)


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = ["", *reversed(_TOKEN.findall(text))]

    def parse(self) -> _Node:
        node = self._parse_conditional(0)
        self._expect("")
        return node

    def _parse_conditional(self, depth: int) -> _Node:
        node = self._parse_chain(1, depth)
        if self._tokens[-1] != "if":
            return node
        self._tokens.pop()
        condition = self._parse_chain(1, depth + 1)
        self._expect("else")
        return _Node("if", "", (condition, node, self._parse_conditional(depth + 1)))

    def _parse_chain(self, min_precedence: int, depth: int) -> _Node:
        if depth > MAX_NESTING_DEPTH:
            raise _make_parse_error(self._text, f"its nesting depth exceeds {MAX_NESTING_DEPTH}")
        operands, operations = [self._parse_operand(depth)], []
        while (precedence := _PRECEDENCE.get(self._tokens[-1], 0)) >= min_precedence:
            operations.append(self._tokens.pop())
            operands.append(self._parse_chain(precedence + 1, depth + 1))
        return _Node("chain", "", tuple(operands), tuple(operations)) if operations else operands[0]

    def _parse_operand(self, depth: int) -> _Node:
        token = self._tokens.pop()
        if token == "(":
            node = self._parse_conditional(depth + 1)
        elif token in _BINARY_FUNCTIONS:
            self._expect("(")
            first = self._parse_conditional(depth + 1)
            self._expect(",")
            node = _Node("chain", "", (first, self._parse_conditional(depth + 1)), (token,))
        elif token in _NAME_FUNCTIONS:
            self._expect("(")
            node = _Node(token, self._parse_name(self._tokens.pop(), "a name"))
        elif token == "-":
            return _Node(
                "chain", "", (_Node("number", "0"), self._parse_chain(_UNARY_PRECEDENCE, depth + 1)), ("-",)
            )
        elif token == "NaN" or _IS_NUMBER(token):
            return _Node("number", token)
        elif token.startswith("#") and token != "#":
            return _Node("literal", token[1:].lower())
        else:
            return _Node("name", self._parse_name(token, "a value"))
        self._expect(")")
        return node

    def _parse_name(self, token: str, expected: str) -> str:
        if token in ("if", "else") or not _IS_NAME(token):
            raise self._make_token_error(token, expected)
        return token.replace("@", "/").replace("\\", "")

    def _expect(self, expected: str) -> None:
        if (token := self._tokens.pop()) != expected:
            raise self._make_token_error(token, repr(expected) if expected else "an operator")

    def _make_token_error(self, token: str, expected: str) -> ProfilerError:
        actual = f"it has {token[:40]!r}" if token else "it ends"
        return _make_parse_error(self._text, f"{actual} where {expected} is expected")


def _make_parse_error(text: str, reason: str) -> ProfilerError:
    excerpt = text if len(text) <= 80 else text[:77] + "..."
    return ProfilerError(f"cannot read the formula {excerpt!r}: {reason}. Correct it in its table.")


@lru_cache(maxsize=2048)
def parse_expression(text: str) -> Expression:
    if len(text) > MAX_EXPRESSION_LENGTH:
        raise _make_parse_error(text, f"it is longer than {MAX_EXPRESSION_LENGTH:,} characters")
    return Expression(text, _Parser(text).parse())
