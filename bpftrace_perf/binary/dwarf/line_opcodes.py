"""Executes the opcodes of a line number program with numpy. Runs only in the worker process."""

from typing import Literal, NamedTuple

import numpy as np

from bpftrace_perf.util.arrays import Column, Indices

_EXTENDED, _COPY, _ADVANCE_PC, _ADVANCE_LINE, _SET_FILE, _SET_COLUMN = range(6)  # DW_LNS_*
_CONST_ADD_PC, _FIXED_ADVANCE_PC = 8, 9
_END_SEQUENCE, SET_ADDRESS = 1, 2  # DW_LNE_*
_MAX_SEQUENTIAL_RANGES = 256
_PADDING_BYTES = 16  # after the program, so that the operands of a truncated opcode can be read


class OpcodeEncoding(NamedTuple):
    """The fields of a program's header that give its opcodes their meaning."""

    instruction_bytes: int
    line_base: int
    line_range: int
    operand_counts: bytes  # of each opcode below the first special one, from opcode 0
    address_bytes: int
    byte_order: Literal["little", "big"]


class LineRows(NamedTuple):
    """The columns of the line number matrix. They are memoryviews, whose elements are faster to read than an array's."""

    addresses: memoryview
    file_indices: memoryview
    lines: memoryview
    sequence_ends: list[int]  # the index of each row that ends a sequence


def execute_opcodes(program: memoryview, encoding: OpcodeEncoding) -> LineRows:
    # The leading byte stands for an opcode that gives the registers their initial values.
    content = np.frombuffer(b"".join((b"\xff", program, bytes(_PADDING_BYTES))), np.uint8)
    offsets = _find_opcodes(content, len(program) + 1, encoding)
    if len(encoding.operand_counts) > _SET_COLUMN:  # nearly half of GCC's opcodes
        offsets = offsets.compress(content.take(offsets) != _SET_COLUMN)
    opcodes = content.take(offsets)
    address_increments, line_increments = _tabulate_increments(encoding)
    address_deltas, line_deltas = address_increments.take(opcodes), line_increments.take(opcodes)

    def select_opcode(opcode: int) -> tuple[Indices, Indices]:
        """Return the indices at which `opcode` occurs, and the offsets of its operands."""
        indices = np.flatnonzero(opcodes == (opcode if opcode < len(encoding.operand_counts) else -1))
        return indices, offsets.take(indices) + 1

    indices, operands = select_opcode(_ADVANCE_PC)
    address_deltas[indices] = _read_leb128(content, operands)[0] * encoding.instruction_bytes
    indices, operands = select_opcode(_FIXED_ADVANCE_PC)
    address_deltas[indices] = _read_integers(content, operands, 2, encoding)
    indices, operands = select_opcode(_ADVANCE_LINE)
    line_deltas[indices] = _read_leb128(content, operands, is_signed=True)[0]
    file_setters, operands = select_opcode(_SET_FILE)
    file_values = _read_leb128(content, operands)[0]
    indices, operands = select_opcode(_EXTENDED)
    operands = _read_leb128(content, operands)[1]
    is_end, is_address = content.take(operands) == _END_SEQUENCE, content.take(operands) == SET_ADDRESS
    address_values = _read_integers(content, operands[is_address] + 1, encoding.address_bytes, encoding)

    ends = indices[is_end]
    is_row = (opcodes >= len(encoding.operand_counts)) | (opcodes == _COPY)
    is_row[0], is_row[ends] = False, True
    rows = np.flatnonzero(is_row)
    sequence_ends = rows.searchsorted(ends)
    resets = np.append(0, ends)
    rows[sequence_ends] -= 1  # such a row has the values from before the registers are reset
    addresses = _evaluate_register(address_deltas, rows, resets, 0, indices[is_address], address_values)
    lines = _evaluate_register(line_deltas, rows, resets, 1, ends[:0], ends[:0])
    file_indices = _evaluate_register(None, rows, resets, 1, file_setters, file_values)
    return LineRows(
        addresses.view(np.uint64).data,
        file_indices.astype(np.int32).data,
        lines.astype(np.int32).data,
        sequence_ends.tolist(),
    )


def _tabulate_increments(encoding: OpcodeEncoding) -> tuple[Column, Column]:
    """Return what each opcode without operands adds to the address, and to the line."""
    opcode_base = len(encoding.operand_counts)
    if not encoding.line_range:
        raise ValueError("line_range is 0")
    advances, line_increments = np.divmod(np.arange(256) - opcode_base, encoding.line_range)
    line_increments += encoding.line_base
    advances[:opcode_base] = line_increments[:opcode_base] = 0
    if opcode_base > _CONST_ADD_PC:
        advances[_CONST_ADD_PC] = advances[255]
    return advances * encoding.instruction_bytes, line_increments


