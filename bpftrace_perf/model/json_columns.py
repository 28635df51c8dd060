"""Converts columns of Rows to JSON values, and members of schema structs back to columns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from bpftrace_perf.model.rows import Float64Array
from bpftrace_perf.util.arrays import BoolMask, Column, UInt64Array

_FLOAT_MEMBERS = ("mean", "period_squares", "weighted_sum", "weighted_cycles")


def to_nullable_list(is_valid: BoolMask, values: Column) -> list[Any]:
    if not is_valid.all():
        values = values.astype(object)
        values[~is_valid] = None
    return list(values.tolist())


def to_rounded_list(values: Float64Array, digits: int) -> list[float | None]:
    return to_nullable_list(~np.isnan(values), values.round(digits))


def transpose_columns(columns: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    return list(_make_row_converter(tuple(columns))(columns.values()))


@cache
def _make_row_converter(
    member_names: tuple[str, ...],
) -> Callable[[Iterable[list[Any]]], Iterable[dict[str, Any]]]:
    """Building a struct for each row and converting it takes half the time of dict(zip(...))."""
    import msgspec  # only JSON needs it

    row_type = msgspec.defstruct("JsonObject", member_names, gc=False)
    return lambda columns: map(msgspec.structs.asdict, map(row_type, *columns, strict=True))


def to_uint64(member: str, values: Sequence[int]) -> UInt64Array:
    try:
        return np.array(values, np.uint64)
    except OverflowError:
        raise ValueError(f"a value of `{member}` does not fit in 64 bits") from None


def read_column(structs: Sequence[object], member: str) -> Column:
    """Return the JSON member `member` of each schema struct, with 0 for a null struct or value."""
    values = [0 if struct is None else getattr(struct, member) or 0 for struct in structs]
    return np.array(values, np.float64) if member in _FLOAT_MEMBERS else to_uint64(member, values)
