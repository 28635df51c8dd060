"""Which kernels can deadlock on a read of user memory. The strings follow each distribution's uname format."""

import pytest

from bpftrace_perf.kernel.version import can_deadlock_on_user_read, parse_kernel_version

DEBIAN = "#1 SMP PREEMPT_DYNAMIC Debian {} (2023-05-08)"
UPSTREAM = "#1 SMP PREEMPT_DYNAMIC Wed Jun 21 12:00:00 UTC 2023"


@pytest.mark.parametrize(
    ("release", "description", "expected_version", "is_affected"),
    [
        ("6.1.0-9-amd64", DEBIAN.format("6.1.27-1"), (6, 1, 27), True),
        ("6.1.0-10-amd64", DEBIAN.format("6.1.37-1"), (6, 1, 37), False),
        ("6.1.0-0.deb11.7-amd64", DEBIAN.format("6.1.20-2~bpo11+1"), (6, 1, 20), True),
        ("6.1.0-rpi7-rpi-v8", DEBIAN.format("1:6.1.63-1+rpt1"), (6, 1, 63), False),
        (
            "6.2.0-39-generic",
            "#40~22.04.1-Ubuntu SMP Ubuntu 6.2.0-39.40~22.04.1-generic 6.2.16",
            (6, 2, 16),
            True,
        ),
        ("6.1.0-1036-oem", "#36-Ubuntu SMP Ubuntu 6.1.0-1036.36-oem 6.1.82", (6, 1, 82), False),
        ("6.1.0", UPSTREAM, (6, 1, 0), True),
        ("6.1.35-arch1-1", UPSTREAM, (6, 1, 35), True),
        ("6.1.36-59.116.amzn2023.x86_64", UPSTREAM, (6, 1, 36), False),
        ("6.3.9-200.fc38.x86_64", UPSTREAM, (6, 3, 9), True),
        ("6.3.10", UPSTREAM, (6, 3, 10), False),
        ("6.4.0-150600.23-default", UPSTREAM, (6, 4, 0), False),
        ("6.12.9+bpo-amd64", DEBIAN.format("6.12.9-1~bpo12+1"), (6, 12, 9), False),
        ("6.17-amd64", DEBIAN.format("6.17~rc7-1~exp1"), (6, 17, 0), False),
    ],
)
def test_deadlock_ranges(release, description, expected_version, is_affected):
    version = parse_kernel_version(release, description)
    assert (version, can_deadlock_on_user_read(version)) == (expected_version, is_affected)
