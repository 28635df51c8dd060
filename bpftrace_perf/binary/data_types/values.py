"""Abstract values of registers: which type a pointer points into, and what is known of its offset."""

from math import gcd
from os.path import commonprefix
from typing import NamedTuple

from bpftrace_perf.binary.data_types.layout import (
    MAX_TYPE_DEPTH,
    TypeLayout,
    abbreviate_type_name,
    find_members,
    find_pointer_target,
    format_field_path,
    iterate_subobjects,
)
from bpftrace_perf.binary.data_types.operations import POINTER_BYTES

STATIC = -1  # the target of an ELF address
ENTRY_FRAME = -2  # the target of an offset from the CFA
DIFFERENCE = -3  # the target of p - q, which moves a pointer to another object if it is added to it
THREAD_LOCAL = -4  # the target of an offset in the file's TLS segment
NON_FRAME_TARGETS = (STATIC, DIFFERENCE, THREAD_LOCAL)
_UNROLL_FACTORS = (2, 4, 8)


class Value(NamedTuple):
    """An address or integer that equals `offset` + n * `stride` from the start of `target`, for an unknown n."""

    # None for an integer. An int is a constant above, or the address of the instruction that realigned the stack.
    target: TypeLayout | int | None
    offset: int = 0
    stride: int = 0
    origin: str = ""  # names a target that has no members, as in "table.buckets[]"
    is_element: bool = False  # `target` is known to be an element of an array
    is_pair: bool = False  # n is 0 or 1, as after a conditional move
    is_member: bool = False  # `target` is a member of an unknown type, so its neighbours are unknown
    is_induction: bool = False  # `stride` comes from the step of a loop


UNKNOWN_VALUE = Value(None, 0, 1)
NULL = Value(None)
BOOLEAN = Value(None, 0, 1, is_pair=True)


class Access(NamedTuple):
    layout: TypeLayout
    offset: int | None  # None if the member is unknown
    origin: str
    other_offset: int | None = None  # if the instruction accesses either of two members

    def format_path(self) -> str:
        path = "" if self.offset is None else format_field_path(self.layout, self.offset, True)
        if self.other_offset is None or path == (
            other := format_field_path(self.layout, self.other_offset, True)
        ):
            return path
        prefix = commonprefix([path, other]).rpartition(".")[0]  # noqa: RUF071
        return f"{prefix}.{{{path[len(prefix) + 1 :]}|{other[len(prefix) + 1 :]}}}"

    def find_pointer_target(self) -> TypeLayout | None:
        """Return the type that the accessed pointer points to."""
        target = None if self.offset is None else find_pointer_target(self.layout, self.offset)
        if target is None or self.other_offset is None:
            return target
        other = find_pointer_target(self.layout, self.other_offset)
        return target if other and other.is_same(target) else None

    def format_field(self) -> str | None:
        if self.offset is None:
            return None
        path = self.format_path()
        if self.origin and (not path or self.layout.name.endswith("(anonymous)")):
            return self.origin + path
        return abbreviate_type_name(self.layout.name) + path


def make_spill_access(value: Value) -> Access | None:
    """Return the access to a stack slot that is no variable's location, and holds `value`."""
    target = value.target
    if not isinstance(target, TypeLayout) or target.kind == "array" or value.offset or value.stride:
        return None
    pointer = TypeLayout()
    pointer.kind, pointer.size = "pointer", POINTER_BYTES
    pointer.name = target.name + " " * (not target.name.endswith("*")) + "*"
    return Access(pointer, 0, "(spill slot)")


def is_unknown(value: Value) -> bool:
    return value.target is None and value.stride == 1 and not value.is_pair


def add_values(left: Value, right: Value) -> Value:
    if left.target is None:
        left, right = right, left
    if right.target is not None or left.target == DIFFERENCE:
        return UNKNOWN_VALUE
    is_pair = (left.is_pair and not right.stride) or (right.is_pair and not left.stride)
    return Value(
        left.target,
        left.offset + right.offset,
        gcd(left.stride, right.stride),
        *left[3:5],
        is_pair,
        left.is_member,
        left.is_induction or right.is_induction,
    )


def scale_value(value: Value, factor: int) -> Value:
    if factor == 1:
        return value
    if value.target is not None:
        value = UNKNOWN_VALUE
    return Value(
        None,
        value.offset * factor,
        abs(value.stride * factor),
        is_pair=value.is_pair and factor > 0,
        is_induction=value.is_induction,
    )


def _iterate_views(value: Value) -> list[Value]:
    """Return `value` as a pointer into its target and into each nested member, outermost first."""
    assert isinstance(value.target, TypeLayout)
    if (access := locate_access(value)) is None or access.offset is None or access.other_offset is not None:
        return [value]
    nested = iterate_subobjects(access.layout, access.offset)
    return [
        value,
        *(Value(layout, offset, is_member=layout is not access.layout) for layout, offset in nested),
    ]


