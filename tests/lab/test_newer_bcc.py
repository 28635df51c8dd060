"""Programs compiled by each supported bcc pass each kernel's verifier, and give the same results."""

import os
import shlex
import sys

import pytest

from bpftrace_perf.engines.bpf import compiler
from tests.lab import newer_bcc, test_branches, test_stages, test_unwinding
from tests.lab.debian_packages import PackagesUnavailableError
from tests.lab.guest import _ENVIRONMENT
from tests.lab.load_programs import PROGRAMS, load_sampler
from tests.lab.views import Views
from tests.skips import skip_unavailable
from tests.tool import PAGE_FAULT_OPTIONS, REPOSITORY, Tool, make_program_with_compiler
from tests.workloads.unwinding import FLAGS, IN_ARENA, STACKS, assert_all_stacks_match

# Tests of other modules, which run again here.
GUEST_TESTS = {
    "unwinder": lambda views: test_unwinding.test_every_frame_type_is_unwound(views.guest),
    "weights": lambda views: test_stages.test_zero_or_unfilled_weight_part_is_omitted(views),
    "branches": lambda views: test_branches.test_a_filter_picks_single_branches(views),
}


@pytest.fixture(params=["host", *newer_bcc.MIN_VERSIONS])
def suite(request):
    return request.param


@pytest.fixture
def bcc_python(suite, monkeypatch):
    """The Python that imports the suite's bcc. This process then compiles with it alone."""
    python = "/usr/bin/python3"
    if suite != "host":
        if os.uname().machine != "x86_64":
            skip_unavailable("other suites' bcc is unpacked only on x86-64")
        try:
            python = newer_bcc.fetch_python(suite)
        except PackagesUnavailableError as reason:
            skip_unavailable(f"the bcc of Debian {suite} is unavailable: {reason}")
        assert newer_bcc.get_bcc_version(python) >= newer_bcc.MIN_VERSIONS[suite]
    monkeypatch.setattr(compiler, "_INTERPRETERS", [str(python)])
    return python


@pytest.fixture
def guest_views(guest, suite, bcc_python, monkeypatch):
    """The guest falls back to its own compiler if the host's fails, so assert that every request succeeds."""
    results = []

    def compile_text(text):
        results.append(None)
        results[-1] = compiler.compile_text(text)
        return results[-1]

    default_cache, suite_cache = _ENVIRONMENT["XDG_CACHE_HOME"], f"/run/bcc-{suite}"
    copy_cache = f"mkdir -p {default_cache} && cp -aT {default_cache} {suite_cache}"
    guest.run(f"{copy_cache} && rm -f {suite_cache}/*/program-*", check=True)
    monkeypatch.setattr("tests.lab.host_compiler.compile_text", compile_text)
    monkeypatch.setitem(_ENVIRONMENT, "XDG_CACHE_HOME", suite_cache)
    yield Views(guest, "bpf")
    assert results and all(results)


@pytest.fixture
def host_tool(bcc_python, needs_root, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return Tool("bpf", make_program_with_compiler(bcc_python))


@pytest.mark.usefixtures("guest_views")
@pytest.mark.parametrize(
    "suite", [*(pytest.param(name, marks=pytest.mark.full) for name in ("host", "trixie")), "sid"]
)
def test_every_program_loads_in_the_guest(guest):
    environment = {"PYTHONPATH": str(REPOSITORY), "LAB_HOST_COMPILER": str(guest.compile_requests)}
    result = guest.run([sys.executable, "-m", "tests.lab.load_programs"], env=environment, check=True)
    assert result.stdout.splitlines() == list(PROGRAMS)


@pytest.mark.parametrize("suite", [pytest.param("trixie", marks=pytest.mark.full), "sid"])
@pytest.mark.parametrize("name", GUEST_TESTS)
def test_results_in_the_guest(guest_views, name):
    GUEST_TESTS[name](guest_views)


@pytest.mark.lab
@pytest.mark.usefixtures("host_tool")
def test_every_program_loads_on_the_host():
    for query, plan in PROGRAMS.values():
        load_sampler(query, plan).close()


@pytest.mark.lab
@pytest.mark.parametrize("suite", newer_bcc.MIN_VERSIONS)
@pytest.mark.parametrize(
    "arguments",
    [
        "profile",
        "profile --call-graph fp",
        "mem --by symbol,level,page --where 'page > 4096 and not latency > 9'",
    ],
)
def test_page_faults_on_the_host(host_tool, faults, arguments):
    report = host_tool.report(*shlex.split(arguments), *PAGE_FAULT_OPTIONS, "--", faults, "hot", 500)
    assert report.samples("symbol")["touch"] == 500


@pytest.mark.lab
@pytest.mark.parametrize("suite", newer_bcc.MIN_VERSIONS)
def test_unwinder_on_the_host(host_tool, workloads):
    program = workloads.build("unwinding", "unwinding.c", *FLAGS)
    report = host_tool.faults("--by", "addr,stack", "--where", IN_ARENA, "--", program, *STACKS)
    assert_all_stacks_match(report.event)
