"""The memory accesses that a sample's position implies: those of its basic block whose addresses the registers give."""

from collections.abc import Iterator

from bpftrace_perf.binary.x86 import DecodedFunction, MemoryOperand
from bpftrace_perf.binary.x86_accesses import Access
from bpftrace_perf.binary.x86_values import Expression, RegisterTracer

_MAX_DISTANCE = 24  # instructions, in each direction
_MAX_ACCESSES = 4


def list_block_accesses(function: DecodedFunction, ip: int) -> tuple[Access, ...]:
    """Return accesses that have just run or are about to run at the ELF address `ip`. Writes take precedence."""
    sampled_index = function.find_index(ip)
    if sampled_index is None or sampled_index >= function.first_invalid_index:
        return ()
    accesses: dict[Expression, Access] = {}
    for index, operand in _iter_operands(function, sampled_index):
        if operand.segment or operand.base == "rsp":  # private to the thread
            continue
        address = RegisterTracer(function, sampled_index).trace_address(operand, index)
        if address is not None and (operand.is_written or address not in accesses):
            instruction = function[index]
            accesses[address] = Access(
                instruction.address, operand.is_written, instruction.is_locked, address
            )
    return tuple(sorted(accesses.values(), key=lambda access: not access.is_write)[:_MAX_ACCESSES])


def _iter_operands(function: DecodedFunction, sampled_index: int) -> Iterator[tuple[int, MemoryOperand]]:
    for index in range(sampled_index - 1, max(sampled_index - _MAX_DISTANCE, 0) - 1, -1):
        instruction = function[index]
        if instruction.end in function.jump_sources or instruction.flow != "next":
            break
        yield from ((index, operand) for operand in instruction.accesses)
    overwritten_registers: set[str | None] = set()
    for index in range(
        sampled_index, min(sampled_index + _MAX_DISTANCE, function.first_invalid_index, len(function))
    ):
        instruction = function[index]
        for operand in instruction.accesses:
            if overwritten_registers.isdisjoint((operand.base, operand.index_register)):
                yield index, operand
        if instruction.flow != "next":
            break
        overwritten_registers |= instruction.written_registers
