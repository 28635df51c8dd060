"""The findings and table cells that say which types and members a cost is on."""

from collections import Counter
from collections.abc import Iterator
from itertools import combinations

from bpftrace_perf.abi.cache_lines import DEFAULT_CACHE_LINE_SIZE
from bpftrace_perf.model.aggregate import AMBIGUOUS, UNKNOWN, Aggregate
from bpftrace_perf.model.annotated_type import TypeOffset, parse_type_offset
from bpftrace_perf.model.operations import split_by_operation
from bpftrace_perf.model.order import get_primary_metric
from bpftrace_perf.model.rows import Rows
from bpftrace_perf.util.escaping import KeyValue
from bpftrace_perf.util.table import get_unique_values
from bpftrace_perf.views.hot_spots import MIN_ROW_SAMPLES, MIN_SHARE

_MAX_NAMED_MEMBERS = 3


def is_known(value: KeyValue) -> bool:
    return value not in (None, UNKNOWN, AMBIGUOUS)


def has_known_fields(aggregate: Aggregate) -> bool:
    column = aggregate.get_table().keys.get("field")
    string_ids = () if column is None else get_unique_values(column).tolist()
    return any(is_known(aggregate.names.strings[string_id]) for string_id in string_ids)


def is_region_name(data: KeyValue) -> bool:
    """Return whether a value of the key `data` names no variable, as [heap] does."""
    return data is None or str(data).startswith("[")


def describe_hot_members(
    rows: Rows, cost_name: str | None, line_size: int = DEFAULT_CACHE_LINE_SIZE
) -> Iterator[str]:
    """Yield a sentence on the costliest struct in `rows`, if they have the key `typeoff`.

    `cost_name` is None if all rows are of one type.
    """
    if "typeoff" not in rows.by or len(split_by_operation(rows)) > 1:
        return
    members = rows.regroup(("typeoff",))
    costs, type_costs, sample_counts = Counter[TypeOffset](), Counter[str](), Counter[str]()
    member_costs = get_primary_metric(members).tolist()
    for text, cost, sample_count in zip(
        members.key_values("typeoff"), member_costs, members["samples"].tolist(), strict=True
    ):
        if (member := parse_type_offset(text)) and member.member_path:
            costs[member] += cost
            type_costs[member.type_name] += cost
            sample_counts[member.type_name] += sample_count
    for type_name, type_cost in type_costs.most_common(1):
        if (
            not type_cost
            or type_cost < MIN_SHARE * sum(member_costs)
            or sample_counts[type_name] < MIN_ROW_SAMPLES
        ):
            return
        path_costs, offsets = Counter[str](), dict[str, int]()
        for member, cost in costs.most_common():
            if member.type_name == type_name:
                path_costs[member.member_path] += cost
                offsets.setdefault(member.member_path, member.offset)
        hot_paths = [
            path for path, cost in path_costs.most_common(_MAX_NAMED_MEMBERS) if cost >= MIN_SHARE * type_cost
        ]
        shares = ", ".join(f"{path} {path_costs[path] / type_cost:.0%}" for path in hot_paths)
        distance = _describe_distance({path: offsets[path] for path in hot_paths}, line_size)
        if cost_name:
            yield f"{type_cost / sum(member_costs):.0%} of {cost_name} is on {type_name}{shares and f' ({shares})'}{distance}."
        elif shares:
            yield f"The hot {'members are' if hot_paths[1:] else 'member is'} {shares}{distance}."


def _describe_distance(offsets: dict[str, int], line_size: int) -> str:
    """Only members that are a whole line apart are on different lines wherever the object starts."""
    for first, second in combinations(offsets, 2):
        if (distance := abs(offsets[first] - offsets[second])) >= line_size:
            return f"; {first} and {second} are {distance:,} bytes apart, on different cache lines"
    return ""
