"""Reads the layouts of types from their DIEs, each part on first use. Runs only in the worker process."""

import re
from functools import cached_property
from math import prod

from bpftrace_perf.binary.data_types.layout import MAX_TYPE_DEPTH, Member, TypeLayout, remove_keyword
from bpftrace_perf.binary.dwarf.die_tree import DW_AT_TYPE, Die, get_root
from bpftrace_perf.binary.dwarf.sections import read_uleb128
from bpftrace_perf.binary.dwarf.units import DW_AT_NAME, Unit

# DW_AT_*
_BYTE_SIZE, _BIT_OFFSET, _BIT_SIZE, _LANGUAGE, _UPPER_BOUND, _COUNT = 0x0B, 0x0C, 0x0D, 0x13, 0x2F, 0x37
_DATA_MEMBER_LOCATION, _DECLARATION, _SIGNATURE, _DATA_BIT_OFFSET = 0x38, 0x3C, 0x69, 0x6B
# DW_TAG_*
_ARRAY, _ENUMERATION, _MEMBER, _SUBROUTINE, _TYPEDEF, _INHERITANCE = 0x01, 0x04, 0x0D, 0x15, 0x16, 0x1C
_SUBRANGE, _TEMPLATE_TYPE, _VARIANT_PART, _NAMESPACE = 0x21, 0x2F, 0x33, 0x39
_ALIAS_TAGS = {_TYPEDEF, 0x26, 0x35, 0x37, 0x47}  # and const, volatile, restrict and atomic
_RECORD_KEYWORDS = {0x02: "class", 0x13: "struct", 0x17: "union"}
_KEYWORDS = _RECORD_KEYWORDS | {_ENUMERATION: "enum"}
_POINTER_SUFFIXES = {0x0F: "*", 0x10: "&", 0x42: "&&"}

_DW_OP_PLUS_UCONST = 0x23
_DW_LANG_RUST, _C_LANGUAGES = 0x1C, (0x01, 0x02, 0x0C, 0x1D, 0x2C)
_RUST_WRAPPER = re.compile(r"(Atomic\w*|Align\d+|(Sync)?UnsafeCell|Cell|MaybeUninit|ManuallyDrop)(<.*)?")
_RUST_BUFFER = re.compile(r"RawVec<.*")
_LIBSTDCXX_STORAGE = re.compile(r"__aligned_(membuf|buffer)<.*")  # bytes in which a node keeps its value


def read_layout(die: Die | None) -> TypeLayout | None:
    """Return the layout of the type `die`, or None for void."""
    if die is None:
        return None
    if "layout" not in vars(die):
        target, typedef = _skip_aliases(die)
        layout = None
        if target is not None:
            is_anonymous = typedef is not None and target.tag in _KEYWORDS and not target.get_name()
            layout = _DwarfLayout(target, typedef) if target is die or is_anonymous else read_layout(target)
        if layout and die.tag == _TYPEDEF:
            layout.typedef_names = (*layout.typedef_names, die.get_name())
        vars(die)["layout"] = layout
    result: TypeLayout | None = vars(die)["layout"]
    return result


def _skip_aliases(die: Die | None) -> tuple[Die | None, Die | None]:
    """Return the type behind the typedefs and qualifiers of `die`, and the innermost typedef."""
    typedef = None
    for _ in range(MAX_TYPE_DEPTH):
        if die is None:
            return None, None
        if _SIGNATURE in die.attributes:
            die = die.follow_reference(_SIGNATURE)
        elif die.tag in _ALIAS_TAGS:
            typedef = die if die.tag == _TYPEDEF else typedef
            die = die.follow_reference(DW_AT_TYPE)
        elif die.tag in _RECORD_KEYWORDS and _LIBSTDCXX_STORAGE.fullmatch(die.get_name()):
            if (value_type := _find_template_argument(die)) is None:
                return die, typedef
            die, typedef = value_type, None
        else:
            return die, typedef
    raise RecursionError("a typedef refers to itself")


def _find_template_argument(die: Die) -> Die | None:
    return next((child.get_type() for child in die.get_children() if child.tag == _TEMPLATE_TYPE), None)


def is_c_unit(unit: Unit) -> bool:
    return get_root(unit).get_constant(_LANGUAGE) in _C_LANGUAGES


def _format_qualified_name(die: Die) -> str:
    die = die.find_definition(DW_AT_NAME)
    die = die.follow_reference(0x47) or die  # DW_AT_specification
    if is_c_unit(die.unit):
        return die.get_name()
    scopes = (scope for scope in die.find_ancestors() if scope.tag in _KEYWORDS or scope.tag == _NAMESPACE)
    return "::".join(filter(None, [*(scope.get_name() for scope in scopes), die.get_name()]))


