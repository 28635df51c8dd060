import pytest


@pytest.fixture(scope="session")
def jit(workloads):
    return workloads.build("jit", "jit.c", "-static-pie", "-Wl,--build-id")
