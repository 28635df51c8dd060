"""Corrects the first caller of a callchain on the architectures that call through a link register.

The link register is the return address until the function makes a call, and is stale afterwards. The kernel
cannot tell which. On POWER it always stores the register in the callchain, and on arm64 never.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bpftrace_perf.abi.callchain import LINK_REGISTERS, MIN_CONTEXT_MARKER, UnwindStatus
from bpftrace_perf.abi.sample_fields import KERNEL_START
from bpftrace_perf.symbols.locations import ResolvedAddresses, SampleTimes
from bpftrace_perf.symbols.return_addresses import FrameState, FrameStates
from bpftrace_perf.symbols.symbolizer import Symbolizer
from bpftrace_perf.util.arrays import BoolMask, Indices, UInt64Array
from bpftrace_perf.util.table import RaggedArray

# A pointer authentication code fills the bits above the address. These are arm64's CONFIG_ARM64_VA_BITS.
_USER_ADDRESS_WIDTHS = (48, 47, 42, 39)
_KERNEL_ADDRESS_BIT = np.uint64(1 << 55)  # which signing preserves
_ONE = np.uint64(1)


class _Contexts(NamedTuple):
    """Runs of frames between markers. Each starts with an interrupted instruction's address."""

    starts: Indices  # in the flattened callchains
    lengths: Indices
    chain_indices: Indices
    pids: UInt64Array
    times: SampleTimes

    def take(self, rows: Indices) -> _Contexts:
        columns = self.starts[rows], self.lengths[rows], self.chain_indices[rows], self.pids[rows]
        return _Contexts(*columns, self.times.take(rows))

    def exclude_unwound(self, addresses: UInt64Array) -> _Contexts:
        """Return the contexts that the kernel walked. The user-space unwinder ends its own with a status."""
        next_words = np.append(addresses, np.uint64(0))[self.starts + self.lengths]
        is_status = next_words - np.uint64(min(UnwindStatus)) < len(UnwindStatus)
        return self.take(np.flatnonzero(~is_status | (next_words == np.uint64(UnwindStatus.WITHOUT_COPY))))

    def get_frames(self, addresses: UInt64Array, depth: int) -> UInt64Array:
        """Return each context's frame at `depth`, or 0 if the context is too short."""
        return addresses.take(self.starts + depth, mode="clip") * (self.lengths > depth)


