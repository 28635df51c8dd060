"""Follows the registers of a memory operand back through one function, to the variables that they derive from."""

from collections import Counter
from collections.abc import Callable
from functools import cache

from bpftrace_perf.binary.data_types.control_flow import DISPATCH, ControlFlowGraph
from bpftrace_perf.binary.data_types.layout import TypeLayout, derives_from
from bpftrace_perf.binary.data_types.operations import (
    MEMORY,
    POINTER_BYTES,
    Architecture,
    Code,
    Expression,
    Operation,
)
from bpftrace_perf.binary.data_types.values import (
    BOOLEAN,
    DIFFERENCE,
    ENTRY_FRAME,
    NON_FRAME_TARGETS,
    STATIC,
    THREAD_LOCAL,
    UNKNOWN_VALUE,
    Access,
    Value,
    add_values,
    is_unknown,
    locate_access,
    make_spill_access,
    merge_values,
    refine_value,
    scale_value,
)
from bpftrace_perf.binary.data_types.variables import FunctionVariables

_MAX_NODE_UPDATES = 20  # after that, the value is unknown
_MAX_EXPRESSION_DEPTH = 24
_MIN_VECTOR_BYTES = 16

Location = str | tuple[int, int]  # a register, or the frame and offset of a stack slot
Node = tuple[Location, int]  # a location at the start of a block


class _PendingNodeError(Exception):
    """The value depends on a node that no path has reached yet."""


def _rank_value(value: Value) -> tuple[bool, int]:
    """Of the variables in one location, the one with the largest target describes the most members."""
    assert isinstance(value.target, TypeLayout)
    return value.target.kind == "record" and value.target.size is not None, value.target.size or 0


def _get_stack_slot(address: Value) -> tuple[int, int] | None:
    frame = address.target
    is_slot = frame not in NON_FRAME_TARGETS and not address.stride
    return (frame, address.offset) if isinstance(frame, int) and is_slot else None


