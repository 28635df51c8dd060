"""Requests to a DWARF worker that may need the .dwo or .dwp files of split DWARF."""

from typing import Any

from bpftrace_perf.binary.elf import Elf, FileOpener
from bpftrace_perf.symbols.source_code.dwarf import DwarfClient, DwarfWorker


def request_with_split_units(
    elf: Elf,
    dwarf: DwarfClient,
    worker: DwarfWorker,
    method: str,
    addresses: list[Any],
    attachment: FileOpener | None = None,
) -> tuple[list[Any], str]:
    """Return the results of `method`, and the path of a .dwo file that was not found, or "".

    `method` returns a result and the path of the .dwo file that it needs. The request is repeated with that file.
    """
    results: list[Any] = [None] * len(addresses)

    def request_indices(indices: list[int], file: FileOpener | None) -> dict[str, list[int]]:
        """Return the indices whose split unit is missing, by its .dwo path."""
        missing: dict[str, list[int]] = {}
        replies = dwarf.request(worker, method, [addresses[index] for index in indices], file)
        for index, reply in zip(indices, replies, strict=True):
            results[index], dwo_path = reply or (None, "")
            if dwo_path:
                missing.setdefault(dwo_path, []).append(index)
        return missing

    missing_path = ""
    for dwo_path, indices in request_indices(list(range(len(addresses))), attachment).items():
        if all(request_indices(indices, file) for file in elf.find_split_files(dwo_path)):
            missing_path = dwo_path
    return results, missing_path
