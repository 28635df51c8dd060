"""Translates Intel perfmon's formulas to perf's metric expressions, with Linux's metric names."""

import re
from collections.abc import Mapping

from bpftrace_perf.events.pmu_events.entries import (
    CORE,
    Entry,
    Metric,
    get_description,
    get_metric_groups,
    get_text,
)

_MAX_EXPANSION_LENGTH = 100_000  # characters of names in one formula
_IDENTIFIER = re.compile(r"(?<![\w.#])[A-Za-z_][\w.]*")
_INCLUSIVE_COMPARISON = re.compile(r"[<>]\s*=")
_PERF_EVENT_NAMES = {
    "perf_metrics.retiring": r"topdown\-retiring",
    "perf_metrics.bad_speculation": r"topdown\-bad\-spec",
    "perf_metrics.frontend_bound": r"topdown\-fe\-bound",
    "perf_metrics.backend_bound": r"topdown\-be\-bound",
    "perf_metrics.heavy_operations": r"topdown\-heavy\-ops",
    "perf_metrics.branch_mispredicts": r"topdown\-br\-mispredict",
    "perf_metrics.fetch_latency": r"topdown\-fetch\-lat",
    "perf_metrics.memory_bound": r"topdown\-mem\-bound",
    "tsc": "msr@tsc@",
    # perfmon counts energy in units of 61 and 15.6 microjoules, and Linux in joules.
    "unc_pkg_energy_status": r"(power@energy\-pkg@ * 1e6 / 61)",
    "freerun_pkg_energy_status": r"(power@energy\-pkg@ * 1e6 / 61)",
    "freerun_dram_energy_status": r"(power@energy\-ram@ * 1e6 / 15.6)",
}
_CONSTANTS = {
    "hyperthreading_on": "#smt_on",
    "threads_per_core": "(#num_cpus_online / #num_cores)",
    "socket_count": "#num_packages",
    "cores_per_socket": "(#num_cores / #num_packages)",
    "chas_per_socket": "(source_count(UNC_CHA_CLOCKTICKS) / #num_packages)",
    "system.sockets[0].cpus.count * system.socket_count": "#num_cpus_online",
    "durationtimeinseconds": "duration_time",
    "durationtimeinmilliseconds": "(duration_time * 1000)",
    "system_tsc_freq": "#system_tsc_freq",
}
_TERM_BY_SUFFIX = {"c": "cmask", "e": "edge", "i": "inv", "u": "umask", "eq": "eq"}
_MODIFIER_BY_SUFFIX = {"sup": "k", "user": "u", "retire_latency": "R"}


def _translate_event(perfmon_name: str, core: str) -> str:
    name, *suffixes = perfmon_name.split(":")
    terms, modifiers = [], ""
    for suffix in map(str.lower, suffixes):
        key, _, value = suffix.partition("=")
        if match := re.fullmatch(r"(c|e|i|u|eq)(0x[0-9a-f]+|\d+)", suffix):
            terms.append(rf"{_TERM_BY_SUFFIX[match[1]]}\={match[2]}")
        elif key == "ocr_msr_val":
            terms.append(rf"offcore_rsp\={value}")
        elif key == "filter1":
            terms.append(rf"config1\={int(value, 16) << 32:#x}")
        elif suffix in _MODIFIER_BY_SUFFIX:
            modifiers += _MODIFIER_BY_SUFFIX[suffix]
        elif suffix not in ("perf_metrics", "percore", "one_unit"):
            terms.append(re.sub(r"\W", r"\\=", suffix))  # rejected by name when the metric is requested
    name = _PERF_EVENT_NAMES.get(name.lower(), name)
    if "@" in name:
        return name
    is_uncore = name.upper().startswith("UNC_")
    if terms or (core != CORE and not is_uncore):
        pmu = f"uncore_{name.split('_')[1].lower()}" if is_uncore else core
        pmu = {"uncore_m": "uncore_imc", "uncore_p": "uncore_pcu", "uncore_c": "uncore_cbox"}.get(pmu, pmu)
        name = pmu + "@" + r"\,".join([name, *terms]) + "@" + modifiers
    elif modifiers:
        name += f":{modifiers}"
    return f"({name} / source_count({name}))" if "one_unit" in suffixes else name


