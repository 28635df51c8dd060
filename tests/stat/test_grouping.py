"""Checks groups by exhaustive search against the vendors' JSON files, which are parsed here independently."""

import itertools
import json
import random
import re

import pytest

from bpftrace_perf.events.pmu_events.database import load_event_database
from bpftrace_perf.kernel.pmus import find_pmus
from bpftrace_perf.stat.catalog import EventCatalog
from bpftrace_perf.stat.literals import DEFAULT_LITERALS
from bpftrace_perf.stat.metrics import MetricRegistry
from bpftrace_perf.stat.plan import StatRequest, plan_counting
from bpftrace_perf.stat.scheduling import CountedEvent, PmuCounters, assign_counters
from tests.skips import skip_unavailable
from tests.tool import REPOSITORY, run_cli

SHARED = REPOSITORY.parent / "shared/pmu-events"
# Layout, model, the files of its core events, its PMU, and its general counters.
MODELS = [
    ("linux", "sapphirerapids", "arch/x86/sapphirerapids/*.json", "cpu", 8),
    ("linux", "tigerlake", "arch/x86/tigerlake/*.json", "cpu", 8),
    ("linux", "alderlake", "arch/x86/alderlake/*.json", "cpu_core", 8),
    ("linux", "alderlake", "arch/x86/alderlake/*.json", "cpu_atom", 6),
    ("linux", "amdzen4", "arch/x86/amdzen4/*.json", "cpu", 6),
    ("linux", "amdzen5", "arch/x86/amdzen5/*.json", "cpu", 6),
    ("linux", "power10", "arch/powerpc/power10/*.json", "cpu", 4),
    ("linux", "neoverse-n1", "arch/arm64/*.json", "cpu", 6),
    ("linux", "neoverse-v1", "arch/arm64/*.json", "cpu", 6),
    ("intel-perfmon", "SPR", "SPR/events/*.json", "cpu", 8),
    ("intel-perfmon", "ICX", "ICX/events/*.json", "cpu", 8),
    ("intel-perfmon", "SKX", "SKX/events/*.json", "cpu", 4),
]
ON_FIXED_OR_GENERAL = {
    **dict.fromkeys(("instructions", "inst_retired.any", "inst_retired.any_p"), "fixed counter 0"),
    **{f"cpu_clk_unhalted.{end}": "fixed counter 1" for end in ("thread", "thread_p", "core", "core_p")},
    "cycles": "fixed counter 1",
}


def has_assignment(options, taken=frozenset()):
    return not options or any(
        has_assignment(options[1:], taken | {counter}) for counter in options[0] - taken
    )


def read_entries(directory, pattern, pmu):
    entries = {}
    for path in directory.glob(pattern):
        content = json.loads(path.read_text())
        for entry in content.get("Events", []) if isinstance(content, dict) else content:
            if "EventName" in entry and entry.get("Unit", pmu) == pmu:
                entries[entry["EventName"].lower()] = entry
    return entries


def get_allowed_counters(name, entry, model, general):
    all_counters = set(map(str, range(general)))
    if model == "power10":
        code = {"cycles": "0x600f4", "instructions": "0x500fa"}.get(name) or entry.get("EventCode", "0")
        pmc = int(code, 16) >> 16 & 15
        return {str(pmc - 1)} if pmc else all_counters
    if model.startswith("neoverse"):
        return all_counters | {"cycle counter"} if name in ("cycles", "cpu_cycles") else all_counters
    if name in ON_FIXED_OR_GENERAL and not model.startswith("amd"):
        return all_counters | {ON_FIXED_OR_GENERAL[name]}
    counter_field = {"slots": "Fixed counter 3", "ref-cycles": "Fixed counter 2"}.get(name) or entry.get(
        "Counter"
    )
    return set(counter_field.lower().split(",")) if counter_field else all_counters


def assert_schedulable(group, entries, model, general):
    names = [re.match(r"(?:cpu\w*/)?([^/,:]+)", event.name)[1].lower() for event in group if event.pmu]
    if any(name in ("slots", "topdown.slots") for name in names) or "atom" not in group[0].pmu:
        if any(name.startswith("topdown-") for name in names):
            assert names[0] in ("slots", "topdown.slots")
        names = [name for name in names if not name.startswith("topdown-")]
    names.append("cycles")  # the watchdog
    group_entries = [entries.get(name, {}) for name in names]
    options = [
        get_allowed_counters(name, entry, model, general)
        for name, entry in zip(names, group_entries, strict=True)
    ]
    for taken_alone_index in (
        index for index, entry in enumerate(group_entries) if entry.get("TakenAlone") == "1"
    ):
        options = [
            allowed if index == taken_alone_index else {c for c in allowed if "fixed" in c}
            for index, allowed in enumerate(options)
        ]
    assert has_assignment(sorted(options, key=len)), names
    values = {
        (entry["MSRIndex"].lower().replace(" ", ""), int(entry["MSRValue"], 16))
        for entry in group_entries
        if entry.get("MSRIndex", "0") not in ("0", "0x00")
    }
    assert has_assignment([set(indexes.split(",")) for indexes, _ in values]), names


