import os
import signal
import sys
from pathlib import Path

import pytest

# Importing the API makes the package's imports lazy. A name that is resolved under a monkeypatch would keep the patch.
sys.set_lazy_imports_filter(
    lambda importer, *_: not importer.startswith("bpftrace_perf.") or ".cli" in importer
)

pytest.register_assert_rewrite("tests.tool")

from tests.skips import UNAVAILABLE_PREFIX  # noqa: E402
from tests.tool import ENGINES, Tool  # noqa: E402
from tests.workloads import Workloads  # noqa: E402

# Unset these before any fixture or child reads them: tests may contact only servers that they start.
for _name in [name for name in os.environ if name.startswith("DEBUGINFOD_")]:
    del os.environ[_name]

# A background job ignores SIGINT, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests that are marked `full`")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


def _fail_if_wrongly_skipped(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped").lstrip(": ")
        if reason in ("", "unconditional skip"):
            report.outcome, report.longrepr = "failed", "a skip needs a reason"
        elif os.environ.get("CI") and not reason.startswith(UNAVAILABLE_PREFIX):
            report.outcome, report.longrepr = "failed", f"CI must run this test, but it skipped: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_wrongly_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_wrongly_skipped((yield))


@pytest.fixture(scope="session")
def run_directory(tmp_path_factory):
    """Shared by all workers of this run."""
    base_directory = tmp_path_factory.getbasetemp()
    return base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory


@pytest.fixture(scope="session", autouse=True)
def private_cache(run_directory):
    """Compile each BPF program once per run. The QEMU tests have already chosen their persistent cache."""
    directory = Path(run_directory, "cache")
    directory.mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(directory))
        patch.setenv("XDG_DATA_HOME", str(directory))  # hides the developer's own event tables
        yield


@pytest.fixture(scope="session")
def workloads(tmp_path_factory):
    return Workloads(tmp_path_factory.mktemp("workloads"))


@pytest.fixture(scope="session")
def faults(workloads):
    return workloads.faults()


@pytest.fixture
def needs_root():
    if os.geteuid():
        pytest.skip("opening events and loading BPF programs needs root")


@pytest.fixture(params=ENGINES)
def tool(request, needs_root):
    """The command line, once for each live engine."""
    return Tool(request.param)
