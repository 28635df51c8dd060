"""Decodes x86 machine code into instructions with their memory accesses, written registers and control flow.

iced-x86 does the decoding, because capstone 5 reports many stores (movups, vmovdqu, cmpxchg, setcc) as loads.
"""

from bisect import bisect_left
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import compress
from typing import Any, Literal, NamedTuple

import iced_x86
from iced_x86 import FlowControl, OpAccess, OpKind

from bpftrace_perf.util.integers import to_signed

BITNESS = {"EM_X86_64": 64, "EM_386": 32}
MAX_FUNCTION_BYTES = 1 << 20
# In the order of the psABI's DWARF register numbers for x86-64.
GENERAL_REGISTERS = ("rax", "rdx", "rcx", "rbx", "rsi", "rdi", "rbp", "rsp", *(f"r{n}" for n in range(8, 16)))

Flow = Literal["next", "jump", "conditional_jump", "indirect_jump", "call", "return", "interrupt", "trap"]


def _index_enum_names(enum: object) -> dict[int, str]:
    return {value: name.lower() for name, value in vars(enum).items() if name.isupper()}


_MNEMONICS = _index_enum_names(iced_x86.Mnemonic)
_REGISTER_NAMES = _index_enum_names(iced_x86.Register)
_FLOWS: dict[int, Flow] = {
    FlowControl.UNCONDITIONAL_BRANCH: "jump",
    FlowControl.CONDITIONAL_BRANCH: "conditional_jump",
    FlowControl.INDIRECT_BRANCH: "indirect_jump",
    FlowControl.CALL: "call",
    FlowControl.INDIRECT_CALL: "call",
    FlowControl.RETURN: "return",
    FlowControl.INTERRUPT: "interrupt",
    FlowControl.EXCEPTION: "trap",
}
_WRITES = {OpAccess.WRITE, OpAccess.COND_WRITE, OpAccess.READ_WRITE, OpAccess.READ_COND_WRITE}
_IMMEDIATE_KINDS = {value for name, value in vars(OpKind).items() if name.startswith("IMMEDIATE")}
_ADDRESS_BITS = {iced_x86.CodeSize.CODE16: 16, iced_x86.CodeSize.CODE32: 32}
_MAX_CACHED_ENCODINGS = 1 << 14
_INFO_FACTORY = iced_x86.InstructionInfoFactory()


class RegisterOperand(NamedTuple):
    name: str  # of the full register: eax and al are "rax", also in 32-bit code, and xmm1 is "zmm1"
    size: int  # in bytes


class MemoryOperand(NamedTuple):
    """The address is segment + base + index_register * scale + displacement, with the registers before the instruction."""

    base: str | None
    index_register: str | None  # a vector register in a gather or scatter
    scale: int
    # Signed. Without `base`, it is the address: an ELF address if `is_ip_relative`, else a run-time one.
    displacement: int
    size: int  # in bytes; 0 if unknown, as with a rep prefix
    is_written: bool = False
    segment: str | None = None  # "fs" or "gs"; the other segments have base 0
    is_ip_relative: bool = False
    address_bits: int = 64


Operand = RegisterOperand | MemoryOperand | int | None  # an int is a signed immediate; None is any other kind


class Instruction(NamedTuple):
    address: int
    size: int
    mnemonic: str  # Intel's, in lower case, without prefixes; "invalid" for undecodable bytes
    operands: tuple[Operand, ...]  # the explicit ones, destination first
    # Includes implicit accesses, of push, pop, call, ret and string instructions. Empty for lea, nop and prefetch.
    accesses: tuple[MemoryOperand, ...]
    # Also partially, conditionally or implicitly written ones, but not those that a callee clobbers.
    written_registers: frozenset[str]
    flow: Flow
    target: int | None  # of a direct jump or call
    is_locked: bool  # has a lock prefix, or is xchg with memory
    is_repeated: bool  # a string instruction with a rep prefix
    stack_increment: int  # what push, pop, call and ret add to rsp

    @property
    def end(self) -> int:
        return self.address + self.size

    @property
    def falls_through(self) -> bool:
        return self.flow in ("next", "conditional_jump", "call", "interrupt")


_TARGET_INDEX = Instruction._fields.index("target")
# The members of an Instruction between `address` and `target`, and those after `target`.
_members_by_encoding: dict[tuple[object, ...], tuple[tuple[Any, ...], tuple[Any, ...]]] = {}


