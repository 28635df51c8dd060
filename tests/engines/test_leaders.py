"""An event that requires a group leader, as mem-loads does on Sapphire Rapids."""

import os

from bpftrace_perf.engines.raw import RawSampler
from bpftrace_perf.events import attr_probing
from bpftrace_perf.events.syntax import parse_event
from tests.records.reading import run_in_process


def test_group_leader_is_attached_to_the_ring_buffer_for_throttle_records(monkeypatch):
    attached_cpus, attach = [], RawSampler.attach
    monkeypatch.setattr(attr_probing, "get_group_leader", lambda event, pmus: parse_event("dummy", pmus))
    monkeypatch.setattr(
        RawSampler, "attach", lambda *arguments: attached_cpus.append(arguments[2]) or attach(*arguments)
    )
    run_in_process("profile", "-e", "page-faults:u", "--engine", "raw", "--by", "pid", "--", "true")

    assert attached_cpus.count(min(os.sched_getaffinity(0))) == 2
