"""Summary sentences for a report. None is generated from too few samples."""

from itertools import chain, islice

from bpftrace_perf.model.order import (
    get_row_counts,
)
from bpftrace_perf.model.report import Report
from bpftrace_perf.views.base import load_view
from bpftrace_perf.views.bursts import describe_bursts
from bpftrace_perf.views.hot_spots import MAX_FINDINGS

_MIN_TOTAL_SAMPLES = 100  # bounds the standard error of a share at 5 percentage points


def build_findings(report: Report) -> list[str]:
    scope = " matching --where" if report.where else ""  # follows the noun that a share is of
    sentences = (
        f"{event.name}: {sentence}" if len(report.events) > 1 else sentence
        for event in report.events
        if get_row_counts(event.rows).sum() >= _MIN_TOTAL_SAMPLES or event.info.thread_time
        for sentence in chain(
            describe_bursts(report, event), load_view(report.view).generate_findings(event, scope)
        )
    )
    return list(islice(sentences, MAX_FINDINGS))