class LinkRegisterResolver:
    def __init__(self, symbolizer: Symbolizer, get_machine: Callable[[], str]) -> None:
        """`get_machine` returns `uname -m` of the sampled machine, which a pipe reveals only when read."""
        self._symbolizer, self._get_machine = symbolizer, get_machine
        self.frame_states = FrameStates(symbolizer.spaces)

    def correct_callchains(
        self, pids: UInt64Array, times: SampleTimes, callchains: RaggedArray
    ) -> RaggedArray:
        machine = self._get_machine()
        if machine.startswith("ppc"):
            return self._remove_stale_frames(
                pids, times, _remove_later_kernel_frames(pids, times, callchains)
            )
        return self._insert_leaf_callers(pids, times, callchains) if machine == "aarch64" else callchains

    def _remove_stale_frames(
        self, pids: UInt64Array, times: SampleTimes, callchains: RaggedArray
    ) -> RaggedArray:
        """A POWER context is the instruction, the link register, the previous frame's save slot, and callers."""
        addresses, chain_indices = callchains.flatten(), callchains.get_row_indices()
        contexts = _find_contexts(addresses, chain_indices, pids, times).exclude_unwound(addresses)
        contexts = contexts.take(np.flatnonzero(contexts.lengths > 1))
        if not len(contexts.starts):
            return callchains
        ips, links, slots = (contexts.get_frames(addresses, depth) for depth in range(3))
        states = self.frame_states.find_states(contexts.pids, contexts.times, ips)
        # If SIAR and the registers are of different privilege levels, its CFI does not describe them.
        states[(ips ^ links) >= np.uint64(KERNEL_START)] = FrameState.UNKNOWN
        leaf, link, slot = (self._resolve(contexts, frames) for frames in (ips, links - _ONE, slots - _ONE))

        is_unknown = states == FrameState.UNKNOWN
        # After a call, the link register points into the function that made it. The kernel zeroes the slot
        # if it repeats the link register or is no text address, and then the link register is the caller.
        is_after_call = (_is_same_function(leaf, link) | (ips == links)) & (
            (slots != 0) | (contexts.lengths < 3)
        )
        is_link_stale = (
            (links == 0) | (states == FrameState.SAVED_WITH_FRAME) | (states == FrameState.OUTERMOST)
        )
        is_link_stale |= is_after_call & (is_unknown | (states == FrameState.SAVED))
        # A function that has a frame and has not saved the link register leaves an older value in the slot.
        is_slot_stale = (slots == 0) | (states == FrameState.IN_LINK_REGISTER_WITH_FRAME)
        is_slot_stale |= is_unknown & ~is_link_stale & ((links == slots) | _is_same_function(link, slot))
        # Go has a return address in place of the back chain, so the kernel reads the slot from code.
        is_slot_stale |= ((ips | links) < np.uint64(KERNEL_START)) & (slots >= np.uint64(KERNEL_START))

        is_retained = np.ones(len(addresses), bool)
        is_retained[contexts.starts[is_link_stale] + 1] = False
        is_retained[contexts.starts[is_slot_stale & (contexts.lengths > 2)] + 2] = False
        lengths = np.bincount(chain_indices[is_retained], minlength=len(callchains.lengths))
        return RaggedArray.from_lengths(addresses[is_retained], lengths)

    def _insert_leaf_callers(
        self, pids: UInt64Array, times: SampleTimes, callchains: RaggedArray
    ) -> RaggedArray:
        """An arm64 walk starts at the caller's frame record if the function has none, and so skips the caller."""
        ends = callchains.starts + callchains.lengths
        has_links = callchains.lengths >= 3
        has_links[has_links] = callchains.words[ends[has_links] - 3] == np.uint64(LINK_REGISTERS)
        if not has_links.any():
            return callchains
        kernel_links, user_links = (callchains.words.take(ends - n, mode="clip") * has_links for n in (2, 1))
        callchains = callchains._replace(lengths=callchains.lengths - 3 * has_links)
        addresses = callchains.flatten()
        contexts = _find_contexts(addresses, callchains.get_row_indices(), pids, times).exclude_unwound(
            addresses
        )
        if not len(contexts.starts):
            return callchains
        ips = contexts.get_frames(addresses, 0)
        links = np.where(
            ips >= np.uint64(KERNEL_START),
            _strip_kernel_signatures(kernel_links[contexts.chain_indices], ips),
            self._strip_user_signatures(contexts, user_links[contexts.chain_indices]),
        )
        states = self.frame_states.find_states(contexts.pids, contexts.times, ips)
        leaf, link = self._resolve(contexts, ips), self._resolve(contexts, links - _ONE)

        is_missing = (states == FrameState.IN_LINK_REGISTER) | (
            states == FrameState.IN_LINK_REGISTER_WITH_FRAME
        )
        # CFI does not say when the frame pointer is set, and the kernel, PLT stubs and JIT code have no CFI.
        # There the link register is the missing caller if it is outside the function and not the next frame.
        has_bounds = (states == FrameState.SAVED) | (states == FrameState.SAVED_WITH_FRAME)
        has_bounds |= (states == FrameState.UNKNOWN) & leaf.has_symbol
        is_missing |= (
            has_bounds & ~_is_same_function(leaf, link) & (links != contexts.get_frames(addresses, 1))
        )
        is_missing &= (links != 0) & np.where(ips >= np.uint64(KERNEL_START), link.has_symbol, link.is_mapped)
        added_counts = np.bincount(contexts.chain_indices[is_missing], minlength=len(callchains.lengths))
        addresses = np.insert(addresses, contexts.starts[is_missing] + 1, links[is_missing])
        return RaggedArray.from_lengths(addresses, callchains.lengths + added_counts)

    def _strip_user_signatures(self, contexts: _Contexts, links: UInt64Array) -> UInt64Array:
        """Return the mapped address in each link register, or 0. A recording does not have the address width."""
        addresses, pending = np.zeros_like(links), np.flatnonzero(links)
        for width in _USER_ADDRESS_WIDTHS:
            if not len(pending):
                break
            candidates = links[pending] & np.uint64((1 << width) - 1)
            locations = self._symbolizer.spaces.locate(
                contexts.pids[pending], contexts.times.last[pending], candidates
            )
            is_mapped = locations.dso_indices >= 0
            addresses[pending[is_mapped]] = candidates[is_mapped]
            pending = pending[~is_mapped]
        return addresses

    def _resolve(self, contexts: _Contexts, addresses: UInt64Array) -> ResolvedAddresses:
        # 0 - 1 would be a kernel address, and the kernel's symbols are slow to load.
        addresses = addresses * (addresses < np.uint64(MIN_CONTEXT_MARKER))
        return self._symbolizer.resolve_addresses(contexts.pids, contexts.times, addresses)


