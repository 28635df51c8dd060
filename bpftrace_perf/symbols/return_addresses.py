"""Finds from .eh_frame whether the link register holds the return address at an instruction."""

from enum import IntEnum
from functools import cache

import numpy as np

from bpftrace_perf.binary.cfi import iterate_cfi_rows
from bpftrace_perf.binary.eh_frame import FdeTable, parse_fdes, read_eh_frame
from bpftrace_perf.symbols.address_spaces import AddressSpaceHistory
from bpftrace_perf.symbols.dso import Dso
from bpftrace_perf.symbols.locations import SampleTimes, find_distinct_locations
from bpftrace_perf.util.arrays import Column, UInt64Array
from bpftrace_perf.util.table import iter_rows_by_value

# The DWARF register numbers of the stack pointer and the link register, by ELF machine.
_DWARF_REGISTERS = {"EM_AARCH64": (31, 30), "EM_PPC64": (1, 65), "EM_PPC": (1, 65)}
_BYTES_PER_CACHED_FUNCTION = 600


class FrameState(IntEnum):
    """Where the return address is, and whether the function has moved the stack pointer."""

    UNKNOWN = 0  # no CFI covers the instruction
    IN_LINK_REGISTER = 1
    IN_LINK_REGISTER_WITH_FRAME = 2
    SAVED = 3  # on the stack or in another register
    SAVED_WITH_FRAME = 4
    OUTERMOST = 5  # there is no return address
    OTHER_MACHINE = 6  # such as a 32-bit Arm program on arm64


class FrameStates:
    """Evaluates the CFI of each sampled function once."""

    def __init__(self, spaces: AddressSpaceHistory) -> None:
        self.cache_bytes = 0
        self._spaces = spaces
        self._get_fdes = cache(self._read_fdes)
        self._get_rows = cache(self._evaluate_function)

    def find_states(self, pids: UInt64Array, times: SampleTimes, addresses: UInt64Array) -> Column:
        """Return the FrameState at each address."""
        locations = find_distinct_locations(self._spaces, pids, times, addresses)
        states = np.zeros(len(locations.first_rows), np.uint8)
        for dso, indices, elf_addresses in locations.group_by_dso(self._spaces):
            if not dso.is_kernel and (machine := dso.load_elf().machine):
                is_supported = machine in _DWARF_REGISTERS
                states[indices] = (
                    self._find_in_dso(dso, elf_addresses) if is_supported else FrameState.OTHER_MACHINE
                )
        return states[locations.location_indices]

    def is_libc_root(self, dso: Dso, address: int) -> bool:
        """Return whether the ELF `address` is in the first function of a thread or of the dynamic linker.

        On POWER these are the only functions of glibc that make calls and have no CFI.
        """
        if not dso.name.startswith(("libc.so", "ld64.so", "ld-linux")):
            return False
        state = self._find_in_dso(dso, np.array([address], np.uint64))[0]
        return bool(
            state == (FrameState.UNKNOWN if dso.load_elf().machine == "EM_PPC64" else FrameState.OUTERMOST)
        )

    def _find_in_dso(self, dso: Dso, addresses: UInt64Array) -> Column:
        fdes = self._get_fdes(dso)
        states = np.zeros(len(addresses), np.uint8)
        for index, rows in iter_rows_by_value(np.searchsorted(fdes.starts, addresses, "right") - 1):
            if index >= 0 and len(rows := rows[addresses[rows] < fdes.ends[index]]):
                row_addresses, row_states = self._get_rows(dso, index)
                states[rows] = row_states[np.searchsorted(row_addresses, addresses[rows], "right") - 1]
        return states

    def _read_fdes(self, dso: Dso) -> FdeTable:
        fdes = parse_fdes(read_eh_frame(dso.load_elf()), dso.load_elf())
        self.cache_bytes += len(fdes.content) + 5 * fdes.starts.nbytes
        return fdes

    def _evaluate_function(self, dso: Dso, index: int) -> tuple[UInt64Array, Column]:
        """Return ascending addresses, and the FrameState from each on."""
        elf = dso.load_elf()
        stack_pointer, link_register = _DWARF_REGISTERS[elf.machine]
        addresses, states = [], []
        for address, row in iterate_cfi_rows(self._get_fdes(dso), index, link_register, elf.byte_order):
            if row is None:
                state = FrameState.UNKNOWN
            elif row.return_address == ("undefined", 0):
                state = FrameState.OUTERMOST
            else:
                has_frame = bool(row.cfa_expression) or (row.cfa_register, row.cfa_offset) != (
                    stack_pointer,
                    0,
                )
                if row.return_address in (None, ("register", link_register)):
                    state = (
                        FrameState.IN_LINK_REGISTER_WITH_FRAME if has_frame else FrameState.IN_LINK_REGISTER
                    )
                else:
                    state = FrameState.SAVED_WITH_FRAME if has_frame else FrameState.SAVED
            addresses.append(address)
            states.append(state)
        self.cache_bytes += _BYTES_PER_CACHED_FUNCTION + 9 * len(states)
        return np.array(addresses, np.uint64), np.array(states, np.uint8)
