"""Tests of the register model and the fixture, with no part of the product."""

import pytest

PMU_DIRECTORY = "/sys/bus/event_source/devices"


@pytest.mark.x86_cpus("sapphire_rapids")
def test_reset_restores_max_precise_to_its_value_at_boot(x86_guest):
    max_precise = f"{PMU_DIRECTORY}/cpu/caps/max_precise"
    assert x86_guest.read(max_precise) == "0\n"
    x86_guest.run("perf stat -e cycles true", check=True)
    assert x86_guest.read(max_precise) == "3\n"
    x86_guest.reset_drivers()
    assert x86_guest.read(max_precise) == "0\n"
