"""The memory layout of a source-level type, and the name of the member at an offset."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

TypeKind = Literal["scalar", "pointer", "array", "record"]

PADDING = ".(padding)"
UNBOUNDED_SIZE = 1 << 62
MAX_TYPE_DEPTH = 64
_MAX_TYPE_NODES = 100_000
_MAX_ALTERNATIVES = 4
_MAX_ARGUMENT_CHARS = 24
# The internal members of library types, such as atomics and mutexes.
_LIBRARY_MEMBER = re.compile(r"__[A-Za-z].*|_M_.*")
_KEYWORD = re.compile(r"(struct|class|union|enum) ")


class Member(NamedTuple):
    name: str  # empty for a base class or an anonymous struct or union
    start: int
    layout: TypeLayout
    is_base: bool = False

    @property
    def end(self) -> int:
        return UNBOUNDED_SIZE if self.layout.size is None else self.start + self.layout.size


class TypeLayout:
    """A type without its typedefs and qualifiers. A subclass may compute the attributes on first use."""

    kind: TypeKind = "scalar"
    name = ""  # such as "struct node"
    size: int | None = None  # None for a flexible array, and for a type that is only declared
    element: TypeLayout | None = None  # of an array, or the target of a pointer
    dimensions = 0
    members: Sequence[Member] = ()
    variants: Sequence[Member] = ()  # of a Rust enum, whose members depend on its value
    is_complete = False  # whether all gaps between `members` are padding
    erased_target: TypeLayout | None = None  # what the byte pointer in a Rust Vec points to
    typedef_names: Sequence[str] = ()  # those that have been read

    def has_name(self, name: str) -> bool:
        """Return whether `name` is this type's, with or without its keyword, scopes and template arguments."""
        own_name, name = remove_keyword(self.name), remove_keyword(name)
        names = (own_name, own_name.partition("<")[0])
        return name in self.typedef_names or any(
            f"::{candidate}".endswith(f"::{name}") for candidate in names
        )

    def is_same(self, other: TypeLayout) -> bool:
        """Each compilation unit has its own copy of a type."""
        return self is other or (self.size == other.size and self.name == other.name)


def remove_keyword(type_name: str) -> str:
    return type_name[match.end() :] if (match := _KEYWORD.match(type_name)) else type_name


def abbreviate_type_name(type_name: str) -> str:
    """Return `type_name` without its keyword, and without template arguments if they are long."""
    name = remove_keyword(type_name)
    start, end = name.find("<"), name.rfind(">")
    return (
        f"{name[:start]}<...>{name[end + 1 :]}" if start > 0 and end - start > _MAX_ARGUMENT_CHARS else name
    )


def serialize_layout(layout: TypeLayout, with_names: bool = False) -> dict[str, Any]:
    """Return `layout` as JSON values, without the targets of its pointers."""
    node_count = 0

    def serialize(layout: TypeLayout, depth: int) -> dict[str, Any]:
        nonlocal node_count
        node_count += 1
        if node_count > _MAX_TYPE_NODES or depth > MAX_TYPE_DEPTH:
            raise RecursionError(
                f"the type has more than {_MAX_TYPE_NODES} members or {MAX_TYPE_DEPTH} levels"
            )
        values: dict[str, Any] = {"kind": layout.kind, "size": layout.size}
        if with_names:
            values["name"] = layout.name
        if layout.kind == "array" and layout.element:
            values |= {"element": serialize(layout.element, depth + 1), "dimensions": layout.dimensions}
        elif layout.kind == "record":
            values["members"] = [
                (name, start, serialize(member, depth + 1), is_base)
                for name, start, member, is_base in layout.members
            ]
            values["is_complete"] = layout.is_complete
        return values

    return serialize(layout, 0)


def parse_layout(values: dict[str, Any]) -> TypeLayout:
    layout = TypeLayout()
    vars(layout).update(values)
    if "element" in values:
        layout.element = parse_layout(values["element"])
    layout.members = [
        Member(name, start, parse_layout(member), is_base)
        for name, start, member, is_base in values.get("members", ())
    ]
    return layout


def find_members(layout: TypeLayout, offset: int) -> list[Member]:
    return [member for member in layout.members if member.start <= offset < member.end]


def _is_internal(member: Member) -> bool:
    return not member.name or bool(_LIBRARY_MEMBER.fullmatch(member.name))


def format_member_name(member: Member, shows_internals: bool) -> str:
    is_shown = member.name and (shows_internals or not _is_internal(member))
    return f".{member.name}" if is_shown else ""


def format_field_path(layout: TypeLayout, offset: int, shows_internals: bool = False) -> str:
    """Return the path to the member at `offset`, such as ".rows[].lock".

    Internal members of library types are omitted, except those of `layout` itself if `shows_internals` is set.
    """
    if layout.kind == "array" and layout.element:
        stride = layout.element.size
        inner = format_field_path(layout.element, offset % stride) if stride else ""
        return inner and "[]" * layout.dimensions + inner
    paths = dict.fromkeys(
        format_member_name(member, shows_internals)
        + format_field_path(member.layout, offset - member.start, shows_internals and _is_internal(member))
        for member in find_members(layout, offset)
    )
    # Padding in one member of a union, or in a base class, may be another member's data.
    candidates = [path for path in paths if not path.endswith(PADDING)] or list(paths)
    if not candidates:
        return PADDING if layout.is_complete and layout.members else ""
    if not candidates[1:] or "" in candidates:
        return min(candidates)
    alternatives = [path.removeprefix(".") for path in candidates[:_MAX_ALTERNATIVES]]
    return ".{" + "|".join(alternatives + ["..."] * (len(candidates) > len(alternatives))) + "}"


def iterate_subobjects(layout: TypeLayout, offset: int) -> Iterator[tuple[TypeLayout, int]]:
    """Yield `layout` and each nested member that contains `offset`, with the offset in it. Stops at a union."""
    for _ in range(MAX_TYPE_DEPTH):
        yield layout, offset
        if layout.kind == "array" and layout.element and (stride := layout.element.size):
            layout, offset = layout.element, offset % stride
        elif len(members := find_members(layout, offset)) == 1:
            layout, offset = members[0].layout, offset - members[0].start
        else:
            return


def find_pointer_target(layout: TypeLayout, offset: int) -> TypeLayout | None:
    """Return the type that the pointer at `offset` points to, if all members of unions agree on it."""
    first, *others = list(_iterate_pointer_targets(layout, offset)) or [None]
    return first if first and all(other and other.is_same(first) for other in others) else None


def _iterate_pointer_targets(layout: TypeLayout, offset: int) -> Iterator[TypeLayout | None]:
    if layout.kind == "pointer":
        if offset == 0:
            yield layout.element
    elif layout.kind == "array" and layout.element and layout.element.size:
        yield from _iterate_pointer_targets(layout.element, offset % layout.element.size)
    else:
        for member in (*layout.members, *layout.variants):
            if member.start <= offset < member.end:
                for target in _iterate_pointer_targets(member.layout, offset - member.start):
                    yield layout.erased_target or target


def derives_from(layout: TypeLayout, base: TypeLayout) -> bool:
    """Return whether `base` is a base class of `layout` at offset 0."""
    return any(
        member.is_base
        and member.start == 0
        and (member.layout.is_same(base) or derives_from(member.layout, base))
        for member in layout.members
    )
