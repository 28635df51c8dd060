"""The filter syntax tree, its translation to BPF C, and its evaluation over numpy columns."""

import operator
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import NamedTuple

import numpy as np

from bpftrace_perf.abi.sample_fields import Bits
from bpftrace_perf.errors import UsageError
from bpftrace_perf.query.keys import Key
from bpftrace_perf.util.arrays import BoolMask, UInt64Array

COMPARISONS: dict[str, Callable[[UInt64Array, np.uint64], BoolMask]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_MAX_DEFERRED_PREDICATES = 64


class Compare(NamedTuple):
    """A predicate on a sample field. For a label key, `value` is the label's index."""

    key: Key
    comparison: str
    value: int


class NamePredicate(NamedTuple):
    """A predicate on a resolved name, which is available only after aggregation."""

    key: Key
    accepts: Callable[[str], bool]


class Not(NamedTuple):
    term: Filter


class BoolOp(NamedTuple):
    is_conjunction: bool  # `and`, else `or`
    terms: tuple[Filter, ...]


Filter = Compare | NamePredicate | Not | BoolOp


class SplitFilter(NamedTuple):
    """A filter split into the parts that run before and after aggregation.

    `pre_aggregation` drops samples. `post_aggregation` cannot read sample fields, so each of its
    predicates on them is in `deferred_predicates`: it is evaluated per sample, and its result is a bit of
    the aggregation key.
    """

    pre_aggregation: Filter | None = None
    deferred_predicates: tuple[Filter, ...] = ()
    post_aggregation: Filter | None = None


def iter_predicates(tree: Filter | None) -> Iterator[Compare | NamePredicate]:
    if isinstance(tree, BoolOp):
        for term in tree.terms:
            yield from iter_predicates(term)
    elif isinstance(tree, Not):
        yield from iter_predicates(tree.term)
    elif tree is not None:
        yield tree


def map_keys(tree: Filter, convert: Callable[[Key], Key]) -> Filter:
    """Return `tree` with `convert` applied to the key of each predicate."""
    if isinstance(tree, BoolOp):
        return BoolOp(tree.is_conjunction, tuple(map_keys(term, convert) for term in tree.terms))
    if isinstance(tree, Not):
        return Not(map_keys(tree.term, convert))
    return tree._replace(key=convert(tree.key))


def split_filter(tree: Filter) -> SplitFilter:
    deferred_predicates: list[Filter] = []

    def needs_names(term: Filter) -> bool:
        return any(isinstance(leaf, NamePredicate) for leaf in iter_predicates(term))

    def defer_predicates(term: Filter) -> Filter:
        if not needs_names(term):
            deferred_predicates.append(term)
            return Compare(
                Key("predicate_bits", "number", Bits("predicate_bits", len(deferred_predicates) - 1, 1), ""),
                "==",
                1,
            )
        if isinstance(term, BoolOp):
            return BoolOp(term.is_conjunction, tuple(map(defer_predicates, term.terms)))
        return Not(defer_predicates(term.term)) if isinstance(term, Not) else term

    terms = tree.terms if isinstance(tree, BoolOp) and tree.is_conjunction else (tree,)
    pre_aggregation = tuple(term for term in terms if not needs_names(term))
    post_aggregation = tuple(defer_predicates(term) for term in terms if needs_names(term))
    if len(deferred_predicates) > _MAX_DEFERRED_PREDICATES:
        raise UsageError(
            f"--where mixes more than {_MAX_DEFERRED_PREDICATES} numeric predicates with name predicates"
        )
    return SplitFilter(
        BoolOp(True, pre_aggregation) if pre_aggregation else None,
        tuple(deferred_predicates),
        BoolOp(True, post_aggregation) if post_aggregation else None,
    )


def _get_display_shift(key: Key) -> int:
    """Return the shift that restores an address key's bits: filters compare the aligned address."""
    return key.field.shift if key.kind == "address" and isinstance(key.field, Bits) else 0


def extract_key_values(key: Key, fields: Mapping[str, UInt64Array]) -> UInt64Array:
    values = key.field.extract(fields[key.field.sample_field])
    return values << np.uint64(_get_display_shift(key)) if _get_display_shift(key) else values


def evaluate_filter(
    tree: Filter,
    fields: Mapping[str, UInt64Array],
    match_names: Callable[[NamePredicate], BoolMask] | None = None,
) -> BoolMask:
    return evaluate_keys(tree, lambda key: extract_key_values(key, fields), match_names)


def evaluate_keys(
    tree: Filter,
    get_values: Callable[[Key], UInt64Array],
    match_names: Callable[[NamePredicate], BoolMask] | None,
) -> BoolMask:
    if isinstance(tree, BoolOp):
        results = (evaluate_keys(term, get_values, match_names) for term in tree.terms)
        return reduce(operator.and_ if tree.is_conjunction else operator.or_, results)
    if isinstance(tree, Not):
        return ~evaluate_keys(tree.term, get_values, match_names)
    if isinstance(tree, NamePredicate):
        assert match_names is not None
        return match_names(tree)
    values = get_values(tree.key)
    matches = COMPARISONS[tree.comparison](values, np.uint64(tree.value))
    # A quantity of 0 was not measured, and matches no comparison.
    return matches & (values != 0) if tree.key.kind == "quantity" else matches


def to_c_expression(tree: Filter) -> str:
    if isinstance(tree, BoolOp):
        return "(" + (" && " if tree.is_conjunction else " || ").join(map(to_c_expression, tree.terms)) + ")"
    if isinstance(tree, Not):
        return f"!{to_c_expression(tree.term)}"
    assert isinstance(tree, Compare)
    value = f"((u64){tree.key.field.to_c_expression()} << {_get_display_shift(tree.key)})"
    nonzero_check = f"{value} && " if tree.key.kind == "quantity" else ""
    return f"({nonzero_check}{value} {tree.comparison} {tree.value:#x}ULL)"
