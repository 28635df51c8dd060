"""The widget that shows lines, and repaints only those that change."""

from collections.abc import Sequence
from functools import cache
from operator import itemgetter

from rich.cells import cell_len, set_cell_size
from rich.color import ColorSystem
from rich.segment import Segment
from rich.style import Style
from textual.geometry import Region
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from bpftrace_perf.top.table import StyledLine
from bpftrace_perf.top.terminal_driver import TerminalDriver


class Changed(Message):
    """Requests a redraw."""


@cache
def _parse_style(definition: str, has_color: bool) -> Style:
    style = Style.parse(definition or "none")
    return style if has_color else style.without_color


@cache
def _get_escape_sequences(definition: str, has_color: bool) -> tuple[str, str]:
    """Return the sequences that precede and follow a text in the style `definition`."""
    style = _parse_style(definition, has_color)
    prefix, _, suffix = style.render("\0", color_system=ColorSystem.STANDARD).partition("\0")
    return prefix, suffix


def _encode_line(line: StyledLine, width: int, has_color: bool) -> str:
    """Return `line` with its escape sequences, padded or cropped to `width`."""
    padding_width = width - cell_len("".join(map(itemgetter(0), line)))
    if padding_width < 0:
        line = _crop_line(line, width)
    parts = []
    for text, style in line:
        if style and text:
            prefix, suffix = _get_escape_sequences(style, has_color)
            text = f"{prefix}{text}{suffix}"
        parts.append(text)
    return "".join(parts) + " " * padding_width


def _crop_line(line: StyledLine, width: int) -> StyledLine:
    cropped_line = []
    for text, style in line:
        text_width = min(cell_len(text), width)
        cropped_line.append((set_cell_size(text, text_width), style))
        width -= text_width
    return cropped_line


class Page(Widget):
    """A single widget for the full screen: laying out several would cost more CPU than sampling does."""

    lines: Sequence[StyledLine] = ()
    _painted_lines: Sequence[StyledLine] = ()

    def invalidate(self) -> None:
        """Make the next show() repaint every line."""
        self._painted_lines = ()

    def show(self, lines: Sequence[StyledLine]) -> None:
        previous_lines = self._painted_lines
        self.lines = self._painted_lines = lines
        changed_rows = [
            y for y, line in enumerate(lines) if y >= len(previous_lines) or line != previous_lines[y]
        ]
        if not changed_rows:
            return
        driver, width = self.app._driver, self.app.size.width
        if isinstance(driver, TerminalDriver):  # the compositor would cost as much as computing the lines
            has_color = not self.app.no_color
            rows = [f"\x1b[{y + 1};1H{_encode_line(lines[y], width, has_color)}" for y in changed_rows]
            driver.write("".join(rows))
        else:
            self.refresh()

    def on_resize(self) -> None:
        self.post_message(Changed())

    def render_lines(self, crop: Region) -> list[Strip]:
        """Bypass Widget's line cache, which show() does not update."""
        return [self.render_line(y).crop(crop.x, crop.right) for y in crop.line_range]

    def render_line(self, y: int) -> Strip:
        line, has_color = self.lines[y] if y < len(self.lines) else [], not self.app.no_color
        segments = [Segment(text, _parse_style(style, has_color)) for text, style in line]
        return Strip(Segment.adjust_line_length(segments, self.size.width, Style.null())).simplify()
