"""A table of formatted cells, before layout."""

from typing import Literal, NamedTuple

UNKNOWN = "-"


class TextColumn(NamedTuple):
    heading: str
    cells: list[str]
    is_number: bool = True
    group: str = ""  # a heading that spans adjacent columns
    is_key: bool = False  # whether the cells identify the row
    fractions: list[float] | None = None  # in a column of bars: each bar's length, from 0 to 1


class TextTable(NamedTuple):
    columns: list[TextColumn]
    footer: str = ""
    details: list[list[str]] | None = None  # extra lines under each row
    kind: Literal["detail", "overview", "histogram"] = "detail"
    title: str = ""  # for formats that show one; by default it lists the key columns
