"""Finds the memory access that a timer sample waited for.

An interrupt is taken when the oldest instruction retires, so the sampled ip follows the instruction that stalled.
"""

from collections.abc import Iterator
from functools import cache
from typing import Literal, NamedTuple

from bpftrace_perf.binary.x86 import DecodedFunction, Instruction, MemoryOperand, RegisterOperand
from bpftrace_perf.binary.x86_values import Expression, Operation, RegisterTracer

_CARRY, _PARITY, _ZERO, _SIGN, _OVERFLOW = 1, 1 << 2, 1 << 6, 1 << 7, 1 << 11
CONDITION_FLAGS = _CARRY | _PARITY | _ZERO | _SIGN | _OVERFLOW
_FUSIBLE_MNEMONICS = frozenset(
    ("cmp", "test", "add", "sub", "and")
)  # retire together with a conditional jump
# Without a memory operand, these take at most one cycle.
_SINGLE_CYCLE_MNEMONICS = _FUSIBLE_MNEMONICS | {
    *(
        "nop",
        "mov",
        "movzx",
        "movsx",
        "movsxd",
        "lea",
        "or",
        "xor",
        "inc",
        "dec",
        "shl",
        "shr",
        "sar",
        "xchg",
    ),
    *("pxor", "xorps", "xorpd", "vpxor", "vxorps", "vxorpd", "endbr64"),
}
_STRING_POINTERS = ("rdi", "rsi")
_MAX_PREDECESSORS = 256
_MAX_PADDING_INSTRUCTIONS = 64
_MAX_STORE_DISTANCE = 16  # instructions
_MAX_INDEX_BIAS_BYTES = 4096  # as in array[index - 2]


class Access(NamedTuple):
    instruction_address: int | None  # None if several instructions can have preceded the sample
    is_write: bool  # includes read-modify-write
    is_locked: bool = False
    address: Expression | None = None
    # Without `address`: an address in the same object, from the registers that survive.
    object_address: Expression | None = None
    # Whether `object_address` could be an offset, because the operand adds two unscaled registers.
    may_be_offset: bool = False
    is_thread_local: bool = False
    is_stored_later: bool = False  # a load whose basic block stores to the same operand, as in counter++


# No access is (), and a string copy or comparison has two.
type Attribution = tuple[Access, ...] | Literal["undetermined"]


class _Predecessor(NamedTuple):
    attribution: Attribution
    is_single_cycle: bool = False
    is_back_edge: bool = False


@cache
def _evaluate_condition(mnemonic: str, flags: int) -> bool | None:
    """Return whether the conditional jump is taken, or None if `flags` do not decide, as for loop and jrcxz."""
    carry, zero = bool(flags & _CARRY), bool(flags & _ZERO)
    less = bool(flags & _SIGN) != bool(flags & _OVERFLOW)
    conditions = {
        ("je", "jne"): zero,
        ("jb", "jae"): carry,
        ("jbe", "ja"): carry or zero,
        ("jl", "jge"): less,
        ("jle", "jg"): less or zero,
        ("js", "jns"): bool(flags & _SIGN),
        ("jo", "jno"): bool(flags & _OVERFLOW),
        ("jp", "jnp"): bool(flags & _PARITY),
    }
    return next(
        (holds == (mnemonic == pair[0]) for pair, holds in conditions.items() if mnemonic in pair), None
    )


def attribute_sample(function: DecodedFunction, ip: int, flags: int) -> Attribution:
    """Return what a sample at the ELF address `ip`, with `flags` in EFLAGS, waited for."""
    flags &= CONDITION_FLAGS
    index = function.find_index(ip)
    if index is None or index >= function.first_invalid_index:
        return "undetermined"
    if len(function.jump_sources.get(ip, ())) > _MAX_PREDECESSORS:
        return "undetermined"
    predecessors = list(_iter_predecessors(function, index, flags))
    if function[index].is_repeated:  # it is interrupted between iterations, with the ip still at it
        if any(predecessor.attribution for predecessor in predecessors):
            return "undetermined"
        return tuple(
            _describe_access(function, index, index, operand) for operand in function[index].accesses
        )
    if not predecessors:  # the target of an indirect jump, or a landing pad
        jumps = function.indirect_jumps[:_MAX_PREDECESSORS]
        return () if jumps and not any(function[jump].accesses for jump in jumps) else "undetermined"
    return _merge_predecessors(predecessors)


def depends_on_flags(function: DecodedFunction, ip: int) -> bool:
    """Return whether a conditional jump can precede the ELF address `ip`. Otherwise its flags have no effect."""
    index = function.find_index(ip)
    sources = [*function.jump_sources.get(ip, ())[:_MAX_PREDECESSORS], *([index - 1] if index else [])]
    return any(function[source].flow == "conditional_jump" for source in sources)


def get_jump_registers(function: DecodedFunction) -> frozenset[str]:
    """Return the registers that the function jumps through. One that equals the sampled ip implies such a jump."""
    operands = (function[index].operands[0] for index in function.indirect_jumps[:_MAX_PREDECESSORS])
    return frozenset(operand.name for operand in operands if isinstance(operand, RegisterOperand))


