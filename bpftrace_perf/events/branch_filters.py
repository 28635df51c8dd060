"""perf's -j filter names, and those that each branch stack unit supports."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from bpftrace_perf.errors import ProfilerError, UsageError, make_unknown_name_error
from bpftrace_perf.kernel.pmus import Pmu

# Each name's bit in enum perf_branch_sample_type.
_PRIVILEGE_BITS = {"u": 0, "k": 1, "hv": 2}
_BRANCH_TYPE_BITS = {
    "any": 3,
    "any_call": 4,
    "any_ret": 5,
    "ind_call": 6,
    "abort_tx": 7,
    "in_tx": 8,
    "no_tx": 9,
    "cond": 10,
    "ind_jmp": 12,
    "call": 13,
}
_OPTION_BITS = {"no_flags": 14, "no_cycles": 15, "save_type": 16, "hw_index": 17, "priv": 18}
_FILTER_BITS = _PRIVILEGE_BITS | _BRANCH_TYPE_BITS | _OPTION_BITS
_UNSUPPORTED_FILTER_REASONS = {
    "stack": "it records a call stack, not the branches taken",
    "counter": "branch counters are not read",
}
_NON_TSX_TYPES = tuple(name for name in _BRANCH_TYPE_BITS if not name.endswith("_tx"))
_AMD_EVENT_BITS = 12


class BranchStackUnit(NamedTuple):
    name: str
    matches: Callable[[Pmu], bool]
    branch_types: tuple[str, ...]
    options: tuple[str, ...] = tuple(_OPTION_BITS)
    can_combine_types: bool = True
    event: str | None = None  # the only event that the unit supports, and only with a fixed period


def _is_amd(pmu: Pmu) -> bool:
    return "event" in pmu.list_format_names() and len(pmu.read_term_format("event")[1]) == _AMD_EVENT_BITS


# A core PMU uses the first matching unit. Only opening the event shows whether the CPU has it.
BRANCH_STACK_UNITS = (
    BranchStackUnit(
        "AMD BRS", lambda pmu: "branch-brs" in pmu.list_event_names(), ("any",), (), event="branch-brs"
    ),
    BranchStackUnit("AMD LbrExtV2", _is_amd, _NON_TSX_TYPES, ("save_type", "hw_index", "priv")),
    # POWER's driver refuses more than one bit besides the privilege levels, so it takes no details.
    BranchStackUnit(
        "POWER BHRB",
        lambda pmu: pmu.is_power and pmu.read_capability("pmu_name").upper() in ("POWER8", "POWER9"),
        ("any", "any_call"),
        options=(),
        can_combine_types=False,
    ),
    BranchStackUnit(
        "POWER BHRB",
        lambda pmu: pmu.is_power,
        ("any", "any_call", "ind_call", "cond"),
        options=(),
        can_combine_types=False,
    ),
    BranchStackUnit("Arm BRBE", lambda pmu: pmu.name.startswith("arm"), _NON_TSX_TYPES),
    BranchStackUnit("Intel LBR", lambda pmu: True, tuple(_BRANCH_TYPE_BITS)),
)


def get_branch_stack_unit(pmu: Pmu | None) -> BranchStackUnit:
    return next(unit for unit in BRANCH_STACK_UNITS if unit.matches(pmu)) if pmu else BRANCH_STACK_UNITS[-1]


def parse_branch_filter(values: Iterable[str]) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.strip().lower() for value in values for name in value.split(",")))
    for name in names:
        if name in _UNSUPPORTED_FILTER_REASONS:
            raise UsageError(f"-j {name} cannot be used with `branches`: {_UNSUPPORTED_FILTER_REASONS[name]}")
        if name not in _FILTER_BITS:
            raise make_unknown_name_error("branch filter", name, _FILTER_BITS)
    return names


def build_branch_sample_type(names: Sequence[str], needs_branch_types: bool, unit: BranchStackUnit) -> int:
    kinds = [name for name in names if name in _BRANCH_TYPE_BITS] or ["any"]
    for name in names:
        if name not in (*_PRIVILEGE_BITS, *unit.branch_types, *unit.options):
            raise ProfilerError(
                f"cannot filter branches by {name}: {unit.name} takes only -j "
                f"{', '.join([*unit.branch_types, *unit.options, *_PRIVILEGE_BITS])}."
            )
    if len(kinds) > 1 and "any" not in kinds and not unit.can_combine_types:
        raise ProfilerError(f"{unit.name} filters by one kind of branch at a time: give -j only one of them.")
    if "any" in kinds and not unit.can_combine_types:
        names, kinds = [name for name in names if name not in _BRANCH_TYPE_BITS], ["any"]
    types = ["save_type"] if needs_branch_types and "save_type" in unit.options else []
    return sum(1 << _FILTER_BITS[name] for name in {*names, *kinds, *types})