def _find_contexts(
    addresses: UInt64Array, chain_indices: Indices, pids: UInt64Array, times: SampleTimes
) -> _Contexts:
    is_frame = addresses < np.uint64(MIN_CONTEXT_MARKER)
    is_continued = is_frame[:-1] & is_frame[1:] & (chain_indices[:-1] == chain_indices[1:])
    starts = np.flatnonzero(is_frame & ~np.append(False, is_continued))
    last_indices = np.flatnonzero(is_frame & ~np.append(is_continued, False))
    rows = chain_indices[starts]
    return _Contexts(starts, last_indices + 1 - starts, rows, pids[rows], times.take(rows))


def _remove_later_kernel_frames(
    pids: UInt64Array, times: SampleTimes, callchains: RaggedArray
) -> RaggedArray:
    """POWER stores SIAR as the first frame. If the task entered the kernel between that user instruction and the
    interrupt, the kernel frames are not its callers. Remove them, and start the user context at SIAR."""
    addresses, chain_indices = callchains.flatten(), callchains.get_row_indices()
    contexts = _find_contexts(addresses, chain_indices, pids, times)
    ips, links = contexts.get_frames(addresses, 0), contexts.get_frames(addresses, 1)
    is_kernel = links >= np.uint64(KERNEL_START)
    is_first = np.diff(contexts.chain_indices, prepend=-1) > 0
    skidded = np.flatnonzero(is_first & is_kernel & (ips < np.uint64(KERNEL_START)))
    if not len(skidded):
        return callchains
    user_contexts = np.flatnonzero(~is_kernel & (ips < np.uint64(KERNEL_START)))
    # The first user context after each of `skidded`. It belongs to another callchain if this one has none.
    following = np.append(user_contexts, -1)[np.searchsorted(user_contexts, skidded)]
    rows = contexts.chain_indices[skidded]
    has_user_context = (following >= 0) & (contexts.chain_indices[following] == rows)
    rows, skidded, following = rows[has_user_context], skidded[has_user_context], following[has_user_context]
    ends = np.cumsum(callchains.lengths)
    starts = ends - callchains.lengths
    starts[rows] = contexts.starts[following] - 1  # PERF_CONTEXT_USER
    addresses[starts[rows] + 1] = ips[skidded]
    return RaggedArray(addresses, starts, ends - starts)


def _is_same_function(first: ResolvedAddresses, second: ResolvedAddresses) -> BoolMask:
    is_same: BoolMask = (first.symbol == second.symbol) & (first.dso == second.dso)
    return is_same & (first.is_mapped | first.has_symbol)


def _strip_kernel_signatures(links: UInt64Array, ips: UInt64Array) -> UInt64Array:
    """Return 0 for a user address. Kernel text is in the upper half of the kernel's range, so the bits above
    the address are all but the last of the leading ones of `ips`."""
    address_mask = ~ips
    for shift in (1, 2, 4, 8, 16, 32):
        address_mask |= address_mask >> np.uint64(shift)
    addresses: UInt64Array = (links | ~(address_mask << _ONE | _ONE)) * (links & _KERNEL_ADDRESS_BIT != 0)
    return addresses
