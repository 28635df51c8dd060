"""Packs events into few groups, each of which the hardware can count at once."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache

from bpftrace_perf.stat.scheduling import GENERAL_COUNTER_MASK, CountedEvent, PmuCounters, assign_counters

Group = tuple[CountedEvent, ...]  # the leader first


def order_group(events: Iterable[CountedEvent]) -> Group:
    """Return `events` without duplicates, after any leader that they require. A software event never leads
    hardware events.
    """
    events = list(events)
    leaders = [event.leader for event in events if event.leader]
    by_key: dict[str, CountedEvent] = {}
    for event in (*leaders, *sorted(events, key=lambda event: not event.pmu)):
        by_key.setdefault(event.key, event)
    return tuple(by_key.values())


def pack_groups(
    bundles: Iterable[Sequence[CountedEvent]],
    ungrouped: Iterable[CountedEvent],
    hardware: Mapping[str, PmuCounters],
    explicit_groups: Sequence[Group] = (),
) -> list[Group]:
    """Keep each bundle's events in one group where they fit. The `explicit_groups` are unchanged, and come first."""
    bundles, ungrouped = list(bundles), list(ungrouped)
    events = order_group([*ungrouped, *(event for bundle in bundles for event in bundle)])
    groups = list(explicit_groups)
    groups += [(event,) for event in events if event.is_pinned]  # only a leader can be pinned
    for pmu in dict.fromkeys(event.pmu for event in events if event.pmu):
        pmu_events = [event for event in events if event.pmu == pmu and not event.is_pinned]
        software_events = [
            event for event in events if event.joins_hardware_group and hardware[pmu].hosts_software
        ]
        groups += _Packer(pmu_events, software_events, hardware[pmu]).pack(bundles, explicit_groups)
    host_pmus = {pmu for pmu in hardware if hardware[pmu].hosts_software}
    grouped_keys = {event.key for group in groups for event in group}
    for event in events:
        if event.key not in grouped_keys:
            host_indices = [
                index
                for index in range(len(explicit_groups), len(groups))
                if groups[index][0].pmu in host_pmus
            ]
            if event.joins_hardware_group and host_indices:
                groups[host_indices[0]] += (event,)
            else:
                groups.append((event,))
    return groups


def _iter_set_bits(mask: int) -> Iterator[int]:
    while mask:
        yield (mask & -mask).bit_length() - 1
        mask &= mask - 1


class _Packer:
    """For one PMU. A set of events is a mask over `self._events`."""

    def __init__(
        self, pmu_events: list[CountedEvent], software_events: list[CountedEvent], hardware: PmuCounters
    ) -> None:
        self._events = [*pmu_events, *software_events]
        self._hardware = hardware
        self._bit_by_key = {event.key: 1 << index for index, event in enumerate(self._events)}
        self._pmu_event_mask = (1 << len(pmu_events)) - 1
        self._general_event_mask = self._get_mask(
            event for event in pmu_events if 0 < event.counters <= GENERAL_COUNTER_MASK
        )
        self._is_schedulable = cache(self._can_be_scheduled)

    def pack(self, bundles: list[Sequence[CountedEvent]], explicit_groups: Sequence[Group]) -> list[Group]:
        explicit_masks = [self._get_mask(group) for group in explicit_groups]
        bundle_masks = {mask for mask in map(self._get_mask, bundles) if mask & self._pmu_event_mask}
        intact_bundles = [mask for mask in sorted(bundle_masks) if self._is_schedulable(mask)]
        intact_bundles = [
            mask
            for mask in intact_bundles
            if not any(mask & other == mask != other for other in intact_bundles)
            and not any(mask & other == mask for other in explicit_masks)
        ]
        rank_functions: list[Callable[[int, int], tuple[float, float]]] = [
            lambda new, shared: (new, -shared),
            lambda new, shared: (new / (new + shared + 0.1), -new),
            lambda new, shared: (new > 0, -new - 2 * shared),
        ]
        packings = [
            self._add_remaining_events(self._pack_greedily(intact_bundles, rank), explicit_masks)
            for rank in rank_functions
        ]
        return [
            order_group(self._events[index] for index in _iter_set_bits(mask))
            for mask in min(packings, key=len)
        ]

    def _get_mask(self, events: Iterable[CountedEvent]) -> int:
        return sum(self._bit_by_key.get(event.key, 0) for event in order_group(events))

    def _count_general_events(self, mask: int) -> int:
        return (mask & self._general_event_mask).bit_count()

    def _can_be_scheduled(self, mask: int) -> bool:
        return (
            assign_counters([self._events[index] for index in _iter_set_bits(mask)], self._hardware)
            is not None
        )

    def _fits_counters(self, mask: int) -> bool:
        return self._count_general_events(
            mask
        ) <= self._hardware.general_counter_count and self._is_schedulable(mask)

    def _pack_greedily(
        self, bundles: list[int], rank: Callable[[int, int], tuple[float, float]]
    ) -> list[int]:
        """Start each group with the largest remaining bundle, and add the bundle with the lowest `rank` until
        none fits.
        """
        remaining, groups = sorted(bundles, key=self._count_general_events, reverse=True), []
        while remaining:
            group = remaining.pop(0)
            candidates = remaining
            while candidates := [bundle for bundle in candidates if self._fits_counters(group | bundle)]:
                _, best = min(
                    (
                        rank(
                            self._count_general_events(bundle & ~group),
                            self._count_general_events(bundle & group),
                        ),
                        bundle,
                    )
                    for bundle in candidates
                )
                group |= best
                candidates.remove(best)
                remaining.remove(best)
            groups.append(group)
        return groups

    def _add_remaining_events(self, groups: list[int], explicit_masks: list[int]) -> list[int]:
        """Add each ungrouped event to the first group that can schedule it, the most constrained event first."""
        ungrouped_mask = self._pmu_event_mask
        for group in (*groups, *explicit_masks):
            ungrouped_mask &= ~group
        for index in sorted(
            _iter_set_bits(ungrouped_mask), key=lambda index: self._events[index].counters.bit_count()
        ):
            event = self._get_mask([self._events[index]])
            if any(event & group == event for group in groups):
                continue
            group_index = next(
                (
                    group_index
                    for group_index, group in enumerate(groups)
                    if self._fits_counters(group | event)
                ),
                None,
            )
            if group_index is None:
                groups.append(event)
            else:
                groups[group_index] |= event
        return groups


def compute_min_group_count(events: Iterable[CountedEvent], hardware: PmuCounters) -> int:
    """Return a lower bound on one PMU's group count, even if no metric's events were kept together."""
    general_events = [event for event in order_group(events) if 0 < event.counters <= GENERAL_COUNTER_MASK]
    available_mask = (1 << hardware.general_counter_count) - 1
    masks = [event.counters & available_mask for event in general_events if not event.taken_alone]
    counter_bounds = [
        -(-sum(not other & ~mask for other in masks) // mask.bit_count()) for mask in set(masks) if mask
    ]
    values = {(event.msr_indexes, event.msr_value) for event in general_events if event.msr_indexes}
    msr_bounds = [-(-sum(other == indexes for other, _ in values) // len(indexes)) for indexes, _ in values]
    return max([1, len(general_events) - len(masks) + max(counter_bounds, default=0), *msr_bounds])