class _DwarfLayout(TypeLayout):
    def __init__(self, die: Die, typedef: Die | None) -> None:
        """`typedef` names the type if `die` is an anonymous struct, union or enum."""
        self._die, self._typedef = die, typedef
        if die.tag in _RECORD_KEYWORDS:
            self.kind = "record"
        elif die.tag == _ARRAY:
            self.kind = "array"
        elif die.tag in _POINTER_SUFFIXES:
            self.kind = "pointer"

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        die = self._die
        if self._typedef is not None:
            return _format_qualified_name(self._typedef)
        if die.tag in _KEYWORDS:
            keyword = "enum" if self.variants else _KEYWORDS[die.tag]
            return f"{keyword} {_format_qualified_name(die) if die.get_name() else '(anonymous)'}"
        if self.kind == "array" and self.element:
            return self.element.name + "".join(f"[{count or ''}]" for count in self._counts)
        if self.kind == "pointer" and not (self._is_rust and die.get_name()):
            target = self.element.name if self.element else "void"
            return target + " " * (not target.endswith("*")) + _POINTER_SUFFIXES[die.tag]
        return "(function)" if die.tag == _SUBROUTINE else die.get_name()

    @cached_property
    def size(self) -> int | None:  # type: ignore[override]
        if self.kind == "array":
            return (self.element and self.element.size and prod(self._counts) * self.element.size) or None
        if (size := self._die.get_constant(_BYTE_SIZE)) is None and self.kind == "pointer":
            return self._die.unit.address_bytes
        return None if size is None or size < 0 else size

    @cached_property
    def element(self) -> TypeLayout | None:  # type: ignore[override]
        return read_layout(self._die.get_type()) if self.kind in ("array", "pointer") else None

    @cached_property
    def dimensions(self) -> int:  # type: ignore[override]
        return len(self._counts)

    @cached_property
    def members(self) -> list[Member]:  # type: ignore[override]
        return self._record[0]

    @cached_property
    def is_complete(self) -> bool:  # type: ignore[override]
        return self._record[1]

    @cached_property
    def variants(self) -> list[Member]:  # type: ignore[override]
        if self.kind != "record" or not self._is_rust:
            return []
        parts = (child for child in self._die.get_children() if child.tag == _VARIANT_PART)
        dies = (die for part in parts for variant in part.get_children() for die in variant.get_children())
        return [member for die in dies if die.tag == _MEMBER and (member := _read_member(die, ""))]

    @cached_property
    def erased_target(self) -> TypeLayout | None:  # type: ignore[override]
        is_buffer = self._is_rust and _RUST_BUFFER.fullmatch(self._die.get_name())
        return read_layout(_find_template_argument(self._die)) if is_buffer else None

    @property
    def _is_rust(self) -> bool:
        return get_root(self._die.unit).get_constant(_LANGUAGE) == _DW_LANG_RUST

    @cached_property
    def _counts(self) -> list[int]:
        return [_get_element_count(child) for child in self._die.get_children() if child.tag == _SUBRANGE]

    @cached_property
    def _record(self) -> tuple[list[Member], bool]:
        """The members, and whether they are all known."""
        if self.kind != "record" or self.size is None or self.variants:
            return [], False
        is_rust = self._is_rust
        is_wrapper = is_rust and bool(_RUST_WRAPPER.fullmatch(self._die.get_name()))
        members, is_complete = [], not is_wrapper
        for child in self._die.get_children():
            if child.tag not in (_MEMBER, _INHERITANCE) or _DECLARATION in child.attributes:
                continue
            name = "" if is_wrapper else child.get_name()
            name = name.removeprefix("__") if is_rust else re.sub(r"^_vptr[.$].*", "_vptr", name)
            if (member := _read_member(child, name)) is None:
                is_complete = False  # a virtual base, or a class defined in another file
            elif not _is_empty_class(member.layout):  # which overlaps the next member
                members.append(member)
        # A zero-length array is a flexible array only if no member follows it.
        last = max((member.start for member in members if member.layout.size), default=-1)
        members = [member for member in members if member.layout.size or member.start > last]
        return sorted(members, key=lambda member: member.start), is_complete


def _is_empty_class(layout: TypeLayout) -> bool:
    return layout.kind == "record" and (layout.size or 0) <= 1 and not layout.members and layout.is_complete


def _read_member(die: Die, name: str) -> Member | None:
    start, layout = _get_member_offset(die), read_layout(die.get_type())
    if start is None or layout is None or (layout.size is None and layout.kind != "array"):
        return None
    if bits := die.get_constant(_BIT_SIZE):
        first_bit = _get_bit_offset(die, start, bits, layout.size or 0)
        start, type_name, layout = first_bit // 8, layout.name, TypeLayout()
        layout.name, layout.size = f"{remove_keyword(type_name)}:{bits}", (first_bit % 8 + bits + 7) // 8
    return Member(name, start, layout, die.tag == _INHERITANCE)


def _get_bit_offset(member: Die, start: int, bits: int, type_size: int) -> int:
    # Before DWARF 4, DW_AT_bit_offset counts from the most significant bit of the storage unit.
    if (msb_offset := member.get_constant(_BIT_OFFSET)) is None:
        return 8 * start + (member.get_constant(_DATA_BIT_OFFSET) or 0)
    msb_offset -= (msb_offset >= 1 << 63) << 64  # clang encodes a negative offset as unsigned
    if member.unit.info.file.byte_order == "big":
        return 8 * start + msb_offset
    return 8 * start + 8 * (member.get_constant(_BYTE_SIZE) or type_size) - msb_offset - bits


def _get_element_count(subrange: Die) -> int:
    """Return the element count, or 0 if it is unknown, as for a flexible array."""
    count, last = subrange.get_constant(_COUNT), subrange.get_constant(_UPPER_BOUND)
    if count is None:
        count = last + 1 if last is not None and last < 1 << 62 else 0
    return max(count, 0)


def _get_member_offset(member: Die) -> int | None:
    if (expression := member.get_block(_DATA_MEMBER_LOCATION)) is None:
        return member.get_constant(_DATA_MEMBER_LOCATION) or 0
    if expression[:1] != bytes([_DW_OP_PLUS_UCONST]):
        return None
    offset, end = read_uleb128(memoryview(expression), 1)
    return offset if end == len(expression) else None
