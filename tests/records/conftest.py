import pytest


@pytest.fixture(params=["<", ">"], ids=["little", "big"])
def order(request):
    return request.param


@pytest.fixture
def saved(tmp_path):
    def save(content, name="perf.data"):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return save
