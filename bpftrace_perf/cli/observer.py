"""Shows a Session's warnings and progress on standard error, and stops it on signals."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager

from bpftrace_perf.cli.signals import stop_on_signals
from bpftrace_perf.cli.startup import enable_garbage_collection
from bpftrace_perf.cli.terminal import Progress, log_warning
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.kernel.syscalls import (
    set_malloc_thresholds,
    tune_malloc_thresholds,
    use_single_malloc_arena,
)
from bpftrace_perf.session.session import ReadCallback, SampleCallback, Session, SessionObserver
lazy from bpftrace_perf.engines.live import LiveRun

_GC_THRESHOLD = 50_000  # the remaining imports of a short run then cause no collection


class TerminalObserver(SessionObserver):
    def __init__(self) -> None:
        self._logged_warnings: list[Diagnostic] = []
        self._repeat_count = 1

    def on_open(self, session: Session, run: LiveRun) -> None:
        self._repeat_count = session.request.repeat_count
        self.log_new_warnings(run.warnings)
        stop_on_signals(session.stop)

    def log_new_warnings(self, warnings: Iterable[Diagnostic]) -> None:
        new_warnings = [warning for warning in warnings if warning not in self._logged_warnings]
        self._logged_warnings += new_warnings
        for warning in new_warnings:
            log_warning(warning)

    @contextmanager
    def track_sampling(self, run: LiveRun, run_index: int) -> Iterator[SampleCallback]:
        prefix = f"run {run_index + 1} of {self._repeat_count}: " if self._repeat_count > 1 else ""
        uses_only_bpf = all(selection.sampler.engine == "bpf" for selection in run.engine_selections)
        with closing(Progress(" (Ctrl-C to stop)")) as progress:

            def show_sample_count(sample_count: int) -> None:
                progress.show(f"{prefix}{sample_count:,} samples")
                if uses_only_bpf:  # the raw engine needs the faster thresholds
                    tune_malloc_thresholds()

            show_sample_count(0)
            enable_garbage_collection(_GC_THRESHOLD)
            yield show_sample_count

    @contextmanager
    def track_reading(self) -> Iterator[ReadCallback]:
        set_malloc_thresholds(retains_blocks=True)  # or the arrays of every chunk cause new page faults
        use_single_malloc_arena()  # so that symbol tables reuse what the reading thread has freed
        with closing(Progress("")) as progress:

            def show_byte_count(read_bytes: int, total_bytes: int | None) -> None:
                enable_garbage_collection(_GC_THRESHOLD)
                total_text = f" of {total_bytes >> 20:,}" if total_bytes else ""
                progress.show(f"read {read_bytes >> 20:,} MB{total_text}")

            yield show_byte_count
