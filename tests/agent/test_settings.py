import re

import pytest

from bpftrace_perf.agent.budget import Cost, compute_budget_overrun, compute_rate_divisor
from bpftrace_perf.agent.config import read_settings
from bpftrace_perf.cli.agent import build_agent_command
from bpftrace_perf.errors import UsageError
from tests.tool import REPOSITORY, run_cli


def parse_settings(path, *arguments):
    return read_settings(
        path and str(path), build_agent_command().make_context("agent", list(arguments)).params
    )


def test_default_settings():
    settings = parse_settings(None)
    assert (settings.target.system_wide, settings.budget) == (True, 0.005)
    views = [
        (
            view_config.request.query.view.name,
            view_config.is_optional,
            view_config.request.sampling.default_frequency,
        )
        for view_config in settings.views
    ]
    assert views == [("profile", False, 19), ("mem", True, 19), ("branches", True, 19)]


def test_documented_config_is_valid_with_bom_and_crlf_and_options_override_it(tmp_path):
    [text] = re.findall(r"```toml\n(.*?)```", (REPOSITORY / "docs/agent.md").read_text(), re.DOTALL)
    path = tmp_path / "agent.toml"
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert run_cli("agent", "--config", path, "--check").stdout == f"{path}: valid, for profile, mem\n"
    settings = parse_settings(path, "--budget", "2%", "-c", "1000", "-p", "1", "--no-stacks")
    assert (settings.budget, settings.max_size, settings.target.pids, settings.target.cgroup) == (
        0.02,
        500 << 20,
        (1,),
        None,
    )
    assert {
        (view_config.request.sampling.frequency, view_config.request.sampling.period)
        for view_config in settings.views
    } == {(None, 1000)}
    assert not any("stack" in view_config.request.query.key_names for view_config in settings.views)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nintervall = 5", ":2: intervall: unknown key 'intervall'; the nearest is 'interval'"),
        ("budget = 101", ":1: budget: it takes a percentage"),
        ("budget = nan", ":1: budget"),
        ("interval = true", ":1: interval"),
        ("max_size = 'big'", ":1: max_size"),
        ("listen = 'a:b'", ":1: listen"),
        ("pids = []", ":1: pids"),
        ("frequency = 9", ":1: frequency: it belongs in a [[view]]"),
        ("[view]\nname = 'mem'", ":1: view: start each view with [[view]]"),
        ("[[view]]\nby = 'pid'\n[[view]]\nby = 'pdi'", ":4: by: unknown key 'pdi'"),
        ("[[view]]\nwhere = 'pid =='", ":2: where"),
        ("[[view]]\nevents = 'page-fautls'", ":2: events"),
        ("[[view]]\nperiod = 1\nfrequency = 1", ": view 1: give a frequency or a period"),
        ("dir = ", "line 1"),
    ],
)
def test_config_error_names_its_location(tmp_path, text, message):
    path = tmp_path / "agent.toml"
    path.write_text(text + "\n")
    with pytest.raises(UsageError, match=re.escape(message)):
        parse_settings(path)


def test_rate_divisor_converges_within_the_budget_and_recovers():
    def find_stable_divisor(rate_divisor, sampling):
        divisors = []
        for _ in range(10):
            rate_divisor = compute_rate_divisor(
                rate_divisor, Cost(0.1, sampling / rate_divisor, 100), 0.005, True
            )
            divisors.append(rate_divisor)
        assert len(set(divisors[-4:])) == 1
        return rate_divisor

    assert find_stable_divisor(1, 10) == 32  # 0.1 + 10/32 is the first under 0.5
    assert find_stable_divisor(32, 0.05) == 1


def test_mean_cost_is_within_the_budget_including_rate_changes():
    """The full rate is over the budget, half of it looks far under, and new events cost three intervals' worth."""
    rate_divisor, overrun_s, is_warm, costs, divisors = 1, 0, False, [], set()
    for _ in range(400):
        cost = Cost((0.9 if rate_divisor == 1 else 0.1) + (0 if is_warm else 1.5), 0, 100)
        costs.append(cost.agent_cpu_s)
        overrun_s = compute_budget_overrun(overrun_s, cost, 0.005, cpu_count=2)
        rate_divisor, previous_divisor = (
            compute_rate_divisor(rate_divisor, cost, 0.005, is_warm, overrun_s),
            rate_divisor,
        )
        is_warm = rate_divisor == previous_divisor
        divisors.add(rate_divisor)
    assert sum(costs) - overrun_s <= 400 * 0.5 + 1e-6
    assert overrun_s < 6 and divisors == {1, 2, 4}


def test_wall_option_selects_only_the_profile_view(tmp_path):
    path = tmp_path / "agent.toml"
    path.write_text("")
    [view] = parse_settings(path, "--wall").views
    assert view.request.query.is_wall and "state" in view.request.query.key_names