def _evaluate_register(
    deltas: Column | None, rows: Indices, resets: Indices, initial: int, setters: Indices, values: Column
) -> Column:
    """Return a register's value after each opcode in `rows`. The opcodes at `resets` set it to `initial`, those at
    `setters` to `values`, and any other adds its element of `deltas`.
    """
    indices = np.concatenate((resets, setters))
    order = indices.argsort()
    indices, bases = indices[order], np.concatenate((np.full(len(resets), initial), values))[order]
    row_counts = np.diff(rows.searchsorted(indices), append=len(rows))
    sums = None if deltas is None else deltas.cumsum()
    register: Column = (bases if sums is None else bases - sums.take(indices)).repeat(row_counts)
    if sums is not None:
        register += sums.take(rows)
    return register


def _find_opcodes(content: Column, end: int, encoding: OpcodeEncoding) -> Indices:
    """Return the offsets of the opcodes. Every byte that could be an opcode with operands is a candidate, and is one
    unless it is among the operands of an earlier opcode.
    """
    counts = np.zeros(256, np.uint8)
    counts[: len(encoding.operand_counts)] = list(encoding.operand_counts)
    counts[_EXTENDED] = 1  # its length
    starts = np.flatnonzero(np.frombuffer(content[:end].tobytes().translate(counts.astype(bool)), bool))
    opcodes = content.take(starts)
    values, ends = _read_leb128(content, starts + 1)
    for index in range(1, counts.max()):
        has_operand = counts.take(opcodes) > index
        ends[has_operand] = _read_leb128(content, np.minimum(ends[has_operand], end))[1]
    extended, fixed = np.flatnonzero(opcodes == _EXTENDED), np.flatnonzero(opcodes == _FIXED_ADVANCE_PC)
    ends[extended] += values[extended].clip(0, end)
    ends[fixed] = starts[fixed] + 3
    np.minimum(ends, end, out=ends)
    chain = _select_uncovered(starts, ends)
    return _exclude_ranges(end, starts.take(chain) + 1, ends.take(chain))


def _select_uncovered(starts: Indices, ends: Indices) -> Indices:
    """Return the index of the first range, and of each that starts after the previous selected one has ended."""
    covering = np.flatnonzero(ends[:-1] > starts[1:])  # only these affect the selection of others
    if _MAX_SEQUENTIAL_RANGES < len(covering) < len(starts) * 3 // 4:
        covering = covering.take(_select_uncovered(starts.take(covering), ends.take(covering)))
    else:
        successors = starts.take(covering).searchsorted(ends.take(covering)).tolist()
        chain, index = [], 0
        while index < len(successors):
            chain.append(index)
            index = successors[index]
        covering = covering.take(chain)
    return _exclude_ranges(len(starts), covering + 1, starts.searchsorted(ends.take(covering)))


def _exclude_ranges(length: int, starts: Indices, ends: Indices) -> Indices:
    """Return the indices below `length` that are outside the ranges, which neither overlap nor touch."""
    is_boundary = np.zeros(length + 1, bool)
    is_boundary[starts] = is_boundary[ends] = True
    return np.flatnonzero(~np.logical_xor.accumulate(is_boundary[:length]))


def _read_leb128(content: Column, offsets: Indices, is_signed: bool = False) -> tuple[Column, Indices]:
    """Return the value at each of `offsets`, and the offset after it."""
    digits = content.take(offsets)
    values, ends = (digits & 0x7F).astype(np.int64), offsets + 1
    indices, shift = np.flatnonzero(digits >= 0x80), 7
    while len(indices):
        digits = content.take(ends[indices])
        values[indices] |= (digits & 0x7F).astype(np.int64) << shift
        ends[indices] += 1
        indices, shift = indices[digits >= 0x80], shift + 7
    if is_signed:
        values -= (content.take(ends - 1) >> 6).astype(np.int64) << 7 * (ends - offsets)
    return values, ends


def _read_integers(content: Column, offsets: Indices, size: int, encoding: OpcodeEncoding) -> Column:
    dtype = np.dtype(f"u{size}").newbyteorder(encoding.byte_order)
    return content.take(offsets[:, None] + np.arange(size)).view(dtype).ravel().astype(np.int64)
