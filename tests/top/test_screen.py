import json
import os
import re

import pytest
from textual.events import Key

from bpftrace_perf.query.views import VIEWS
from bpftrace_perf.symbols.files.recorded_files import SymbolSources
from bpftrace_perf.target.target import Target
from tests.lab.record_demo import DESTINATION, generate_demo_samples
from tests.tool import ENGINES, Report, send_input, start_process
from tests.top.screen import ReplaySampler, run_app, start_sampling


def make_replay_sampler(view, event="mem-loads"):
    return ReplaySampler(
        view,
        DESTINATION / "synthetic.data",
        [event],
        SymbolSources(None, None, (str(DESTINATION / "kvstore"),)),
    )


def make_command_target(*arguments):
    return Target(tuple(map(str, arguments)))


@pytest.mark.parametrize("engine", ENGINES)
def test_enter_drills_down_to_instruction_and_callers(needs_root, faults, engine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    async def run_steps(screen):
        await screen.wait_for_text("exited with status 3")
        assert f"page-faults  {engine}  period 1" in screen.lines[1] and "0 lost" in screen.lines[1]
        assert {"5,000", "touch"} <= set(screen.selected_cells)
        await screen.press("g")
        assert "queued" in screen.text
        for heading in ("dso", "symbol", "code"):
            await screen.press("enter")
            assert screen.lines[3].split()[-1] == heading
        assert screen.selected_cells[0] == "100.0%" and screen.selected_cells[-1].startswith("touch+0x")
        await screen.press("escape", "c")
        assert screen.selected_cells == ["100.0%", "5,000", "touch"]
        assert [line.split() for line in screen.lines[5:8]] == [
            ["100.0%", "5,000", "└", "fault"],
            ["60.0%", "3,000", "├", "hot"],
            ["60.0%", "3,000", "│", "└", "main"],
        ]
        await screen.press("down", "down", "down", "d")
        assert screen.lines[3].split()[-1] == "callees" and screen.selected_cells[-1] == "main"
        assert screen.lines[5].split()[2:] == ["3,000", "├", "hot"]
        await screen.press("down", "c")
        assert screen.selected_cells[1:] == ["3,000", "hot"] and screen.lines[5].endswith("└ main")
        await screen.press("escape", "escape", "escape", "i")
        assert "children" in screen.lines[3]
        assert any(line.split()[-1:] == ["main"] and "100.0%" in line for line in screen.lines)
        await screen.press("w")
        await screen.wait_for_text("Saved")

    with start_sampling(
        make_command_target(faults, "hot", 3000, "paths", 1, 0, 2000, "exit", 3), engine, stacks=True
    ) as sampler:
        run_app(sampler, run_steps, (120, 24))
    [saved] = tmp_path.iterdir()
    report = Report(json.loads(saved.read_text()))
    assert report.event["by"] == ["comm", "dso", "symbol", "stack"]
    assert report.samples("symbol")["touch"] == 5000
    assert len({json.dumps(row["keys"]) for row in report.event["rows"]}) == len(report.event["rows"])


def test_workload_survives_view_switches_and_its_output_is_captured(needs_root, faults, tmp_path, capfd):
    start_fifo = tmp_path / "go"
    os.mkfifo(start_fifo)
    script = f"echo out; echo err >&2; read line <{start_fifo}; exec {faults} hot 4000"

    async def run_steps(screen):
        await screen.wait_for_text("samples")
        await screen.press("2")  # with page faults as its event, `mem` runs anywhere
        await screen.wait_for_text("samples")
        assert sampler.snapshot.setup.query.view.name == "mem"
        await screen.press("1")
        await screen.wait_for_text("samples")
        start_fifo.write_text("\n")
        await screen.wait_for_text("exited with status 0")
        assert {"4,000", "touch"} <= set(screen.selected_cells)
        await screen.press("2")
        assert "the target has ended" in screen.text
        await screen.press("1")
        assert "4,000" in screen.selected_cells

    with start_sampling(make_command_target("sh", "-c", script)) as sampler:
        run_app(sampler, run_steps)
    assert sampler.get_command_output() == b"out\nerr\n"
    assert capfd.readouterr() == ("", "")


def test_unsupported_view_shows_error_and_callers_key_enables_stacks(needs_root, faults):
    async def run_steps(screen):
        await screen.wait_for_text("samples")
        await screen.wait_until(lambda: "branches" not in screen.lines[0])
        assert "profile" in screen.lines[0]
        await screen.press("t", str(list(VIEWS).index("branches") + 1))
        await screen.wait_for_text("branches: cannot")  # no software event has branch records
        await screen.press("1")
        send_input(target)
        await screen.wait_for_text("1,000")
        await screen.press("c")
        await screen.wait_for_text("No samples")
        send_input(target)
        await screen.wait_for_text("target ended")
        assert "2,000" in screen.selected_cells and screen.lines[6].endswith("└ hot")

    with start_process(faults, "wait", "ready", "hot", 1000, "wait", "again", "hot", 2000) as target:
        target.stdout.readline()
        with start_sampling(Target(pids=(target.pid,))) as sampler:
            run_app(sampler, run_steps, (120, 24))


def test_control_characters_and_markup_are_escaped(needs_root, faults):
    async def run_steps(screen):
        await screen.wait_for_text("exited")
        await screen.press("g", "enter")
        assert r"\x1b[2J[b]\n\x9b" in screen.lines[2]
        await screen.press("escape")
        assert r"\x1b[2J[b]\n\x9b" in screen.selected_cells
        assert all(line.isprintable() for line in screen.lines)

    with start_sampling(make_command_target(faults, "name", "\x1b[2J[b]\n\x9b", "hot", 3000)) as sampler:
        run_app(sampler, run_steps, (120, 24))


def test_mem_shows_levels_and_histogram_and_handles_keys():
    loads = [sample for sample in generate_demo_samples() if not sample.branches]
    weighted_latencies = {
        name: sum(
            (load.weight & 0xFFFFFFFF) * load.period for load in loads if name in (None, load.ip.symbol)
        )
        for name in (None, "lookup")
    }
    max_latency = max(load.weight & 0xFFFFFFFF for load in loads if load.ip.symbol == "lookup")
    sampler = make_replay_sampler("mem")

    async def run_steps(screen):
        assert screen.selected_cells[0] == f"{weighted_latencies['lookup'] / weighted_latencies[None]:.1%}"
        assert {"260", "lookup"} <= set(screen.selected_cells)
        assert f"max {max_latency}" in screen.text and re.search(r"R RAM \d+%  3 L3 \d+%", screen.text)
        await screen.press("down", "down")
        assert screen.selected_cells[-1] == "scan" and "F LFB" in screen.text

        await screen.press("t", "p")
        sampler.advance()
        await screen.pilot.pause()
        assert "paused" in screen.lines[0] and "190" in screen.selected_cells
        await screen.press("p")
        assert "380" in screen.selected_cells and "▇▇ " in screen.text
        await screen.press("t")
        assert "190" in screen.selected_cells

        await screen.press("/", "S", "E", "enter")
        assert [line.split()[-1] for line in screen.lines[4:7] if line] == ["insert", "parse"]
        await screen.press("escape", "S", "down")
        assert "▾samples" in screen.lines[3] and screen.selected_cells[-1] == "scan"
        await screen.press("?")
        assert "the row's callers" in screen.text
        await screen.press("x")
        for size in ((40, 10), (5, 2), (200, 60), (80, 24)):
            await screen.pilot.resize_terminal(*size)
            await screen.pilot.pause()
            assert len(screen.lines) == size[1] and screen.lines[-1].startswith(" ? he")
        assert screen.selected_cells[-1] == "scan"

    run_app(sampler, run_steps)


def test_c2c_names_the_contended_line_and_filters_by_address():
    async def run_steps(screen):
        assert (
            screen.selected_cells[0] == "100.0%"
            and "80" in screen.selected_cells
            and "counters" in screen.selected_cells[-1]
        )
        [address] = [cell for cell in screen.selected_cells if cell.startswith("0x")]
        await screen.press("end", "/", *address)
        assert "1 row " in screen.lines[2] and address in screen.selected_cells

    run_app(make_replay_sampler("c2c"), run_steps, (100, 24))


@pytest.mark.parametrize("view", [name for name, view in VIEWS.items() if not view.measures_waits])
def test_every_view_can_be_grouped_sorted_and_entered(view):
    sampler = make_replay_sampler(view, "cycles" if VIEWS[view].uses_branch_stack else "mem-loads")

    async def run_steps(screen):
        app, headings = screen.pilot.app, set()
        for key in ["s"] * 20 + ["g"] * 12 + ["enter"] * 4 + ["end", "left"] * 4:
            app.on_key(Key(key, None))  # the pilot would wait after each
            assert screen.selected_cells and "▾" in screen.lines[3]
            headings.add(screen.lines[3].split()[-1])
        assert len(headings) >= 4

    run_app(sampler, run_steps)


def test_call_tree_of_offcpu_counts_waits(needs_root, faults):
    async def run_steps(screen):
        await screen.wait_for_text("exited")
        await screen.press("c")
        await screen.wait_until(lambda: screen.lines[3].split()[-1] == "callers")
        assert screen.lines[3].split() == ["total", "waits", "callers"]

    with start_sampling(make_command_target(faults, "sleep", 50), "raw", (), True, "offcpu") as sampler:
        run_app(sampler, run_steps)
