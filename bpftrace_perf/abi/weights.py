"""union perf_sample_weight: which of its three parts a CPU writes, and their names."""

import re
from typing import NamedTuple

from bpftrace_perf.abi.sample_fields import Bits

WEIGHTS = {
    "latency": Bits("weight", 0, 32),
    "weight2": Bits("weight", 32, 16),
    "weight3": Bits("weight", 48, 16),
}


class WeightModel(NamedTuple):
    """The names of the weight parts that the driver writes. The other parts are uninitialized."""

    weight_names: tuple[str, ...]

    @property
    def mask(self) -> int:
        return sum(bits.mask for bits, _ in zip(WEIGHTS.values(), self.weight_names, strict=False))


class Processor(NamedTuple):
    """Identifies the CPU model that took the samples."""

    description: str = ""  # /proc/cpuinfo's "model name" or "cpu"
    cpuid: str = ""  # as perf spells it: "GenuineIntel,6,85,4", or POWER's "128,512"

    def _get_family_19h_model(self) -> int | None:
        match = re.match(r"AuthenticAMD,25,(\d{1,3})(,|$)", self.cpuid)
        return int(match[1]) if match else None

    @property
    def is_zen3(self) -> bool:
        """Zen 3's IBS does not report a cache line's state, so the driver never sets HITM."""
        model = self._get_family_19h_model()
        return model is not None and (model <= 0xF or 0x20 <= model <= 0x5F)

    @property
    def is_zen3_server(self) -> bool:
        """These models have the IBS errata 1197, 1238, 1293 and 1347."""
        return self._get_family_19h_model() in range(0x10)


IBS = WeightModel(("miss latency", "tag-to-retire"))
IBS_FETCH = WeightModel(("fetch latency",))  # only in the raw payload
SPE = WeightModel(("total latency", "issue latency", "translation latency"))
_INTEL = ("load latency", "instruction latency", "retire latency")
_INTEL_DRIVERS_BEFORE_GOLDEN_COVE = {
    *("core", "core2", "nehalem", "westmere", "sandybridge", "ivybridge", "haswell", "broadwell"),
    *("skylake", "icelake", "bonnell", "silvermont", "goldmont", "goldmont_plus", "Tremont"),
    "knights-landing",
}
_INTEL_DRIVERS_WITHOUT_RETIRE_LATENCY = {"sapphire_rapids", "alderlake_hybrid", "gracemont"}
_GOLDEN_COVE_MODELS = {0x8F, 0x97, 0x9A, 0xB7, 0xBA, 0xBE, 0xBF, 0xCF}
_FIRST_REDWOOD_COVE_MODEL = 0xAA


def get_weight_model(processor: Processor, pmu: str, driver: str) -> WeightModel:
    """`pmu` is the PMU's name in sysfs, and `driver` its caps/pmu_name, or "" if that is not known."""
    if pmu == "ibs_op":
        return IBS
    if "POWER" in processor.description.upper():
        has_stages = "POWER1" in processor.description.upper()
        return WeightModel(("latency", "finish cycles", "dispatch cycles")[: 3 if has_stages else 1])
    if driver in _INTEL_DRIVERS_BEFORE_GOLDEN_COVE:
        return WeightModel(_INTEL[:1])
    if driver in _INTEL_DRIVERS_WITHOUT_RETIRE_LATENCY:
        return WeightModel(_INTEL[:2])
    if driver.endswith(("_rapids", "lake_hybrid", "mont", "cove")):
        return WeightModel(_INTEL)
    vendor, family, model = [*processor.cpuid.split(","), "", ""][:3]
    if vendor == "AuthenticAMD" and pmu == "cpu":  # only precise events have weights, and those go to ibs_op
        return IBS
    if vendor == "GenuineIntel" and model.isdigit():
        if family == "6" and int(model) in _GOLDEN_COVE_MODELS:
            return WeightModel(_INTEL[:2])
        return WeightModel(_INTEL[:1] if family == "6" and int(model) < _FIRST_REDWOOD_COVE_MODEL else _INTEL)
    return WeightModel(tuple(WEIGHTS))
