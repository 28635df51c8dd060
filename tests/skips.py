"""The one kind of skip that CI accepts."""

import pytest

UNAVAILABLE_PREFIX = "beyond this machine: "


def skip_unavailable(reason):
    """Skip a test that needs something uninstallable, such as a real PMU or recordings outside the repository."""
    pytest.skip(UNAVAILABLE_PREFIX + reason)
