"""Debian kernels under QEMU, with a PMU that emits the samples a test scripts. See docs/development/lab.md."""

import pytest

pytest.register_assert_rewrite("tests.lab.expected", "tests.lab.matrix", "tests.lab.views")
