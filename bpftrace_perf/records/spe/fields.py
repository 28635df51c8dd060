"""Converts Arm SPE records to the sample fields that PERF_RECORD_SAMPLE would have."""

from collections.abc import Collection, Sequence

import numpy as np

from bpftrace_perf.abi import branch_entry
from bpftrace_perf.abi.spe_data_source import LOCKED, Core, Event, get_data_source_table
from bpftrace_perf.abi.weights import WEIGHTS
from bpftrace_perf.records.samples import Branches, Samples
from bpftrace_perf.records.spe.packets import Packet, SpeRecords
from bpftrace_perf.util.arrays import BoolMask, UInt64Array

_ADDRESS_MASK = np.uint64((1 << 56) - 1)  # the top byte holds a tag, or the exception level
_KERNEL_PREFIX = ~_ADDRESS_MASK
_KERNEL_MODE, _USER_MODE = 1, 2  # PERF_RECORD_MISC_KERNEL and _USER
_INSTRUCTION_BYTES = 4
_LOAD_OR_STORE_HEADER, _BRANCH_HEADER = 0x49, 0x4A
_LATENCY_PACKETS = (Packet.TOTAL_LATENCY, Packet.ISSUE_LATENCY, Packet.TRANSLATION_LATENCY)
# By bits 63:61 of a code address: non-secure, and at EL1 or EL2.
_CODE_PREFIXES = np.array([0, 0, 0, 0, 0, _KERNEL_PREFIX, _KERNEL_PREFIX, 0], np.uint64)


def _classify_branch(operation: int) -> str:
    """Cores that do not report calls and returns leave bits 4:3 at 0."""
    is_conditional, is_indirect, linkage = operation & 1, operation & 2, operation >> 3 & 3
    if linkage == 1:
        return "cond call" if is_conditional else "indirect call" if is_indirect else "call"
    if linkage == 2:
        return "cond return" if is_conditional else "return"
    return "indirect" if is_indirect else "cond" if is_conditional else "uncond"


_TYPE_FLAGS = {branch_entry.TYPE.names[code]: match.value for match, code in branch_entry.TYPE.rules}
_BRANCH_TYPE_FLAGS = np.array([_TYPE_FLAGS[_classify_branch(payload)] for payload in range(256)], np.uint64)


def extract_samples(records: SpeRecords, cores: Sequence[Core], field_names: Collection[str]) -> Samples:
    """Return the requested fields that packets supply. `cores` has one entry for each segment."""
    ips = _get_code_addresses(records, Packet.PC)
    fields = {"ip": ips}
    if "mode" in field_names:
        fields["mode"] = np.uint64(_USER_MODE) - (ips >> 63) * (_USER_MODE - _KERNEL_MODE)
    if "addr" in field_names:
        addresses = records.get_payloads(Packet.VIRTUAL_ADDRESS) & _ADDRESS_MASK
        fields["addr"] = addresses | (addresses >> 52 == 0xF) * _KERNEL_PREFIX
    if "phys_addr" in field_names:
        fields["phys_addr"] = records.get_payloads(Packet.PHYSICAL_ADDRESS) & _ADDRESS_MASK
    if "weight" in field_names:
        fields["weight"] = np.zeros(records.count, np.uint64)
        for packet, bits in zip(_LATENCY_PACKETS, WEIGHTS.values(), strict=True):
            fields["weight"] |= records.get_payloads(packet) << bits.shift
    if "data_src" in field_names:
        fields["data_src"] = _get_data_sources(records, cores)
    return Samples(
        records.count, fields, branches=_get_branches(records, ips) if "branch_from" in field_names else None
    )


def _get_code_addresses(records: SpeRecords, packet: Packet) -> UInt64Array:
    payloads = records.get_payloads(packet)
    return payloads & _ADDRESS_MASK | _CODE_PREFIXES.take((payloads >> 61).view(np.int64))


def _get_data_sources(records: SpeRecords, cores: Sequence[Core]) -> UInt64Array:
    """The word is 0 for an operation that is neither a load nor a store."""
    operations = records.get_payloads(Packet.OPERATION).astype(np.uint8)
    columns = (
        records.get_payloads(Packet.EVENTS),
        records.get_payloads(Packet.DATA_SOURCE),
        records.has_packet(Packet.DATA_SOURCE),
        operations & 1 != 0,
    )
    tables = [get_data_source_table(core) for core in cores]
    words = tables[0].translate(*columns)
    for table in set(tables) - {tables[0]}:
        rows = np.repeat([other is table for other in tables], records.counts_per_segment)
        words[rows] = table.translate(*columns)[rows]
    # The extended subclass, with the atomic or the exclusive bit.
    is_atomic: BoolMask = (operations & 0xE2 == 0x02) & (operations & 0x0C != 0)
    words[is_atomic] |= LOCKED
    words *= records.get_headers(Packet.OPERATION) == _LOAD_OR_STORE_HEADER
    return words


def _get_branches(records: SpeRecords, ips: UInt64Array) -> Branches:
    """A branch record has one entry, and any other record has none."""
    is_branch = records.get_headers(Packet.OPERATION) == _BRANCH_HEADER
    rows = np.flatnonzero(is_branch)
    sources, events = ips[rows], records.get_payloads(Packet.EVENTS)[rows]
    targets = _get_code_addresses(records, Packet.BRANCH_TARGET)[rows]
    # The target packet of a branch that was not taken is implementation defined.
    targets = np.where(events & Event.NOT_TAKEN.value, sources + _INSTRUCTION_BYTES, targets)
    flags = _BRANCH_TYPE_FLAGS.take(records.get_payloads(Packet.OPERATION)[rows].view(np.int64))
    flags |= records.get_payloads(Packet.TOTAL_LATENCY)[rows] << branch_entry.CYCLES.shift
    flags |= np.where(
        events & Event.MISPREDICTED.value,
        np.uint64(branch_entry.MISPREDICTED.mask),
        branch_entry.PREDICTED.mask,
    )
    return Branches(
        is_branch.astype(np.intp), {"branch_from": sources, "branch_to": targets, "branch_flags": flags}
    )
