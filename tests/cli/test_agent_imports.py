"""The agent's lazy imports, each in its own interpreter."""

import shutil
import subprocess
import sys

from tests.tool import REPOSITORY

PRELUDE = "from bpftrace_perf.cli.startup import enable_lazy_imports; enable_lazy_imports(['agent'])\n"


def run_script(script, directory=REPOSITORY):
    command = [sys.executable, "-c", PRELUDE + script]
    return subprocess.run(
        command, cwd=directory, stdout=subprocess.PIPE, text=True, check=True
    ).stdout.split()


def test_module_that_changes_after_start_up_is_imported_as_it_was(tmp_path):
    shutil.copytree(
        REPOSITORY / "bpftrace_perf", tmp_path / "bpftrace_perf", ignore=shutil.ignore_patterns("__pycache__")
    )
    script = """
import pathlib, shutil
pathlib.Path("bpftrace_perf/util/lru.py").write_text("raise SystemExit('the new version was imported')")
shutil.rmtree("bpftrace_perf/abi")
from bpftrace_perf.abi.callchain import CONTEXT_USER
from bpftrace_perf.util.lru import LruDict
print(LruDict.__name__, CONTEXT_USER - 2**64)
"""
    assert run_script(script, tmp_path) == ["LruDict", "-512"]


def test_openssl_is_loaded_only_for_tls():
    script = """
import http.client, sys
from bpftrace_perf.agent import credentials, metrics, server
metrics.Exporter().render_exposition(), server.Server
print(credentials.Credentials(b"token").is_authorized("Bearer token"), *{"_ssl", "_hashlib", "urllib.request"} & sys.modules.keys())
http.client.HTTPSConnection("localhost")  # does not connect
print("_ssl" in sys.modules)
"""
    assert run_script(script) == ["True"] * 2
