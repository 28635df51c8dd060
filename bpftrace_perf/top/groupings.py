"""The groupings of each view. Samples are aggregated by all of their keys, so regrouping is lossless."""

from collections.abc import Collection
from dataclasses import replace

from bpftrace_perf.query.keys import KEYS
from bpftrace_perf.query.query import Query
from bpftrace_perf.query.views import View
from bpftrace_perf.views.base import GroupKeys, load_view


def get_next_level(view: View, filtered_keys: Collection[str]) -> GroupKeys | None:
    drill_down_levels = load_view(view).drill_down_levels
    reached_depths = [depth for depth, level in enumerate(drill_down_levels) if level[0] in filtered_keys]
    depth = reached_depths[-1] + 1 if reached_depths else 0
    return drill_down_levels[depth] if depth < len(drill_down_levels) else None


def add_drill_down_keys(query: Query) -> Query:
    extra_keys = (
        KEYS[name]
        for level in (*load_view(query.view).drill_down_levels, query.view.details)
        for name in level
    )
    return replace(query, by=tuple(dict.fromkeys([*query.by, *extra_keys])))


def list_groupings(query: Query) -> list[GroupKeys]:
    """Return the groupings that `g` cycles through. The first is `query.by` minus the keys shown elsewhere."""
    initial_keys = tuple(key.name for key in query.by)
    if query.by_is_default:
        initial_keys = load_view(query.view).get_top_keys(initial_keys)
    elif initial_keys[1:]:
        initial_keys = tuple(name for name in initial_keys if name != "stack")
    labels = [
        (key.name,)
        for key in add_drill_down_keys(query).aggregate_keys
        if (key.kind == "label" and key.name != "op") or key.name == "field"
    ]
    return list(dict.fromkeys([initial_keys, *load_view(query.view).drill_down_levels, *labels]))
