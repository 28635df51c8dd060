"""Separates a URL from its credentials. Unlike download.py, it is quick to import."""

import re

# RFC 3986's userinfo. Otherwise, if what follows the colon cannot be a port, a password with an unencoded / ? or #.
_CREDENTIALS = re.compile(r"(?s)(\w+://)(?:([^/?#]*)@|([^/:\[]*:(?!\d+(?:/|\Z)).*)@)(.*)")
# Also matches a mistyped URL: one without a scheme, or with a password that is cut short at whitespace.
_POSSIBLE_CREDENTIALS = re.compile(r"(?s)\A(\w+://)?+(?:[^/]*:.*@|[^/]*@|[^/:\[]*:(?!\d+(?:/|\Z)).*)")


def split_credentials(url: str) -> tuple[str, str]:
    """Return `url` without its userinfo, and the userinfo, which is empty if there is none."""
    match = _CREDENTIALS.fullmatch(url)
    return (match[1] + match[4], match[2] or match[3] or "") if match else (url, "")


def redact_url(url: str) -> str:
    """Return `url` for display, without anything that may be a user name or password."""
    return _POSSIBLE_CREDENTIALS.sub(r"\1", url)
