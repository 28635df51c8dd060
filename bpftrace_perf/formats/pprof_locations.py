"""The mappings, functions and locations of a pprof profile, which all of its events share."""

from collections.abc import Callable
from functools import cache
from typing import Any

from bpftrace_perf.formats.pprof_schema import get_message_class
from bpftrace_perf.model.aggregate import AMBIGUOUS, UNKNOWN
from bpftrace_perf.model.frames import Entry, Function, Location, Mapping
from bpftrace_perf.query.keys import PLACEHOLDER_CODES

_NO_MAPPING = Mapping("")


class LocationTable:
    def __init__(self, build_ids: dict[str, list[str]]) -> None:
        # A file that was replaced has several build ids, and none is written.
        self._files = [Mapping(path, ids[0] if len(ids) == 1 else "") for path, ids in build_ids.items()]
        self._files_by_name: dict[str, list[Mapping]] = {}
        for mapping in self._files:
            self._files_by_name.setdefault(mapping.path.rpartition("/")[2], []).append(mapping)
        self._ids: dict[Location, int] = {}
        self._weights: dict[Mapping, int] = {}

    def intern_frame(self, entry: Entry, dso: str | None, sample_count: int) -> int:
        """Return the location id of a frame. `dso` is used if `entry` is only a name."""
        if not isinstance(entry, Location):
            if not isinstance(entry, Function):
                entry = Function(UNKNOWN if entry is None else entry, dso or "")
            entry = Location(entry, self._find_mapping(entry.dso), 0)
        self._weights[entry.mapping] = self._weights.get(entry.mapping, 0) + sample_count
        return self._ids.setdefault(entry, len(self._ids) + 1)

    def _find_mapping(self, dso: str) -> Mapping:
        if dso in (UNKNOWN, AMBIGUOUS) or dso in PLACEHOLDER_CODES:
            return _NO_MAPPING
        files = self._files_by_name.get(dso, ())
        return files[0] if len(files) == 1 else Mapping(dso)

    def write_messages(self, profile: Any, intern_string: Callable[[str], int]) -> None:
        used_paths = {mapping.path for mapping in self._weights}
        mappings = [*self._weights, *(mapping for mapping in self._files if mapping.path not in used_paths)]
        # pprof takes the first mapping for the main program.
        mappings.sort(key=lambda mapping: (_is_library(mapping.path), -self._weights.get(mapping, -1)))
        messages = {}
        for mapping in filter(_NO_MAPPING.__ne__, mappings):
            messages[mapping] = profile.mapping.add(
                id=len(profile.mapping) + 1,
                filename=intern_string(mapping.path),
                build_id=intern_string(mapping.build_id),
                has_functions=True,
            )
        function_ids: dict[tuple[Function, str], int] = {}
        mapping_ids = {mapping: message.id for mapping, message in messages.items()}
        max_addresses: dict[int, int] = {}
        ids_with_lines = set()

        @cache
        def serialize_shared_fields(
            function: Function, mapping: Mapping, file: str, line: int
        ) -> tuple[bytes, int]:
            function_id = function_ids.setdefault((function, file or function.file), len(function_ids) + 1)
            shared_message.mapping_id = mapping_id = mapping_ids.get(mapping, 0)
            shared_line.function_id, shared_line.line = function_id, line
            return shared_message.SerializeToString(), mapping_id

        # A location is the concatenation of two reused messages, which is faster than creating one.
        unique_message, shared_message = get_message_class("Location")(), get_message_class("Location")()
        shared_line, locations = shared_message.line.add(), []
        for (function, mapping, address, file, line), location_id in self._ids.items():
            shared_fields, mapping_id = serialize_shared_fields(function, mapping, file, line)
            unique_message.id, unique_message.address = location_id, address
            locations.append(unique_message.SerializeToString() + shared_fields)
            if address > max_addresses.get(mapping_id, 0):
                max_addresses[mapping_id] = address
            if address and line:
                ids_with_lines.add(mapping_id)
        profile.location.extend(locations)
        for message in messages.values():
            if message.id in max_addresses:
                message.memory_limit = min(max_addresses[message.id] + 1, (1 << 64) - 1)
            message.has_filenames = message.has_line_numbers = message.id in ids_with_lines
        for (function, file), function_id in function_ids.items():
            profile.function.add(
                id=function_id,
                name=intern_string(function.name),
                system_name=intern_string(function.signature),
                filename=intern_string(file),
            )


def _is_library(path: str) -> bool:
    return path.startswith("[") or path.endswith((".so", ".ko")) or ".so." in path
