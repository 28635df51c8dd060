"""Reads the manual as Markdown: its links, headings and commands."""

import re
import shlex
from itertools import takewhile

from markdown_it import MarkdownIt

from tests.tool import REPOSITORY

DOCS = REPOSITORY / "docs"
PAGES = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
_BLOCKS = ("code_block", "fence")


def _iter_tokens(page):
    for token in MarkdownIt("commonmark").enable("table").parse(page.read_text()):
        yield token
        yield from token.children or ()


def find_links(page):
    targets = (token.attrs.get("href") or token.attrs.get("src") for token in _iter_tokens(page))
    return [target for target in targets if target and "://" not in target]


def find_anchors(page):
    """Return the anchors that GitHub generates from the headings of `page`."""
    tokens = list(_iter_tokens(page))
    headings = (
        tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"
    )
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def iter_invocations(page):
    """The arguments of each bpftrace-perf command in a block or in backticks, up to the shell's next operator."""
    for token in _iter_tokens(page):
        if token.type in (*_BLOCKS, "code_inline"):
            for text in re.findall(r"(?:^|[ (]|bin/)bpftrace-perf +([-a-z].*)", token.content, re.MULTILINE):
                lexer = shlex.shlex(text, posix=True, punctuation_chars=True)
                lexer.whitespace_split = True
                yield list(takewhile(lambda argument: argument not in ("&&", "|", ">", ")"), lexer))


def iter_transcript(page):
    """Each command that follows a `$`, with the lines of output that the page shows."""
    for token in _iter_tokens(page):
        if token.type in _BLOCKS:
            for step in re.split(r"^\$ ", token.content, flags=re.MULTILINE)[1:]:
                command, *expected_lines = step.splitlines()
                yield command, [line for line in expected_lines if line]
