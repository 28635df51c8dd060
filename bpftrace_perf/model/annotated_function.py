"""The code of a function selected for `annotate`, read while its DSO was open."""

from dataclasses import dataclass, field
from typing import NamedTuple


class FileOrigin(NamedTuple):
    """The owner and location of a DSO's file."""

    owner: int | None = None
    is_local: bool = False  # the DSO is at its mapped path, so its source paths are not those of a container
    mtime_ns: int | None = None


@dataclass
class AnnotatedFunction[LineReader]:
    name: str
    label: str  # the DSO name, numbered if ambiguous
    start: int
    has_end: bool  # if false, `code` covers only the first instruction
    lines: LineReader  # reads the source lines of its DSO on demand
    code: bytes = b""
    origin: FileOrigin = field(default_factory=FileOrigin)
    # By the string id of their `instruction` key.
    sampled_addresses: dict[int, int] = field(default_factory=dict)

    @property
    def location(self) -> str:
        return f"{self.label}+{self.start:#x}"
