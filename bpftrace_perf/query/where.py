"""The syntax of --where."""

import fnmatch
import re
from collections.abc import Callable, Iterable

from bpftrace_perf.abi.sample_fields import ALL_BITS, Labels
from bpftrace_perf.errors import UsageError, make_unknown_name_error
from bpftrace_perf.query.filters import COMPARISONS, BoolOp, Compare, Filter, NamePredicate, Not
from bpftrace_perf.query.keys import Key, get_filter_key
from bpftrace_perf.query.time_buckets import NS_PER_SECOND
from bpftrace_perf.util.option_values import parse_duration_s

MAX_FILTER_LENGTH = 50_000
MAX_PATTERN_LENGTH = 1000  # fnmatch takes quadratic time over a run of [
MAX_TOKENS = 2000
MAX_NESTING_DEPTH = 32
_TOKEN = re.compile(r""""[^"]*"|'[^']*'|&&|\|\||[=!<>]=|!~|[()<>=!~]|[^\s"'&|()<>=!~]+|\S""")
_NS_PER_UNIT = {"ns": 1, "us": 1000, "ms": 1_000_000, "s": NS_PER_SECOND}
_SYNONYMS = {"&&": "and", "||": "or", "!": "not", "=": "=="}
_PUNCTUATION = {"and", "or", "(", ")", "~", "!~", '"', "'", "&", "|", *COMPARISONS}


def parse_where(text: str) -> Filter:
    return _Parser(text).parse()


class _Parser:
    def __init__(self, text: str) -> None:
        if len(text) > MAX_FILTER_LENGTH:
            raise UsageError(
                f"--where is longer than {MAX_FILTER_LENGTH:,} characters: match names with ~ and *"
            )
        self._tokens: list[str] = _TOKEN.findall(text)[::-1]
        if len(self._tokens) > MAX_TOKENS:
            raise UsageError(f"--where has more than {MAX_TOKENS} tokens: use ranges, or ~ and *")

    def parse(self) -> Filter:
        tree = self._parse_disjunction(0)
        if self._tokens:
            raise self._make_syntax_error("'and', 'or' or the end (quote a value that has spaces)")
        return tree

    def _parse_disjunction(self, depth: int) -> Filter:
        return self._parse_operands(
            "or", lambda: self._parse_operands("and", lambda: self._parse_unary(depth))
        )

    def _parse_operands(self, operator: str, parse_term: Callable[[], Filter]) -> Filter:
        terms = [parse_term()]
        while self._accept(operator):
            terms.append(parse_term())
        return terms[0] if len(terms) == 1 else BoolOp(operator == "and", tuple(terms))

    def _parse_unary(self, depth: int) -> Filter:
        if depth > MAX_NESTING_DEPTH:
            raise UsageError(f"--where nests more than {MAX_NESTING_DEPTH} deep: use fewer parentheses")
        if self._accept("not"):
            return Not(self._parse_unary(depth + 1))
        if self._accept("("):
            inner = self._parse_disjunction(depth + 1)
            if not self._accept(")"):
                raise self._make_syntax_error("')'")
            return inner
        key = get_filter_key(self._parse_literal("a field, as in 'latency > 200'"))
        comparison = self._peek_token()
        if comparison not in (*COMPARISONS, "~", "!~"):
            raise self._make_syntax_error(f"a comparison after {key.name!r}")
        self._tokens.pop()
        return _build_predicate(
            key, comparison, self._parse_literal(f"a value after '{key.name} {comparison}'")
        )

    def _peek_token(self) -> str:
        token = self._tokens[-1].lower() if self._tokens else ""
        return _SYNONYMS.get(token, token)

    def _accept(self, token: str) -> bool:
        return self._peek_token() == token and bool(self._tokens.pop())

    def _parse_literal(self, expected: str) -> str:
        if not self._tokens or self._peek_token() in _PUNCTUATION:
            raise self._make_syntax_error(expected)
        token = self._tokens.pop()
        return token[1:-1] if token[0] in "\"'" else token

    def _make_syntax_error(self, expected: str) -> UsageError:
        actual = repr(self._tokens[-1]) if self._tokens else "the end"
        return UsageError(f"in --where, expected {expected}, but found {actual}")


def _build_predicate(key: Key, comparison: str, text: str) -> Filter:
    is_text = key.is_name or key.kind == "label"
    allowed = ("==", "!=", "~", "!~") if is_text else tuple(COMPARISONS)
    if comparison not in allowed:
        raise UsageError(f"in --where, {key.name} takes {' '.join(allowed)}, but not {comparison}")
    if key.kind == "time":
        return Compare(key, comparison, _parse_seconds(text))
    if not is_text:
        return Compare(key, comparison, _parse_integer(key, text))
    is_pattern = "~" in comparison
    if is_pattern and len(text) > MAX_PATTERN_LENGTH:
        raise UsageError(
            f"in --where, a pattern is longer than {MAX_PATTERN_LENGTH:,} characters: shorten it with *"
        )
    predicate: Filter
    if isinstance(key.field, Labels):
        predicate = _build_label_predicate(key, key.field, text, is_pattern)
    else:
        predicate = NamePredicate(
            key, (lambda name: fnmatch.fnmatchcase(name, text)) if is_pattern else text.__eq__
        )
    return Not(predicate) if comparison.startswith("!") else predicate


def _build_label_predicate(key: Key, labels: Labels, text: str, is_pattern: bool) -> Filter:
    def normalize_label(name: str) -> str:
        return re.sub("[-_]", " ", name.lower())

    names = [name or "unknown" for name in labels.names]
    label_indices = [
        label_index
        for label_index, name in enumerate(names)
        if (
            fnmatch.fnmatchcase(normalize_label(name), normalize_label(text))
            if is_pattern
            else normalize_label(name) == normalize_label(text)
        )
    ]
    if not label_indices:
        raise make_unknown_name_error(key.name, text, names, "list keys")
    return BoolOp(False, tuple(Compare(key, "==", label_index) for label_index in label_indices))


def _parse_seconds(text: str) -> int:
    """Return nanoseconds."""
    is_zero = re.fullmatch(r"(0+\.?0*|\.0+)s?", text)
    seconds = 0.0 if is_zero else parse_duration_s("time in --where", text)
    return min(round(seconds * NS_PER_SECOND), ALL_BITS)


def _parse_integer(key: Key, text: str) -> int:
    if key.name == "wait" and (match := re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?)(ns|us|ms|s)", text)):
        return round(float(match[1]) * _NS_PER_UNIT[match[2]])
    try:
        value = int(text, 16 if text.lower().startswith("0x") else 10)
    except ValueError:
        value = -1
    if not 0 <= value <= ALL_BITS:
        raise UsageError(
            f"in --where, {key.name} takes an unsigned 64-bit integer such as 200 or 0x7f00, not {text!r}"
        )
    return value


def normalize_filter(text: str) -> str:
    """Return a canonical form that is equal for filters that differ only in spacing, quotes or synonyms."""
    return " ".join(_SYNONYMS.get(token, token).strip("\"'") for token in _TOKEN.findall(text))


def join_filters(texts: Iterable[str]) -> str:
    """Return the conjunction of the filter expressions in `texts`."""
    expressions = list(texts)
    return " and ".join(f"({text})" for text in expressions) if expressions[1:] else "".join(expressions)
