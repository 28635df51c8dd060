"""Renders the breakdowns in Prometheus's text format.

prometheus_client validates and escapes every label in each exposition, so its text of a series is cached.
"""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from itertools import batched
from typing import NamedTuple

from prometheus_client.metrics_core import Metric
from prometheus_client.openmetrics.exposition import generate_latest
from prometheus_client.utils import floatToGoString

from bpftrace_perf.agent.breakdowns import LATENCY_BOUNDS, Breakdown, Counts, build_labels
from bpftrace_perf.agent.series import LabelValues

METRIC_PREFIX = "bpftrace_perf_"

_Prefixes = dict[LabelValues, Sequence[str]]  # by row, each series' line up to its value


class _Series(NamedTuple):
    """One of the series that a row has in a metric."""

    suffix: str
    labels: dict[str, str]
    value_index: int


# A row's values are the count, the sum, and the cumulative count at each bound.
_HISTOGRAM_SERIES = (
    *(_Series("_bucket", {"le": str(bound)}, index) for index, bound in enumerate(LATENCY_BOUNDS, 2)),
    _Series("_bucket", {"le": "+Inf"}, 0),
    _Series("_count", {}, 0),
    _Series("_sum", {}, 1),
)


class _MetricCollector(NamedTuple):
    metrics: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics


def render_metrics(metrics: Iterable[Metric]) -> bytes:
    """Uses the OpenMetrics writer, because the module of the other imports urllib and wsgiref: 1 MB of RSS.

    For these metrics, the formats differ only in the suffix of a counter's name in its header, and in the last line.
    """
    renamed_metrics = list(map(copy, metrics))
    for metric in renamed_metrics:
        metric.name += "_total" * (metric.type == "counter")
    text: bytes = generate_latest(_MetricCollector(renamed_metrics))  # type: ignore[no-untyped-call]
    return text.removesuffix(b"# EOF\n")


def _iter_metrics(breakdown: Breakdown) -> Iterator[tuple[Metric, Sequence[_Series]]]:
    subject = breakdown.subject
    name_prefix, help_suffix = (f"{subject}_", f", by {subject}") if subject else ("", "")
    for index, (name, description) in enumerate(
        zip(breakdown.metric_names, breakdown.descriptions, strict=True)
    ):
        metric_type = "histogram" if breakdown.is_histogram else "counter"
        metric = Metric(METRIC_PREFIX + name_prefix + name, description + help_suffix, metric_type)
        yield metric, _HISTOGRAM_SERIES if breakdown.is_histogram else [_Series("_total", {}, index)]


class BreakdownRenderer:
    def __init__(self) -> None:
        self._prefixes: dict[tuple[Breakdown, str], _Prefixes] = {}  # by breakdown and metric name

    def render_tables(self, tables: Iterable[tuple[Breakdown, Counts]]) -> bytes:
        """Calls must not overlap. The cache keeps only the rows of `tables`."""
        previous_prefixes, self._prefixes = self._prefixes, {}
        lines_by_metric: dict[str, list[str]] = {}
        for breakdown, rows in tables:
            for metric, row_series in _iter_metrics(breakdown):
                prefixes = previous_prefixes.get((breakdown, metric.name), {})
                self._prefixes[breakdown, metric.name] = prefixes
                header = _update_prefixes(prefixes, breakdown, rows, metric, row_series)
                value_indices = [*enumerate(series.value_index for series in row_series)]
                lines_by_metric.setdefault(metric.name, header).extend(
                    prefixes[label_values][series_index] + floatToGoString(values[value_index])  # type: ignore[no-untyped-call]
                    for label_values, values in rows.items()
                    for series_index, value_index in value_indices
                )
        return "".join("\n".join(lines) + "\n" for lines in lines_by_metric.values()).encode()


def _update_prefixes(
    prefixes: _Prefixes, breakdown: Breakdown, rows: Counts, metric: Metric, row_series: Sequence[_Series]
) -> list[str]:
    """Give `prefixes` the keys of `rows`, and return the HELP and TYPE lines of the empty `metric`."""
    new_rows = rows.keys() - prefixes.keys()
    for label_values in new_rows:
        labels = dict(breakdown.source_labels) | build_labels(breakdown.keys, label_values)
        for series in row_series:
            metric.add_sample(metric.name + series.suffix, labels | series.labels, 0)
    help_line, type_line, *lines, _ = render_metrics([metric]).decode().split("\n")
    new_prefixes = (line.rpartition(" ")[0] + " " for line in lines)
    prefixes.update(zip(new_rows, batched(new_prefixes, len(row_series), strict=True), strict=True))
    for label_values in prefixes.keys() - rows.keys() if len(prefixes) > len(rows) else ():
        del prefixes[label_values]
    return [help_line, type_line]
