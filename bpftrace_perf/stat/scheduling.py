"""Assigns events to one PMU's counters, if they can all count at the same time."""

from collections.abc import Sequence
from typing import NamedTuple

FIRST_FIXED_BIT = 32  # in a counter mask, the fixed counters start at this bit
GENERAL_COUNTER_MASK = (1 << FIRST_FIXED_BIT) - 1


class CountedEvent(NamedTuple):
    """An event with its scheduling constraints."""

    name: str
    key: str  # equal for all spellings of one event
    text: str  # in the syntax of -e
    pmu: str = ""  # "" for a software event
    counters: int = 0  # the mask of usable counters; 0 if it needs none
    taken_alone: bool = False  # no other general-purpose counter works while it counts
    msr_indexes: tuple[int, ...] = ()  # the event needs one of these MSRs to hold msr_value
    msr_value: int = 0
    leader: CountedEvent | None = None  # the group leader that the event requires
    joins_hardware_group: bool = False  # a software event to add to the hardware group of its metric
    is_pinned: bool = False
    error: str = ""  # why the event cannot be counted on this machine
    scale: float = 1  # `scale` and `unit` are the event's ScaleUnit in the PMU event database
    unit: str = ""


class PmuCounters(NamedTuple):
    general_counter_count: int
    watchdog_mask: int = 0  # the mask of counters, one of which the NMI watchdog occupies
    hosts_software: bool = False  # this PMU's groups open once on every CPU, so software events can join them


def format_counter_name(bit: int) -> str:
    return f"fixed {bit - FIRST_FIXED_BIT}" if bit >= FIRST_FIXED_BIT else str(bit)


def _find_matching(masks: Sequence[int]) -> dict[int, int] | None:
    """Assign each of `masks` one of its bits, by augmenting paths. Return the mask index by bit, or None."""
    mask_index_by_bit: dict[int, int] = {}
    visited = assigned = 0

    def assign_bit(mask_index: int) -> bool:
        nonlocal visited, assigned
        if free := masks[mask_index] & ~assigned:
            # Prefer the highest bit: fixed counters first, and low-numbered counters are the most contended.
            bit = free.bit_length() - 1
            mask_index_by_bit[bit] = mask_index
            assigned |= 1 << bit
            return True
        while unvisited := masks[mask_index] & ~visited:
            bit = unvisited.bit_length() - 1
            visited |= 1 << bit
            if assign_bit(mask_index_by_bit[bit]):
                mask_index_by_bit[bit] = mask_index
                return True
        return False

    for mask_index in range(len(masks)):
        visited = 0
        if not assign_bit(mask_index):
            return None
    return mask_index_by_bit


def _can_assign_msrs(events: Sequence[CountedEvent]) -> bool:
    """Whether every event can get an MSR. Events with the same msr_value share one."""
    values = {(event.msr_indexes, event.msr_value) for event in events if event.msr_indexes}
    if len(values) < 2:
        return True
    registers = sorted({index for indexes, _ in values for index in indexes})
    masks = [sum(1 << registers.index(index) for index in indexes) for indexes, _ in values]
    return _find_matching(masks) is not None


def assign_counters(events: Sequence[CountedEvent], hardware: PmuCounters) -> dict[str, int] | None:
    """Return the assigned counter's bit by event key, or None if `events` cannot be scheduled together."""
    counter_events = [event for event in events if event.counters]
    taken_alone_count = sum(event.taken_alone for event in counter_events)
    leaders = {event.leader.key for event in events if event.leader}
    if taken_alone_count > 1 or len(leaders) > 1 or len({event.pmu for event in events if event.pmu}) > 1:
        return None
    if not _can_assign_msrs(counter_events):
        return None
    available_mask = ~GENERAL_COUNTER_MASK | (1 << hardware.general_counter_count) - 1
    shared_mask = ~GENERAL_COUNTER_MASK if taken_alone_count else available_mask
    masks = [
        event.counters & (available_mask if event.taken_alone else shared_mask) for event in counter_events
    ]
    mask_index_by_bit = _find_matching(
        [*masks, hardware.watchdog_mask & shared_mask] if hardware.watchdog_mask else masks
    )
    if mask_index_by_bit is None:
        return None
    return {
        counter_events[mask_index].key: bit
        for bit, mask_index in mask_index_by_bit.items()
        if mask_index < len(counter_events)
    }
