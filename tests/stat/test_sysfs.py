"""Counting with sysfs aliases, on PMUs that the QEMU lab cannot emulate. The files are from each driver's source."""

import pytest

from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.events.pmu_events.database import PmuEventDatabase
from bpftrace_perf.kernel.pmus import find_pmus
from bpftrace_perf.stat import group_probing
from bpftrace_perf.stat.catalog import EventCatalog
from bpftrace_perf.stat.metrics import MetricRegistry


@pytest.fixture
def make_catalog(tmp_path):
    def make(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return EventCatalog(
            PmuEventDatabase("", {}, {}, {}, {}), find_pmus(str(tmp_path)), is_this_machine=True
        )

    return make


RAPL = {
    "power/type": "12",
    "power/cpumask": "0",
    "power/format/event": "config:0-7",
    "power/events/energy-pkg": "event=0x02",
    "power/events/energy-pkg.scale": "2.3283064365386962890625e-10",
    "power/events/energy-pkg.unit": "Joules",
}


@pytest.mark.parametrize("text", ["power/energy-pkg/", "power/ENERGY-PKG/", "power/name=heat,energy-pkg/"])
def test_sysfs_scale_applies_to_every_spelling(make_catalog, monkeypatch, text):
    monkeypatch.setattr(group_probing, "_get_open_error", lambda attrs, source: None)
    catalog = make_catalog(RAPL)
    prober = group_probing.GroupProber(catalog.pmus, is_per_cpu=True)
    source = prober.sources[prober.probe_event(catalog.resolve_event(text, "cpu")).key]

    assert (source.scale, source.unit) == (2**-32, "Joules")


def make_skylake_files(has_smt):
    any_thread = ",any=1" * has_smt
    events = {
        "total-slots": f"event=0x3c,umask=0x0{any_thread}",
        "slots-issued": "event=0xe,umask=0x1",
        "slots-retired": "event=0xc2,umask=0x2",
        "fetch-bubbles": "event=0x9c,umask=0x1",
        "recovery-bubbles": f"event=0xd,umask=0x3,cmask=1{any_thread}",
    }
    return {"cpu/type": "4"} | {f"cpu/events/topdown-{name}": terms for name, terms in events.items()}


@pytest.mark.parametrize(("has_smt", "core_wide"), [(False, False), (True, True)])
def test_top_down_before_ice_lake_needs_no_tables(make_catalog, has_smt, core_wide):
    assert (
        len(
            MetricRegistry(
                make_catalog(make_skylake_files(has_smt)), {"core_wide": core_wide}
            ).select_topdown_metrics(1)
        )
        == 4
    )


def test_top_down_with_smt_requires_core_wide_counting(make_catalog):
    """A thread that is alone on its core retires up to 4 a cycle, and is given 2 slots."""
    with pytest.raises(ProfilerError, match="whole cores"):
        MetricRegistry(
            make_catalog(make_skylake_files(has_smt=True)), {"core_wide": False}
        ).select_topdown_metrics(1)
