"""What `offcpu` and `profile --wall` show of threads' states and waits."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from bpftrace_perf.model.order import compute_shares, get_row_counts, sort_rows
from bpftrace_perf.model.report import EventReport, Report
from bpftrace_perf.model.rows import Rows
from bpftrace_perf.query.keys import KEYS
from bpftrace_perf.util.arrays import Indices
from bpftrace_perf.util.escaping import escape_unprintable
from bpftrace_perf.util.table import RaggedArray, group_rows
from bpftrace_perf.views.columns import format_duration, make_duration_column
from bpftrace_perf.views.hot_spots import (
    MAX_FINDINGS,
    MIN_SHARE,
    format_row_function,
    get_key_text,
    regroup_by_available_keys,
)
from bpftrace_perf.views.tables import compute_breakdowns
from bpftrace_perf.views.text_table import TextColumn

_KERNEL_ENTRY_PREFIXES = ("entry_SYSCALL", "asm_sysvec", "asm_common_interrupt", "el0t_", "system_call_")
_STATE_PHRASES = {
    "runnable": "waiting for a CPU",
    "uninterruptible": "in uninterruptible sleep",
    "running": "on the CPU",
}


def make_period_column(rows: Rows, row_indices: Indices) -> TextColumn:
    """Return each row's duration, under a heading that differs from that of the key `time`."""
    return make_duration_column("total" if "time" in rows.by else "time", rows["period"][row_indices])


def describe_states(heading: str, event: EventReport) -> Iterator[str]:
    if not event.totals["period"]:
        return
    shares = []
    if "state" in event.rows.by:
        states = event.rows.regroup(("state",))
        shares = sorted(
            zip(compute_shares(states).tolist(), map(str, states.key_values("state")), strict=True)
        )
    parts = ", ".join(f"{share:.1%} {state}" for share, state in reversed(shares))
    yield f"{heading}, summed over threads: {format_duration(event.totals['period'])}" + (
        f" ({parts})." if parts else "."
    )


def describe_waits(subject: str, all_rows: Rows) -> Iterator[str]:
    rows = regroup_by_available_keys(all_rows, "state", "symbol")
    shares = np.nan_to_num(compute_shares(rows))
    for index in np.argsort(-shares)[: MAX_FINDINGS if rows.by else 0]:
        row = rows.take(np.array([index]))
        state, function = get_key_text(row, "state"), format_row_function(row)
        if (get_key_text(row, "symbol") or "[").startswith("["):  # a placeholder
            function = None
        parts = [state and _STATE_PHRASES.get(state, state), function and f"in {function}"]
        if shares[index] >= MIN_SHARE and any(parts):
            sentence = f"{shares[index]:.0%} of {subject} is {' '.join(filter(None, parts))}"
            if row.has("wait"):
                count, mean = int(row["wait.samples"][0]), format_duration(row.mean("wait")[0])
                sentence += (
                    f": {count:,} waits of {mean} on average" if count > 1 else f": one wait of {mean}"
                )
            yield sentence + "."


def _find_symbol_depths(rows: Rows) -> tuple[Indices, RaggedArray, Indices]:
    """Group `rows` by stack and symbol. Return each row's group, and each group's stack and symbol index in it."""
    keys = rows.table.keys
    groups, first_rows = group_rows([keys["stack"], keys["symbol"]], len(rows))
    stacks = rows.names.get_frame_ids(keys["stack"][first_rows])
    owners = stacks.get_row_indices()
    matches = np.flatnonzero(stacks.words == keys["symbol"][first_rows][owners])[::-1]
    depths = np.zeros(len(first_rows), np.intp)
    depths[owners[matches]] = matches - stacks.starts[owners[matches]]  # the innermost match is assigned last
    return groups, stacks, depths


def has_wait_sites(event: EventReport, rows: Rows) -> bool:
    """Whether `rows` have stacks that continue past their `symbol`, down to the scheduler."""
    return bool(event.info.thread_time) and {"symbol", "stack"} <= set(rows.by)


def get_symbol_depths(rows: Rows) -> Indices:
    """Return how many frames of each row's stack its `symbol` calls."""
    groups, _, depths = _find_symbol_depths(rows)
    return depths.take(groups)


def cut_stacks_at_symbols(rows: Rows) -> Rows:
    """Return `rows` with stacks that end in the row's `symbol`."""
    groups, stacks, depths = _find_symbol_depths(rows)
    callers = rows.names.intern_stacks(
        RaggedArray(stacks.words, stacks.starts + depths, stacks.lengths - depths)
    )
    return replace(rows, table=rows.table._replace(keys=rows.table.keys | {"stack": callers[groups]}))


def split_stacks_at_symbols(
    report: Report, rows: Rows, hidden_keys: Collection[str], limit: int
) -> tuple[Rows, list[TextColumn]]:
    """Return `rows` with stacks that end in the row's function, so that the table lists its callers.

    Also return the main table's column for the function that it called to wait, if `rows` have stacks.
    """
    if not {"symbol", "stack"} <= set(rows.by) or report.order.has_children:
        return rows, []
    keys = rows.table.keys
    groups, stacks, depths = _find_symbol_depths(rows)
    callees = np.append(stacks.words, np.uint64(0))[np.where(depths > 0, stacks.starts + depths - 1, -1)]

    by = tuple(name for name in rows.by if name not in (*hidden_keys, "stack"))
    listed_rows = sort_rows(rows.regroup(by), report.view, report.order)
    listed_rows = listed_rows.take(
        np.flatnonzero(get_row_counts(listed_rows) >= report.order.min_count)[:limit]
    )
    # `to_symbol` is the key of a called function.
    callee_key = KEYS["to_symbol"].name
    callee_rows = replace(rows, table=rows.table._replace(keys=keys | {callee_key: callees[groups]}))
    breakdowns = compute_breakdowns(callee_rows, listed_rows, callee_key, 1)
    texts = (str(breakdown[0][0] or "") if breakdown else "" for breakdown in breakdowns)
    cells = ["" if text.startswith(_KERNEL_ENTRY_PREFIXES) else escape_unprintable(text) for text in texts]
    return cut_stacks_at_symbols(rows), [TextColumn("waits in", cells, False)] if any(cells) else []
