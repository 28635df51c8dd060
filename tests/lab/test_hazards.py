"""`hazards` live, on both engines."""

import pytest

from tests.engines.file.hazard_files import make_ibs_op_payload
from tests.lab.script import Member, Sample, SymbolAddress
from tests.lab.views import get_only_event, sum_by_key

LOAD, STORE = 2, 4
NOT_BLOCKED, DATA, ADDRESS = (bit << 40 for bit in (1, 2, 4))


def test_intel_block_bits_are_decoded(views):
    samples = [
        *[Sample(SymbolAddress("lookup"), data_src=LOAD | DATA)] * 5,
        *[Sample(SymbolAddress("lookup"), data_src=LOAD | ADDRESS)] * 4,
        *[Sample(SymbolAddress("scan"), data_src=LOAD | DATA | ADDRESS)] * 3,
        *[Sample(SymbolAddress("scan"), data_src=STORE | NOT_BLOCKED)] * 2,
        Sample(SymbolAddress("scan"), data_src=LOAD | DATA, unfilled=Member.DATA_SRC),
    ]
    assert sum_by_key(get_only_event(views.play("hazards", samples))) == {
        ("lookup", "load", None, "LSU", "data block", None, None): 5,
        ("lookup", "load", None, "LSU", "address block", None, None): 4,
        ("scan", "load", None, "LSU", "data and address block", None, None): 3,
        ("scan", "store", None, None, None, None, None): 2,
        ("scan", None, None, None, None, None, None): 1,
    }


@pytest.fixture
def amd_cpuinfo(guest):
    """Make the guest report an AMD CPU, on which precise cycles are IBS ops."""
    cpuinfo = guest.create_directory() / "cpuinfo"
    cpuinfo.write_text("vendor_id : AuthenticAMD\ncpu family : 25\nmodel : 1\nstepping : 1\n")
    guest.run(["mount", "--bind", cpuinfo, "/proc/cpuinfo"], check=True)
    try:
        with guest.override_pmu_name("amd"):
            yield
    finally:
        guest.run(["umount", "/proc/cpuinfo"], check=True)


def test_ibs_registers_are_decoded_and_filtered(views, amd_cpuinfo):
    samples = [
        *[Sample(raw=make_ibs_op_payload(data3=1 | 1 << 7 | 1 << 20 | 1 << 17 | 1 << 2))] * 6,
        *[Sample(raw=make_ibs_op_payload(data=1 << 37 | 1 << 36))] * 5,
        *[Sample(raw=make_ibs_op_payload(data3=1 | 1 << 7 | 1 << 16))] * 8,  # erratum 1293
        *[Sample(raw=make_ibs_op_payload(data=1 << 40))] * 4,  # filtered out
        *[Sample(raw=make_ibs_op_payload(data3=2))] * 3,  # filtered out
        *[Sample(raw=make_ibs_op_payload(data3=1)[:5])] * 2,
        Sample(),
    ]
    where = "hazard_stage != IDU and itype != store and stall_reason !~ uncached*"
    call = f"hazards -e cycles:p --by itype,hazard_reason,stall_reason --where '{where}'"
    event = get_only_event(views.play(call, samples))
    assert sum_by_key(event) == {
        ("load", "L1 DTLB miss", "D-cache miss past L2"): 6,
        ("load", None, "D-cache miss"): 8,
        ("branch", "mispredict", None): 5,
        (None, None, None): 3,
    }
    assert event["totals"]["filtered"] == 7
