"""Renders a Report in any format, importing only what that format needs."""

from collections.abc import Iterator

from bpftrace_perf.formats.text import RenderOptions, render_table
from bpftrace_perf.model.report import Report


def render_report(
    report: Report, output_format: str, options: RenderOptions
) -> Iterator[str] | Iterator[bytes]:
    match output_format:
        case "json":
            from bpftrace_perf.formats.json import render_json

            return render_json(report)
        case "csv":
            from bpftrace_perf.formats.csv import render_csv

            return render_csv(report)
        case "folded":
            from bpftrace_perf.formats.folded import render_folded

            return render_folded(report)
        case "tree":
            from bpftrace_perf.formats.tree import render_tree

            return render_tree(report, options)
        case "html":
            from bpftrace_perf.formats.html.document import render_html

            return render_html(report)
        case "pprof":
            from bpftrace_perf.formats.pprof import render_pprof

            return render_pprof(report)
    return render_table(report, options)
