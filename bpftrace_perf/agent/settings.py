"""The agent's validated settings. docs/agent.md describes each one."""

import os
from dataclasses import replace
from typing import NamedTuple

from bpftrace_perf.session.options import ProfileOptions
from bpftrace_perf.session.request import ProfileRequest, build_request, get_view
from bpftrace_perf.target.target import Target
from bpftrace_perf.views.base import load_view

DEFAULT_FREQUENCY = 19  # prime, to avoid phase-locking with timers


class ViewConfig(NamedTuple):
    # The request's target and engine are unused: those of Settings apply to all views.
    request: ProfileRequest
    is_optional: bool = False  # omitted if the hardware does not support it


class Settings(NamedTuple):
    views: tuple[ViewConfig, ...]
    target: Target
    engine: str = "auto"
    interval: float = 60
    budget: float | None = 0.005  # a fraction of the profiled CPUs
    sample_cost: float = 15e-6  # seconds in the kernel; `scripts/bench agent.sample_cost` measures it
    dir: str | None = None
    max_age: float = 7 * 86400
    max_size: int = 1 << 30
    listen: str | None = None
    max_series: int = 2000
    token_file: str | None = None
    no_auth: bool = False
    tls_cert: str | None = None
    tls_key: str | None = None


def get_state_directory() -> str:
    """Return the default of --dir."""
    if os.geteuid() == 0:
        return "/var/lib/bpftrace-perf"
    return (os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")) + "/bpftrace-perf"


def build_view_request(options: ProfileOptions, stacks: bool | None = None) -> ProfileRequest:
    """Validate `options`, with the agent's default keys and frequency. If `stacks` is None, the view decides."""
    view = get_view(options.view)
    implementation = load_view(view)
    if stacks is None:
        stacks = implementation.agent_takes_stacks and not options.by
    by = options.by or (*implementation.get_agent_keys(view), *(["state"] if options.wall else []))
    if view.measures_waits:  # -F applies to all of the agent's views
        options = options._replace(frequency=None)
    request = build_request(options._replace(by=by, stacks=stacks), DEFAULT_FREQUENCY)
    return replace(request, query=replace(request.query, has_implicit_keys=not options.by))
