"""The names that users type: commands, options, TOML keys and the API's keywords."""

import inspect
import re

import pytest

from bpftrace_perf import api
from tests.golden.snapshots import EXAMPLES_DIRECTORY, assert_lines_match, get_stdout
from tests.tool import run_cli

QUERY_KEYWORDS = {
    "by": ["symbol"],
    "where": "pid > 0",
    "stacks": False,
    "inline": False,
    "sort": "samples",
    "events": [],
}
LIVE_KEYWORDS = {
    "pids": [1],
    "tids": [1],
    "cgroup": "/",
    "cpus": [0],
    "whole_machine": False,
    "duration": 1,
    "frequency": 1,
    "period": 1,
    "engine": "raw",
}
VIEW_TABLES = """
[[view]]
name = "profile"
events = ["page-faults"]
period = 10
by = ["symbol"]
where = "pid > 0"
stacks = true
[[view]]
name = "mem"
frequency = 9
ldlat = 50
"""
TOML_SETTINGS = {
    "dir": '"history"',
    "listen": '"127.0.0.1:9477"',
    "token_file": '"token"',
    "no_auth": "false",
    "tls_cert": '"cert.pem"',
    "tls_key": '"key.pem"',
    "interval": "10",
    "budget": '"1%"',
    "sample_cost_ns": "5000",
    "max_age": '"1d"',
    "max_size": '"10M"',
    "max_series": "500",
    "engine": '"raw"',
    "pids": "[1]",
    "cgroup": '"/"',
    "cpus": '"0"',
}


def test_command_and_option_names():
    commands = re.findall(r"^  ([a-z][\w-]+)  ", get_stdout("--help").partition("Commands:")[2], re.MULTILINE)
    lines = []
    for command in commands:
        options = re.findall(r"^  (-\S.*?)(?:  |$)", get_stdout(command, "--help"), re.MULTILINE)
        names = (" ".join(re.findall(r"(?<![\w-])--?\w[\w-]*", option)) for option in options)
        lines += [f"{command} {name}" for name in sorted(names)]
    assert_lines_match("options.txt", lines)


def test_toml_keys_are_accepted(tmp_path):
    """The last key is invalid and keys are checked in order, so the error shows that the others are valid."""
    settings = "".join(f"{key} = {value}\n" for key, value in TOML_SETTINGS.items())
    (tmp_path / "agent.toml").write_text(f"{settings}{VIEW_TABLES}zzzz = 1\n")
    process = run_cli("agent", "--config", "agent.toml", "--check", cwd=tmp_path)
    line_number = (settings + VIEW_TABLES).count("\n") + 1
    assert process.returncode == 2
    assert f"agent.toml:{line_number}: zzzz: " in process.stderr


def test_api_names_and_parameters():
    lines = []
    for name in sorted(api.__all__):
        member = getattr(api, name)
        parameters = inspect.signature(member).parameters.values() if inspect.isfunction(member) else ()
        variadic_kinds = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
        lines.append(" ".join([name, *(item.name for item in parameters if item.kind not in variadic_kinds)]))
    assert_lines_match("api.txt", lines)
    assert issubclass(api.WrongCall, api.Failure)


def test_api_read_accepts_documented_keywords():
    directory = EXAMPLES_DIRECTORY / "synthetic"
    sources = {"symfs": str(directory), "kallsyms": None, "binaries": []}
    report = api.read(view="mem", path=directory / "chase.data", **sources, **QUERY_KEYWORDS)
    assert report.to_dict()["events"][0]["by"][0] == "symbol"


def test_api_run_accepts_documented_keywords():
    """Keywords are checked before the view is, so nothing is sampled."""
    with pytest.raises(api.WrongCall, match="no-such-view"):
        api.run(view="no-such-view", command=[], **QUERY_KEYWORDS, **LIVE_KEYWORDS)
    with pytest.raises(api.WrongCall, match="no_such_keyword"):
        api.run("no-such-view", no_such_keyword=1)
