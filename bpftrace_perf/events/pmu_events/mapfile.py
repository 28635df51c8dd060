"""Finds the files of a PMU event database that describe a CPU model."""

import csv
import json
import os
from collections.abc import Iterator
from typing import NamedTuple

from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.events.pmu_events.cpu_ids import matches_cpuid
from bpftrace_perf.events.pmu_events.entries import CORE, Entry

MAX_FILE_BYTES = 64 << 20
MAPFILE = "mapfile.csv"

# The path components below a Linux source tree, so that --tables can name any directory on that path.
_SOURCE_TREE_COMPONENTS = ("tools", "perf", "pmu-events", "linux", "arch")
_PMU_BY_ROLE = {"core": "cpu_core", "atom": "cpu_atom", "lowpower_atom": "cpu_lowpower"}
_SUPPORTED_EVENT_TYPES = ("core", "hybridcore", "offcore", "uncore", "uncore experimental", "metrics")


class MapRow(NamedTuple):
    pattern: str
    path: str  # relative to the mapfile: a directory in Linux's layout, and a file in perfmon's
    core: str = CORE

    @property
    def model(self) -> str:
        return os.path.basename(self.path).partition("_")[0].removesuffix(".json").lower()


class DatabaseFiles(NamedTuple):
    model: str
    files: list[tuple[str, str]]  # (path, PMU of the file's core events)
    standard: list[str]  # paths of the files that define the targets of ArchStdEvent


def decode_text(content: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, as editors and shell redirection write them."""
    return content.decode(json.detect_encoding(content), errors="replace")


def _read_text(path: str) -> str:
    try:
        if not os.path.isfile(path):
            raise make_read_error(path, "it is not a file")
        with open(path, "rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise make_read_error(path, str(error.strerror)) from None
    if len(content) > MAX_FILE_BYTES:
        raise make_read_error(path, f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
    return decode_text(content)


def make_read_error(path: str, reason: str) -> ProfilerError:
    return ProfilerError(f"cannot read the table {path}: {reason}. Correct it, or get a new copy.")


def parse_entries(content: str, path: str) -> list[Entry]:
    try:
        entries = json.loads(content, strict=False)
    except (ValueError, RecursionError) as error:
        raise make_read_error(path, f"it is not JSON ({error})") from None
    if isinstance(entries, dict):  # perfmon's, or descriptions of metric groups
        entries = entries.get("Events", entries.get("Metrics", []))
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise make_read_error(path, "it is not a list of events or metrics")
    return entries


def read_entries(path: str) -> list[Entry]:
    return parse_entries(_read_text(path), path)


def parse_mapfile(content: str) -> list[MapRow]:
    rows = []
    for line in content.replace("\0", "").splitlines():
        cells = [cell.strip() for cell in next(csv.reader([line[:4096]]), [])]
        pattern, _, path, event_type, _, _, role = (cells + [""] * 7)[:7]
        if path and not pattern.startswith("#") and event_type.lower() in _SUPPORTED_EVENT_TYPES:
            path = path.replace("\\", "/").strip("/")
            rows.append(MapRow(pattern, path, _PMU_BY_ROLE.get(role.lower(), CORE)))
    return rows


def _read_mapfile(path: str) -> list[MapRow]:
    if rows := parse_mapfile(_read_text(path)):
        return rows
    raise make_read_error(path, "no line has the form Family-model,Version,Filename,EventType")


def select_model_rows(rows: list[MapRow], cpu_model: str) -> list[MapRow]:
    """`cpu_model` is a cpuid, a model name, or perfmon's short name. As in perf, the first match is used."""
    for row in rows:
        names = (row.model, row.path.lower(), row.path.lower().partition("/")[0] * row.path.endswith(".json"))
        if cpu_model and (cpu_model.lower() in names or matches_cpuid(row.pattern, cpu_model)):
            return [other for other in rows if other.pattern == row.pattern]
    return []


def _list_directory(directory: str) -> list[str]:
    try:
        return sorted(
            os.path.join(directory, name) for name in os.listdir(directory) if not name.startswith(".")
        )
    except FileNotFoundError, NotADirectoryError:
        return []
    except OSError as error:
        raise ProfilerError(
            f"cannot read the directory {directory}: {error.strerror}. Check its permissions."
        ) from None


def _resolve_path(directory: str, path: str) -> str | None:
    """Resolve `path` under `directory` case-insensitively, as a copy through another file system may have changed
    the case.
    """
    for part in path.split("/"):
        matches = [
            child for child in _list_directory(directory) if os.path.basename(child).lower() == part.lower()
        ]
        if not matches:
            return None
        directory = matches[0]
    return directory


def _list_json_files(directory: str) -> list[str]:
    return [path for path in _list_directory(directory) if path.lower().endswith(".json")]


def _iter_mapfiles(directory: str) -> Iterator[str]:
    if mapfile := _resolve_path(directory, MAPFILE):
        yield mapfile
        return
    for component in _SOURCE_TREE_COMPONENTS:
        if subdirectory := _resolve_path(directory, component):
            yield from (
                _iter_mapfiles(subdirectory)
                if not os.path.islink(subdirectory)
                else filter(None, [_resolve_path(subdirectory, MAPFILE)])
            )
    readable = (child for child in _list_directory(directory) if os.access(child, os.R_OK))
    yield from filter(None, (_resolve_path(child, MAPFILE) for child in readable))


def _collect_files(root: str, rows: list[MapRow]) -> DatabaseFiles | None:
    files = []
    for row in rows:
        if path := _resolve_path(root, row.path):
            files += [
                (file, row.core) for file in (_list_json_files(path) if os.path.isdir(path) else [path])
            ]
    return DatabaseFiles(rows[0].model, files, _list_json_files(root)) if files else None


def find_files(directory: str, cpu_model: str) -> DatabaseFiles | None:
    has_mapfile = False
    for mapfile in _iter_mapfiles(directory):
        has_mapfile = True
        if database_files := _collect_files(
            os.path.dirname(mapfile), select_model_rows(_read_mapfile(mapfile), cpu_model)
        ):
            return database_files
    return None if has_mapfile else _find_single_model_files(os.path.abspath(directory))


def _find_single_model_files(directory: str) -> DatabaseFiles | None:
    """Treat a directory without a mapfile as one model's files, whatever the CPU."""
    files = [
        file for part in ("", "events", "metrics") for file in _list_json_files(os.path.join(directory, part))
    ]
    ancestors = [os.path.dirname(directory), os.path.dirname(os.path.dirname(directory))]
    root = next((root for root in ancestors if os.path.isfile(f"{root}/{MAPFILE}")), None)
    cores = {
        os.path.basename(row.path): row.core for row in (_read_mapfile(f"{root}/{MAPFILE}") if root else [])
    }
    files_with_pmus = [(file, cores.get(os.path.basename(file), CORE)) for file in files]
    return (
        DatabaseFiles(os.path.basename(directory), files_with_pmus, _list_json_files(root) if root else [])
        if files
        else None
    )


def list_models(directory: str) -> list[str]:
    models = set()
    for mapfile in _iter_mapfiles(directory):
        rows = _read_mapfile(mapfile)
        models |= {row.model for row in rows if _resolve_path(os.path.dirname(mapfile), row.path)}
    return sorted(models)
