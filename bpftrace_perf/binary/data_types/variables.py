"""What the data-flow analysis needs to know of a function's variables."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from bpftrace_perf.binary.data_types.layout import TypeLayout
from bpftrace_perf.binary.data_types.values import Value


class RegisterVariable(NamedTuple):
    """A register holds `value` before each instruction in [start, end)."""

    start: int
    end: int
    value: Value


class StackVariable(NamedTuple):
    """`size` bytes at `base` + `offset` hold the part of a variable that starts at `value`."""

    base: str | None  # a register, or None for the CFA
    offset: int
    size: int
    value: Value


class FunctionVariables(Protocol):
    ranges: Sequence[tuple[int, int]]  # the first starts at the entry point
    thread_pointer: Value

    def find_in_register(self, register: str, start: int, end: int) -> list[RegisterVariable]:
        """Return the pointers that `register` holds somewhere in [start, end), those of inner scopes last."""

    def find_on_stack(self, address: int) -> list[StackVariable]: ...

    def find_call_result(self, return_address: int) -> Value | None: ...

    def find_global(self, address: int) -> Value | None: ...

    def find_thread_local(self, offset: int) -> Value | None: ...

    def find_got_value(self, address: int) -> Value | None:
        """Return the value of the GOT slot at `address`, if it locates a variable."""

    def find_tls_call_result(self, address: int) -> Value | None:
        """Return what the dynamic linker returns for the tls_index or TLS descriptor at `address`."""

    def get_class_targets(self) -> list[TypeLayout]:
        """Return the C++ classes that any variable of the function points to."""
