"""The manual's links resolve, and its commands parse."""

import re

import click
import pytest

from bpftrace_perf.cli.commands import commands
from bpftrace_perf.query.keys import get_key
from bpftrace_perf.util.option_values import split_list_values
from tests.manual.pages import PAGES, find_anchors, find_links, iter_invocations
from tests.tool import REPOSITORY


def find_broken_links(page):
    for link in find_links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in find_anchors(target)):
            yield link


def find_invalid_invocations(page):
    for name, *arguments in iter_invocations(page):
        try:
            command, rest = (commands, [name]) if name[0] == "-" else (commands.commands[name], arguments)
            context = command.make_context(name, list(rest), help_option_names=["-h", "--help"])
            if name != "stat":  # its --by has values of its own
                list(map(get_key, split_list_values(context.params.get("by", ()))))
        except click.exceptions.Exit:  # --help
            pass
        except Exception as error:
            yield f"{name} {' '.join(arguments)}: {error!r}"


@pytest.mark.parametrize("find_errors", [find_broken_links, find_invalid_invocations])
def test_pages_have_no_errors(find_errors):
    assert [(page.name, error) for page in PAGES for error in find_errors(page)] == []


def test_page_errors_are_detected(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `c2c` view\n\n[a](#the-c2c-view) [b](#other) ![c](gone.png) `bpftrace-perf record`\n\n"
        "    $ bpftrace-perf mem --by level -- ./app --fast\n"
        "    perf record -o - ./app | bpftrace-perf mem --fast -i -\n"
        "    sudo bpftrace-perf mem --by colour\n"
    )
    assert list(find_broken_links(page)) == ["#other", "gone.png"]
    invalid = [error.partition(":")[0].strip() for error in find_invalid_invocations(page)]
    assert invalid == ["record", "mem --fast -i -", "mem --by colour"]


def test_readme_links_every_command_to_a_page_with_an_example():
    readme = REPOSITORY / "README.md"
    page_paths = dict(re.findall(r"\[`([\w-]+)`\]\(([^#)]*)", readme.read_text()))
    for name in commands.commands:
        page = REPOSITORY / page_paths[name] if page_paths[name] else readme
        assert name in [invocation[0] for invocation in iter_invocations(page)]
