import pytest

from tests.lab.architectures.guest import CONFIGURATIONS, boot_emulated_guest, find_missing_compiler
from tests.lab.machine import get_unavailable_reason

_GUESTS = [
    pytest.param(name, marks=[pytest.mark.lab, pytest.mark.full, pytest.mark.xdist_group(name)])
    for name in CONFIGURATIONS
]


@pytest.fixture(scope="module", params=_GUESTS)
def guest(request, tmp_path_factory):
    """Replaces the lab's x86 guest. Its tests are in one module, so that each guest boots once."""
    if reason := get_unavailable_reason() or find_missing_compiler(request.param):
        pytest.skip(reason)
    with boot_emulated_guest(request.param, tmp_path_factory.mktemp(f"{request.param}-")) as guest:
        yield guest
