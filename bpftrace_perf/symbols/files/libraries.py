"""Predicts the files that a command will map at start-up, before it runs."""

import os
import re
from collections.abc import Callable
from contextlib import suppress

from bpftrace_perf.symbols.dso import Dso

_MAX_INTERPRETER_DEPTH = 4  # nested #! interpreters, as in the kernel


def find_command_dsos(name: str, get_dso: Callable[[str], Dso], name_part: str = "") -> list[Dso]:
    """Return the executable of command `name` and its libraries, as far as they can be determined.

    Return nothing if the file name of the executable lacks `name_part`.
    """
    with suppress(OSError, ValueError):
        for _ in range(_MAX_INTERPRETER_DEPTH):
            if (path := _find_executable(name)) is None:
                break
            with open(path, "rb") as file:
                shebang = re.match(rb"#!\s*(?:\S*/env\s+(?:-\S+\s+)*)?(\S+)", file.read(256))
            if not shebang:
                if name_part not in os.path.basename(path):
                    break
                program = get_dso(path)
                return [program, *map(get_dso, _list_libraries(path, program.load_mapped_elf().interpreter))]
            name = os.fsdecode(shebang[1])
    return []


def _find_executable(name: str) -> str | None:
    paths = [name] if "/" in name else [os.path.join(directory, name) for directory in os.get_exec_path()]
    return next((os.path.realpath(p) for p in paths if os.path.isfile(p) and os.access(p, os.X_OK)), None)


def _list_libraries(program: str, loader: str) -> list[str]:
    """The glibc and musl loaders list the libraries without running any code of `program`."""
    if not re.match(r"ld-(linux|musl)", os.path.basename(loader)):
        return []
    read_fd, write_fd = os.pipe()
    with open(read_fd, "rb") as listing:
        with open(write_fd, "wb"):
            file_actions = [(os.POSIX_SPAWN_DUP2, write_fd, 1), (os.POSIX_SPAWN_DUP2, write_fd, 2)]
            child_pid = os.posix_spawn(
                loader, [loader, "--list", program], os.environ, file_actions=file_actions
            )
        paths = re.findall(rb"(?m)^\t(?:.* => )?(.*/.*) \(0x\w+\)$", listing.read())
    with suppress(ChildProcessError):
        os.waitpid(child_pid, 0)
    return [os.path.realpath(os.fsdecode(path)) for path in paths]
