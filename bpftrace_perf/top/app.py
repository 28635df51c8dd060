"""The Textual app: keys update a ViewState, and each update or snapshot is rendered as lines."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import ClassVar

import numpy as np
from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType

from bpftrace_perf.diagnostics import ROUTINE_LABELS
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.model.order import CHILDREN_SHARE, get_sort_metrics
from bpftrace_perf.model.report import Report
from bpftrace_perf.query.keys import KEYS
from bpftrace_perf.query.views import VIEWS, View
from bpftrace_perf.top import frame
from bpftrace_perf.top.call_tree import TreeRoot
from bpftrace_perf.top.delays import DelayTracker, ProcessDelays, is_per_process
from bpftrace_perf.top.groupings import get_next_level, list_groupings
from bpftrace_perf.top.page import Changed, Page
from bpftrace_perf.top.sampling_thread import SamplingThread, Snapshot
from bpftrace_perf.top.table import (
    DETAIL_LINES,
    StyledLine,
    render_detail_lines,
    render_table_lines,
    render_tree_lines,
)
from bpftrace_perf.top.terminal_driver import TerminalDriver
from bpftrace_perf.top.view_state import TableModel, ViewState
from bpftrace_perf.util.escaping import escape_unprintable
from bpftrace_perf.views.base import GroupKeys

_HEADER_FOOTER_LINES = 5  # three header lines, the table heading and the footer
_MIN_TABLE_ROWS = 5  # the detail panel is hidden if it would leave fewer


def _cycle_item[T](items: Sequence[T], current: T, step: int) -> T:
    return items[(items.index(current) + step) % len(items) if current in items else 0]


class TopApp(App[None]):
    TITLE = "bpftrace-perf top"
    CSS = "Screen, Page { background: ansi_default; color: ansi_default; height: 100%; overflow: hidden; }"
    ENABLE_COMMAND_PALETTE = False
    ALLOW_SELECT = False
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c", "interrupt", priority=True)]

    def __init__(
        self, sampler: SamplingThread, delay_tracker: DelayTracker, save: Callable[[Report, str], None]
    ) -> None:
        super().__init__(TerminalDriver, ansi_color=True)  # use the terminal's palette, light or dark
        self.page = Page()
        self._sampler, self._save, self._delay_tracker = sampler, save, delay_tracker
        self._delay_executor = ThreadPoolExecutor(1)
        self._process_delays: dict[int, ProcessDelays] = {}
        self._last_delay_request: tuple[object, ...] = ()
        self._snapshot: Snapshot | None = None
        self._table_model: TableModel | None = None
        self._view_state: ViewState | None = None
        self._view: View | None = None  # the view that _view_state belongs to
        self._navigation_stack: list[tuple[ViewState, int]] = []
        self._selected_index = self._scroll_offset = 0
        self._is_paused = self._is_editing_filter = self._shows_help = self._has_seen_end = (
            self._must_quit
        ) = False
        self._message = ""
        self._unavailable_views: set[str] = set()
        self._page_rows = 1

    def compose(self) -> ComposeResult:
        yield self.page

    def on_mount(self) -> None:
        self._sampler.on_change = lambda: self.post_message(Changed())
        self._redraw()
        self.run_worker(self._probe_views, thread=True)

    def _probe_views(self) -> None:
        self._unavailable_views = self._sampler.find_unavailable_views()
        self.post_message(Changed())

    def on_unmount(self) -> None:
        self._delay_executor.submit(self._delay_tracker.close)
        self._delay_executor.shutdown()

    def action_interrupt(self) -> None:
        self._sampler.was_interrupted = True
        self.exit()

    def request_exit(self) -> None:
        """Schedule exit() on the event loop. Safe to call from a signal handler."""
        self._must_quit = True
        if self._loop:
            self._loop.call_soon_threadsafe(self.exit)

    def on_resize(self) -> None:
        """The driver also sends this after SIGCONT, when the terminal's screen is blank."""
        self.page.invalidate()
        self.page.post_message(Changed())

    def on_changed(self) -> None:
        self._redraw()

    def on_key(self, event: events.Key) -> None:
        key = event.character if event.is_printable and event.character else event.key
        self._message = ""
        if self._is_editing_filter:
            self._edit_filter(key)
        elif self._shows_help:
            self._shows_help = False
        elif not self._handle_global_key(key) and self._table_model is not None and not self._sampler.error:
            self._handle_table_key(key, self._table_model)
        self._redraw()

    def _edit_filter(self, key: str) -> None:
        assert self._view_state
        text = self._view_state.filter_text
        text = text + key if len(key) == 1 else {"backspace": text[:-1], "escape": ""}.get(key, text)
        self._is_editing_filter = key not in ("enter", "escape")
        self._set_view_state(self._view_state._replace(filter_text=text))

    def _handle_global_key(self, key: str) -> bool:
        views = list(VIEWS.values())
        match key:
            case "q":
                self.exit()
            case "?" | "h" | "f1":
                self._shows_help = True
            case " " | "p":
                self._is_paused = not self._is_paused
            case "v" | "V":
                views = [view for view in views if view.name not in self._unavailable_views] or views
                self._sampler.switch_view(_cycle_item(views, self._sampler.view, 1 if key == "v" else -1))
            case _ if key in map(str, range(1, len(views) + 1)):
                self._sampler.switch_view(views[int(key) - 1])
            case _:
                return False
        return True

    def _handle_table_key(self, key: str, model: TableModel) -> None:
        view_state, page, step = model.view_state, self._page_rows, -1 if key.isupper() else 1
        cursor_deltas = {"up": -1, "k": -1, "down": 1, "j": 1, "pageup": -page, "pagedown": page}
        cursor_deltas |= {"home": -len(model), "end": len(model)}
        match key:
            case _ if key in cursor_deltas:
                self._selected_index += cursor_deltas[key]
            case "g" | "G" | "s" | "S" | "/" | "i" if model.call_tree:
                self._message = "Press Esc to go back to the table."
            case "enter" | "right" if view_state.tree_root and len(model):
                self._show_call_tree(model, view_state.tree_root.is_inverted)
            case "i" if self._ensure_stacks(model):
                self._view_state = view_state._replace(shows_children=not view_state.shows_children)
            case "g" | "G":
                self._set_view_state(
                    view_state._replace(
                        by=_cycle_item(list_groupings(model.snapshot.setup.query), view_state.by, step)
                    )
                )
            case "s" | "S":
                self._set_view_state(
                    view_state._replace(
                        sort_metric=_cycle_item(
                            list(get_sort_metrics(model.view)), view_state.sort_metric, step
                        )
                    )
                )
            case "e":
                self._set_view_state(
                    view_state._replace(event_index=(view_state.event_index + 1) % len(model.interval.events))
                )
            case "t":
                self._view_state = view_state._replace(is_cumulative=not view_state.is_cumulative)
            case "/":
                self._is_editing_filter = True
            case "w":
                self._save_report(model)
            case "enter" | "right" if len(model):
                next_level = get_next_level(
                    model.view, [*view_state.by, *(key_filter.key for key_filter in view_state.key_filters)]
                )
                if next_level:
                    self._drill_down(model, next_level)
                elif "stack" in model.detail_rows.by:
                    self._show_call_tree(model, is_inverted=True)
                else:
                    self._message = "Nothing lies below an instruction. Press c for its callers."
            case "c" | "d" if len(model):
                self._show_call_tree(model, is_inverted=key == "c")
            case "escape" | "left" | "backspace" if view_state.filter_text:
                self._set_view_state(view_state._replace(filter_text=""))
            case "escape" | "left" | "backspace" if self._navigation_stack:
                parent_state, selected_index = self._navigation_stack.pop()
                self._set_view_state(
                    parent_state._replace(is_cumulative=view_state.is_cumulative), selected_index
                )

    def _set_view_state(self, view_state: ViewState, selected_index: int = 0) -> None:
        assert self._snapshot
        self._view_state, self._selected_index = view_state, selected_index
        self._table_model = TableModel(self._snapshot, view_state, self._table_model)

    def _drill_down(self, model: TableModel, by: GroupKeys) -> None:
        self._navigation_stack.append((model.view_state, self._selected_index))
        within = tuple(
            dict.fromkeys(model.view_state.key_filters + model.get_key_filters(self._selected_index))
        )
        self._view_state = model.view_state._replace(by=by, key_filters=within, filter_text="")
        self._table_model, self._selected_index = None, 0

    def _ensure_stacks(self, model: TableModel) -> bool:
        """Restart sampling with stacks if it has none. Return whether that succeeded."""
        if "stack" not in model.detail_rows.by:
            self._sampler.switch_view(model.view, with_stacks=True)
            if self._sampler.error:
                self._message = f"No stacks were taken, and {self._sampler.error}"
                self._sampler.switch_view(model.view)
                return False
            self._message = "Taking stacks from now on. The total starts anew."
        return True

    def _show_call_tree(self, model: TableModel, is_inverted: bool) -> None:
        """Show the callers or callees of the selected function, or of all samples of a row without one."""
        if not self._ensure_stacks(model):
            return
        key_filters, function = model.view_state.key_filters, None
        if model.call_tree:
            function = model.call_tree.get_function(self._selected_index)
        else:
            key_filters = tuple(dict.fromkeys(key_filters + model.get_key_filters(self._selected_index)))
            if not is_inverted or CHILDREN_SHARE in model.rows.table.values:
                function = next((item.entry for item in key_filters if item.key == "symbol"), None)
        if function is not None:  # its inclusive cost has samples in other functions
            key_filters = tuple(item for item in key_filters if KEYS[item.key].field.sample_field != "ip")
        self._navigation_stack.append((model.view_state, self._selected_index))
        self._view_state = model.view_state._replace(
            by=("stack",), key_filters=key_filters, filter_text="", tree_root=TreeRoot(is_inverted, function)
        )
        self._table_model, self._selected_index = None, 0

    def _save_report(self, model: TableModel) -> None:
        stem = f"bpftrace-perf-{model.view.name}-{time.strftime('%Y%m%d-%H%M%S')}"
        paths = (f"{stem}{f'-{suffix_index}' if suffix_index else ''}.json" for suffix_index in count())
        path = next(path for path in paths if not os.path.lexists(path))

        def write_report() -> None:
            try:
                self._save(model.snapshot.to_report(model.view_state.is_cumulative), path)
                self._message = f"Saved {path}"
            except OSError as error:
                self._message = f"Cannot write {path}: {error.strerror}"
            self.post_message(Changed())

        self._message = f"Saving {path}"
        self.run_worker(write_report, thread=True)

    def _sync_with_sampler(self) -> None:
        sampler = self._sampler
        if self._must_quit or sampler.is_duration_over:
            self.exit()
        if sampler.error and not isinstance(sampler.error, ProfilerError | OSError):
            raise sampler.error
        has_ended = sampler.has_ended  # read before `snapshot`, so that the last snapshot is not missed
        snapshot = sampler.snapshot
        if snapshot is None:
            self._is_paused = False
        if not (self._is_paused and self._snapshot):
            self._snapshot = snapshot
        if self._snapshot is None:
            self._table_model, self._is_editing_filter = None, False
            return
        setup = self._snapshot.setup
        if self._view_state is None or self._view is not setup.query.view:
            self._view_state = ViewState(
                list_groupings(setup.query)[0], setup.order.measure, shows_children=setup.order.has_children
            )
            self._view = setup.query.view
            self._navigation_stack, self._table_model, self._selected_index = [], None, 0
        elif not {
            *self._view_state.by,
            *(key_filter.key for key_filter in self._view_state.key_filters),
        } <= set(self._snapshot.intervals[-1].rows[0].by):
            self._view_state = None  # sampling was restarted without stacks
            self._sync_with_sampler()
            return
        if has_ended and not self._has_seen_end and not self._is_paused:  # the last interval is partial
            self._has_seen_end, self._view_state = True, self._view_state._replace(is_cumulative=True)
        previous_model = self._table_model
        if (
            previous_model is None
            or previous_model.snapshot is not self._snapshot
            or previous_model.view_state != self._view_state
        ):
            self._table_model = TableModel(self._snapshot, self._view_state)
            # The cursor follows its row, unless it is on the first row.
            if previous_model and self._selected_index:
                matching_indices = np.flatnonzero(
                    self._table_model.row_hashes
                    == previous_model.row_hashes[min(self._selected_index, len(previous_model) - 1)]
                )
                self._selected_index = (
                    int(matching_indices[0]) if len(matching_indices) else self._selected_index
                )

    def _redraw(self) -> None:
        self._sync_with_sampler()
        (width, height), sampler = self.size, self._sampler
        model = None if sampler.error else self._table_model
        warnings = model.interval.result.warnings if model is not None else ()
        lines = [frame.render_tab_line(sampler.view, self._unavailable_views, self._get_status_text(), width)]
        if model is not None:
            lines += [frame.render_sampling_line(model, width), frame.render_scope_line(model)]
        if self._shows_help:
            lines[1:] = [[], *frame.render_help(sampler.view, warnings, width)]
        elif sampler.error:
            lines += [[], *frame.render_paragraph(f"{sampler.view.name}: {sampler.error}", width, "yellow")]
        elif model:
            lines += self._render_table(model, width, height)
        else:
            empty_message = "Starting…"
            if model is not None:
                empty_message = "No row matches." if model.view_state.filter_text else "No samples."
            lines += [[], *frame.render_paragraph(empty_message, width, "dim")]
        footer = frame.render_footer()
        if self._is_editing_filter and self._view_state:
            footer = frame.render_filter_prompt(self._view_state.filter_text)
        elif self._message:
            footer = [(f" {escape_unprintable(self._message)}", "bold yellow")]
        self.page.show([*(lines + [[]] * height)[: height - 1], footer])

    def _get_status_text(self) -> str:
        sampler = self._sampler
        if self._is_paused:
            return "paused"
        if sampler.has_ended and sampler.snapshot:
            status = sampler.snapshot.intervals[-1].result.exit_status
            return "target ended" if status is None else f"exited with status {status}"
        warnings = self._snapshot.running_total.warnings if self._snapshot and not sampler.error else ()
        warning_count = sum(warning.code not in ROUTINE_LABELS for warning in warnings)
        return f"{warning_count} note{'s' * (warning_count > 1)}: press ?" if warning_count else ""

    def _render_table(self, model: TableModel, width: int, height: int) -> list[StyledLine]:
        row_capacity = max(height - _HEADER_FOOTER_LINES, 1)
        has_details = (
            not model.call_tree
            and (model.rows.has("latency") or model.rows.has("wait"))
            and row_capacity >= DETAIL_LINES + _MIN_TABLE_ROWS
        )
        row_capacity = self._page_rows = row_capacity - DETAIL_LINES * has_details
        self._selected_index = max(min(self._selected_index, len(model) - 1), 0)
        self._scroll_offset = max(
            min(self._scroll_offset, self._selected_index, len(model) - row_capacity),
            self._selected_index - row_capacity + 1,
            0,
        )
        visible_range = slice(self._scroll_offset, self._scroll_offset + row_capacity)
        if model.call_tree:
            return render_tree_lines(model.call_tree, visible_range, self._selected_index, width)
        if is_per_process(model.rows.by) and not self._is_paused:
            self._request_delays(model, visible_range)
        lines = render_table_lines(model, visible_range, self._selected_index, width, self._process_delays)
        return (lines + [[]] * row_capacity)[: row_capacity + 1] + (
            render_detail_lines(model, self._selected_index, width) if has_details else []
        )

    def _request_delays(self, model: TableModel, visible_range: slice) -> None:
        pids = model.rows.table.keys["pid"][model.order[visible_range]].tolist()
        request = model.snapshot.intervals[-1].result.start, set(pids)

        def read_delays() -> None:
            self._process_delays = self._delay_tracker.read(pids)
            self.post_message(Changed())

        if request != self._last_delay_request:
            self._last_delay_request = request
            self._delay_executor.submit(read_delays)
