"""Downloads and unpacks Debian packages of any suite and architecture, without installing them.

apt runs with a private state directory, so it needs no root and leaves the host's database unmodified.
"""

import contextlib
import platform
import re
import shlex
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tests.lab.cache import build_cached, run_command

HOST_ARCHITECTURE = "amd64"
HOST_LIBRARY_DIRECTORY = "usr/lib/x86_64-linux-gnu"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


class PackagesUnavailableError(Exception):
    """The host's apt sources do not provide the requested suite or packages."""


class PrivateApt:
    """apt for one suite and architecture. Create it with open_apt()."""

    def __init__(self, state_directory: Path, suite: str | None, architecture: str) -> None:
        self._state_directory = state_directory
        for name in ("lists/partial", "archives/partial"):
            (state_directory / name).mkdir(parents=True)
        (state_directory / "status").touch()  # an empty database makes apt download every dependency
        self._options: dict[str, object] = {
            "Dir::State::Lists": state_directory / "lists",
            "Dir::State::Status": state_directory / "status",
            "Dir::State::extended_states": state_directory / "extended_states",
            "Dir::Cache": state_directory,
            "Debug::NoLocking": 1,
            "Acquire::Languages": "none",
        }
        if suite is not None:
            source_list = state_directory / "sources.list"
            source_list.write_text(f"deb [signed-by={_KEYRING}] {self._find_mirror()} {suite} main\n")
            self._options |= {"Dir::Etc::SourceList": source_list, "Dir::Etc::SourceParts": "-"}
        self._options |= {"APT::Architecture": architecture, "APT::Architectures": architecture}
        self._run("apt-get", "update", "--error-on=any")

    def find_dependencies(self, package: str, pattern: str) -> list[str]:
        """Return the direct dependencies of `package` whose names match the regular expression."""
        listing = self._run("apt-cache", "depends", package)
        names = re.findall(r"Depends: (\S+)$", listing, re.MULTILINE)
        return [name for name in names if re.fullmatch(pattern, name)]

    def find_packages(self, prefix: str, pattern: str) -> list[str]:
        """Return the packages whose names are `prefix` followed by a match of the regular expression."""
        names = self._run("apt-cache", "pkgnames", prefix).split()
        return [name for name in names if re.fullmatch(pattern, name.removeprefix(prefix))]

    def download(self, *packages: str, with_dependencies: bool = False) -> list[Path]:
        """Return the .deb files, which exist until the open_apt() block ends."""
        directory = Path(tempfile.mkdtemp(dir=self._state_directory))
        if with_dependencies:
            (directory / "partial").mkdir()
            options = ("--yes", "--download-only", "--no-install-recommends")
            self._run("apt-get", f"-oDir::Cache::Archives={directory}", "install", *options, *packages)
        else:
            self._run("apt-get", "download", *packages, cwd=directory)
        return sorted(directory.glob("*.deb"))

    def unpack(self, root: Path, *packages: str, with_dependencies: bool = False) -> None:
        """Extract the packages' files into `root`. Maintainer scripts do not run."""
        for path in self.download(*packages, with_dependencies=with_dependencies):
            run_command("dpkg", "-x", path, root)

    def _find_mirror(self) -> str:
        """Return the mirror that serves the host's own release."""
        fields = "$(REPO_URI) $(RELEASE) $(COMPONENT)"
        targets = self._run("apt-get", "indextargets", "--no-release-info", "--format", fields)
        host_suite = platform.freedesktop_os_release().get("VERSION_CODENAME")
        for mirror, *suite_and_component in map(str.split, targets.splitlines()):
            if suite_and_component == [host_suite, "main"]:
                return mirror
        raise PackagesUnavailableError(f"no apt source serves {host_suite}/main")

    def _run(self, program: str, *arguments: str, cwd: Path | None = None) -> str:
        options = [f"-o{name}={value}" for name, value in self._options.items()]
        try:
            return run_command(program, *options, *arguments, cwd=cwd)
        except (RuntimeError, FileNotFoundError) as error:
            raise PackagesUnavailableError(str(error)) from None


@contextlib.contextmanager
def open_apt(suite: str | None = None, architecture: str = HOST_ARCHITECTURE) -> Iterator[PrivateApt]:
    """Fetch current package lists. With suite=None, use the host's sources, including security updates."""
    with tempfile.TemporaryDirectory(prefix="private-apt-") as state_directory:
        yield PrivateApt(Path(state_directory), suite, architecture)


def write_wrapper(
    wrapper: Path,
    root: Path,
    program: str,
    *,
    arguments: Sequence[str | Path] = (),
    environment: Mapping[str, str | Path] | None = None,
) -> None:
    """Write a script that runs the x86-64 executable root/program with the loader and libraries in `root`.

    A program from a newer suite needs a newer libc than the host's. `arguments` precede the caller's.
    """
    libraries = root / HOST_LIBRARY_DIRECTORY
    command = (libraries / "ld-linux-x86-64.so.2", "--library-path", libraries, root / program, *arguments)
    exports = [f"export {name}={shlex.quote(str(value))}\n" for name, value in (environment or {}).items()]
    wrapper.write_text(f'#!/bin/sh\n{"".join(exports)}exec {shlex.join(map(str, command))} "$@"\n')
    wrapper.chmod(0o755)


def fetch_program(suite: str, package: str, program: str) -> Path:
    """Unpack `package` and its dependencies into the cache once, and return a wrapper for `program`.

    `program` is a path relative to the package's root, such as usr/bin/perf.
    """
    wrapper_name = Path(program).name

    def build(root: Path) -> None:
        with open_apt(suite) as apt:
            apt.unpack(root, package, with_dependencies=True)
        write_wrapper(root / wrapper_name, root, program)

    return build_cached(f"{package}-{suite}-{wrapper_name}", build) / wrapper_name
