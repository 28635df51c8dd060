"""The tables of `c2c`."""

from collections.abc import Iterator

import numpy as np

from bpftrace_perf.model.contention import sum_contended_loads
from bpftrace_perf.model.order import compute_shares
from bpftrace_perf.model.report import EventReport
from bpftrace_perf.model.rows import Float64Array, Rows
from bpftrace_perf.views.c2c.cache_lines import (
    LINE_KEYS,
    CacheLine,
    analyze_cache_lines,
    measures_concurrency,
    reports_contention,
)
from bpftrace_perf.views.columns import format_key_value, make_key_columns, make_number_column
from bpftrace_perf.views.text_table import UNKNOWN, TextColumn, TextTable

_MAX_DETAILED_LINES = 5
_MAX_IDS = 4
_COUNT_HEADINGS = {
    "local_hitm": ("local", "HITM"),
    "remote_hitm": ("remote", "HITM"),
    "peer_hits": ("peer", ""),
    "concurrent": ("concurrent", ""),
    "loads": ("loads", ""),
    "stores": ("stores", ""),
}


def get_sharing_caption(event: EventReport) -> str:
    if event.info.address_source == "instruction":
        return "A sample is concurrent if another CPU used its line meanwhile and one of them wrote; share is of those."
    if reports_contention(event.rows):
        return "A HITM is a load that took its line from another CPU's modified copy; share is of those and peer hits."
    return "This event reports no HITM, so contention is unknown. Listed are the lines that one thread writes and another uses."


def _describe_unlisted(event: EventReport, line_count: int) -> str:
    """Return the text that replaces an empty table."""
    if measures_concurrency(event.rows):
        return f"None of the {line_count:,} lines sampled was written by one CPU while another used it."
    if not reports_contention(event.rows):
        return f"The samples show no such line among {line_count:,}, which does not rule out contention."
    return f"None of the {line_count:,} lines sampled was taken from another CPU's cache."


def compute_cpu_time_shares(event: EventReport, rows: Rows) -> Float64Array:
    """Return the concurrent time of `rows` as a fraction of the target's CPU time."""
    shares: Float64Array = rows["concurrent.period"] / max(
        event.totals.get("cpu_period", event.totals["period"]), 1
    )
    return shares


def build_c2c_tables(event: EventReport, limit: int) -> Iterator[TextTable]:
    assert event.accesses is not None
    has_address, is_clock = event.rows.table.keys["cacheline"] != 0, measures_concurrency(event.rows)
    is_reported = is_clock or reports_contention(event.rows)
    if is_reported:
        is_listed = sum_contended_loads(event.rows) > 0
    else:
        is_listed = event.accesses.regroup(LINE_KEYS).find_parent_rows(event.rows) >= 0
    contended = np.flatnonzero(is_listed & has_address)
    footers = []
    if addressless_count := int(sum_contended_loads(event.rows)[~has_address].sum()):
        footers.append(f"{addressless_count:,} contended loads that have no data address")
    if not len(contended):
        if footers or not has_address.any():
            yield TextTable(
                [], footer=f"No line is known for the {(footers or ['samples: none has a data address'])[0]}."
            )
        else:
            line_count = len(event.rows.take(has_address).regroup(LINE_KEYS))
            yield TextTable([], footer=_describe_unlisted(event, line_count))
        return
    top_rows = event.rows.take(contended[:limit])
    lines = analyze_cache_lines(top_rows, event.accesses)
    families = [family for family in _COUNT_HEADINGS if event.rows.has(family)]
    columns = (
        [make_number_column("share", compute_shares(event.rows)[contended[:limit]], ".1%")]
        if is_reported
        else []
    )
    if is_clock:
        columns.append(make_number_column("CPU time", compute_cpu_time_shares(event, top_rows), ".1%"))
    columns += [
        make_number_column(_COUNT_HEADINGS[name][0], top_rows[f"{name}.samples"])._replace(
            group=_COUNT_HEADINGS[name][1]
        )
        for name in families
    ]
    columns += make_key_columns(top_rows)
    columns += make_verdict_columns(lines)
    if omitted_count := len(contended) - len(top_rows):
        footers.insert(
            0, f"{omitted_count:,} more {'contended' if is_reported else 'shared'} lines (--limit)"
        )
    yield TextTable(columns, footer=f"Not shown: {'; '.join(footers)}" if footers else "")
    distinct = {
        id(line): (address, line)
        for address, line in zip(top_rows.key_values("cacheline"), lines, strict=True)
    }
    for address, line in list(distinct.values())[:_MAX_DETAILED_LINES]:
        yield _build_offset_table(str(address), line, families)


def make_verdict_columns(lines: list[CacheLine]) -> list[TextColumn]:
    return [
        TextColumn("verdict", [line.sharing_type or UNKNOWN for line in lines], False),
        TextColumn("data", [format_key_value(", ".join(line.data)) for line in lines], False, is_key=True),
    ]


def _format_ids(ids: set[int]) -> str:
    ordered = sorted(ids)
    suffix = f" +{len(ordered) - _MAX_IDS}" if len(ordered) > _MAX_IDS else ""
    return ",".join(map(str, ordered[:_MAX_IDS])) + suffix or UNKNOWN


def _build_offset_table(address: str, line: CacheLine, families: list[str]) -> TextTable:
    offsets = line.offsets
    code = (
        dict.fromkeys(format_key_value(symbol) for (symbol, _), _ in offset.code.most_common(3))
        for offset in offsets
    )
    kinds = [offset.sharing or UNKNOWN for offset in offsets]
    return TextTable(
        [
            TextColumn(address, [f"+{offset.offset:#x}" for offset in offsets]),
            *(
                TextColumn(
                    _COUNT_HEADINGS[name][0],
                    [f"{offset.counts[name]:,}" for offset in offsets],
                    group=_COUNT_HEADINGS[name][1],
                )
                for name in families
            ),
            *([TextColumn("sharing", kinds, False)] if set(kinds) != {UNKNOWN} else []),
            TextColumn("readers", [_format_ids(offset.readers) for offset in offsets], False),
            TextColumn("writers", [_format_ids(offset.writers) for offset in offsets], False),
            TextColumn("CPUs", [_format_ids(offset.cpus) for offset in offsets], False),
            TextColumn("data", [format_key_value(offset.label) for offset in offsets], False),
            TextColumn("code", list(map(", ".join, code)), False),
        ],
        title=f"Inside the line at {address}",
    )