class TypeFlow:
    """A demand-driven data-flow analysis: it reads only the instructions and variables that a result depends on.

    Within a block, values are computed by recursion. Those at the starts of blocks are iterated to a fixed point.
    """

    def __init__(self, architecture: Architecture, code: Code, variables: FunctionVariables) -> None:
        self._code, self._variables = code, variables
        self._graph = ControlFlowGraph(architecture, code, variables.ranges[0][0])
        self._nodes: dict[Node, Value | None] = {}
        self._dependents: dict[Node, dict[Node, None]] = {}
        self._pending: dict[Node, None] = {}
        self._update_counts = Counter[Node]()
        self._current_node: Node | None = None
        self._values: dict[tuple[Location, int], Value] = {}  # valid until a node changes
        self._depth = 0
        self._get_declared = cache(self._index_declared_values)

    def find_access(self, address: int) -> Access | None:
        """Return what the instruction at `address` accesses."""
        index = self._graph.indices.get(address)
        if index is None or (operand := self._code.get_step(index).access) is None:
            return None
        expression, size = operand
        target = self._solve_value(lambda: self._evaluate(expression, index))
        if is_unknown(target) and (argument := self._find_argument(expression.base, index)):
            rest = self._solve_value(lambda: self._evaluate(expression._replace(base=None), index))
            target = add_values(argument, rest)
        access = self._locate(self._resolve_variable(target, index))
        access = access or self._find_declared_access(expression, index)
        if access is None and size == POINTER_BYTES and (slot := _get_stack_slot(target)):
            if self._find_stack_variable(target, index):
                return None
            return make_spill_access(self._solve_value(lambda: self._get_value(slot, index, True)))
        if access and access.layout.size == 1 and 1 < size < _MIN_VECTOR_BYTES and not access.layout.members:
            return None  # a byte pointer that was cast to another type
        return access

    def _find_argument(self, register: str | None, index: int) -> Value | None:
        """An argument that is never overwritten has the type that a variable gives it on any path."""
        if register is None:
            return None
        blocks = self._graph.list_blocks_with_argument(register, index)
        values = {value for block in blocks for value in self._get_declared(register, block).values()}
        return values.pop() if len(values) == 1 else None

    def _find_declared_access(self, expression: Expression, index: int) -> Access | None:
        """Several variables may derive from one register, as an object and the header before it do."""
        if not expression.base or expression != Expression(expression.base, expression.displacement):
            return None
        address = self._code.addresses[index]
        variables = self._variables.find_in_register(expression.base, address, address + 1)
        values = [value for _, _, value in variables if _rank_value(value)[0]]
        accesses = (
            locate_access(add_values(value, Value(None, expression.displacement)))
            for value in sorted(values, key=_rank_value, reverse=True)
        )
        return next(filter(None, accesses), None)

    def _solve_value(self, compute_value: Callable[[], Value]) -> Value:
        while True:
            self._current_node, self._values, self._depth = None, {}, 0
            try:
                value = compute_value()
            except _PendingNodeError:
                value = UNKNOWN_VALUE
            if not self._pending:
                return value
            self._solve_nodes()

    def _solve_nodes(self) -> None:
        while self._pending:
            node, _ = self._pending.popitem()
            old = value = self._nodes[node]
            if old is not None and is_unknown(old):
                continue
            self._current_node, self._values = node, {}
            location, block = node
            sources = self._graph.predecessors[block]
            if block == self._graph.entry or not sources or self._update_counts[node] > _MAX_NODE_UPDATES:
                value, sources = UNKNOWN_VALUE, []
            for source in sources:
                self._depth = 0
                try:
                    other = (
                        self._read_node((location, source))
                        if source == DISPATCH
                        else self._get_value(location, source, True)
                    )
                    value = (
                        other if value is None else self._merge(value, other, max(block, 0) or max(source, 0))
                    )
                except _PendingNodeError:
                    continue
                if is_unknown(value):
                    break
            if value != old:
                self._nodes[node] = value
                self._update_counts[node] += 1
                self._pending |= self._dependents.get(node, {})

    def _read_node(self, node: Node) -> Value:
        if node not in self._nodes:
            self._nodes[node] = self._pending[node] = None
        if self._current_node:
            self._dependents.setdefault(node, {})[self._current_node] = None
        if (value := self._nodes[node]) is None:
            raise _PendingNodeError
        return value

    def _merge(self, old: Value, new: Value, index: int) -> Value:
        return (
            old
            if old == new
            else merge_values(self._resolve_variable(old, index), self._resolve_variable(new, index))
        )

    def _index_declared_values(self, register: str, block: int) -> dict[int, Value]:
        """Return the value of the variable in `register` before each instruction of `block` that has one."""
        indices, addresses = range(block, self._graph.get_block_end(block)), self._code.addresses
        variables = self._variables.find_in_register(register, addresses[block], addresses[indices[-1]] + 1)
        return {
            index: value
            for start, end, value in sorted(variables, key=lambda variable: _rank_value(variable.value))
            for index in indices
            if start <= addresses[index] < end
        }

    def _get_value(self, location: Location, index: int, is_after: bool = False) -> Value:
        """Return the value of `location` before the instruction `index`, or after it."""
        if isinstance(location, str) and location in self._graph.frame_registers:
            return self._graph.get_frame_value(location, index)
        if is_after and (value := self._find_written_value(location, index)) is not None:
            return value
        if (location, index) not in self._values:
            if self._depth >= _MAX_EXPRESSION_DEPTH:
                return UNKNOWN_VALUE
            self._depth += 1
            self._values[location, index] = self._trace_value(location, index)
            self._depth -= 1
        return self._values[location, index]

    def _trace_value(self, location: Location, index: int) -> Value:
        block, get_step = self._graph.get_block(index), self._code.get_step
        name = location if isinstance(location, str) else MEMORY
        start, value = index, None
        while start > block and (
            name not in get_step(start - 1).written_registers
            or (name == MEMORY and (value := self._find_written_value(location, start - 1)) is None)
        ):
            start -= 1
        by_index = self._get_declared(location, block) if isinstance(location, str) else {}
        declared = list(dict.fromkeys(by_index[n] for n in range(start, index + 1) if n in by_index))
        depth = self._depth
        try:
            if start > block:
                value = value or self._find_written_value(location, start - 1)
            elif not any(_rank_value(variable)[0] and not variable.offset for variable in declared):
                value = self._read_node((location, block))
        except _PendingNodeError:
            if not declared:
                raise
            self._depth = depth
        value = value or UNKNOWN_VALUE
        for variable in declared:
            value = self._apply_variable(value, variable, index)
        return value

    def _apply_variable(self, derived: Value, declared: Value, index: int) -> Value:
        located = self._resolve_variable(derived, index)
        if (
            is_unknown(located)
            and derived.target not in (None, *NON_FRAME_TARGETS)
            and not _rank_value(declared)[0]
        ):
            return derived  # the address of a stack slot
        located = self._downcast_pointer(located, located.offset - declared.offset) or located
        return refine_value(located, declared)

    def _find_written_value(self, location: Location, index: int) -> Value | None:
        """Return what the instruction `index` writes to `location`, if anything."""
        step = self._code.get_step(index)
        if (location if isinstance(location, str) else MEMORY) not in step.written_registers:
            return None
        return self._find_operation_result(location, index, len(step.operations))

    def _find_operation_result(self, location: Location, index: int, count: int) -> Value | None:
        """Return what the first `count` operations of the instruction `index` write to `location`."""
        operations = self._code.get_step(index).operations
        for position in reversed(range(count)):
            kind, register, expression, size = operations[position]
            if kind != "store":
                if register == location:
                    return self._compute_result(operations[position], index, position)
            elif not isinstance(location, str) and expression.base in self._graph.frame_registers:
                if expression.index_register:
                    continue
                frame, offset, *_ = self._evaluate(expression, index, position)
                if frame == location[0] and offset - POINTER_BYTES < location[1] < offset + (size or 1):
                    is_exact = register is not None and offset == location[1]
                    value = (
                        self._get_operand(register, index, position)
                        if register and is_exact
                        else UNKNOWN_VALUE
                    )
                    # A callee may overwrite a constant through a pointer, but not change its type.
                    return value if value.target is not None or value.stride > 1 else UNKNOWN_VALUE
        return None

    def _get_operand(self, register: str, index: int, position: int) -> Value:
        """Return `register` before operation `position` of the instruction `index`."""
        written = self._find_operation_result(register, index, position) if position else None
        return written or self._get_value(register, index)

    def _evaluate(self, expression: Expression, index: int, position: int = 0) -> Value:
        base, displacement, index_register, scale, is_static, is_thread_local = expression
        value = Value(STATIC if is_static else None, displacement)
        if is_thread_local:
            value = add_values(self._variables.thread_pointer, value)
        if base and base == index_register:
            base, scale = None, scale + 1
        if base:
            value = add_values(self._get_operand(base, index, position), value)
        if index_register and not (scale > 1 and is_unknown(value)):
            value = add_values(value, scale_value(self._get_operand(index_register, index, position), scale))
        return value

    def _compute_result(self, operation: Operation, index: int, position: int) -> Value:
        kind, register, expression, size = operation
        assert register is not None
        if kind == "clobber":
            return UNKNOWN_VALUE
        if kind == "result":
            return_address = self._code.addresses[min(index + 1, len(self._code.addresses) - 1)]
            return (
                self._find_tls_call_result(index)
                or self._variables.find_call_result(return_address)
                or UNKNOWN_VALUE
            )
        if kind == "boolean" and not expression.base:
            return BOOLEAN
        if kind == "align":  # an aligned pointer may be the header of the page that it was in
            return Value(None, 0, size)
        value = self._evaluate(expression, index, position)
        if kind in ("load", "select_load"):
            value = self._load_value(value, index)
        match kind:
            case "boolean":
                return value if value == BOOLEAN else UNKNOWN_VALUE
            case "truncate":
                return value if value.target is None else UNKNOWN_VALUE
            case "subtract" if value.target is not None:
                return Value(DIFFERENCE)
            case "subtract":
                return add_values(self._get_operand(register, index, position), scale_value(value, -1))
            case "select" | "select_load":
                return self._merge(self._get_operand(register, index, position), value, index)
        return value

    def _find_tls_call_result(self, index: int) -> Value | None:
        """A TLS descriptor is the call's operand. A tls_index is computed directly before the call."""
        operand = self._code.get_step(index).access
        if operand and self._variables.thread_pointer.offset and operand[0] == Expression(operand[0].base):
            slot = self._evaluate(operand[0], index)
            is_static = slot.target == STATIC and not slot.stride
            return self._variables.find_tls_call_result(slot.offset) if is_static else None
        for kind, _, expression, _ in self._code.get_step(index - 1).operations if index else ():
            if kind == "compute" and expression.is_static and not expression.base:
                return self._variables.find_tls_call_result(expression.displacement)
        return None

    def _load_value(self, address: Value, index: int) -> Value:
        if address == self._variables.thread_pointer:  # it points to itself
            return address
        is_static = address.target == STATIC and not address.stride
        if is_static and (value := self._variables.find_got_value(address.offset)):
            return value
        access = self._locate(self._resolve_variable(address, index))
        if access and (target := access.find_pointer_target()):
            field = None if target.kind == "record" else access.format_field()
            return Value(target, origin=f"{field}[]" if field else "")
        slot = _get_stack_slot(address)
        return self._get_value(slot, index) if slot else UNKNOWN_VALUE

    def _resolve_variable(self, value: Value, index: int) -> Value:
        """Convert a static or stack address to a pointer into the variable that is there."""
        if not isinstance(value.target, int):
            return value
        typed_address = None
        if value.target == STATIC:
            typed_address = self._variables.find_global(value.offset)
        elif value.target == THREAD_LOCAL:
            typed_address = self._variables.find_thread_local(value.offset)
        elif value.target != DIFFERENCE:
            typed_address = self._find_stack_variable(value, index)
        if typed_address is None:
            return UNKNOWN_VALUE
        layout = typed_address.target
        assert isinstance(layout, TypeLayout)
        if value.stride:
            # The address for a[i - 1] lies before a, in the last element of another variable or in a scalar.
            element_size = layout.element.size if layout.kind == "array" and layout.element else None
            if (
                element_size
                and layout.size
                and typed_address.offset >= max(layout.size - element_size, element_size)
            ):
                return UNKNOWN_VALUE
            if layout.kind != "array" and (layout.kind != "record" or value.stride % (layout.size or 1) == 0):
                return UNKNOWN_VALUE
        return typed_address._replace(stride=value.stride, is_induction=value.is_induction)

    def _find_stack_variable(self, value: Value, index: int) -> Value | None:
        candidates = []
        for base, start, size, part in self._variables.find_on_stack(self._code.addresses[index]):
            frame = Value(ENTRY_FRAME) if base is None else self._graph.get_frame_value(base, index)
            if frame.target == value.target and 0 <= (offset := value.offset - frame.offset - start) < size:
                candidates.append(part._replace(offset=part.offset + offset))
        return max(candidates, key=_rank_value, default=None)

    def _locate(self, value: Value) -> Access | None:
        if access := locate_access(value):
            return access
        downcast = self._downcast_pointer(value, value.offset)
        return downcast and locate_access(downcast)

    def _downcast_pointer(self, value: Value, offset: int) -> Value | None:
        """Return `value` as a pointer to the function's only class that derives from its target and has `offset`."""
        base = value.target
        if not isinstance(base, TypeLayout) or base.kind != "record" or offset < (base.size or 0):
            return None
        targets = self._variables.get_class_targets()
        derived = [target for target in targets if offset < (target.size or 0) and derives_from(target, base)]
        most_derived = max(derived, key=lambda target: target.size or 0, default=None)
        if most_derived and all(
            target.is_same(most_derived) or derives_from(most_derived, target) for target in derived
        ):
            return value._replace(target=most_derived, is_member=False)
        return None
