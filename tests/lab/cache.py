"""Cache of the lab's build artifacts, outside the repository."""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
from collections.abc import Callable, Iterable
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "bpftrace-perf-lab"


def build_cached(name: str, build: Callable[[Path], None]) -> Path:
    """Return the cache directory `name`, calling `build` to populate it unless it is already complete."""
    directory = CACHE / name
    marker = directory / ".finished"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not marker.exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            build(directory)
            marker.touch()
    return directory


def hash_files(sources: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(source.read_bytes() for source in sorted(sources))).hexdigest()[:12]


def run_command(*argv: str | Path, cwd: Path | None = None) -> str:
    # depmod and modprobe live in sbin, and apt's output is parsed.
    env = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin", "LC_ALL": "C"}
    result = subprocess.run(argv, cwd=cwd, env=env, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{shlex.join(map(str, argv))} failed:\n{result.stdout}{result.stderr}")
    return result.stdout
