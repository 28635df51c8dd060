"""Retired operations in the hardware's encodings, and the script in which workload.c reads them."""

import enum
from collections.abc import Iterable
from dataclasses import astuple, dataclass, fields

Address = int | str  # a number, SYMBOL or SYMBOL+OFFSET


class Kind(enum.IntEnum):
    """enum model_operation"""

    OTHER = 0
    LOAD = 1
    STORE = 2
    ADVANCE = 3  # advances each counter at its event's rate for `increment` cycles


class BranchType(enum.IntEnum):
    """enum model_branch_type. Each workload function has such an instruction at 16 * (value + 1)."""

    CONDITIONAL = 0
    INDIRECT_JUMP = 1
    RELATIVE_JUMP = 2
    INDIRECT_CALL = 3
    RELATIVE_CALL = 4
    RETURN = 5
    FAR = 6


@dataclass(frozen=True)
class Branch:
    source: Address
    target: Address
    type: BranchType
    mispredicted: int = 0
    cycles: int = 0
    wrong_path: int = 0


@dataclass(frozen=True)
class Operation:
    """struct script_line. Intel's model ignores the ibs_* members, and AMD's the PEBS members."""

    repeat: int = 1
    cpu: int = 0  # on Alder Lake, 0 is a P-core and 1 an E-core
    kind: Kind = Kind.OTHER
    ip: Address = 0  # 0 is the address at which the NMI arrives
    nmi_in_kernel: int = 0
    in_new_thread: int = 0
    address: Address = 0
    physical_address: int = 0
    increment: int = 1 << 47  # added to each matching counter, up to its overflow
    pebs_source: int = 0
    cache_latency: int = 0
    instruction_latency: int = 0
    retire_latency: int = 0
    ibs_op_data: int = 0
    ibs_op_data2: int = 0
    ibs_op_data3: int = 0
    ibs_fetch_status: int = 0
    branches: tuple[Branch, ...] = ()  # oldest first


def format_script(operations: Iterable[Operation]) -> str:
    return "".join(f"{' '.join(_format_words(operation))}\n" for operation in operations)


def _format_words(operation: Operation) -> list[str]:
    names = [field.name for field in fields(operation) if field.name != "branches"]
    return [f"{name}={getattr(operation, name)}" for name in names] + [
        f"branch={','.join(map(str, astuple(branch)))}" for branch in operation.branches
    ]
