"""Requests for copies of the user stack (PERF_SAMPLE_STACK_USER)."""

from bpftrace_perf.abi.perf_event import Attr, Flag
from bpftrace_perf.abi.registers import REGISTER_LAYOUTS
from bpftrace_perf.abi.sample_fields import SampleType

MAX_STACK_COPY_BYTES = 65528  # a record's size has 16 bits
STACK_COPY_FIELDS = frozenset(("pid", "time", "user_registers", "user_stack"))  # for parse_samples
PAIRING_FIELDS = frozenset(("cpu", "tid", "time", "stack"))  # those by which a sample finds its copy
# The kernel shortens the copy to fit the record before it adds PERF_SAMPLE_REGS_INTR, and the size then overflows.
_MAX_BYTES_WITH_INTERRUPT_REGISTERS = 48 << 10
_SAMPLE_TYPES = SampleType.REGS_USER | SampleType.STACK_USER


def request_stack_copies(attr: Attr, machine: str, size: int) -> Attr:
    if attr.sample_type & SampleType.REGS_INTR:
        size = min(size, _MAX_BYTES_WITH_INTERRUPT_REGISTERS)
    return attr._replace(
        sample_type=attr.sample_type | _SAMPLE_TYPES,
        sample_regs_user=attr.sample_regs_user | REGISTER_LAYOUTS[machine].mask,
        sample_stack_user=size,
    )


def make_paired_attrs(attr: Attr, machine: str, size: int) -> tuple[Attr, Attr]:
    """Return the attrs of the sampling event and of its group leader, the copy event.

    The kernel prepares one perf_sample_data for both, so the copy event has all of the other's fields at equal sizes.
    """
    attr = attr._replace(sample_type=attr.sample_type | SampleType.TID | SampleType.TIME | SampleType.CPU)
    copy_attr = request_stack_copies(attr, machine, size)
    if attr.sample_type & SampleType.REGS_USER:
        attr = attr._replace(sample_regs_user=copy_attr.sample_regs_user)
    # Enabling the leader starts both, so their periods end at the same occurrences.
    # Some CPUs have only one counter for precise events.
    return attr.with_flags(remove=Flag.DISABLED).with_precise_ip(0), copy_attr


def has_stack_copies(attr: Attr, machine: str) -> bool:
    """Return whether samples of `attr` from `machine` have what the user-space unwinder needs."""
    return machine in REGISTER_LAYOUTS and attr.sample_type & _SAMPLE_TYPES == _SAMPLE_TYPES
