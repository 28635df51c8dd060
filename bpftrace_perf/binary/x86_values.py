"""Expresses an earlier register value or memory operand in terms of the registers that were sampled later."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bpftrace_perf.abi.sample_fields import ALL_BITS
from bpftrace_perf.binary.x86 import (
    GENERAL_REGISTERS,
    DecodedFunction,
    Instruction,
    MemoryOperand,
    Operand,
    RegisterOperand,
)
from bpftrace_perf.util.arrays import UInt64Array

LOAD_BIAS = "load_bias"  # a pseudo-register: the run-time address minus the ELF address
_MAX_DISTANCE = 24  # instructions
_MAX_STEPS = 48  # register lookups for one operand


class Operation(NamedTuple):
    name: str  # a key of _OPERATORS
    left: Expression
    right: Expression


type Expression = Operation | str | int  # a str is a sampled register


def _shift_right_signed(values: UInt64Array, counts: UInt64Array) -> UInt64Array:
    return (values.view(np.int64) >> counts.view(np.int64)).view(np.uint64)


_OPERATORS: dict[str, Callable[[UInt64Array, UInt64Array], UInt64Array]] = {
    "add": operator.add,
    "sub": operator.sub,
    "imul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "sar": _shift_right_signed,
}
_SHIFTS = ("shl", "shr", "sar")


def evaluate_expression(expression: Expression, get_register: Callable[[str], UInt64Array]) -> UInt64Array:
    """Return one value for each sample, or a single value if `expression` is constant."""
    if isinstance(expression, str):
        return get_register(expression)
    if isinstance(expression, int):
        return np.array([expression & ALL_BITS], np.uint64)
    left = evaluate_expression(expression.left, get_register)
    return _OPERATORS[expression.name](left, evaluate_expression(expression.right, get_register))


def _combine(name: str, left: Expression | None, right: Expression | None) -> Expression | None:
    if left is None or right is None:
        return None
    return left if (name, right) in (("add", 0), ("imul", 1)) else Operation(name, left, right)


def _truncate(value: Expression | None, bits: int) -> Expression | None:
    return value if bits >= 64 else _combine("and", value, (1 << bits) - 1)


def _extend_sign(value: Expression | None, bits: int) -> Expression | None:
    return value if bits >= 64 else _combine("sar", _combine("shl", value, 64 - bits), 64 - bits)


class RegisterTracer:
    """The registers were sampled when the instructions before `end_index` had retired.

    A register that has been overwritten since is recomputed from the instruction that defined it, if that is
    arithmetic on recoverable registers in straight-line code. Memory was not sampled, so a loaded value is lost.
    """

    def __init__(self, function: DecodedFunction, end_index: int) -> None:
        self._function, self._end_index, self._step_count = function, end_index, 0

    def trace_address(self, operand: MemoryOperand, index: int) -> Expression | None:
        """Return the address of `operand` of the instruction `index`, without its segment base."""
        address: Expression | None = LOAD_BIAS if operand.is_ip_relative else 0
        if operand.base:
            address = self.trace_register(operand.base, index)
        if operand.index_register:
            scaled_index = _combine("imul", self.trace_register(operand.index_register, index), operand.scale)
            address = _combine("add", address, scaled_index)
        return _truncate(_combine("add", address, operand.displacement), operand.address_bits)

    def trace_register(self, name: str, index: int) -> Expression | None:
        """Return the value that register `name` had before the instruction `index`."""
        function = self._function
        self._step_count += 1
        if name not in GENERAL_REGISTERS or self._step_count > _MAX_STEPS:
            return None
        writers = [
            function[later]
            for later in range(index, self._end_index)
            if name in function[later].written_registers
        ]
        if not writers:
            return name
        if name == "rsp" and all(map(_is_push_or_pop, writers)):
            return _combine("add", name, -sum(writer.stack_increment for writer in writers))
        if name == "rbp" and index == self._end_index - 1 and writers[0].mnemonic == "leave":
            return _combine("add", "rsp", -function.bitness // 8)
        for earlier in range(index - 1, max(self._end_index - _MAX_DISTANCE, 0) - 1, -1):
            instruction = function[earlier]
            if instruction.end in function.jump_sources or instruction.flow not in (
                "next",
                "conditional_jump",
            ):
                break
            if name in instruction.written_registers:
                return self._trace_result(name, earlier)
        return None

    def _trace_operand(self, operand: Operand, index: int) -> Expression | None:
        if isinstance(operand, RegisterOperand):
            if operand.size == 1 and operand.name in ("rax", "rbx", "rcx", "rdx"):
                # A RegisterOperand does not distinguish al from ah.
                shift = 8 * self._function.reads_high_byte(index)
                return _truncate(_combine("shr", self.trace_register(operand.name, index), shift), 8)
            return _truncate(self.trace_register(operand.name, index), 8 * operand.size)
        return operand if isinstance(operand, int) else None

    def _trace_result(self, name: str, index: int) -> Expression | None:
        """Return the value that the instruction `index` wrote to register `name`."""
        mnemonic, operands = self._function[index].mnemonic, self._function[index].operands
        if mnemonic == "cdqe":
            return _extend_sign(self.trace_register(name, index), 32)
        if len(operands) < 2 or operands[0] not in (RegisterOperand(name, 4), RegisterOperand(name, 8)):
            return None
        bits, source = 64 if operands[0] == RegisterOperand(name, 8) else 32, operands[-1]
        value = None
        if mnemonic in ("mov", "movzx"):
            value = self._trace_operand(source, index)
        elif mnemonic in ("movsx", "movsxd") and isinstance(source, RegisterOperand):
            value = _extend_sign(self._trace_operand(source, index), 8 * source.size)
        elif mnemonic == "lea" and isinstance(source, MemoryOperand):
            value = self.trace_address(source, index)
        elif mnemonic in _OPERATORS:
            left, right = (self._trace_operand(operand, index) for operand in operands[-2:])
            left = _extend_sign(left, bits) if mnemonic == "sar" else left
            value = _combine(
                mnemonic, left, _combine("and", right, bits - 1) if mnemonic in _SHIFTS else right
            )
        return _truncate(value, bits)


def _is_push_or_pop(instruction: Instruction) -> bool:
    """`pop rsp` loads the stack pointer instead of incrementing it."""
    pops_stack_pointer = instruction.mnemonic == "pop" and any(
        isinstance(operand, RegisterOperand) and operand.name == "rsp" for operand in instruction.operands
    )
    return instruction.mnemonic in ("push", "pop") and not pops_stack_pointer
