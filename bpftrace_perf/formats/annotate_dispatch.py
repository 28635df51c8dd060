"""Selects the renderer of an annotated function or type."""

from collections.abc import Iterator

from bpftrace_perf.formats import annotate, annotate_type
from bpftrace_perf.formats.text import RenderOptions
from bpftrace_perf.views.annotate import Annotation
from bpftrace_perf.views.annotate_type import TypeAnnotation


def render_annotation(
    annotation: Annotation | TypeAnnotation, output_format: str, options: RenderOptions
) -> Iterator[str]:
    is_json = output_format == "json"
    if isinstance(annotation, Annotation):
        return annotate.render_json(annotation) if is_json else annotate.render_table(annotation, options)
    return (
        annotate_type.render_json(annotation) if is_json else annotate_type.render_table(annotation, options)
    )
