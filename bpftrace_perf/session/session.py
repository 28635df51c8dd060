"""Plans, runs and reports a ProfileRequest."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.events.plan import EventConfig, plan_events
from bpftrace_perf.events.syntax import split_events
from bpftrace_perf.events.wait_events import plan_wait_event
from bpftrace_perf.kernel.pmus import find_pmus
from bpftrace_perf.model.aggregate import StringTable
from bpftrace_perf.model.report import Report, build_report
from bpftrace_perf.model.result import Result
from bpftrace_perf.session.request import ProfileRequest, RecordingInput
from bpftrace_perf.target.workload import Workload

if TYPE_CHECKING:
    from bpftrace_perf.engines.live import LiveRun

SampleCallback = Callable[[int], None]  # receives the sample count
ReadCallback = Callable[[int, int | None], None]  # receives the bytes read, and the total size if known


class SessionObserver:
    """Receives a Session's progress. This base class ignores it."""

    def on_open(self, session: Session, run: LiveRun) -> None:
        """Called once, when the first run's events are open and before its command starts."""

    def track_sampling(self, run: LiveRun, run_index: int) -> AbstractContextManager[SampleCallback | None]:
        return nullcontext()

    def track_reading(self) -> AbstractContextManager[ReadCallback | None]:
        return nullcontext()


class Session:
    """run() does everything. `top`, the agent and `doctor` call the steps, as they manage the runs themselves.

    Each engine is imported on first use, to keep start-up short.
    """

    def __init__(self, request: ProfileRequest, observer: SessionObserver | None = None) -> None:
        self.request = request
        # The error that ended a series of runs after the first run.
        self.repeat_error: ProfilerError | None = None
        self._observer = observer or SessionObserver()
        self._run: LiveRun | None = None
        self._was_stopped = False

    def plan_events(self, shared_pmus: frozenset[str] = frozenset()) -> list[EventConfig]:
        query, options = self.request.query, self.request.sampling._replace(shared_pmus=shared_pmus)
        plans = [plan_wait_event(query, options)] if query.follows_scheduler else plan_events(query, options)
        if any(plan.computes_addresses for plan in plans):
            from bpftrace_perf.session.attribution_check import require_attribution

            try:
                require_attribution()
            except ProfilerError:
                # On Zen 3 the clock was only preferred: IBS still shows how lines are shared.
                if options.events or query.view.source != "accesses" or "ibs_op" not in find_pmus():
                    raise
                return plan_events(query, options._replace(events=["ibs_op//"]))
        return plans

    def create_run(self, plans: list[EventConfig] | None = None, workload: Workload | None = None) -> LiveRun:
        """Return a run that opens its events on entry. A `workload` that is passed in outlives the run."""
        from bpftrace_perf.engines.live import LiveRun

        request = self.request
        if plans is None:
            request.target.validate()  # a wrong target is reported before a missing PMU
            plans = self.plan_events()
        return LiveRun(request.query, plans, request.target, request.engine, workload)

    def build_report(self, result: Result) -> Report:
        return build_report(self.request.query, result, self.request.order)

    def describe_plans(self) -> list[dict[str, Any]]:
        """Return how each event is opened. A command is forked to open the events on, but never executed."""
        from bpftrace_perf.session.dry_run import describe_sampling_plan

        request = self.request
        target = request.target._replace(command=request.target.command or ("true",))
        with Session(replace(request, target=target)).create_run() as run:
            return [describe_sampling_plan(request.query, selection) for selection in run.engine_selections]

    def run(self) -> Report:
        return (
            self._repeat_runs() if self.request.repeat_count > 1 else self.build_report(self.collect_result())
        )

    def collect_result(self) -> Result:
        """Read the recording, or sample the target once."""
        if self.request.recording:
            return self._read_recording(self.request.recording)
        with self.create_run() as self._run:
            self._observer.on_open(self, self._run)
            return self._sample(self._run, 0)

    def stop(self) -> None:
        """End the current run early, and start no other. Safe to call from a signal handler."""
        self._was_stopped = True
        if self._run:
            self._run.stop()

    def _sample(self, run: LiveRun, run_index: int) -> Result:
        with self._observer.track_sampling(run, run_index) as on_progress:
            (result,) = run.iter_results(on_progress=on_progress)
        return result

    def _read_recording(self, recording: RecordingInput) -> Result:
        from bpftrace_perf.engines.file import read_recording
        from bpftrace_perf.symbols.files.recorded_files import SymbolSources

        event_names = [name for text in self.request.sampling.events for name in split_events(text)]
        sources = SymbolSources(recording.symfs, recording.kallsyms, recording.binaries)
        processor_type = None
        if self.request.query.follows_scheduler:
            from bpftrace_perf.engines.recorded_waits import WaitRecordingProcessor

            processor_type = WaitRecordingProcessor
        with self._observer.track_reading() as on_progress:
            return read_recording(
                self.request.query, recording.path, event_names, sources, on_progress, processor_type
            )

    def _repeat_runs(self) -> Report:
        """Return the sum of the runs. If one after the first fails, set `repeat_error` and sum the others."""
        from bpftrace_perf.model.merging import apply_query, merge_runs
        from bpftrace_perf.model.renaming import rename_report

        names, repeat_count = StringTable(), self.request.repeat_count
        reports = [rename_report(self.build_report(self.collect_result()), names)]
        while len(reports) < repeat_count and not self._was_stopped:
            try:
                with self.create_run() as self._run:
                    if self._was_stopped:  # while the events were being opened
                        break
                    result = self._sample(self._run, len(reports))
            except ProfilerError as error:
                if not self._was_stopped:
                    self.repeat_error = ProfilerError(f"run {len(reports) + 1} of {repeat_count}: {error}")
                break
            reports.append(rename_report(self.build_report(result), names))
        report = apply_query(merge_runs(reports), (), "", self.request.order)
        return replace(report, partial=report.partial or len(reports) < repeat_count)
