"""Evaluates memory operands with sampled registers.

A large program has tens of thousands of sampled instructions, with a few samples each. Their address expressions have
only a few dozen templates, so numpy runs once for each template, with the registers and constants as columns.
"""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from bpftrace_perf.abi import data_src
from bpftrace_perf.abi.computed_addresses import IS_STORED_LATER, REGISTER_FIELDS
from bpftrace_perf.abi.sample_fields import ALL_BITS, KERNEL_START
from bpftrace_perf.binary.x86 import GENERAL_REGISTERS, DecodedFunction
from bpftrace_perf.binary.x86_accesses import Access, attribute_sample, get_jump_registers
from bpftrace_perf.binary.x86_values import LOAD_BIAS, Expression, Operation, evaluate_expression
from bpftrace_perf.util.arrays import BoolMask, Indices, UInt64Array
from bpftrace_perf.util.table import Table, expand_ranges, iter_rows_by_value

_MIN_POINTER = 1 << 32  # a smaller register value could be an offset
# The rows of the register matrix: the general registers, the ip, and zeros.
_REGISTER_INDICES = {name: index for index, name in enumerate(GENERAL_REGISTERS)}
_IP_INDEX, _ZERO_INDEX = len(GENERAL_REGISTERS), len(GENERAL_REGISTERS) + 1
_MAX_CACHED_EXPRESSIONS = 1 << 12
_encode_access = cache(data_src.encode_access)


class CompiledAccess(NamedTuple):
    """An Access, relative to the sampled ip. A term is a row of the register matrix plus a constant."""

    template: Expression  # its leaves are the indices of `terms`, as strings
    terms: tuple[tuple[int, int], ...]
    data_src: int
    is_thread_local: bool
    is_exact: bool  # else the expression gives only an address in the same object
    min_address: int
    has_ip: bool
    ip_offset: int  # of the accessing instruction


class Site(NamedTuple):
    """What is known about the samples with one ip and one value of the condition flags."""

    is_determined: bool = False
    accesses: tuple[CompiledAccess, ...] = ()
    jump_register_mask: int = 0  # bits are rows of the register matrix


def analyze_site(function: DecodedFunction, address: int, flags: int) -> Site:
    if not (attribution := attribute_sample(function, address, flags)):
        return Site(is_determined=True)
    mask = sum(1 << _REGISTER_INDICES[name] for name in get_jump_registers(function))
    if attribution == "undetermined":
        return Site(jump_register_mask=mask)
    return Site(True, compile_accesses(attribution, address), mask)


def compile_accesses(accesses: Sequence[Access], sampled_address: int) -> tuple[CompiledAccess, ...]:
    """`sampled_address` is the ELF address of the ip."""
    compiled = []
    for access in accesses:
        expression = access.object_address if access.address is None else access.address
        template, leaves = _split_expression(expression or 0)
        terms = tuple(
            (_IP_INDEX, -sampled_address & ALL_BITS)
            if leaf == LOAD_BIAS
            else (_REGISTER_INDICES[leaf], 0)
            if isinstance(leaf, str)
            else (_ZERO_INDEX, leaf & ALL_BITS)
            for leaf in leaves
        )
        compiled.append(
            CompiledAccess(
                template,
                terms,
                _encode_access(access.is_write, access.is_locked)
                | access.is_stored_later << IS_STORED_LATER.shift,
                access.is_thread_local,
                access.address is not None,
                _MIN_POINTER * access.may_be_offset,
                access.instruction_address is not None,
                (access.instruction_address or 0) - sampled_address & ALL_BITS,
            )
        )
    return tuple(compiled)


@lru_cache(_MAX_CACHED_EXPRESSIONS)
def _split_expression(expression: Expression) -> tuple[Expression, tuple[str | int, ...]]:
    """Return the template of `expression`, and its registers and constants."""
    leaves: list[str | int] = []

    def replace_leaves(node: Expression) -> Expression:
        if isinstance(node, Operation):
            return Operation(node.name, replace_leaves(node.left), replace_leaves(node.right))
        leaves.append(node)
        return str(len(leaves) - 1)

    return replace_leaves(expression), tuple(leaves)


