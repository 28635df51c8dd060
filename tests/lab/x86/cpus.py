"""The CPUs that module/pmu_model.c models."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cpu:
    vendor: str
    family: int
    model: int
    default_series: str  # the kernel that is tested without --full

    @property
    def is_amd(self) -> bool:
        return self.vendor == "AuthenticAMD"


CPUS = {
    "skylake": Cpu("GenuineIntel", 6, 0x55, "6.12"),
    "ice_lake": Cpu("GenuineIntel", 6, 0x6A, "6.1"),
    "sapphire_rapids": Cpu("GenuineIntel", 6, 0x8F, "6.1"),
    "granite_rapids": Cpu("GenuineIntel", 6, 0xAD, "6.12"),
    "alder_lake": Cpu("GenuineIntel", 6, 0x97, "6.12"),
    "zen2": Cpu("AuthenticAMD", 0x17, 0x31, "6.12"),
    "zen3": Cpu("AuthenticAMD", 0x19, 0x01, "6.1"),
    "zen4": Cpu("AuthenticAMD", 0x19, 0x11, "6.12"),
}
INTEL_CPUS = tuple(name for name, cpu in CPUS.items() if not cpu.is_amd)
AMD_CPUS = tuple(name for name, cpu in CPUS.items() if cpu.is_amd)


def format_qemu_cpu(name: str) -> str:
    """Return QEMU's -cpu value: the CPU's identity, with the instruction set that is quickest to emulate.

    The drivers disable PEBS and the LBR if CPUID reports a hypervisor.
    """
    cpu = CPUS[name]
    identity = f"vendor={cpu.vendor},family={cpu.family},model={cpu.model},stepping=7,model-id={name}"
    return f"Nehalem,{identity},-hypervisor"


def get_unsupported_views(name: str, series: str) -> set[str]:
    """Return the views for which the CPU, or this kernel's driver for it, has no event."""
    if (name, series) == ("granite_rapids", "6.1"):  # the driver has only the architectural events
        return {"mem", "stages", "c2c", "hazards"}
    if name in ("skylake", "ice_lake"):
        return {"hazards"}
    if name == "zen2":
        return {"branches"}
    return set()
