"""Small PMU event databases in both layouts, matching sysfs PMUs, and the vendors' real databases if available."""

import json

from bpftrace_perf.kernel.pmus import find_pmus
from tests.skips import skip_unavailable
from tests.tool import REPOSITORY

LOADS = {
    "EventName": "LOADS.SLOW",
    "BriefDescription": "Loads that dawdle",
    "EventCode": "0xCD",
    "UMask": "0x01",
    "Counter": "1,2,3",
    "MSRIndex": "0x3F6",
    "MSRValue": "0x40",
    "TakenAlone": "1",
}
STALLS = {"EventName": "STALLS.ALL", "EventCode": "0xa3", "UMask": "0x4", "CounterMask": "4"}
RATIO = {
    "MetricName": "slow_share",
    "MetricExpr": "LOADS.SLOW / STALLS.ALL",
    "BriefDescription": "Dawdling per stall",
    "MetricGroup": "Mem;TopdownL1",
    "ScaleUnit": "100%",
}
LINUX = {
    "mapfile.csv": "Family-model,Version,Filename,EventType\n"
    "GenuineIntel-6-55-[01234],v1,early,core\n"
    "GenuineIntel-6-[[:xdigit:]]+,v1,late,core\n"
    "0x00000000410fd0c0,v1,arm/little,core\n",
    "early/cache.json": [STALLS],
    "late/cache.json": [LOADS, STALLS],
    "late/metrics.json": [RATIO],
    "arm/little/core.json": [{"ArchStdEvent": "CPU_CYCLES", "BriefDescription": "Ticks"}],
    "common.json": [{"EventName": "CPU_CYCLES", "EventCode": "0x11", "BriefDescription": "Cycle"}],
}
PERFMON = {
    "mapfile.csv": "Family-model,Version,Filename,EventType,Core Type,Native Model ID,Core Role Name\n"
    "GenuineIntel-6-97,V1,/TWO/events/twokinds_small_core.json,hybridcore,0x20,0x1,Atom\n"
    "GenuineIntel-6-97,V1,/TWO/events/twokinds_big_core.json,hybridcore,0x40,0x1,Core\n",
    "TWO/events/twokinds_small_core.json": {"Events": [STALLS | {"EventCode": "0x71"}]},
    "TWO/events/twokinds_big_core.json": {"Events": [LOADS, STALLS]},
}
# As arch/x86/events/intel/core.c declares them.
FORMATS = {
    "event": "config:0-7",
    "umask": "config:8-15",
    "edge": "config:18",
    "any": "config:21",
    "inv": "config:23",
    "cmask": "config:24-31",
    "ldlat": "config1:0-15",
    "frontend": "config1:0-23",
    "offcore_rsp": "config1:0-63",
}


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content if isinstance(content, str) else json.dumps(content, indent=1))
    return str(directory)


def make_intel_pmus(directory, **types):
    files = {f"{pmu}/format/{term}": bits for pmu in types for term, bits in FORMATS.items()}
    files |= {f"{pmu}/type": str(pmu_type) for pmu, pmu_type in types.items()}
    files |= {f"{pmu}/cpus": "0" for pmu in types if pmu != "cpu"}
    return find_pmus(write_files(directory, files))


def get_real_database_path(layout):
    directory = REPOSITORY.parent / "shared" / "pmu-events" / layout
    if not directory.is_dir():
        skip_unavailable("the vendors' tables are kept outside the repository")
    return str(directory)