class ComputedAccesses:
    """The output columns for the samples in `fields`, each at the site `sites[site_indices[row]]`. 0 is unknown."""

    def __init__(
        self, fields: Mapping[str, UInt64Array], sites: Sequence[Site], site_indices: Indices
    ) -> None:
        ips = fields["ip"]
        self._site_indices = site_indices
        self._registers = np.stack(
            [*(fields[REGISTER_FIELDS[name]] for name in GENERAL_REGISTERS), ips, np.zeros_like(ips)]
        )
        jump_masks = np.array([site.jump_register_mask for site in sites], np.intp)[site_indices]
        has_jumped = np.zeros(len(ips), bool)  # through a register, which then equals the ip
        for index in range(len(GENERAL_REGISTERS)):
            has_jumped |= (self._registers[index] == ips) & (jump_masks >> index & 1 > 0)
        is_determined: BoolMask = np.array([site.is_determined for site in sites], bool)[site_indices]
        self.is_determined: BoolMask = is_determined | has_jumped

        accesses, starts, counts = self._index_accesses([site.accesses for site in sites])
        rows = np.flatnonzero((counts > 0) & ~has_jumped)
        # A string copy accesses both of its operands, which share its samples equally.
        values = self._evaluate_accesses(accesses, starts[rows] + rows % counts[rows], rows)
        self.columns = {name: np.zeros_like(ips) for name in values}
        for name, column in values.items():
            self.columns[name][rows] = column

    def evaluate_implied_accesses(self, accesses_by_site: Sequence[Sequence[CompiledAccess]]) -> Table:
        """Return the columns and `row` of each access of a sample's site that the sample did not wait for."""
        accesses, starts, counts = self._index_accesses(accesses_by_site)
        rows = np.repeat(np.arange(len(counts)), counts)
        columns = self._evaluate_accesses(accesses, expand_ranges(starts, counts), rows)
        columns |= {"ip": columns["access_ip"], "row": rows.astype(np.uint64)}
        is_other = (columns["addr"] != 0) & (columns["addr"] != self.columns["addr"][rows])
        return Table(columns, {}).take(is_other)

    def _index_accesses(
        self, accesses_by_site: Sequence[Sequence[CompiledAccess]]
    ) -> tuple[list[CompiledAccess], Indices, Indices]:
        """Return all accesses, and for each sample the index of its site's first and their count."""
        counts = np.fromiter(map(len, accesses_by_site), np.intp)
        starts = np.cumsum(counts) - counts
        accesses = [access for site_accesses in accesses_by_site for access in site_accesses]
        return accesses, starts[self._site_indices], counts[self._site_indices]

    def _evaluate_accesses(
        self, accesses: list[CompiledAccess], access_indices: Indices, rows: Indices
    ) -> dict[str, UInt64Array]:
        """Evaluate `accesses[access_indices[n]]` with the registers of the sample `rows[n]`."""
        attributes = np.array([access[2:] for access in accesses], np.uint64).reshape(-1, 6)
        source, is_thread_local, is_exact, min_address, has_ip, ip_offset = attributes.T[:, access_indices]
        addresses = self._evaluate_addresses(accesses, access_indices, rows)
        addresses *= (addresses < KERNEL_START) & (addresses >= min_address)
        return {
            "access_ip": (self._registers[_IP_INDEX, rows] + ip_offset) * has_ip,
            "addr": addresses * is_exact,
            "object_addr": addresses,
            "data_src": source,
            "is_thread_local": is_thread_local,
        }

    def _evaluate_addresses(
        self, accesses: list[CompiledAccess], access_indices: Indices, rows: Indices
    ) -> UInt64Array:
        template_ids: dict[Expression, int] = {}
        ids = [template_ids.setdefault(access.template, len(template_ids)) for access in accesses]
        term_counts = np.array([len(access.terms) for access in accesses], np.intp)
        first_terms = (np.cumsum(term_counts) - term_counts)[access_indices]
        terms = np.array([term for access in accesses for term in access.terms], np.uint64).reshape(-1, 2)
        register_indices, constants = terms[:, 0].astype(np.intp), terms[:, 1]

        def evaluate_template(template: Expression, selected: Indices) -> UInt64Array:
            def get_term(term_index: str) -> UInt64Array:
                indices = first_terms[selected] + int(term_index)
                values: UInt64Array = self._registers[register_indices[indices], rows[selected]]
                return values + constants.take(indices)

            return evaluate_expression(template, get_term)

        addresses, templates = np.zeros(len(rows), np.uint64), list(template_ids)
        for template_id, selected in iter_rows_by_value(np.array(ids, np.intp)[access_indices]):
            addresses[selected] = evaluate_template(templates[template_id], selected)
        return addresses
