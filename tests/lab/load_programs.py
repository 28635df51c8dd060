"""Submits each kind of BPF program to this kernel's verifier, and prints the name of each that loads. It needs no PMU."""

import os
from dataclasses import replace

from bpftrace_perf.abi.hazard_sources import get_ibs_source
from bpftrace_perf.abi.perf_event import Attr, EventType
from bpftrace_perf.abi.sample_fields import SampleType
from bpftrace_perf.abi.weights import IBS, Processor, WeightModel
from bpftrace_perf.engines.bpf.sampler import BpfSampler
from bpftrace_perf.engines.bpf.tracepoint_sampler import BpfTracepointSampler
from bpftrace_perf.engines.bpf.wait_sampler import BpfWaitSampler
from bpftrace_perf.events.plan import EventConfig
from bpftrace_perf.kernel.machine import get_online_cpus
from bpftrace_perf.kernel.pmus import Pmu
from bpftrace_perf.query.branch_queries import build_preset_query
from bpftrace_perf.query.query import build_query
from bpftrace_perf.query.views import VIEWS
from bpftrace_perf.target.target import Target
from tests.lab.server import compile_on_host

_IBS_PMU = Pmu(
    "ibs_op", "/sys/bus/event_source/devices/software"
)  # no event is opened, so the PMU type is irrelevant
_PLAN = EventConfig("cycles", Attr(0, 0, 1000), None, WeightModel(("latency", "instruction", "retire")))
_PRECISE_PLAN = _PLAN._replace(attr=_PLAN.attr.with_precise_ip(2)._replace(sample_type=SampleType.CALLCHAIN))
_IBS_PLAN = EventConfig("ibs_op", Attr(_IBS_PMU.type, 0, 4096), None, IBS, pmu=_IBS_PMU)
_STACK_QUERY = build_query(VIEWS["profile"], stacks=True)

# Together these enable all conditional code in bpf/ for x86-64, except that for pid namespaces.
PROGRAMS = {
    "plain": (build_query(VIEWS["profile"]), _PLAN),
    "frame pointers": (replace(_STACK_QUERY, call_graph="fp"), _PLAN),
    "unwinder with task filter": (_STACK_QUERY, _PLAN._replace(needs_task_filter=True)),
    "precise stacks with a filter": (build_query(VIEWS["mem"], (), "latency > 9", True), _PRECISE_PLAN),
    "Python lines": (replace(_STACK_QUERY, call_graph="fp", resolves_locations=True), _PLAN),
    "registers with stacks": (build_query(VIEWS["mem"], stacks=True).with_computed_addresses(), _PLAN),
    "weights": (build_query(VIEWS["stages"]), _PLAN),
    "branches with stacks": (build_query(VIEWS["branches"], stacks=True), _PLAN),
    "blocks": (build_preset_query(VIEWS["branches"], ["--blocks"], (), "", False), _PLAN),
    "shared IBS event with cgroup filter": (build_query(VIEWS["c2c"]), _IBS_PLAN._replace(cgroup_id=1)),
    "concurrency on a clock": (build_query(VIEWS["c2c"]).with_computed_addresses(), _PLAN),
    "IBS hazards": (
        build_query(VIEWS["hazards"]),
        _IBS_PLAN._replace(hazards=get_ibs_source(Processor(""), is_fetch=False)),
    ),
    "tracepoint": (
        _STACK_QUERY,
        _PLAN._replace(name="sched:sched_switch", attr=Attr(EventType.TRACEPOINT, 0, 10)),
    ),
    "waits": (
        build_query(VIEWS["offcpu"], ("time", "symbol", "cgroup"), "wait > 9"),
        _PLAN._replace(needs_task_filter=True),
    ),
    "wall time of a cgroup": (
        replace(build_query(VIEWS["profile"], is_wall=True), call_graph="fp"),
        _PLAN._replace(cgroup_id=1),
    ),
}


def load_sampler(query, plan):
    """Raises with the verifier's message."""
    if plan.attr.type == EventType.TRACEPOINT:
        return BpfTracepointSampler(query, plan, get_online_cpus(), Target(pids=(os.getpid(),)))
    return (BpfWaitSampler if query.follows_scheduler else BpfSampler)(query, plan, get_online_cpus())


if __name__ == "__main__":
    if request_directory := os.environ.get("LAB_HOST_COMPILER"):
        compile_on_host(request_directory)
    for name, (query, plan) in PROGRAMS.items():
        sampler = load_sampler(query, plan)
        if sampler.python_reader:
            sampler.python_reader.load()
        sampler.close()
        print(name)
