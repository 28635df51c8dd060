"""Demangles with binutils' c++filt, on architectures for which multi-demangle has no wheel."""

import re
import select
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress

_TIMEOUT_S = 2  # a name of 300 bytes can expand exponentially
_MAX_LINE_BYTES = 1 << 15
# One c++filt token, short enough for an atomic pipe write (PIPE_BUF).
_SYMBOL = re.compile(r"[\w$.]{1,4000}", re.ASCII)


class CxxFilt:
    """One c++filt subprocess that writes one line per input line. It exits when its standard input closes."""

    def __init__(self, with_parameters: bool = False, command: Sequence[str] = ()) -> None:
        """`command` replaces c++filt by another filter with that protocol."""
        options = ["--no-verbose", "--no-strip-underscore", *["--no-params"] * (not with_parameters)]
        self._command = command or ["c++filt", *options]
        self._process: subprocess.Popen[bytes] | None = None
        self._is_installed = True
        self._lock = threading.Lock()

    def demangle(self, name: str) -> str:
        """Return `name` unchanged if c++filt is not installed or gives no answer for it."""
        if not (self._is_installed and _SYMBOL.fullmatch(name)):
            return name
        with self._lock:
            with suppress(BrokenPipeError):
                if (line := self._exchange(name)).endswith(b"\n"):
                    return line[:-1].decode(errors="backslashreplace")
            self._stop()
        return name

    def _exchange(self, name: str) -> bytes:
        try:
            process = self._process = self._process or subprocess.Popen(
                self._command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # symbolization continues after Ctrl-C
            )
        except FileNotFoundError:
            self._is_installed = False
            return b""
        assert process.stdin and process.stdout
        process.stdin.write(f"{name}\n".encode())
        poller, line = select.poll(), b""
        poller.register(process.stdout)
        while not line.endswith(b"\n") and poller.poll(_TIMEOUT_S * 1000):
            if not (chunk := process.stdout.read(_MAX_LINE_BYTES - len(line))):
                break
            line += chunk
        return line

    def _stop(self) -> None:
        if self._process is not None:
            with self._process as process:
                process.kill()
            self._process = None
