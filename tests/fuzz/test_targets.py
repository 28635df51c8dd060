"""Corrupt input gives a result or an error message, never a traceback. scripts/fuzz tries many more inputs."""

from random import Random

import pytest

from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_mutated_input_is_parsed_or_rejected(name, tmp_path, monkeypatch):
    monkeypatch.delenv("DEBUGINFOD_URLS", raising=False)
    target, rng = TARGETS[name], Random(name)
    seeds = target.seeds(tmp_path)
    inputs = [target.mutate(rng.choice(seeds), rng) for _ in range(target.trials)]
    accepted = [target.run(content, tmp_path) for content in inputs]
    assert any(accepted), "every mutated input was rejected"
