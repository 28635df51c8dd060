"""Finds out how to get the debug file of a program, from the package database of its root directory."""

import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import IO

_MAX_FILE_BYTES = 32 << 20
_SYSTEM_PATH = re.compile(r"/(usr/(?!local/)|lib|s?bin/)")
_PACKAGE_NAME = rb"[a-zA-Z0-9][\w.+-]*"
_COMMON_PATH_WORDS = {b"usr", b"lib", b"bin", b"linux", b"gnu"}

OpenPath = Callable[[str], IO[bytes]]


def _read_file(open_path: OpenPath, path: str) -> bytes:
    with suppress(OSError), open_path(path) as file:
        return file.read(_MAX_FILE_BYTES)
    return b""


def find_install_command(open_path: OpenPath, paths: Sequence[str]) -> str:
    """Return how to install the debug package of the file at one of `paths`, or "" if no package has it."""
    path = next(filter(_SYSTEM_PATH.match, paths), "")
    if not path:
        return ""
    release = _read_file(open_path, "/etc/os-release") or _read_file(open_path, "/usr/lib/os-release")
    names = b" ".join(re.findall(rb"(?m)^ID(?:_LIKE)?=(.*)$", release))
    distributions = set(re.findall(r"[a-z]+", names.decode(errors="replace")))
    if "debian" in distributions and (package := next(_find_dpkg_owners(open_path, path), "")):
        if package == "libc6":
            return "run `apt install libc6-dbg`"
        source = "ddebs.ubuntu.com" if "ubuntu" in distributions else "the debian-debug archive"
        return f"run `apt install {package}-dbgsym`, from {source}"
    if "alpine" in distributions and (package := next(_find_apk_origins(open_path, path), "")):
        return f"run `apk add {package}-dbg`"
    if distributions & {"fedora", "rhel"}:
        return f"run `dnf debuginfo-install $(rpm -qf {shlex.quote(path)})`"
    if "suse" in distributions:
        return f"run `zypper install $(rpm -qf --qf '%{{NAME}}-debuginfo' {shlex.quote(path)})`"
    return "set DEBUGINFOD_URLS=https://debuginfod.archlinux.org" if "arch" in distributions else ""


def _find_dpkg_owners(open_path: OpenPath, path: str) -> Iterator[str]:
    """A package may list the path from before /bin and /lib were merged into /usr."""
    lines = [b"\n%s\n" % os.fsencode(alias) for alias in (path, path.removeprefix("/usr"))]
    status = b"\n" + _read_file(open_path, "/var/lib/dpkg/status")  # a literal prefix makes the search fast
    packages = re.findall(rb"(?m)\nPackage: (%s)\n(?:.+\n){0,9}?Architecture: (\w+)$" % _PACKAGE_NAME, status)
    words = set(re.findall(rb"[a-z+]{3,}", os.fsencode(path).lower())) - _COMMON_PATH_WORDS
    has_word = re.compile(b"|".join(map(re.escape, words))).search  # the owner's name usually has one
    for name, architecture in sorted(packages, key=lambda package: not has_word(package[0])):
        if architecture != b"all":
            prefix = f"/var/lib/dpkg/info/{name.decode()}"
            files = _read_file(open_path, f"{prefix}:{architecture.decode()}.list") or _read_file(
                open_path, f"{prefix}.list"
            )
            if any(line in files for line in lines):
                yield name.decode()


def _find_apk_origins(open_path: OpenPath, path: str) -> Iterator[str]:
    """An entry lists each directory as F:, followed by its files as R:."""
    directory, name = map(os.fsencode, os.path.split(path.lstrip("/")))
    for entry in _read_file(open_path, "/lib/apk/db/installed").split(b"\n\n"):
        files = entry.partition(b"\nF:%s\n" % directory)[2].partition(b"\nF:")[0].split(b"\n")
        if b"R:" + name in files and (origin := re.search(rb"(?m)^o:(%s)$" % _PACKAGE_NAME, entry)):
            yield origin[1].decode()