def points_to_subobject(outer: Value, inner: Value) -> bool:
    """Return whether `inner` describes a member of the object that `outer` describes, or that object."""
    assert isinstance(inner.target, TypeLayout)
    return any(
        isinstance(view.target, TypeLayout) and view.offset == 0 and view.target.is_same(inner.target)
        for view in _iterate_views(outer._replace(offset=outer.offset - inner.offset))
    )


def _merge_offsets(old: Value, new: Value) -> Value:
    offsets = {offset for value in (old, new) for offset in (value.offset, value.offset + value.stride)}
    if len(offsets) == 2 and all(value.is_pair or not value.stride for value in (old, new)):
        return old._replace(offset=min(offsets), stride=max(offsets) - min(offsets), is_pair=True)
    return old._replace(
        stride=gcd(old.stride, new.stride, old.offset - new.offset), is_pair=False, is_induction=True
    )


def merge_values(old: Value, new: Value) -> Value:
    """Return a value that describes both arguments. Each is an integer, or has a TypeLayout as its target."""
    if old.target is None or new.target is None:
        if old.target is new.target:
            return _merge_offsets(old, new)
        return new if old == NULL else old if new == NULL else UNKNOWN_VALUE
    assert isinstance(old.target, TypeLayout) and isinstance(new.target, TypeLayout)
    origin = old.origin if old.origin == new.origin else ""
    if old.target.is_same(new.target):
        return _merge_offsets(old, new)._replace(
            origin=origin,
            is_element=old.is_element and new.is_element,
            is_member=old.is_member or new.is_member,
        )
    common = (view for view in _iterate_views(old) if points_to_subobject(new, view))
    return next(common, UNKNOWN_VALUE)


def refine_value(derived: Value, declared: Value) -> Value:
    """Return `declared`, a variable's value, unless `derived` describes an object that contains its target."""
    if not isinstance(derived.target, TypeLayout) or not isinstance(declared.target, TypeLayout):
        return declared
    if not derived.target.is_same(declared.target):
        return derived if points_to_subobject(derived, declared) else declared
    # p = &array[i] loses its index, but keeps its origin.
    is_element = derived.is_element or (
        derived.stride > 0 and derived.stride % (derived.target.size or 1) == 0
    )
    return declared._replace(origin=derived.origin or declared.origin, is_element=is_element)


def _find_trailing_array(layout: TypeLayout) -> tuple[int, int] | None:
    """Return the offset and element size of a flexible array member, which older C declares with one element."""
    start = 0
    for _ in range(MAX_TYPE_DEPTH):
        if not layout.members:
            break
        start, layout = start + layout.members[-1].start, layout.members[-1].layout
    element_size = layout.element.size if layout.kind == "array" and layout.element else None
    return (start, element_size) if element_size and layout.size in (None, element_size) else None


def _is_array_index(layout: TypeLayout, offset: int, stride: int) -> bool:
    """Return whether `offset` is in an array member whose elements a multiple of `stride` steps over."""
    if layout.kind == "array" and layout.element and (size := layout.element.size):
        if stride % size == 0 or not layout.element.members:
            return True
        return _is_array_index(layout.element, offset % size, stride)
    return any(
        _is_array_index(member.layout, offset - member.start, stride)
        for member in find_members(layout, offset)
    )


def locate_access(value: Value) -> Access | None:
    """Return the type and offset at address `value`, or None if the address may be outside its target."""
    layout, offset, stride, origin, is_element, is_pair, is_member, is_induction = value
    if not isinstance(layout, TypeLayout) or (is_member and (stride or not 0 <= offset < (layout.size or 0))):
        return None
    for _ in range(MAX_TYPE_DEPTH):
        if layout.kind != "array" or layout.element is None:
            break
        layout, origin, is_element = layout.element, origin and origin + "[]" * layout.dimensions, True
    if not (size := layout.size):
        return Access(layout, None, "") if layout.kind == "record" and offset >= 0 and not stride else None
    if layout.kind != "record":
        return Access(layout, 0 if stride % size else offset % size, origin)
    if not stride and 0 <= offset < size:
        return Access(layout, offset, origin)
    if is_pair and 0 <= offset < size - stride:
        return Access(layout, offset, origin, offset + stride)
    if not is_element and (array := _find_trailing_array(layout)) and offset >= array[0]:
        offset = array[0] + (offset - array[0]) % array[1]
        return Access(layout, offset if _is_array_index(layout, offset, stride) else None, "")
    if stride % size == 0:
        # Without an index, an offset beyond the object is as likely to come from a cast as from p[1].
        # With a larger stride, it comes from a cast to a larger type, unless a loop was unrolled.
        is_unrolled = is_induction and stride // size in _UNROLL_FACTORS
        is_in_element = is_element or stride == size or is_unrolled or 0 <= offset < size
        return Access(layout, offset % size, origin) if is_in_element else None
    if is_element:
        offset %= size
    if 0 <= offset < size and _is_array_index(layout, offset, stride):
        return Access(layout, offset, origin)
    return Access(layout, None, "") if is_element or (stride > 1 and size % stride == 0) else None
