"""Merges the rows of --blocks and --targets that are the same code at different load addresses."""

from dataclasses import replace

import numpy as np

from bpftrace_perf.model.aggregate import AMBIGUOUS, UNKNOWN
from bpftrace_perf.model.rows import Rows
from bpftrace_perf.util.table import group_rows, reduce_groups

_PAGE_OFFSET_MASK = 0xFFF  # the bits of an address that no load address changes
_PROCESS_KEYS = ("pid", "tid")


def merge_load_addresses(rows: Rows) -> Rows:
    """Return `rows` with each branch end moved to the highest address that its code has, and equal rows merged.

    A block's `start` moves with its `from`. Rows that are grouped by process keep that process's addresses.
    """
    keys = dict(rows.table.keys)
    unsymbolized_ids = rows.names.intern_all((None, UNKNOWN, AMBIGUOUS))
    for end in ("from", "to"):
        if not {end, f"{end}_dso", f"{end}_code"} <= keys.keys():
            continue
        addresses, code = keys[end], keys[f"{end}_code"]
        fixed_bits = np.where(np.isin(code, unsymbolized_ids), addresses, addresses & _PAGE_OFFSET_MASK)
        identity = [
            keys[f"{end}_dso"],
            code,
            fixed_bits,
            *(keys[name] for name in _PROCESS_KEYS if name in keys),
        ]
        groups, first_rows = group_rows(identity, len(rows))
        keys[end] = reduce_groups(addresses, groups, len(first_rows), by_maximum=True)[groups]
        if end == "from" and "start" in keys:
            keys["start"] = keys["start"] + (keys[end] - addresses) * (keys["start"] != 0)
    return replace(rows, table=rows.table._replace(keys=keys)).regroup(rows.by)
