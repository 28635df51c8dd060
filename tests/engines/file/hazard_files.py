"""Writers of recordings with the headers and events of POWER, AMD and Intel machines."""

from tests.records.writer import (
    CPU_DESCRIPTION,
    CPUID,
    DEFAULT_SAMPLE_TYPE,
    OS_RELEASE,
    Event,
    PerfDataWriter,
    SampleBit,
)

SIER, MMCRA, NIP = 43, 44, 32
IBS_OP, IBS_FETCH = 11, 10
ZEN2, ZEN3, ZEN4 = (f"AuthenticAMD,{model},1" for model in ("23,49", "25,1", "25,17"))
MARKED = Event(
    DEFAULT_SAMPLE_TYPE | SampleBit.REGS_INTR | SampleBit.WEIGHT_STRUCT | SampleBit.DATA_SRC,
    "r401e0",
    type=4,
    config=0x401E0,
    regs_intr=1 << 1 | 1 << NIP | 1 << SIER | 1 << MMCRA,
)
_ARCH, _PMU_MAPPINGS = 6, 16


def make_machine_writer(event, arch, description, cpuid, order="<"):
    writer = PerfDataWriter(order, event)
    texts = {OS_RELEASE: "6.12.0", _ARCH: arch, CPU_DESCRIPTION: description, CPUID: cpuid}
    writer.features |= {feature: writer.text(text) for feature, text in texts.items()}
    pmus = {4: "cpu"} | ({IBS_FETCH: "ibs_fetch", IBS_OP: "ibs_op"} if "AMD" in cpuid else {})
    pmu_entries = (writer.pack("I", pmu_type) + writer.text(name) for pmu_type, name in pmus.items())
    writer.features[_PMU_MAPPINGS] = writer.pack("I", len(pmus)) + b"".join(pmu_entries)
    return writer


def make_power_writer(generation, order="<", event=MARKED):
    arch = "ppc64le" if order == "<" else "ppc64"
    return make_machine_writer(
        event, arch, f"POWER{generation} (architected), altivec supported", "128,512", order
    )


def make_amd_writer(cpuid, pmu, has=DEFAULT_SAMPLE_TYPE | SampleBit.RAW):
    name = "ibs_op//" if pmu == IBS_OP else "ibs_fetch//"
    return make_machine_writer(Event(has, name, type=pmu), "x86_64", "AMD EPYC", cpuid)


def make_intel_writer(model, has=DEFAULT_SAMPLE_TYPE | SampleBit.DATA_SRC):
    event = Event(has, "cpu/mem-loads/", type=4, config=0x1CD)
    return make_machine_writer(event, "x86_64", "Intel(R) Xeon(R)", f"GenuineIntel,6,{model},1")


def encode_sier(itype=0, icache=0, stall=0, mispredict=0, derat=0, reject=0, collision=0, source=0):
    """Return a SIER value. `mispredict` holds both the flag and the type."""
    low_bits = derat << 7 | mispredict << 8 | icache << 12 | itype << 15
    return low_bits | reject << 27 | collision << 30 | source << 31 | stall << 57


def make_ibs_op_payload(data=0, data3=0):
    return (0x3FF, 3 << 17, 0x1000, data, 0, data3, 0, 0, 0)
