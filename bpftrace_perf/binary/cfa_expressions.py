"""Reduces the DWARF expression of a CFA to a form that an unwind rule can hold."""

from typing import NamedTuple

from bpftrace_perf.binary.eh_frame import Cursor

# DW_OP_* (DWARF 5, section 7.7.1)
_DEREF, _CONST1U, _CONST8S, _CONSTU, _CONSTS = 0x06, 0x08, 0x0F, 0x10, 0x11
_MINUS, _MUL, _PLUS, _PLUS_UCONST, _SHL = 0x1C, 0x1E, 0x22, 0x23, 0x24
_LIT0, _BREG0, _BREGX = 0x30, 0x70, 0x92
_CONSTANT, _LOADED = -1, -2  # the keys of a _Sum that are not registers

_Sum = dict[int, int]  # the coefficient of each DWARF register


class CfaExpression(NamedTuple):
    """CFA = base + offset + index_register * scale. If `is_indirect`, the word at that address + addend."""

    base: int
    offset: int
    index_register: int = 0
    scale: int = 0
    is_indirect: bool = False
    addend: int = 0


def _add_sums(left: _Sum, right: _Sum, factor: int = 1) -> _Sum:
    total = {term: left.get(term, 0) + factor * right.get(term, 0) for term in left | right}
    return {term: coefficient for term, coefficient in total.items() if coefficient}


def _get_constant(value: _Sum) -> int:
    if value.keys() - {_CONSTANT}:
        raise ValueError("the expression is not linear")
    return value.get(_CONSTANT, 0)


def _evaluate_expression(expression: bytes) -> tuple[_Sum, _Sum | None]:
    """Return the result, and the address of its _LOADED term."""
    cursor, address = Cursor(expression), None
    stack: list[_Sum] = []
    while cursor.offset < len(expression):
        opcode = cursor.read_byte()
        if _BREG0 <= opcode < _BREG0 + 32 or opcode == _BREGX:
            register = cursor.read_leb128() if opcode == _BREGX else opcode - _BREG0
            stack.append({register: 1, _CONSTANT: cursor.read_leb128(signed=True)})
        elif _LIT0 <= opcode < _LIT0 + 32:
            stack.append({_CONSTANT: opcode - _LIT0})
        elif _CONST1U <= opcode <= _CONST8S:
            operand = cursor.read_bytes(1 << (opcode - _CONST1U) // 2)
            stack.append({_CONSTANT: int.from_bytes(operand, "little", signed=bool(opcode & 1))})
        elif opcode in (_CONSTU, _CONSTS):
            stack.append({_CONSTANT: cursor.read_leb128(signed=opcode == _CONSTS)})
        elif opcode == _PLUS_UCONST:
            stack.append(_add_sums(stack.pop(), {_CONSTANT: cursor.read_leb128()}))
        elif opcode in (_PLUS, _MINUS):
            right = stack.pop()
            stack.append(_add_sums(stack.pop(), right, 1 if opcode == _PLUS else -1))
        elif opcode == _MUL:
            constant, other = sorted((stack.pop(), stack.pop()), key=lambda value: max(value, default=-1))
            stack.append(_add_sums({}, other, _get_constant(constant)))
        elif opcode == _SHL:
            factor = 1 << _get_constant(stack.pop()) % 64
            stack.append(_add_sums({}, stack.pop(), factor))
        elif opcode == _DEREF and address is None:
            address = stack.pop()
            stack.append({_LOADED: 1})
        else:
            raise ValueError(f"unsupported opcode {opcode:#x}")
    return stack.pop(), address


def parse_cfa_expression(expression: bytes) -> CfaExpression | None:
    """Return None if `expression` is corrupt or has another form."""
    try:
        result, address = _evaluate_expression(expression)
    except IndexError, ValueError:
        return None
    addend = 0
    if address is not None:
        addend = result.pop(_CONSTANT, 0)
        if result != {_LOADED: 1}:
            return None
        result = address
    offset = result.pop(_CONSTANT, 0)
    terms = sorted(result.items(), key=lambda term: abs(term[1]))
    if not 1 <= len(terms) <= 2 or terms[0][1] != 1 or _LOADED in result:
        return None
    index_register, scale = terms[1] if terms[1:] else (0, 0)
    return CfaExpression(terms[0][0], offset, index_register, scale, address is not None, addend)
