"""The sample fields from which a timer sample's data address is computed, and those that result."""

from bpftrace_perf.abi.registers import get_register_field, make_register_mask
from bpftrace_perf.abi.sample_fields import Bits

# For each register: its number in enum perf_event_x86_regs, and its index in struct pt_regs. Both are UAPI.
_X86_REGISTERS = {
    "rax": (0, 10),
    "rbx": (1, 5),
    "rcx": (2, 11),
    "rdx": (3, 12),
    "rsi": (4, 13),
    "rdi": (5, 14),
    "rbp": (6, 4),
    "rsp": (7, 19),
    "flags": (9, 18),
    **{f"r{number}": (number + 8, 17 - number) for number in range(8, 12)},
    **{f"r{number}": (number + 8, 15 - number) for number in range(12, 16)},
}
REGISTER_FIELDS = {name: get_register_field(number) for name, (number, _) in _X86_REGISTERS.items()}
PT_REGS_INDICES = {get_register_field(number): index for number, index in _X86_REGISTERS.values()}
REGISTER_MASK = make_register_mask(number for number, _ in _X86_REGISTERS.values())

COMPUTED_FIELDS = frozenset(("addr", "data_src"))
# In a computed data_src: a load whose basic block stores to the same operand. The kernel reserves this bit.
IS_STORED_LATER = Bits("data_src", 61, 1)

# Members of an event's totals, in nanoseconds and before any filter.
TIME_TOTALS = (
    "cpu_period",  # all CPU time of the target
    "kernel_period",
    "undetermined_period",  # in user code, after an instruction that could not be identified
    "access_period",  # after a memory access
    "object_period",  # the part of access_period whose object is known
    "address_period",  # the part of object_period whose address is exact
)