def _merge_predecessors(predecessors: list[_Predecessor]) -> Attribution:
    # A single-cycle instruction that enters a loop runs once, and takes no time against the loop's own access.
    if any(predecessor.is_back_edge and predecessor.attribution for predecessor in predecessors):
        predecessors = [
            predecessor
            for predecessor in predecessors
            if predecessor.is_back_edge or not predecessor.is_single_cycle
        ]
    attributions = [predecessor.attribution for predecessor in predecessors]
    if len(set(attributions)) == 1:
        return attributions[0]
    accesses = [
        attribution[0] for attribution in attributions if attribution and attribution != "undetermined"
    ]
    if len(accesses) < len(attributions) or len({(a.is_write, a.is_locked) for a in accesses}) > 1:
        return "undetermined"
    if len(anonymous := {access._replace(instruction_address=None) for access in accesses}) == 1:
        return (anonymous.pop(),)
    return (Access(None, accesses[0].is_write, accesses[0].is_locked),)


def _iter_predecessors(function: DecodedFunction, index: int, flags: int) -> Iterator[_Predecessor]:
    """Yield the instructions that can have retired just before the instruction `index`, given `flags`."""
    if index == 0:  # the caller may have loaded the target from memory
        yield _Predecessor("undetermined")
    elif _is_reached_by_fall_through(function, index):
        previous = function[index - 1]
        if previous.flow != "conditional_jump" or not _evaluate_condition(previous.mnemonic, flags):
            yield _describe_predecessor(function, index - 1)
    for source in function.jump_sources.get(function.addresses[index], ()):
        if _evaluate_condition(function[source].mnemonic, flags) is not False:
            yield _describe_predecessor(function, source)._replace(is_back_edge=source >= index)


def _is_reached_by_fall_through(function: DecodedFunction, index: int) -> bool:
    """The alignment padding that follows a jump or return is unreachable."""
    for earlier in range(index - 1, max(index - _MAX_PADDING_INSTRUCTIONS, 0) - 1, -1):
        instruction = function[earlier]
        if instruction.mnemonic != "nop" or instruction.address in function.jump_sources:
            return instruction.falls_through and instruction.mnemonic != "int3"
    return True


def _describe_predecessor(function: DecodedFunction, index: int) -> _Predecessor:
    instruction, end_index = function[index], index + 1
    if instruction.flow in ("call", "interrupt"):  # what retired last is the callee's return
        return _Predecessor(())
    if instruction.flow == "conditional_jump" and index and _is_fusible_access(function[index - 1]):
        if instruction.address in function.jump_sources:
            return _Predecessor("undetermined")
        index -= 1
    if not (operands := function[index].accesses):
        return _Predecessor((), instruction.flow != "next" or instruction.mnemonic in _SINGLE_CYCLE_MNEMONICS)
    # In `push [rax]`, the explicit operand is the one that can miss.
    operand = next((operand for operand in operands if operand in function[index].operands), operands[0])
    return _Predecessor((_describe_access(function, index, end_index, operand),))


def _is_fusible_access(instruction: Instruction) -> bool:
    return instruction.mnemonic in _FUSIBLE_MNEMONICS and any(
        not operand.is_written for operand in instruction.accesses
    )


def _describe_access(function: DecodedFunction, index: int, end_index: int, operand: MemoryOperand) -> Access:
    """The registers were sampled when the instructions before `end_index` had retired."""
    instruction = function[index]
    access = Access(
        instruction.address,
        operand.is_written,
        instruction.is_locked,
        is_stored_later=not operand.is_written and _is_stored_later(function, index, operand),
    )
    if operand.segment:  # the segment's base is not among the sampled registers
        return access._replace(is_thread_local=operand.segment == ("fs" if function.bitness == 64 else "gs"))
    if index < end_index and operand.base in _STRING_POINTERS and operand not in instruction.operands:
        # A string instruction has advanced its pointer past the last element. The ABI keeps DF clear.
        has_advanced = operand.base in instruction.written_registers and len(instruction.accesses) == 1
        return access._replace(object_address=Operation("add", operand.base, -1) if has_advanced else None)
    if (address := RegisterTracer(function, end_index).trace_address(operand, index)) is not None:
        return access._replace(address=address)
    if not operand.index_register:
        return access
    # One register is lost. Element 1 stands for the array, as element 0 is outside it in array[index - 1].
    is_biased = operand.base and -_MAX_INDEX_BIAS_BYTES < operand.displacement < 0
    displacement = 0 if is_biased else operand.displacement + operand.scale
    may_be_offset = operand.scale == 1 and bool(operand.base)
    for base in (operand.base, operand.index_register)[: 1 + may_be_offset]:
        remainder = operand._replace(base=base, index_register=None, displacement=displacement)
        if (address := RegisterTracer(function, end_index).trace_address(remainder, index)) is not None:
            return access._replace(object_address=address, may_be_offset=may_be_offset)
    return access


def _is_stored_later(function: DecodedFunction, index: int, operand: MemoryOperand) -> bool:
    for later in range(index, min(index + _MAX_STORE_DISTANCE, len(function))):
        instruction = function[later]
        if any(
            access.is_written and access[:4] == operand[:4] and access.segment == operand.segment
            for access in instruction.accesses
        ):
            return True
        if instruction.flow != "next" or instruction.written_registers & {
            operand.base,
            operand.index_register,
        }:
            break
    return False
