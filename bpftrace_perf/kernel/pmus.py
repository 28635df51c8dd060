"""PMUs, as sysfs describes them."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from bpftrace_perf.kernel.machine import parse_cpu_list, read_text

_DEVICES = "/sys/bus/event_source/devices"
_NOT_EVENTS = (".scale", ".unit", ".per-pkg", ".snapshot")


class Pmu(NamedTuple):
    name: str
    directory: str

    @property
    def type(self) -> int:
        return int(read_text(f"{self.directory}/type"))

    @property
    def is_core(self) -> bool:
        return self.name == "cpu" or os.path.exists(f"{self.directory}/cpus")

    @property
    def is_ibs(self) -> bool:
        return self.name in ("ibs_op", "ibs_fetch")

    @property
    def is_spe(self) -> bool:
        return self.name.startswith("arm_spe")

    @property
    def is_power(self) -> bool:
        """POWER8 or later, with its own driver and not the generic one, which marks no instructions."""
        return self.is_core and {"pmcxsel", "sample_mode"} <= set(self.list_format_names())

    @property
    def is_offline(self) -> bool:
        """Whether this is a hybrid core PMU with no online CPU."""
        return os.path.exists(f"{self.directory}/cpus") and self.cpus is None

    @property
    def cpus(self) -> tuple[int, ...] | None:
        """None if it is on every CPU."""
        cpu_list = read_text(f"{self.directory}/cpus") or read_text(f"{self.directory}/cpumask")
        return parse_cpu_list(cpu_list) if cpu_list else None

    def read_capability(self, name: str) -> str:
        return read_text(f"{self.directory}/caps/{name}")

    def list_event_names(self) -> list[str]:
        return [
            name for name in _list_directory(f"{self.directory}/events") if not name.endswith(_NOT_EVENTS)
        ]

    def read_event_terms(self, name: str) -> str:
        """Return the terms of the sysfs event `name`, such as "event=0xcd,umask=0x1"."""
        return read_text(f"{self.directory}/events/{name}")

    def list_format_names(self) -> list[str]:
        return _list_directory(f"{self.directory}/format")

    def read_term_format(self, name: str) -> tuple[str, tuple[int, ...]]:
        """Return the attr member that holds the term `name`, and its bit positions in ascending order."""
        member, _, bits = read_text(f"{self.directory}/format/{name}").partition(":")
        return member, parse_cpu_list(bits)  # the same syntax


def find_core_pmu(pmus: Mapping[str, Pmu]) -> Pmu | None:
    """None on a machine that exposes no hardware PMU."""
    return next((pmu for pmu in pmus.values() if pmu.is_core), None)


def _list_directory(directory: str) -> list[str]:
    return sorted(os.listdir(directory)) if os.path.isdir(directory) else []


def find_pmus(devices: str = _DEVICES) -> dict[str, Pmu]:
    return {name: Pmu(name, f"{devices}/{name}") for name in _list_directory(devices)}
