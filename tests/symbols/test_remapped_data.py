"""The key `data` for memory that mremap has moved, of which the kernel writes no record."""

import json
import sys

from tests.tool import Report, run_cli

_PAGE_COUNT = 2048
_WORKLOAD = f"""
import mmap
memory = mmap.mmap(-1, 4096, mmap.MAP_PRIVATE)
memory.resize({_PAGE_COUNT} * 4096)
memory.madvise(mmap.MADV_NOHUGEPAGE)
for page in range({_PAGE_COUNT}): memory[page * 4096] = 1
"""


def test_page_faults_in_moved_memory_are_remapped(tmp_path):
    saved = tmp_path / "report.json"
    options = "-e", "page-faults", "--engine", "raw", "--by", "data", "-o", saved
    run_cli("profile", *options, "--", sys.executable, "-IS", "-c", _WORKLOAD)
    # Some of the pages can be in the range of an earlier mapping.
    assert (
        0.8 * _PAGE_COUNT
        <= Report(json.loads(saved.read_text())).samples("data")["[remapped]"]
        <= 1.1 * _PAGE_COUNT
    )
