"""Textual's terminal driver, without its polling."""

import codecs
import os
import select
import sys
import threading

from textual._xterm_parser import XTermParser
from textual.constants import ESCAPE_DELAY
from textual.drivers.linux_driver import LinuxDriver

_READ_BYTES = 4096


class _PollableEvent(threading.Event):
    """An Event whose `fd` is readable while it is set."""

    def __init__(self) -> None:
        super().__init__()
        self.fd = os.eventfd(0)

    def set(self) -> None:
        super().set()
        os.eventfd_write(self.fd, 1)

    def clear(self) -> None:
        if self.is_set():
            os.eventfd_read(self.fd)
        super().clear()


class TerminalDriver(LinuxDriver):
    """LinuxDriver's input thread wakes ten times a second. This one sleeps until there is input."""

    exit_event: threading.Event

    def start_application_mode(self) -> None:
        if not isinstance(self.exit_event, _PollableEvent):  # this method also runs after each SIGCONT
            self.exit_event = _PollableEvent()
        self._file = sys.__stdout__  # LinuxDriver draws on standard error, which may be redirected
        super().start_application_mode()  # type: ignore[no-untyped-call]

    def run_input_thread(self) -> None:
        assert isinstance(self.exit_event, _PollableEvent)
        parser, decoder = XTermParser(), codecs.getincrementaldecoder("utf-8")("replace")
        poller, timeout_ms = select.poll(), None
        for fd in (self.fileno, self.exit_event.fd):
            poller.register(fd, select.POLLIN)
        while True:
            ready_fds = [fd for fd, _ in poller.poll(timeout_ms)]
            if self.exit_event.is_set():
                return
            if not ready_fds:
                messages, timeout_ms = parser.tick(), None
            elif content := os.read(self.fileno, _READ_BYTES):
                text = decoder.decode(content)
                # The parser reports a lone Esc once ESCAPE_DELAY has passed. It takes an empty text for EOF.
                messages, timeout_ms = parser.feed(text) if text else (), 1000 * ESCAPE_DELAY + 1
            else:
                return
            for message in messages:
                self.process_message(message)