class DecodedFunction:
    """The instructions of `code`, by a linear sweep from `start`. Each is converted on first access."""

    def __init__(self, code: bytes, start: int, bitness: int = 64) -> None:
        self.start, self.bitness = start, bitness
        self._code = code
        self._decoded = list(iced_x86.Decoder(bitness, code[:MAX_FUNCTION_BYTES], ip=start))
        self.addresses: list[int] = [decoded.ip for decoded in self._decoded]
        self._instructions: dict[int, Instruction] = {}

    def __len__(self) -> int:
        return len(self._decoded)

    def __getitem__(self, index: int) -> Instruction:
        if not (instruction := self._instructions.get(index)):
            instruction = self._instructions[index] = self._convert_cached(self._decoded[index])
        return instruction

    def _convert_cached(self, decoded: Any) -> Instruction:
        """Most encodings recur throughout a program, and only `address` and `target` depend on their position."""
        if decoded.is_ip_rel_memory_operand:
            return _convert_instruction(decoded, self.bitness)
        address, target = decoded.ip, decoded.near_branch_target
        offset, size = address - self.start, decoded.len
        key = (
            (self.bitness, decoded.code, size)
            if target
            else (self.bitness, self._code[offset : offset + size])
        )
        if not (members := _members_by_encoding.get(key)):
            if len(_members_by_encoding) == _MAX_CACHED_ENCODINGS:
                _members_by_encoding.clear()
            instruction = _convert_instruction(decoded, self.bitness)
            _members_by_encoding[key] = instruction[1:_TARGET_INDEX], instruction[_TARGET_INDEX + 1 :]
            return instruction
        return tuple.__new__(Instruction, (address, *members[0], target or None, *members[1]))

    def __iter__(self) -> Iterator[Instruction]:
        return map(self.__getitem__, range(len(self)))

    def find_index(self, address: int) -> int | None:
        """Return the index of the instruction that starts at `address`."""
        index = bisect_left(self.addresses, address)
        return index if self.addresses[index : index + 1] == [address] else None

    def reads_high_byte(self, index: int) -> bool:
        """Whether the last operand of the instruction `index` is ah, bh, ch or dh."""
        decoded = self._decoded[index]
        return _REGISTER_NAMES[decoded.op_register(decoded.op_count - 1)] in ("ah", "bh", "ch", "dh")

    @cached_property
    def jump_sources(self) -> dict[int, list[int]]:
        """The indices of the direct jumps, conditional or not, by target address."""
        sources: dict[int, list[int]] = {}
        for index, flow in self._branch_flows:
            if flow != FlowControl.CALL and (target := self._decoded[index].near_branch_target):
                sources.setdefault(target, []).append(index)
        return sources

    @cached_property
    def indirect_jumps(self) -> list[int]:
        """The indices of the indirect jumps, whose targets `jump_sources` lacks."""
        return [index for index, flow in self._branch_flows if flow == FlowControl.INDIRECT_BRANCH]

    @cached_property
    def first_invalid_index(self) -> int:
        """The index from which instruction boundaries are unreliable, or the length if all bytes decode."""
        return next((index for index, _ in self._branch_flows if self._decoded[index].is_invalid), len(self))

    @cached_property
    def _branch_flows(self) -> list[tuple[int, int]]:
        """The index and FlowControl of each instruction, valid or not, whose flow is not NEXT, which is 0."""
        flows = [decoded.flow_control for decoded in self._decoded]
        return list(compress(enumerate(flows), flows))


@cache
def _get_register_name(register: Any) -> str | None:
    return _REGISTER_NAMES[iced_x86.RegisterExt.full_register(register)] if register else None


@cache
def _get_register_operand(register: Any) -> RegisterOperand:
    return RegisterOperand(_get_register_name(register) or "", iced_x86.RegisterExt.size(register))


@cache
def _get_segment_name(register: int) -> str | None:
    return name if (name := _REGISTER_NAMES[register]) in ("fs", "gs") else None


@cache
def _intern_register_set(*names: str | None) -> frozenset[str]:
    return frozenset(filter(None, names))


def _convert_access(decoded: Any, memory: Any) -> MemoryOperand:
    address_bits = _ADDRESS_BITS.get(memory.address_size, 64)
    return MemoryOperand(
        _get_register_name(memory.base),
        _get_register_name(memory.index),
        memory.scale,
        to_signed(memory.displacement, address_bits),
        iced_x86.MemorySizeExt.size(memory.memory_size),
        memory.access in _WRITES,
        _get_segment_name(memory.segment),
        decoded.is_ip_rel_memory_operand and not memory.base,
        address_bits,
    )


def _convert_operand(decoded: Any, index: int, accesses: tuple[MemoryOperand, ...], bitness: int) -> Operand:
    kind = decoded.op_kind(index)
    if kind == OpKind.REGISTER:
        return _get_register_operand(decoded.op_register(index))
    if kind in _IMMEDIATE_KINDS:
        return to_signed(decoded.immediate(index), 64)
    if kind != OpKind.MEMORY:
        return None
    if len(accesses) == 1 and not decoded.is_stack_instruction:  # it has no implicit access
        return accesses[0]
    is_ip_relative = decoded.is_ip_rel_memory_operand
    register = iced_x86.Register.NONE if is_ip_relative else decoded.memory_base
    address_bits = 8 * iced_x86.RegisterExt.size(register) if register else bitness
    operand = MemoryOperand(
        _get_register_name(register),
        _get_register_name(decoded.memory_index),
        decoded.memory_index_scale,
        to_signed(decoded.memory_displacement, address_bits),
        iced_x86.MemorySizeExt.size(decoded.memory_size),
        segment=_get_segment_name(decoded.memory_segment),
        is_ip_relative=is_ip_relative,
        address_bits=address_bits,
    )
    return next((access for access in accesses if access[:4] == operand[:4]), operand)


def _convert_instruction(decoded: Any, bitness: int) -> Instruction:
    info, mnemonic = _INFO_FACTORY.info(decoded), _MNEMONICS[decoded.mnemonic]
    accesses = tuple([_convert_access(decoded, memory) for memory in info.used_memory()])
    written = [_get_register_name(used.register) for used in info.used_registers() if used.access in _WRITES]
    return Instruction(
        decoded.ip,
        decoded.len,
        mnemonic,
        tuple([_convert_operand(decoded, index, accesses, bitness) for index in range(decoded.op_count)]),
        accesses,
        _intern_register_set(*written),
        "interrupt" if mnemonic in ("syscall", "sysenter") else _FLOWS.get(decoded.flow_control, "next"),
        decoded.near_branch_target or None,
        decoded.has_lock_prefix or (mnemonic == "xchg" and bool(accesses)),
        decoded.is_string_instruction and (decoded.has_rep_prefix or decoded.has_repne_prefix),
        decoded.stack_pointer_increment,
    )
