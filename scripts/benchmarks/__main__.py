import argparse
import importlib
import os
import tempfile
from pathlib import Path

from scripts.benchmarks.harness import Bench
from scripts.benchmarks.peers import install_peers

SUITES = [path.stem.removeprefix("suite_") for path in sorted(Path(__file__).parent.glob("suite_*.py"))]

parser = argparse.ArgumentParser("scripts/bench")
parser.add_argument("--rounds", type=int, default=5, help="runs of each measurement; the median is reported")
parser.add_argument("--scale", type=float, default=1, help="multiplies the size of every input")
parser.add_argument("suites", nargs="*", metavar="SUITE[.CASE]", help=", ".join(SUITES))
options = parser.parse_args()

with tempfile.TemporaryDirectory() as directory:
    install_peers(Path(directory, "peers"))
    os.environ["XDG_CACHE_HOME"] = f"{directory}/cache"
    os.environ.pop("DEBUGINFOD_URLS", None)  # keep debuginfod latency out of both tools' times
    bench = Bench(Path(directory), options.rounds, options.scale)
    for requested in options.suites or SUITES:
        suite, _, name = requested.partition(".")
        if suite not in SUITES:
            parser.error(f"unknown suite {suite!r} (expected one of {', '.join(SUITES)})")
        for case_name, run_case in importlib.import_module(f"scripts.benchmarks.suite_{suite}").CASES.items():
            if name in ("", case_name):
                run_case(bench)
