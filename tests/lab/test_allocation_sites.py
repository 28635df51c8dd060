import pytest

from tests.engines.test_allocation_sites import EXPECTED_SITES
from tests.lab.matrix import run_on_target
from tests.tool import PAGE_FAULT_OPTIONS, Tool
from tests.workloads import Workloads


@pytest.mark.full
@pytest.mark.parametrize("target", ["cgroup", "system"])
def test_per_cpu_targets_have_allocation_sites(guest, target):
    program = Workloads(guest.create_directory()).build("allocations", "allocations.cpp", "-O2")
    arguments = "profile", *PAGE_FAULT_OPTIONS, "--by", "symbol,alloc_site", "--format", "json"
    report = Tool("bpf").parse_report(run_on_target(guest, arguments, target, [str(program)]))
    assert report.samples("alloc_site", symbol="touch") == EXPECTED_SITES
