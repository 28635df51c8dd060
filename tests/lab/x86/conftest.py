"""The `x86_guest` fixture. `@pytest.mark.x86_cpus(*names, series=...)` narrows the guests that a test runs in.

With `default=(*names,)`, the other CPUs run only under --full.
"""

import contextlib

import pytest

from tests.lab.kernels import SERIES
from tests.lab.machine import get_unavailable_reason
from tests.lab.x86.cpus import CPUS
from tests.lab.x86.guest import boot_x86_guest


def pytest_generate_tests(metafunc):
    if "x86_guest" not in metafunc.fixturenames:
        return
    marker = metafunc.definition.get_closest_marker("x86_cpus") or pytest.mark.x86_cpus.mark
    parameters = [
        _make_parameter(cpu_name, series, marker.kwargs.get("default", CPUS))
        for cpu_name in marker.args or CPUS
        for series in SERIES
        if marker.kwargs.get("series", series) == series
    ]
    metafunc.parametrize("x86_guest", parameters, indirect=True)


def _make_parameter(cpu_name, series, default_cpu_names):
    name = f"{cpu_name}-{series}"
    marks = [pytest.mark.lab, pytest.mark.xdist_group(name)]
    if series != CPUS[cpu_name].default_series or cpu_name not in default_cpu_names:
        marks.append(pytest.mark.full)
    return pytest.param((cpu_name, series), id=name, marks=marks)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Make each guest's tests consecutive, so that it boots once."""
    items.sort(
        key=lambda item: item.callspec.params.get("x86_guest", ()) if hasattr(item, "callspec") else ()
    )


@pytest.fixture(scope="session")
def get_x86_guest(tmp_path_factory):
    """Keeps one guest running, and replaces it if it has died or another is requested."""
    guest = None

    def get_guest(cpu_name, series):
        nonlocal guest
        if not (guest and guest.is_alive and (guest.cpu_name, guest.series) == (cpu_name, series)):
            exit_stack.close()
            directory = tmp_path_factory.mktemp(f"{cpu_name}-{series}-")
            guest = exit_stack.enter_context(boot_x86_guest(cpu_name, series, directory))
        return guest

    if reason := get_unavailable_reason():
        pytest.skip(reason)
    with contextlib.ExitStack() as exit_stack:
        yield get_guest


@pytest.fixture
def x86_guest(request, get_x86_guest):
    """A guest in which the test is the first perf user."""
    guest = get_x86_guest(*request.param)
    guest.reset_drivers()
    return guest
