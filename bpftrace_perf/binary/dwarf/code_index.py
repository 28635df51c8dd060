"""Finds the unit and the function of a code address. Runs only in the worker process."""

import os
import struct
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from operator import itemgetter

from bpftrace_perf.binary.dwarf.sections import Sections
from bpftrace_perf.binary.dwarf.units import DW_AT_COMP_DIR, DW_UT_SKELETON, DebugInfo, Unit

DW_TAG_SUBPROGRAM = 0x2E
_GNU_DWO_NAME_ATTRIBUTE = b"\xb0\x42"  # DW_AT_GNU_dwo_name as a ULEB128


class RangeIndex:
    """Maps address ranges to integers, such as .debug_info offsets. Of equal ranges, the lowest integer wins, as in drgn."""

    def __init__(self, ranges: Iterable[tuple[int, int, int]]) -> None:
        self._ranges = sorted(ranges, key=lambda entry: (entry[0], entry[1], -entry[2]))

    def find(self, address: int) -> int | None:
        index = bisect_right(self._ranges, address, key=itemgetter(0))
        return self._ranges[index - 1][2] if index and address < self._ranges[index - 1][1] else None


class CodeIndex:
    def __init__(self, fd: int, supplement_fd: int | None = None) -> None:
        self.file = Sections(fd)
        self.info = DebugInfo(
            self.file, None if supplement_fd is None else DebugInfo(Sections(supplement_fd))
        )
        self.split_units: dict[Unit, Unit] = {}  # by skeleton unit
        self._get_functions = cache(_index_functions)

    def has_skeleton_units(self) -> bool:
        """May be true for a DWARF 4 file without any."""
        if not self.file.get("addr"):
            return False
        content = self.file.get("info")
        starts = (self.file.read_initial_length(content, offset)[0] for offset in self.info.unit_offsets)
        headers = {(self.file.read_integer(content, start, 2), content[start + 2]) for start in starts}
        return (5, DW_UT_SKELETON) in headers or (
            any(version < 5 for version, _ in headers)
            and _GNU_DWO_NAME_ATTRIBUTE in bytes(self.file.get("abbrev"))
        )

    def find_unit(self, address: int) -> Unit | None:
        """Return the unit that has the code at `address`, which may be a skeleton unit."""
        if (offset := self._aranges.find(address)) is None:
            offset = self._unit_ranges.find(address)
        return None if offset is None else self.info.get_unit(offset)

    def find_function(self, unit: Unit, address: int) -> int | None:
        """Return the offset of the DW_TAG_subprogram of `unit` that has the code at `address`."""
        return self._get_functions(unit, True).find(address) or self._get_functions(unit, False).find(address)

    def find_split_unit(self, root: Unit, file: Sections | None) -> tuple[Unit, str]:
        """Return the split unit of `root`, which `file` may have, or else `root`. If a split unit is missing, also
        return the path of its .dwo file.
        """
        if root.dwo_name and root not in self.split_units and file:
            self._load_split_unit(root, file)
        if root in self.split_units or not root.dwo_name:
            return self.split_units.get(root, root), ""
        return root, os.path.join(get_comp_dir(root), os.fsdecode(root.dwo_name))

    def _load_split_unit(self, skeleton: Unit, file: Sections) -> None:
        """Add to `split_units` the unit of `skeleton`, if the .dwo or .dwp `file` has it."""
        if sections := file.get_split_sections(skeleton.dwo_id):
            info = DebugInfo(file, get_section=sections.__getitem__, skeleton=skeleton)
            for unit in map(info.get_unit, info.unit_offsets):
                if unit.dwo_id == skeleton.dwo_id:
                    self.split_units[skeleton] = unit

    @cached_property
    def _aranges(self) -> RangeIndex:
        return RangeIndex(self._iterate_aranges())

    def _iterate_aranges(self) -> Iterator[tuple[int, int, int]]:
        file, content = self.file, self.file.get("aranges")
        entry = struct.Struct(file.struct_order + ("QQ" if file.address_bytes == 8 else "II"))
        for offset in file.list_unit_offsets(content):
            start, end, offset_bytes = file.read_initial_length(content, offset)
            unit_offset = file.read_integer(content, start + 2, offset_bytes)
            start += 4 + offset_bytes
            start += (offset - start) % entry.size
            for address, size in entry.iter_unpack(content[start : end - (end - start) % entry.size]):
                if size and address >= file.first_code_address:
                    yield address, address + size, unit_offset

    @cached_property
    def _unit_ranges(self) -> RangeIndex:
        """The ranges of the units that .debug_aranges omits."""
        file, content = self.file, self.file.get("aranges")
        headers = (file.read_initial_length(content, offset) for offset in file.list_unit_offsets(content))
        listed = {file.read_integer(content, start + 2, offset_bytes) for start, _, offset_bytes in headers}
        units = (self.info.get_unit(offset) for offset in self.info.unit_offsets if offset not in listed)
        return RangeIndex(
            (*bounds, unit.offset) for unit in units for bounds in unit.get_ranges(unit.attributes)
        )


def get_comp_dir(unit: Unit) -> str:
    return os.fsdecode(unit.get_string(unit.attributes.get(DW_AT_COMP_DIR)))


def _index_functions(unit: Unit, is_shallow: bool) -> RangeIndex:
    return RangeIndex(
        (*bounds, offset)
        for offset, tag, _ in unit.iterate_code_dies(unit.die_offset, is_shallow)
        if tag == DW_TAG_SUBPROGRAM
        for bounds in unit.get_ranges(unit.read_die(offset))
    )