@pytest.mark.parametrize(("layout", "model", "pattern", "pmu", "general"), MODELS)
def test_every_core_metric_is_in_groups_that_can_be_scheduled(layout, model, pattern, pmu, general):
    if not SHARED.is_dir():
        skip_unavailable("the vendors' tables are kept outside the repository")
    tables = load_event_database(str(SHARED / layout), model)
    registry = MetricRegistry(EventCatalog(tables, find_pmus(), False), DEFAULT_LITERALS)
    plan = plan_counting(StatRequest(metrics=tuple(tables.metrics)), registry, None)

    entries = read_entries(SHARED / layout, pattern, pmu)
    groups = [group for group in plan.groups if group[0].pmu == pmu]
    assert entries and groups and not any("split" in str(warning) for warning in plan.warnings)
    for group in groups:
        assert {event.pmu for event in group} <= {pmu, ""}
        assert_schedulable(group, entries, model, general)
    grouped = {event.key for group in plan.groups for event in group}
    for metric, core, events in plan.metrics:
        unsupported = [name for name, event in events.items() if event.error]
        assert core != pmu or not [name for name in unsupported if name.lower() in entries], metric.name
        assert unsupported or {event.key for event in events.values()} <= grouped, metric.name


def test_matching_agrees_with_exhaustive_search():
    rng = random.Random(1)
    for _ in range(1000):
        masks = [rng.randint(1, 31) & rng.randint(1, 31) or 1 for _ in range(rng.randint(1, 5))]
        events = [CountedEvent(str(index), str(index), "", "cpu", mask) for index, mask in enumerate(masks)]
        counters = assign_counters(events, PmuCounters(5))

        orders = itertools.permutations(range(5), len(masks))
        assert bool(counters) == any(
            all(m >> c & 1 for m, c in zip(masks, order, strict=True)) for order in orders
        )
        if counters:
            assert len(set(counters.values())) == len(masks)
            assert all(event.counters >> counters[event.key] & 1 for event in events)


@pytest.fixture
def plan_groups(tmp_path):
    def event(name, code, counter="0,1,2,3", **extra_fields):
        return {"EventName": name, "EventCode": hex(code), "Counter": counter, **extra_fields}

    entries = [
        {"EventName": "INST_RETIRED.ANY", "UMask": "0x1", "Counter": "Fixed counter 0"},
        {"EventName": "TOPDOWN.SLOTS", "UMask": "0x4", "Counter": "Fixed counter 3"},
        *(event(name, 0x10 + index) for index, name in enumerate("ABCD")),
        *(event(f"LOW{index}", 0x20 + index, "0") for index in range(2)),
        *(event(f"OFF{index}", 0xB7, MSRIndex="0x1a6,0x1a7", MSRValue=hex(index + 1)) for index in range(3)),
        event("ALONE", 0xC6, TakenAlone="1"),
        {"MetricName": "busy", "MetricExpr": "A / msr@tsc@ / duration_time"},
        {"MetricName": "ab", "MetricExpr": "A / B"},
        {"MetricName": "loop", "MetricExpr": "1 + loop"},
    ]
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy/all.json").write_text(json.dumps(entries))
    (tmp_path / "mapfile.csv").write_text("Family-model,Version,Filename,EventType\nToy-1-1,v1,toy,core\n")

    def plan(*arguments):
        result = run_cli(
            "stat", "--dry-run", "--format=json", "--tables", tmp_path, "--cpu-model=toy", *arguments
        )
        if result.returncode:
            return result.stderr
        return [
            [event["event"] for event in group["events"]] for group in json.loads(result.stdout)["groups"]
        ]

    return plan


@pytest.mark.parametrize(
    ("arguments", "groups"),
    [
        ("-e A,B,C,D,instructions", [["A", "B", "C", "D", "instructions"]]),
        ("-e A,B,C,D,cycles", [["A", "B", "C", "D"], ["cycles"]]),  # the watchdog has the fixed counter
        ("-e A,LOW0,LOW1", [["A", "LOW0"], ["LOW1"]]),
        ("-e OFF0,OFF1,OFF2", [["OFF0", "OFF1"], ["OFF2"]]),
        ("-e ALONE,A,instructions", [["ALONE", "instructions"], ["A"]]),
        ("-e A,B,C,D,topdown-retiring", [["slots", "A", "B", "C", "D", "topdown-retiring"]]),
        ("-e {A,B}:u,C", [["A:u", "B:u"], ["C"]]),
        ("-e {LOW0,LOW1}", [["LOW0"], ["LOW1"]]),
        ("-M busy,ab", [["A", "B", "msr/tsc/"]]),
    ],
)
def test_groups_respect_each_constraint(plan_groups, arguments, groups):
    assert plan_groups(*arguments.split()) == groups


def test_self_referencing_metric_is_rejected(plan_groups):
    assert "defined by itself" in plan_groups("-M", "loop")
