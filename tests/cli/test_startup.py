"""Which modules a short run imports."""

import subprocess
import sys

import pytest

from tests.tool import PROGRAM, run_cli


@pytest.mark.usefixtures("needs_root")
def test_profile_imports_no_unused_modules():
    result = run_cli("profile", "--", "true", program=(sys.executable, "-X", "importtime", *PROGRAM[1:]))
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "numpy" in imported
    unused = {
        "bpftrace_perf.binary.cfi",
        "bpftrace_perf.cli.top",
        "bpftrace_perf.symbols.source_code",
        "bpftrace_perf.views.call_tree",
        "elftools",
        "numpy.linalg",
        "numpy.ma",
    }
    assert not imported & unused


def test_api_defers_only_imports_of_its_own_package(tmp_path):
    (tmp_path / "user_module.py").write_text("import colorsys")
    script = (
        "import sys; from bpftrace_perf import api; import user_module; "
        "print(sys.get_lazy_imports(), sys.get_lazy_imports_filter(), "
        "'colorsys' in sys.modules, 'bpftrace_perf.formats.json' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.split() == ["normal", "None", "True", "False"]
