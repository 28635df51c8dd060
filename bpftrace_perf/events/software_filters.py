"""Sample predicates that replace the filters that a PMU lacks."""

from collections.abc import Sequence
from dataclasses import replace

from bpftrace_perf.abi.data_src import OP
from bpftrace_perf.abi.perf_event import Attr, Flag
from bpftrace_perf.abi.sample_fields import KERNEL_START
from bpftrace_perf.query.filters import BoolOp, Compare, Filter
from bpftrace_perf.query.keys import KEYS
from bpftrace_perf.query.query import Query

_IP_OPERATOR_BY_EXCLUDE_FLAG = {Flag.EXCLUDE_KERNEL: "<", Flag.EXCLUDE_USER: ">="}


def make_operation_predicates(operations: Sequence[str]) -> tuple[Filter, ...]:
    predicates = tuple(Compare(KEYS["op"], "==", OP.names.index(name)) for name in operations)
    return (BoolOp(False, predicates),) if predicates else ()


def make_privilege_predicates(attr: Attr) -> tuple[Filter, ...]:
    """Return the predicates that implement the exclude bits of `attr`."""
    return tuple(
        Compare(KEYS["ip"], operator, KERNEL_START)
        for flag, operator in _IP_OPERATOR_BY_EXCLUDE_FLAG.items()
        if attr.flags & flag
    )


def add_predicates(query: Query, predicates: Sequence[Filter]) -> Query:
    """Add `predicates` to the pre-aggregation filter of `query`. Samples that fail them count as filtered."""
    if not predicates:
        return query
    if query.computes_addresses:
        terms = (*predicates, *filter(None, [query.filter.post_aggregation]))
        return replace(query, filter=query.filter._replace(post_aggregation=BoolOp(True, terms)))
    pre_aggregation = (*predicates, *([query.filter.pre_aggregation] if query.filter.pre_aggregation else []))
    return replace(query, filter=query.filter._replace(pre_aggregation=BoolOp(True, pre_aggregation)))
