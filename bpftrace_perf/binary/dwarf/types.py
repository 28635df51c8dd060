"""Reads the types of variables and of memory accesses. Runs only in the worker process (worker.py)."""

import gc
from contextlib import suppress
from functools import lru_cache
from typing import Any, cast

from bpftrace_perf.binary.data_types.flow import TypeFlow
from bpftrace_perf.binary.data_types.layout import iterate_subobjects, serialize_layout
from bpftrace_perf.binary.data_types.operations import Architecture
from bpftrace_perf.binary.data_types.values import Access
from bpftrace_perf.binary.dwarf.code_index import CodeIndex
from bpftrace_perf.binary.dwarf.die_tree import CORRUPT_DWARF_ERRORS, get_die
from bpftrace_perf.binary.dwarf.elf_image import ElfImage
from bpftrace_perf.binary.dwarf.global_variables import GlobalVariables
from bpftrace_perf.binary.dwarf.local_variables import LocalVariables
from bpftrace_perf.binary.dwarf.program import Program
from bpftrace_perf.binary.dwarf.sections import Sections
from bpftrace_perf.binary.dwarf.units import Unit

_ARCHITECTURES: dict[tuple[str, int], Architecture] = {}  # by e_machine and address size
with suppress(ImportError):  # iced-x86 is installed only on x86-64
    from bpftrace_perf.binary.data_types import x86_operations

    _ARCHITECTURES["EM_X86_64", 8] = cast(Architecture, x86_operations)

_GC_THRESHOLD = 200_000  # allocations; nearly all of them stay cached
_MAX_CACHED_FUNCTIONS = 512
_MAX_FUNCTION_BYTES = 1 << 20


class DwarfReader:
    def __init__(self, fd: int, supplement_fd: int | None = None) -> None:
        gc.set_threshold(_GC_THRESHOLD)
        self._index = CodeIndex(fd, supplement_fd)
        self._index.file.get("info")  # an error here affects the whole file
        self._globals = GlobalVariables(self._index)
        self._get_flow = lru_cache(_MAX_CACHED_FUNCTIONS)(self._analyze_function)
        self._program: Program | None = None
        self._split_file: Sections | None = None

    def attach_file(self, fd: int) -> None:
        """`fd` is the executable, or a .dwo or .dwp file."""
        if (image := ElfImage(fd)).segments:
            self._program = self._program or Program(image)
        else:
            self._split_file = Sections(fd)

    def get_variable(self, address: int) -> tuple[str, dict[str, Any]] | None:
        """Return the name and layout of the variable that starts at `address`."""
        variable = self._globals.find_variable_at(address)
        with suppress(*CORRUPT_DWARF_ERRORS):
            if variable:
                return variable.name, serialize_layout(variable.layout)
        return None

    def get_access(self, request: tuple[int, str]) -> tuple[dict[str, Any] | None, str]:
        """Return what the instruction at an address accesses, and the path of the .dwo file if it is needed.

        If `request` has a type name after the address, an access to that type comes with its layout, and is
        attributed to it also where it is a member of another type.
        """
        address, type_name = request
        with suppress(*CORRUPT_DWARF_ERRORS):
            if (root := self._index.find_unit(address)) is None:
                return None, ""
            unit, dwo_path = self._index.find_split_unit(root, self._split_file)
            if dwo_path:
                return None, dwo_path
            offset = self._index.find_function(unit, address)
            flow = None if offset is None else self._get_flow(unit, offset)
            if flow and (access := flow.find_access(address)):
                return _describe_access(access, type_name), ""
        return None, ""

    def _analyze_function(self, unit: Unit, offset: int) -> TypeFlow | None:
        if (program := self._program) is None:
            return None
        if (architecture := _ARCHITECTURES.get((program.image.machine, program.image.address_bytes))) is None:
            return None
        with suppress(*CORRUPT_DWARF_ERRORS):
            variables = LocalVariables(get_die(unit, offset), architecture.REGISTERS, self._globals, program)
            if sum(end - start for start, end in variables.ranges) > _MAX_FUNCTION_BYTES:
                return None
            code = architecture.translate_function(
                variables.ranges, program.read_memory, program.image.is_fixed_address
            )
            return TypeFlow(architecture, code, variables) if code.addresses else None
        return None


def _describe_access(access: Access, type_name: str) -> dict[str, Any] | None:
    if type_name and not access.layout.has_name(type_name):
        is_exact = access.offset is not None and access.other_offset is None
        nested = (
            () if access.offset is None or not is_exact else iterate_subobjects(access.layout, access.offset)
        )
        nested_access = next((Access(*view, "") for view in nested if view[0].has_name(type_name)), None)
        access = nested_access or access
    return {
        "type": access.layout.name,
        "field": access.format_field(),
        "offset": access.offset,
        "path": access.format_path().removeprefix("."),
        "layout": serialize_layout(access.layout, with_names=True)
        if type_name and access.layout.has_name(type_name)
        else None,
    }
