"""The engine-independent description of what to sample, filter and aggregate."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from bpftrace_perf.abi import branch_entry
from bpftrace_perf.abi.cache_lines import DEFAULT_CACHE_LINE_SIZE
from bpftrace_perf.abi.computed_addresses import COMPUTED_FIELDS, REGISTER_FIELDS
from bpftrace_perf.abi.sample_fields import ALL_BITS, FIELD_SAMPLE_TYPES, SampleType
from bpftrace_perf.abi.thread_states import WAIT_FIELDS
from bpftrace_perf.errors import UsageError
from bpftrace_perf.query.filters import SplitFilter, iter_predicates, map_keys, split_filter
from bpftrace_perf.query.keys import KEYS, Key, get_key, resize_cache_line_key
from bpftrace_perf.query.time_buckets import TimeBuckets
from bpftrace_perf.query.views import WAIT_KEYS, View
from bpftrace_perf.query.where import parse_where

_SCHEDULER_FIELDS = WAIT_FIELDS | {"pid", "tid", "comm", "cpu", "cgroup", "ip", "stack", "elapsed"}


@dataclass(frozen=True)
class Query:
    view: View
    by: tuple[Key, ...]
    by_is_default: bool = True
    where: str = ""
    filter: SplitFilter = field(default_factory=SplitFilter)
    call_graph: str | None = None  # "fp", "dwarf" or "lbr"; None selects the best available
    stack_copy_bytes: int | None = None  # the SIZE of "dwarf,SIZE"
    stitch_lbr: bool = False
    preset: str = ""  # such as "--blocks": it selects a subset of the branches
    inlines: bool = False  # whether stacks have frames for inlined calls
    native_only: bool = False  # whether an interpreter keeps its native frames
    resolves_locations: bool = False  # whether frames are Locations, so that each address has its own row
    annotated_function: str = ""  # the only function that is resolved per instruction
    annotated_type: str = ""  # the only type that is resolved
    cache_line_size: int = DEFAULT_CACHE_LINE_SIZE
    time_buckets: TimeBuckets = field(default_factory=TimeBuckets)
    has_implicit_keys: bool = False  # whether `by` was chosen by a command or format, and not by the user
    computes_addresses: bool = False  # whether data addresses come from instructions and registers
    has_skid: bool = False  # whether the event's ip may follow the instruction that caused it

    def with_skid(self, has_skid: bool) -> Query:
        """Only types depend on it, and the instruction behind a computed address is known."""
        has_types = any(key.kind == "type" for key in self.resolved_keys)
        return (
            replace(self, has_skid=True) if has_skid and has_types and not self.computes_addresses else self
        )

    def with_computed_addresses(self) -> Query:
        """Return the query for a clock. Its filter runs after aggregation, when the addresses are known."""
        if self.computes_addresses:
            return self
        by = self.by
        if self.by_is_default or self.has_implicit_keys:  # no level is measured
            by = tuple(dict.fromkeys(KEYS["data"] if key.name == "level" else key for key in by))
        tree = parse_where(self.where) if self.where.strip() else None
        query = replace(self, by=by, filter=SplitFilter(post_aggregation=tree), computes_addresses=True)
        return query.with_cache_line_size(self.cache_line_size)

    is_wall: bool = False  # whether CPU time and waits are measured together

    @property
    def follows_scheduler(self) -> bool:
        return self.is_wall or self.view.measures_waits

    def with_cache_line_size(self, line_size: int) -> Query:
        """Return the query with the keys `cacheline` and `offset` set to lines of `line_size` bytes."""
        resize = partial(resize_cache_line_key, line_size=line_size)
        pre_aggregation, predicates, post_aggregation = self.filter
        resized_filter = SplitFilter(
            pre_aggregation and map_keys(pre_aggregation, resize),
            tuple(map_keys(predicate, resize) for predicate in predicates),
            post_aggregation and map_keys(post_aggregation, resize),
        )
        return replace(self, by=tuple(map(resize, self.by)), filter=resized_filter, cache_line_size=line_size)

    @cached_property
    def aggregate_keys(self) -> tuple[Key, ...]:
        """The Aggregate's keys: the requested keys, and those that the view's metrics depend on."""
        key_names = ["prediction"] if self.view.uses_branch_stack else []
        if self.view.weights and not self.view.measures_waits:
            key_names.append("op")
        if self.by_is_default:
            key_names += self.view.details
        if self.by_is_default and self.computes_addresses and self.view.source == "loads":
            key_names += ["field", "typeoff"]  # they say what a row of [heap] is
        key_names += [*self.view.metric_keys, *["field"] * (self.view.source == "accesses")]
        keys = (resize_cache_line_key(KEYS[name], self.cache_line_size) for name in key_names)
        return tuple(dict.fromkeys([*self.by, *keys]))

    @cached_property
    def resolved_keys(self) -> tuple[Key, ...]:
        """The keys resolved after aggregation: `aggregate_keys`, and those that name predicates read."""
        filter_keys = (leaf.key for leaf in iter_predicates(self.filter.post_aggregation) if leaf.key.is_name)
        keys = [*self.aggregate_keys, *filter_keys]
        if self.follows_scheduler and any(key.field.sample_field in ("ip", "stack") for key in keys):
            keys += [KEYS["stack"], KEYS["state"]]  # a wait's code address is selected from its stack
        return tuple(dict.fromkeys(keys))

    @cached_property
    def needs_symbolization(self) -> bool:
        return self.computes_addresses or any(key.is_code for key in self.resolved_keys)

    @cached_property
    def needs_data_addresses(self) -> bool:
        return any(key.field.sample_field in COMPUTED_FIELDS or key.kind == "type" for key in self._keys_read)

    @property
    def requests_types(self) -> bool:
        """Whether the user groups or filters by a type, so that missing DWARF deserves a warning."""
        keys = [leaf.key for leaf in iter_predicates(self.filter.post_aggregation)]
        return any(key.kind == "type" for key in (*keys, *(() if self.has_implicit_keys else self.by)))

    @property
    def measures_concurrency(self) -> bool:
        """Whether contention is inferred from the times of a clock's samples."""
        return self.computes_addresses and self.view.source == "accesses"

    @cached_property
    def needs_data_symbols(self) -> bool:
        return any(key.kind in ("data", "owner") and key.name != "alloc_site" for key in self.resolved_keys)

    @cached_property
    def reads_python(self) -> bool:
        """Whether Python functions replace the interpreter's. Views of hardware details concern native code."""
        kinds = {key.kind for key in self.resolved_keys}
        return (
            not self.native_only
            and self.view.source not in ("loads", "accesses", "branches", "hazards")
            and bool(kinds & {"dso", "symbol", "line", "stack"})
            and "instruction" not in kinds
        )

    @cached_property
    def key_masks(self) -> dict[str, int]:
        """For each sample field, the mask of the bits that are part of the aggregation key."""
        masks = {"pid": ALL_BITS} if self.needs_symbolization else {}
        for key in self._keys_read if self.computes_addresses else self.resolved_keys:
            masks[key.field.sample_field] = masks.get(key.field.sample_field, 0) | key.field.mask
        if self.computes_addresses:
            masks = {name: mask for name, mask in masks.items() if name not in COMPUTED_FIELDS}
            masks |= dict.fromkeys(["ip", *REGISTER_FIELDS.values()], ALL_BITS)
        return masks | {"timestamp": ALL_BITS} if self.measures_concurrency else masks

    @cached_property
    def _keys_read(self) -> tuple[Key, ...]:
        trees = [self.filter.pre_aggregation, *self.filter.deferred_predicates]
        trees += [self.filter.post_aggregation] * self.computes_addresses
        predicates = (leaf for tree in trees for leaf in iter_predicates(tree))
        return (*self.resolved_keys, *(leaf.key for leaf in predicates))

    @property
    def key_names(self) -> frozenset[str]:
        """The names of all keys that the query groups or filters by."""
        return frozenset(key.name for key in self._keys_read)

    @cached_property
    def sample_fields(self) -> frozenset[str]:
        """The fields that must be read from each sample."""
        fields = {*self.key_masks, *(key.field.sample_field for key in self._keys_read)}
        if self.view.weights and not self.view.measures_waits:
            fields.add("weight")
        if self.view.source == "hazards":
            fields.add("hazard")
        if self.view.uses_branch_stack:
            fields |= {"branch_from", "branch_to", branch_entry.CYCLES.sample_field}
        return frozenset(fields - COMPUTED_FIELDS if self.computes_addresses else fields)

    @property
    def has_values(self) -> bool:
        return bool(self.view.weights) or self.view.uses_branch_stack


