import zlib

import pytest

from tests.lab.kernels import SERIES
from tests.lab.machine import get_unavailable_reason
from tests.lab.scripted_guest import boot_scripted_guest
from tests.lab.views import LIVE_ENGINES, create_views

_KERNEL_DEPENDENT_MODULES = ("test_engines.py", "test_newer_bcc.py", "test_unwinding.py")
# One xdist group per kernel: with `--dist loadgroup`, each boots once.
KERNELS = [
    pytest.param(series, marks=[pytest.mark.lab, pytest.mark.xdist_group(f"linux-{series}")])
    for series in SERIES
]


@pytest.fixture(scope="session", params=KERNELS)
def guest(request, tmp_path_factory):
    if reason := get_unavailable_reason():
        pytest.skip(reason)
    with boot_scripted_guest(request.param, tmp_path_factory.mktemp(f"guest-{request.param}-")) as guest:
        yield guest


@pytest.fixture(params=LIVE_ENGINES)
def views(request, guest):
    """Runs a test once for each live engine, and with `also_from_a_recording` for `-i` too."""
    return create_views(guest, request.param)


def pytest_itemcollected(item):
    """Without --full, a test of the scripted PMU runs on one of the kernels, which its name selects."""
    series = getattr(item, "callspec", None) and item.callspec.params.get("guest")
    if series and item.path.name not in _KERNEL_DEPENDENT_MODULES:
        default_series = list(SERIES)[zlib.crc32(item.originalname.encode()) % len(SERIES)]
        if series != default_series:
            item.add_marker(pytest.mark.full)
