"""The bcc of newer Debian suites and the Python that imports it, unpacked into the cache and never installed."""

import re
from pathlib import Path

from tests.lab.cache import build_cached, run_command
from tests.lab.debian_packages import open_apt, write_wrapper

MIN_VERSIONS = {"trixie": (0, 31), "sid": (0, 37)}


def fetch_python(suite: str) -> Path:
    """Return a script that runs the suite's /usr/bin/python3."""

    def build(root: Path) -> None:
        with open_apt(suite) as apt:
            apt.unpack(root, "python3-bpfcc", with_dependencies=True)
        write_wrapper(root / "python", root, "usr/bin/python3")
        # This writes the bytecode that an installation would, which saves a second in each compile.
        run_command(root / "python", "-I", "-c", "import bcc")

    return build_cached(f"bcc-{suite}", build) / "python"


def get_bcc_version(python: Path) -> tuple[int, ...]:
    version = run_command(python, "-I", "-c", "import bcc; print(bcc.__version__)")
    return tuple(map(int, re.findall(r"\d+", version)))
