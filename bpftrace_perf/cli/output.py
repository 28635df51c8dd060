"""Writes reports to standard output, or to the file of -o."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from bpftrace_perf.cli.terminal import log_warning
from bpftrace_perf.errors import ProfilerError, UsageError
from bpftrace_perf.formats.text import RenderOptions
from bpftrace_perf.session.output import (
    BINARY_OUTPUT_ERROR,
    Output,
    assign_to_sudo_user,
    build_output,
    is_stream,
    validate_output_path,
    write_chunks,
    write_file,
)


def pop_output(values: dict[str, Any], command_name: str, formats: Sequence[str]) -> Output:
    """Remove --format, -o and --limit from click's `values`, and validate them."""
    output = build_output(
        command_name,
        formats,
        values.pop("output_format"),
        values.pop("output_path"),
        values.pop("limit", None),
        values.pop("invert", False),
    )
    if output.format == "pprof" and output.path is None and sys.stdout.isatty():
        raise UsageError(BINARY_OUTPUT_ERROR)
    if output.limit and output.format not in ("table", "tree"):
        log_warning(f"--limit shortens only tables and trees: {output.format} has every row")
    return output


def get_render_options(output: Output) -> RenderOptions:
    options = RenderOptions(output.limit, is_inverted=output.is_inverted)
    if output.path is not None or not sys.stdout.isatty():
        return options
    is_styled = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return options._replace(
        width=os.get_terminal_size(sys.stdout.fileno()).columns or None, is_styled=is_styled
    )


def print_text(chunks: Iterable[str | bytes]) -> None:
    try:
        write_chunks(chunks, sys.stdout.buffer, sys.stdout.encoding)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ProfilerError(f"cannot write the report: {error.strerror}.") from None


def write_report(render: Callable[[], Iterable[str | bytes]], path: str | None) -> None:
    if path is None:
        print_text(render())
        return
    try:
        validate_output_path(path)  # again: the command may have made a recording there
        write_file(render(), path)
    except (OSError, ProfilerError) as error:
        log_warning(f"cannot write {path}, so the report goes to standard output")
        print_text(render())
        raise ProfilerError(f"{path}: {error.strerror if isinstance(error, OSError) else error}") from None


def write_stream(chunks: Iterable[str], path: str | None) -> None:
    """Write each chunk as it is generated, for a reader that follows the output."""
    if path is None:
        for chunk in chunks:
            print_text([chunk])
        return
    for index, chunk in enumerate(chunks):  # a run that cannot start leaves the file as it was
        try:
            is_new = not os.path.exists(path)
            with open(path, "a" if index or is_stream(path) else "w", encoding="utf-8") as file:
                if is_new:
                    assign_to_sudo_user(file.fileno())
                file.write(chunk)
        except OSError as error:
            error.filename = path  # a failed write does not set the exception's filename
            raise
