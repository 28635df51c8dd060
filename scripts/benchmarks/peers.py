"""The versions of perf and bpftrace that every suite compares with: the newest that Debian has."""

import os
import subprocess
from pathlib import Path

from tests.lab.debian_packages import fetch_program

_SUITE = "sid"
_PACKAGES = {"perf": "linux-perf", "bpftrace": "bpftrace"}
_TRACEFS = Path("/sys/kernel/tracing")


def install_peers(directory: Path) -> None:
    """Link the peers into the new `directory`, put it first on PATH, and print their versions."""
    directory.mkdir()
    os.environ["PATH"] = f"{directory}{os.pathsep}{os.environ['PATH']}"
    for program, package in _PACKAGES.items():
        (directory / program).symlink_to(fetch_program(_SUITE, package, f"usr/bin/{program}"))
        print(subprocess.check_output([program, "--version"], text=True).strip(), flush=True)
    if os.geteuid() == 0 and not (_TRACEFS / "events").exists():
        _mount_private_tracefs()


def _mount_private_tracefs() -> None:
    """bpftrace does not start without tracefs. Only this process and its children see the mount."""
    os.unshare(os.CLONE_NEWNS)
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "-t", "tracefs", "none", _TRACEFS], check=True)
