"""Lets several views take their samples from one ibs_op event, because the PMU has a single counter.

The first view opens the event. Each later view opens none, and its BPF program is a tail call of the previous one.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress

from bpftrace_perf.abi.perf_event import Attr
from bpftrace_perf.agent.session_worker import SessionWorker
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.events.plan import EventConfig


class IbsSharing:
    def __init__(self, all_plans: Iterable[EventConfig], engine: str) -> None:
        self._engine = engine
        self._sample_type = 0  # the fields that any view needs
        for plan in all_plans:
            self._sample_type |= plan.attr.sample_type if plan.is_shareable else 0
        self._last_workers: dict[Attr, SessionWorker] = {}  # the end of each event's chain of programs

    def open_view(
        self, plans: list[EventConfig], open_worker: Callable[[list[EventConfig], str], SessionWorker]
    ) -> SessionWorker:
        """Calls `open_worker` with the plans and the engine to use. A view on the raw engine opens its own event."""
        if len(plans) != 1 or not plans[0].is_shareable or self._engine == "raw":
            return open_worker(plans, self._engine)
        attr = plans[0].attr._replace(sample_type=self._sample_type)
        worker = None
        if previous_worker := self._last_workers.get(attr):
            # The attempt below reports the error, or falls back to the raw engine.
            with suppress(ProfilerError):
                worker = open_worker([plans[0]._replace(attr=attr, cpus=())], "bpf")
            if worker:
                worker.run.take_samples_from(previous_worker.run)
        worker = worker or open_worker([plans[0]._replace(attr=attr)], self._engine)
        if worker.run.engine_selections[0].sampler.engine == "bpf":
            self._last_workers[attr] = worker
        return worker
