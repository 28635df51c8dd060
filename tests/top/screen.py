"""Drives the screen with Textual's pilot."""

import asyncio
import time
from contextlib import closing, contextmanager

from bpftrace_perf.cli.top import DEFAULT_FREQUENCY
from bpftrace_perf.engines.file import read_recording
from bpftrace_perf.formats.json import render_json
from bpftrace_perf.query.views import VIEWS
from bpftrace_perf.session.options import ProfileOptions
from bpftrace_perf.session.output import write_file
from bpftrace_perf.session.request import build_request
from bpftrace_perf.top.app import TopApp
from bpftrace_perf.top.delays import DelayTracker
from bpftrace_perf.top.groupings import add_drill_down_keys
from bpftrace_perf.top.sampling_thread import SamplingThread, Snapshot
from tests.tool import TIMEOUT_S


def make_request(view, events=(), stacks=False):
    return build_request(ProfileOptions(view.name, events=tuple(events), stacks=stacks), DEFAULT_FREQUENCY)


@contextmanager
def start_sampling(target, engine="raw", events=("page-faults",), stacks=False, view="profile"):
    with closing(
        SamplingThread(lambda view: make_request(view, events, stacks), target, engine, 0.1)
    ) as sampler:
        sampler.start(VIEWS[view])
        yield sampler


class ReplaySampler:
    """A fake SamplingThread that replays one recording as every interval, so that no PMU is needed."""

    error, has_ended, is_duration_over = None, False, False

    def __init__(self, view, path, *arguments):
        self.view, self.snapshot, self.on_change = VIEWS[view], None, lambda: None
        self._setup = make_request(self.view)
        self._result = read_recording(add_drill_down_keys(self._setup.query), str(path), *arguments)._replace(
            duration=1.0
        )
        self.advance()

    def find_unavailable_views(self):
        return set()

    def advance(self):
        self.snapshot = Snapshot.from_interval(self.snapshot, self._setup, self._result)
        self.on_change()


class Screen:
    def __init__(self, pilot):
        self.pilot, self.press = pilot, pilot.press

    @property
    def lines(self):
        page = self.pilot.app.page
        return [page.render_line(y).text.rstrip() for y in range(page.size.height)]

    @property
    def text(self):
        return "\n".join(self.lines)

    @property
    def selected_cells(self):
        [line] = [line for line in self.lines if line.startswith("▸")]
        return line[1:].split()

    async def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT_S
        while not condition():
            assert time.monotonic() < deadline, f"timeout on\n{self.text}"
            await asyncio.sleep(0.02)

    async def wait_for_text(self, text):
        await self.wait_until(lambda: text in self.text)


def run_app(sampler, steps, size=(80, 24)):
    async def run():
        app = TopApp(sampler, DelayTracker(), lambda report, path: write_file(render_json(report), path))
        async with app.run_test(size=size) as pilot:
            await pilot.pause()
            await steps(Screen(pilot))

    asyncio.run(run())