def _translate_constant(name: str, is_top_down: bool) -> str:
    # In top-down formulas, SYSTEM_TSC_FREQ means the TSC ticks of the entire run.
    if name == "SYSTEM_TSC_FREQ" and is_top_down:
        return _PERF_EVENT_NAMES["tsc"]
    if re.fullmatch(r"[\d.]+", name):
        return name
    return _CONSTANTS.get(name.lower()) or "#" + re.sub(r"\W", "_", name)  # an unknown literal has no value


def _translate_formula(formula: str, aliases: Mapping[str, str]) -> str:
    formula = _INCLUSIVE_COMPARISON.sub(lambda match: match[0][0], formula)  # perf has neither
    formula = formula.replace("&&", "&").replace("||", "|").replace("#NA", "NaN")
    remaining_length = _MAX_EXPANSION_LENGTH

    def expand_alias(identifier: re.Match[str]) -> str:
        nonlocal remaining_length
        name = aliases.get(identifier[0]) or _CONSTANTS.get(identifier[0].lower(), identifier[0])
        if (remaining_length := remaining_length - len(name)) < 0:
            raise ValueError("the formula is too long once its aliases are expanded")
        return name

    return _IDENTIFIER.sub(expand_alias, formula)


def _get_metric_name(entry: Entry) -> str:
    name = re.sub(r"\W", "_", get_text(entry, "MetricName"))
    return f"tma_{name.lower()}" if get_text(entry, "Category") == "TMA" else name


def read_perfmon_metric(entry: Entry, core: str, names: Mapping[str, str]) -> Metric:
    aliases = {event["Alias"]: _translate_event(event["Name"], core) for event in entry.get("Events", ())}
    for constant in entry.get("Constants", ()):
        aliases[constant["Alias"]] = _translate_constant(
            constant["Name"], get_text(entry, "Category") == "TMA"
        )
    name, parent, groups = (
        _get_metric_name(entry),
        get_text(entry, "ParentCategory").lower(),
        get_metric_groups(entry),
    )
    is_node = name.startswith("tma_") and not name.startswith(("tma_info_", "tma_bottleneck_"))
    level = int(get_text(entry, "Level") or 1) if is_node else None
    if level:
        groups += (f"TopdownL{level}", *([f"tma_{parent}_group"] if parent else []))
    threshold = entry.get("Threshold") or {}
    threshold_aliases = {
        metric["Alias"]: names.get(metric["Value"], "NaN") for metric in threshold.get("ThresholdMetrics", ())
    }
    unit = get_text(entry, "UnitOfMeasure")
    return Metric(
        name,
        _translate_formula(get_text(entry, "Formula"), aliases),
        _translate_formula(get_text(threshold, "Formula"), threshold_aliases) or None,
        unit="%" if unit == "percent" else unit,
        description=get_description(entry),
        groups=groups,
        pmu=core,
        level=level,
    )


def fill_parent_categories(entries: list[Entry]) -> list[Entry]:
    """Some nodes name no parent, or one from an older tree. The file lists the tree depth first."""
    last_name_by_level: dict[int, str] = {}
    levels = {get_text(entry, "MetricName"): entry.get("Level") for entry in entries if "Formula" in entry}
    completed = []
    for entry in entries:
        if "Formula" in entry and isinstance(level := entry.get("Level"), int):
            last_name_by_level[level] = get_text(entry, "MetricName")
            if levels.get(get_text(entry, "ParentCategory")) != level - 1:
                entry = {**entry, "ParentCategory": last_name_by_level.get(level - 1)}
        completed.append(entry)
    return completed


def map_legacy_names(entries: list[Entry]) -> dict[str, str]:
    return {get_text(entry, "LegacyName"): _get_metric_name(entry) for entry in entries if "Formula" in entry}
