"""Recordings of g++, node, a JVM and PostgreSQL, which must be installed."""

import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from scripts.benchmarks.harness import Bench

_CXX_SOURCE = '#include <regex>\nbool match(std::string s) { return std::regex_match(s, std::regex("a+")); }'
# Parses npm's sources with node's own copy of acorn.
_NODE_SCRIPT = """
const acorn = require("internal/deps/acorn/acorn/dist/acorn"), fs = require("fs");
const paths = fs.globSync(fs.realpathSync(process.argv[1]) + "/../../**/*.js");
for (const deadline = Date.now() + 1000 * process.argv[2]; Date.now() < deadline; paths.push(paths.shift()))
  try { JSON.stringify(acorn.parse(fs.readFileSync(paths[0], "utf8"), { ecmaVersion: "latest" })); } catch {}
"""
_JVM_FLAGS = "-J-XX:+PreserveFramePointer -J-XX:+UnlockDiagnosticVMOptions -J-XX:+DumpPerfMapAtExit"
_AS_NOBODY = "setpriv --reuid=nobody --regid=nogroup --clear-groups"


def _make_loop(command: str, duration_s: int) -> list[str]:
    return ["bash", "-ec", f"while ((SECONDS < {duration_s})); do {command}; done"]


@contextmanager
def prepare_command(program: str, duration_s: int) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as directory:
        if program == "gcc":
            Path(directory, "match.cc").write_text(_CXX_SOURCE)
            yield _make_loop(f"g++ -O2 -c -o /dev/null {directory}/match.cc", duration_s)
        elif program == "node":
            flags = "--perf-basic-prof", "--expose-internals", f"--logfile={directory}/log"
            yield ["node", *flags, "-e", _NODE_SCRIPT, str(shutil.which("npm")), str(duration_s)]
        elif program == "java":
            yield _make_loop(f"jdeps {_JVM_FLAGS} -v -R -m java.se > /dev/null", duration_s)
        else:
            shutil.chown(directory, "nobody")
            binary_directory = max(Path("/usr/lib/postgresql").glob("*/bin"))
            prefix = f"cd {directory}; export PGHOST={directory} PATH={binary_directory}:$PATH;"
            initialize = f"{prefix} {_AS_NOBODY} initdb --no-sync --auth trust data"
            subprocess.run(["sh", "-ec", initialize], check=True, stdout=subprocess.DEVNULL)
            control = f"{_AS_NOBODY} pg_ctl -D data -o '-k {directory} -h \"\" -F'"
            client = f"{_AS_NOBODY} pgbench"
            transactions = f"{client} -i postgres; {client} -c 8 -T {duration_s} postgres"
            yield ["sh", "-c", f"{prefix} {control} start; {transactions}; {control} stop"]


def record_program(bench: Bench, program: str, perf_options: str, duration_s: int, path: Path) -> None:
    path.unlink(missing_ok=True)
    with prepare_command(program, duration_s) as command:
        bench.run(["perf", "record", "-N", "-m4M", "-o", path, *perf_options.split(), "--", *command])