def _validate_scheduler_keys(query: Query) -> None:
    for key in query._keys_read:
        sample_field = key.field.sample_field
        if sample_field in WAIT_FIELDS and not query.follows_scheduler:
            raise UsageError(f"`{key.name}` goes with `offcpu` or `profile --wall`")
        if query.follows_scheduler and sample_field not in _SCHEDULER_FIELDS:
            raise UsageError(f"a wait has no `{key.name}`: use the keys of tasks, code, `state` and `time`")
        if query.follows_scheduler and key.name == "ip" and key not in query.by:
            raise UsageError("waits cannot be filtered by `ip`: use `symbol`, `code` or `line`")


def build_query(
    view: View, by: Sequence[str] = (), where: str = "", stacks: bool = False, is_wall: bool = False
) -> Query:
    names = [
        *view.required_keys,
        *(by or (WAIT_KEYS if is_wall else view.by)),
        *(["stack"] if stacks else []),
    ]
    keys = tuple(dict.fromkeys(map(get_key, names)))
    query = Query(
        view,
        keys,
        not by,
        where,
        split_filter(parse_where(where)) if where.strip() else SplitFilter(),
        is_wall=is_wall,
    )
    _validate_scheduler_keys(query)
    if not view.uses_branch_stack and any(
        FIELD_SAMPLE_TYPES[field_name] == SampleType.BRANCH_STACK for field_name in query.sample_fields
    ):
        raise UsageError(
            f"`{view.name}` has no branch records to group or filter by: use `bpftrace-perf branches`"
        )
    return query
