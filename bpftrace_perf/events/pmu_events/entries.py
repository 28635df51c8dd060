"""Parses one event or metric of a PMU event database, as perf's pmu-events/jevents.py does."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

Entry = Mapping[str, Any]

CORE = "cpu"  # the PMU of an entry that names none: any core PMU, whatever sysfs calls it

_PMU_BY_UNIT = {
    "": CORE,
    "core": CORE,
    "cbo": "uncore_cbox",
    "sbo": "uncore_sbox",
    "ncu": "uncore_clock",
    "qpi ll": "uncore_qpi",
    "upi ll": "uncore_upi",
    "imph-u": "uncore_arb",
    "l3pmc": "amd_l3",
    "dfpmc": "amd_df",
    "umcpmc": "amd_umc",
}
_UNIT_IS_PMU = re.compile(r"cpu$|(cpu|arm|hisi|imx\d+|ali|uncore)_|software$|tool$")
_TERM_BY_FIELD = {
    "UMask": "umask",
    "CounterMask": "cmask",
    "EdgeDetect": "edge",
    "Invert": "inv",
    "AnyThread": "any",
    "Equal": "eq",
    "PortMask": "ch_mask",
    "FCMask": "fc_mask",
    "NodeType": "type",
    "RdWrMask": "rdwrmask",
    "EnAllCores": "enallcores",
    "EnAllSlices": "enallslices",
    "SliceId": "sliceid",
    "ThreadMask": "threadmask",
}
_TERM_BY_MSR = {0x1A6: "offcore_rsp", 0x1A7: "offcore_rsp", 0x3F6: "ldlat", 0x3F7: "frontend"}
# The databases encode these events for a fixed counter only; Linux uses their architectural encodings.
_ARCHITECTURAL = {
    "inst_retired.any": "event=0xc0",
    "cpu_clk_unhalted.thread": "event=0x3c",
    "cpu_clk_unhalted.core": "event=0x3c",
    "cpu_clk_unhalted.thread_any": "event=0x3c,any=0x1",
    "cpu_clk_unhalted.ref": "event=0x0,umask=0x3",
}
_NULL_VALUES = ("", "na", "null", "none")
_SCALE_AND_UNIT = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)?\s*(.*)", re.DOTALL)
# The cpu= term is redundant: msr/tsc counts in a hardware group, which restricts it to that core type.
_TSC_CPU_TERM = re.compile(r"(?<=msr@tsc)\\,cpu\\?=cpu_\w+")
_LEVEL = re.compile(r"(?:topdown|pipeline)_?l(\d)", re.IGNORECASE)


class PmuEvent(NamedTuple):
    name: str
    description: str
    pmu: str
    terms: str
    counters: frozenset[int] | None = None
    fixed_counter: int | None = None
    taken_alone: bool = False
    msr_indexes: tuple[int, ...] = ()
    msr_value: int = 0
    scale: float = 1.0
    unit: str = ""


class Metric(NamedTuple):
    name: str
    expression: str
    threshold: str | None = None
    scale: float = 1.0
    unit: str = ""
    description: str = ""
    groups: tuple[str, ...] = ()
    constraint: str | None = None
    pmu: str = CORE
    parent: str | None = None
    level: int | None = None


def get_text(entry: Entry, field: str) -> str:
    value = entry.get(field)
    return "" if value is None else str(value).strip()


@lru_cache(maxsize=4096)
def _parse_numbers(field: str, value_text: str) -> tuple[int, ...]:
    parts = [part.strip().lower() for part in value_text.split(",")]
    try:
        numbers = tuple(int(part, 16 if "x" in part else 10) for part in parts if part not in _NULL_VALUES)
        if all(0 <= number < 1 << 64 for number in numbers):
            return numbers
    except ValueError:
        pass
    raise ValueError(f"{field} is {value_text[:40]!r}, which is not a number such as 3 or 0xcd")


def _get_numbers(entry: Entry, field: str) -> tuple[int, ...]:
    return _parse_numbers(field, str(entry[field])) if field in entry else ()


def _get_number(entry: Entry, field: str) -> int:
    numbers = _get_numbers(entry, field)
    return numbers[0] if numbers else 0


def get_description(entry: Entry) -> str:
    return " ".join((get_text(entry, "BriefDescription") or get_text(entry, "PublicDescription")).split())


@lru_cache
def get_unit_pmu(unit: str) -> str:
    unit = unit.lower()
    return _PMU_BY_UNIT.get(unit) or (unit if _UNIT_IS_PMU.match(unit) else f"uncore_{unit}")


def read_event(entry: Entry, core: str = CORE) -> PmuEvent:
    name, counter = get_text(entry, "EventName"), get_text(entry, "Counter").lower()
    pmu = get_unit_pmu(get_text(entry, "Unit"))
    indexes = tuple(filter(None, _get_numbers(entry, "MSRIndex")))
    counters, fixed = None, None
    if counter.startswith("fixed counter"):
        # Old databases number fixed counters from 1. In all, the pseudo-encoding's umask is the index plus 1.
        umask = 0 if _get_number(entry, "EventCode") else _get_number(entry, "UMask")
        fixed = umask - 1 if umask else int(counter.removeprefix("fixed counter"))
    elif counter[:1].isdigit():
        counters = frozenset(_get_numbers(entry, "Counter"))
    return PmuEvent(
        name,
        get_description(entry),
        core if pmu == CORE else pmu,
        _ARCHITECTURAL.get(name.lower()) or _format_terms(entry, indexes),
        counters,
        fixed,
        bool(_get_number(entry, "TakenAlone")),
        indexes,
        _get_number(entry, "MSRValue"),
        *_parse_scale_unit(entry),
    )


def _parse_scale_unit(entry: Entry) -> tuple[float, str]:
    """Split a ScaleUnit such as "64Bytes"."""
    match = _SCALE_AND_UNIT.match(get_text(entry, "ScaleUnit"))
    assert match is not None
    if not math.isfinite(scale := float(match[1] or 1)):
        raise ValueError("ScaleUnit is too large a number")
    return scale, match[2]


def _format_terms(entry: Entry, msr_indexes: tuple[int, ...]) -> str:
    if "ConfigCode" in entry:
        terms = {"config": _get_number(entry, "ConfigCode")}
    elif "EventidCode" in entry:
        terms = {"eventid": _get_number(entry, "EventidCode")}
    elif get_text(entry, "Counter").lower() == "fixed":  # an uncore unit's clock
        return "event=0xff"
    else:
        terms = {"event": _get_number(entry, "EventCode") | _get_number(entry, "ExtSel") << 8}
    for field, term in _TERM_BY_FIELD.items():
        if field in entry and (value := _get_number(entry, field)):
            terms[term] = value
    # Where there is a port mask, perfmon repeats it in the umask's extension.
    if (extension := _get_number(entry, "UMaskExt")) and not {"ch_mask", "fc_mask"} & set(terms):
        terms["umask"] = terms.get("umask", 0) | extension << 8
    if msr_indexes:
        terms[_TERM_BY_MSR.get(msr_indexes[0], "config1")] = _get_number(entry, "MSRValue")
    formatted_terms = [
        f"{term}={value}" if term == "ldlat" else f"{term}={value:#x}" for term, value in terms.items()
    ]
    if "=" in (filter_text := get_text(entry, "Filter")):
        formatted_terms.append(filter_text)
    elif filter_text.lower() == "filter1" and (value := _get_number(entry, "FILTER_VALUE")):
        formatted_terms.append(f"config1={value << 32:#x}")
    return ",".join(formatted_terms)


def get_metric_groups(entry: Entry) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, get_text(entry, "MetricGroup").split(";"))))


def read_metric(entry: Entry, core: str = CORE) -> Metric:
    groups = get_metric_groups(entry)
    pmu = get_unit_pmu(get_text(entry, "Unit"))
    return Metric(
        get_text(entry, "MetricName"),
        _TSC_CPU_TERM.sub("", get_text(entry, "MetricExpr")),
        get_text(entry, "MetricThreshold") or None,
        *_parse_scale_unit(entry),
        get_description(entry),
        groups,
        get_text(entry, "MetricConstraint") or None,
        core if pmu == CORE else pmu,
        level=next((int(level[1]) for level in map(_LEVEL.fullmatch, groups) if level), None),
    )


def assign_parents(metrics: list[Metric]) -> list[Metric]:
    """A node of the top-down tree is in the group PARENT_group."""
    nodes = {f"{metric.name.lower()}_group": metric.name for metric in metrics if metric.level}
    return [
        metric._replace(parent=next(filter(None, (nodes.get(g.lower()) for g in metric.groups)), None))
        if metric.level and metric.level > 1 and not metric.parent
        else metric
        for metric in metrics
    ]
