"""What an event measures. It follows from the perf_event_attr, as `name=` can give an event any name."""

from typing import Literal, NamedTuple, Self

from bpftrace_perf.abi.perf_event import Attr, EventType, Flag
from bpftrace_perf.query.query import Query

Unit = Literal["nanoseconds", "count"]
AddressSource = Literal["pmu", "instruction"]
ThreadTime = Literal["off-cpu", "wall"]

_EXCLUDE_FLAGS = {"user": Flag.EXCLUDE_USER, "kernel": Flag.EXCLUDE_KERNEL}
_HW_EVENT_MASK, _HW_CPU_CYCLES = 0xFFFFFFFF, 0  # on a hybrid CPU, the upper half of config selects the PMU


class EventInfo(NamedTuple):
    unit: Unit = "count"  # the unit of the sample period
    counts_cycles: bool = False
    # None if unknown, or different between merged reports
    privilege_levels: tuple[str, ...] | None = ("user", "kernel")
    address_source: AddressSource | None = None  # None if no PMU or instruction supplies data addresses
    thread_time: ThreadTime | None = None  # set if the period is time that the scheduler measured

    @classmethod
    def from_attr(cls, attr: Attr, name: str, query: Query | None = None) -> Self:
        """`name` matters only for a PMU's own event code, which is opaque: PMU/cycles/ is that PMU's alias."""
        if attr.is_generic or attr.is_in_software:
            counts_cycles = attr.type == EventType.HARDWARE and attr.config & _HW_EVENT_MASK == _HW_CPU_CYCLES
        else:
            counts_cycles = is_cycles_alias(name)
        levels = tuple(level for level, flag in _EXCLUDE_FLAGS.items() if not attr.flags & flag)
        address_source: AddressSource | None = None
        if query and query.computes_addresses:
            address_source = "instruction"
        elif query and not attr.is_clock and (query.needs_data_addresses or query.view.weights):
            address_source = "pmu"
        return cls("nanoseconds" if attr.is_clock else "count", counts_cycles, levels, address_source)


def is_cycles_alias(event_name: str) -> bool:
    return "cycles" in event_name.replace("/", ":").split(":")
