"""perf's CPU identifiers, by which a mapfile selects a model's events."""

import re
from contextlib import suppress

from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.kernel.machine import get_online_cpus, get_processor, get_processor_revision, read_text

_MIDR = re.compile(r"0x[0-9a-f]{8,16}", re.IGNORECASE)
_VARIANT_AND_REVISION = 0xF0000F
# The regex subset that mapfiles use. No group repeats or nests, so matching cannot take exponential time.
_REGEX_ATOMS = r"(?:(?:[\w ,.:^$-]|\\\W|\[\^?(?:\w(?:-\w)?)+\])(?:[*+?]|\{\d\d?\})?|\|)*"
_SAFE_PATTERN = re.compile(rf"{_REGEX_ATOMS}(?:\({_REGEX_ATOMS}\){_REGEX_ATOMS}){{0,2}}")
_MAX_PATTERN_LENGTH, _MAX_QUANTIFIERS = 200, 3


def get_host_cpuid() -> str:
    """GenuineIntel-6-8F-8 on x86, the MIDR register on Arm, and the PVR on POWER."""
    vendor, *numbers = get_processor().cpuid.split(",")
    if len(numbers) >= 2 and numbers[0].isdigit():
        return "-".join([vendor, numbers[0], *(f"{int(n):X}" for n in numbers[1:] if n.isdigit())])
    if match := re.search(r"pvr (\w{4}) (\w{4})", get_processor_revision()):
        return f"0x{match[1]}{match[2]}"
    return read_text(f"/sys/devices/system/cpu/cpu{get_online_cpus()[0]}/regs/identification/midr_el1")


def matches_cpuid(pattern: str, cpuid: str) -> bool:
    """perf's strcmp_cpuid_str."""
    if _MIDR.fullmatch(pattern) and _MIDR.fullmatch(cpuid):  # the same part, in this revision or a later one
        required, actual = int(pattern, 16), int(cpuid, 16)
        return not (required ^ actual) & ~_VARIANT_AND_REVISION and actual >= required
    regex = pattern.replace("[:xdigit:]", "0-9a-f")
    without_stepping = "-".join(cpuid.split("-")[:3])
    is_short = len(regex) <= _MAX_PATTERN_LENGTH and sum(map(regex.count, "*+?")) <= _MAX_QUANTIFIERS
    if is_short and _SAFE_PATTERN.fullmatch(regex):
        with suppress(re.error):
            return any(re.fullmatch(regex, text, re.IGNORECASE) for text in (cpuid, without_stepping))
    # Skipping the pattern could select another model's events.
    raise ProfilerError(
        f"a table has {pattern[:80]!r} for a CPU, which is no plain pattern such as GenuineIntel-6-(4E|5[5E]). "
        "Correct it, or get a new copy."
    )
