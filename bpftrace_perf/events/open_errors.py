"""Translates perf_event_open errors into messages with a cause and a hint."""

import errno
import os
from collections.abc import Mapping

from bpftrace_perf.abi.perf_event import Attr, EventType
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.kernel import machine
from bpftrace_perf.kernel.pmus import Pmu, find_core_pmu
from bpftrace_perf.util.resource_errors import make_descriptor_limit_error

_NO_PMU_ALTERNATIVES = (
    "\n  CPU time by function works here:  bpftrace-perf profile -- ./app"
    "\n  So do page faults by data address:  bpftrace-perf profile -e page-faults --by symbol,page -- ./app"
)
_COMPUTED_ADDRESS_HINT = "\n  Memory time by data needs no PMU:  bpftrace-perf mem -- ./app"
_RECORDING_HINT = "\n  To read a recording from another machine, add:  -i perf.data"


def explain_missing_pmu() -> str:
    return "this machine exposes no hardware PMU" + (
        " (it is a virtual machine)" if machine.is_virtual() else ""
    )


def make_sampling_error(subject: str, cause: str) -> ProfilerError:
    return ProfilerError(f"cannot sample {subject}: {cause}.{_NO_PMU_ALTERNATIVES}{_RECORDING_HINT}")


def make_missing_pmu_error(subject: str) -> ProfilerError:
    mem_hint = _COMPUTED_ADDRESS_HINT if os.uname().machine == "x86_64" else ""
    hints = _NO_PMU_ALTERNATIVES + mem_hint + _RECORDING_HINT
    return ProfilerError(f"cannot sample {subject}: {explain_missing_pmu()}.{hints}")


def make_privilege_error(name: str, cause: str) -> ProfilerError:
    return ProfilerError(f"not permitted to sample {name}: {cause}.\n  Run as root or with CAP_PERFMON.")


def make_open_error(name: str, attr: Attr, error: OSError, pmus: Mapping[str, Pmu]) -> ProfilerError:
    if error.errno == errno.EMFILE:
        return make_descriptor_limit_error()
    if error.errno in (errno.EACCES, errno.EPERM):
        return ProfilerError(
            f"not permitted to sample {name} on this target "
            f"(kernel.perf_event_paranoid is {machine.read_perf_sysctl('paranoid', 2)}).\n"
            "  Run as root, or with CAP_PERFMON if that is at most 2. A container must also allow perf_event_open."
        )
    if attr.type == EventType.BREAKPOINT and error.errno == errno.ENOSPC:
        return ProfilerError(
            f"cannot set {name}: every breakpoint register is in use. Watch fewer addresses."
        )
    if attr.type == EventType.BREAKPOINT and not attr.branch_sample_type:
        return ProfilerError(
            f"cannot set {name} ({error.strerror}): the address must be aligned to a length of 1, 2, 4 or 8, "
            "and x86 watches w, rw or x, but not r alone."
        )
    if error.errno == errno.EBUSY and any(pmu.is_spe and pmu.type == attr.type for pmu in pmus.values()):
        return ProfilerError(
            f"cannot sample {name}: Arm SPE serves one event at a time, and another has it.\n"
            "  Stop the other profiler or view, or give only one SPE event."
        )
    has_core = find_core_pmu(pmus) is not None
    if error.errno == errno.ENOSYS:
        return ProfilerError("this kernel has no perf events; it needs CONFIG_PERF_EVENTS.")
    if attr.branch_sample_type and has_core:
        return make_sampling_error(
            f"branch records with {name}", f"the kernel refuses them ({error.strerror})"
        )
    if not has_core and (attr.branch_sample_type or error.errno == errno.ENOENT):
        return make_missing_pmu_error("branch records" if attr.branch_sample_type else name)
    if attr.precise_ip:
        return ProfilerError(
            f"cannot sample {name} with precise_ip={attr.precise_ip} ({error.strerror}). "
            "Use :P for the highest supported level."
        )
    if error.errno == errno.ENOENT:
        return make_sampling_error(name, "this CPU has no such event")
    return make_sampling_error(
        name,
        f"the kernel refuses it ({error.strerror}); it may be an event that only counts and cannot be sampled",
    )
