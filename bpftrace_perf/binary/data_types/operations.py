"""The effects of machine instructions on pointers, in a form that is common to all architectures."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

POINTER_BYTES = 8
MEMORY = "memory"  # among the written registers of an instruction that stores
MemoryReader = Callable[[int, int], bytes]  # (ELF address, size); returns fewer bytes at a segment's end


class Expression(NamedTuple):
    """base + index_register * scale + displacement"""

    base: str | None = None
    displacement: int = 0
    index_register: str | None = None
    scale: int = 1
    is_static: bool = False  # `displacement` is an ELF address
    is_thread_local: bool = False  # the thread pointer is added


class Operation(NamedTuple):
    # compute    register = expression         truncate  the same, but the result is not a pointer
    # load       register = *expression        store     *expression = register, or any value if it is None
    # select     register = itself or expression; select_load is the same for *expression
    # subtract   register -= expression        align     register &= -size
    # clobber    register = any value          result    register = what this call returns
    # boolean    register = 0 or 1; if there is an expression, only if that is 0 or 1
    kind: Literal[
        "compute",
        "truncate",
        "load",
        "store",
        "select",
        "select_load",
        "subtract",
        "align",
        "clobber",
        "result",
        "boolean",
    ]
    register: str | None
    expression: Expression = Expression()
    size: int = POINTER_BYTES


class Step(NamedTuple):
    """The effects of one instruction."""

    operations: Sequence[Operation] = ()
    access: tuple[Expression, int] | None = (
        None  # the address and size of the data access, before `operations`
    )
    written_registers: Collection[str] = ()
    is_padding: bool = False


def make_step(operations: Sequence[Operation], access: tuple[Expression, int] | None = None) -> Step:
    written = {operation.register or "" for operation in operations if operation.kind != "store"}
    has_store = any(operation.kind == "store" for operation in operations)
    return Step(operations, access, written | {MEMORY} if has_store else written)


class Code(NamedTuple):
    """The instructions of all address ranges of one function. The collections hold indices of instructions."""

    addresses: list[int]  # ascending
    get_step: Callable[[int], Step]
    jump_sources: Mapping[int, Sequence[int]]  # of direct jumps, by target address
    stops: Collection[int]  # the instructions that do not fall through
    indirect_jumps: Collection[int]
    indirect_targets: Collection[int]  # the addresses in its jump tables


class Architecture(Protocol):
    """The interface of a module that translates one instruction set."""

    REGISTERS: Sequence[str]  # by DWARF register number
    STACK_POINTER: str
    FRAME_POINTER: str
    ENTRY_CFA_OFFSET: int  # CFA - STACK_POINTER at a function's first instruction

    def translate_function(
        self, ranges: Sequence[tuple[int, int]], read_memory: MemoryReader, is_fixed_address: bool
    ) -> Code: ...
