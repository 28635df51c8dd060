"""The values of the literals in metric expressions, such as #smt_on."""

import os
import re
from functools import cache

from bpftrace_perf.events.pmu_events.cpu_ids import get_host_cpuid
from bpftrace_perf.kernel import machine
from bpftrace_perf.kernel.machine import parse_cpu_list, read_text
from bpftrace_perf.kernel.pmus import find_pmus
from bpftrace_perf.target.target import Target

_CPU_SYSFS_DIRECTORY = "/sys/devices/system/cpu"
DEFAULT_LITERALS: dict[str, float | str] = {"smt_on": 1, "core_wide": 0, "has_pmem": 0}


def has_watchdog() -> bool:
    return read_text("/proc/sys/kernel/nmi_watchdog") == "1"


@cache
def _read_topology_values(name: str) -> set[str]:
    return {
        read_text(f"{_CPU_SYSFS_DIRECTORY}/cpu{cpu}/topology/{name}") for cpu in machine.get_online_cpus()
    } - {""}


def read_host_literals(target: Target, by_cpu: bool) -> dict[str, float | str]:
    online, cores = machine.get_online_cpus(), _read_topology_values("thread_siblings_list")
    target_cpus = set(target.get_target_cpus())
    siblings = [set(parse_cpu_list(core)) for core in cores]
    covers_all_siblings = all(core <= target_cpus for core in siblings if core & target_cpus)
    literals: dict[str, float | str] = {
        "cpuid": get_host_cpuid(),
        "smt_on": any(len(core) > 1 for core in siblings),
        "core_wide": target.is_per_cpu and not target.cgroup and not by_cpu and covers_all_siblings,
        "num_cpus": len(parse_cpu_list(read_text(f"{_CPU_SYSFS_DIRECTORY}/present") or str(online[-1]))),
        "num_cpus_online": len(online),
        "num_cores": len(cores) or len(online),
        "num_packages": len(_read_topology_values("physical_package_id")) or 1,
        "num_dies": len(
            _read_topology_values("die_cpus_list") or _read_topology_values("physical_package_id")
        )
        or 1,
        "has_pmem": os.path.exists("/sys/firmware/acpi/tables/NFIT"),
    }
    for pmu in find_pmus().values():
        if pmu.is_core and (slots := int(pmu.read_capability("slots") or "0", 0)):
            literals["slots"] = slots
    if match := re.search(r"@ *([0-9.]+)GHz", machine.get_processor()[0]):
        literals["system_tsc_freq"] = float(match[1]) * 1e9
    elif "cpu" in find_pmus() and (
        base_khz := read_text(f"{_CPU_SYSFS_DIRECTORY}/cpu{online[0]}/cpufreq/base_frequency")
    ):
        literals["system_tsc_freq"] = int(base_khz) * 1e3  # not valid on hybrid CPUs
    return literals
