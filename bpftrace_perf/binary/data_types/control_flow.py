"""The basic blocks of one function, and the frame addresses in its stack and frame pointers."""

from bisect import bisect_right
from collections import deque

from bpftrace_perf.binary.data_types.operations import Architecture, Code, Expression
from bpftrace_perf.binary.data_types.values import ENTRY_FRAME, UNKNOWN_VALUE, Value

DISPATCH = -1  # a block without instructions, between all indirect jumps and all entries of jump tables
_MAX_PROLOGUE_INSTRUCTIONS = 8
_MAX_ARGUMENT_BLOCKS = 64

FrameRegisters = dict[str, Value]


class ControlFlowGraph:
    """A block is identified by the index of its first instruction."""

    def __init__(self, architecture: Architecture, code: Code, entry_address: int) -> None:
        self._architecture, self._code = architecture, code
        self.indices = indices = {address: index for index, address in enumerate(code.addresses)}
        self.entry = indices.get(entry_address, 0)
        # The instructions that precede each block, or DISPATCH.
        self.predecessors: dict[int, list[int]] = {0: [], self.entry: []}
        for address, sources in code.jump_sources.items():
            if address in indices:
                self.predecessors.setdefault(indices[address], []).extend(sources)
            for source in sources:
                self.predecessors.setdefault(source + 1, [])
        for index in code.stops:
            self.predecessors.setdefault(index + 1, [])
        for address in set(code.indirect_targets) - {entry_address}:
            self.predecessors.setdefault(indices[address], []).append(DISPATCH)
        self.predecessors.pop(len(code.addresses), None)
        self._starts = sorted(self.predecessors)
        is_padding = False
        for start, end in zip(self._starts, [*self._starts[1:], len(code.addresses)], strict=True):
            if start and start - 1 not in code.stops and not is_padding:
                self.predecessors[start].append(start - 1)
            is_unreachable = start != self.entry and not self.predecessors[start]
            is_padding = is_unreachable and all(
                code.get_step(index).is_padding for index in range(start, end)
            )
        self.predecessors[DISPATCH] = sorted(code.indirect_jumps)
        self._parents = self._build_spanning_tree()
        self._frames: dict[int, FrameRegisters] = {}  # before each instruction
        self.frame_registers = {architecture.STACK_POINTER, architecture.FRAME_POINTER}
        self._find_frame_registers()

    def get_block(self, index: int) -> int:
        return DISPATCH if index == DISPATCH else self._starts[bisect_right(self._starts, index) - 1]

    def get_block_end(self, block: int) -> int:
        position = bisect_right(self._starts, block)
        return self._starts[position] if position < len(self._starts) else len(self._code.addresses)

    def list_blocks_with_argument(self, register: str, index: int) -> list[int]:
        """Return the blocks that lead to the instruction `index`, or none if one of them writes `register`."""
        blocks = [self.get_block(index)]
        for block in blocks:
            is_landing_pad = block != self.entry and not self.predecessors[block]
            if block == DISPATCH or is_landing_pad or len(blocks) > _MAX_ARGUMENT_BLOCKS:
                return []
            steps = map(self._code.get_step, range(block, self.get_block_end(block)))
            if any(register in step.written_registers for step in steps):
                return []
            blocks += sorted(set(map(self.get_block, self.predecessors[block])).difference(blocks))
        return blocks

    def _build_spanning_tree(self) -> dict[int, int]:
        """Return, for each block that the entry reaches, the instruction before it on a shortest path."""
        successors: dict[int, list[tuple[int, int]]] = {}
        for block, sources in self.predecessors.items():
            for source in sources:
                successors.setdefault(self.get_block(source), []).append((source, block))
        parents: dict[int, int] = {}
        pending = deque([self.entry])
        while pending:
            for source, block in successors.get(pending.popleft(), ()):
                if block not in parents and block != self.entry:
                    parents[block] = source
                    pending.append(block)
        return parents

    def _find_frame_registers(self) -> None:
        """Treat the frame pointer as a general register, unless the prologue sets it from the stack pointer."""
        stack_pointer, frame_pointer = self._architecture.STACK_POINTER, self._architecture.FRAME_POINTER
        prologue = range(self.entry, min(self.entry + _MAX_PROLOGUE_INSTRUCTIONS, len(self._code.addresses)))
        if not any(
            operation[:2] == ("compute", frame_pointer) and operation.expression == Expression(stack_pointer)
            for index in prologue
            for operation in self._code.get_step(index).operations
        ):
            self.frame_registers = {stack_pointer}
        self._frames[self.entry] = {stack_pointer: Value(ENTRY_FRAME, -self._architecture.ENTRY_CFA_OFFSET)}
        entry_frame = self._frames[self.entry][stack_pointer]
        jumps = self.predecessors[DISPATCH]
        if (
            jumps[1:] and self._code.indirect_targets
        ):  # a tail call has popped the frame, and enters no jump table
            self._parents.pop(DISPATCH, None)
            inner = [index for index in jumps if self.get_frame_value(stack_pointer, index) != entry_frame]
            self.predecessors[DISPATCH] = inner or jumps
            self._parents = self._build_spanning_tree()
            self._frames = {self.entry: self._frames[self.entry]}

    def get_frame_value(self, register: str, index: int) -> Value:
        """Return one of `frame_registers` before the instruction `index`. All paths give it the same value."""
        path, position = [], index
        while position not in self._frames:
            source = self._parents.get(position) if position in self.predecessors else position - 1
            if source == DISPATCH:
                source = self._parents.get(DISPATCH)
            if source is None:  # a landing pad: its frame is not the entry's
                self._frames[position] = {
                    self._architecture.STACK_POINTER: Value(self._code.addresses[position])
                }
            else:
                path.append((source, position))
                position = source
        for source, position in reversed(path):
            self._frames[position] = self._execute_frame_operations(self._frames[source], source)
        return self._frames[index].get(register, UNKNOWN_VALUE)

    def _execute_frame_operations(self, registers: FrameRegisters, index: int) -> FrameRegisters:
        step = self._code.get_step(index)
        if self.frame_registers.isdisjoint(step.written_registers):
            return registers
        registers = dict(registers)
        for kind, register, expression, _ in step.operations:
            if kind == "store" or register not in self.frame_registers:
                continue
            if kind == "compute" and expression.base in registers and not expression.index_register:
                base = registers[expression.base]
                registers[register] = base._replace(offset=base.offset + expression.displacement)
            elif register == self._architecture.STACK_POINTER:  # realigned, or moved by alloca
                registers[register] = Value(self._code.addresses[index])
            else:
                registers.pop(register, None)
        return registers
