"""The HTTP client. Credentials in a URL are sent as Basic authentication to that URL's origin only."""

import re
from base64 import b64encode
from http.client import HTTPException
from typing import IO, Any
from urllib.error import HTTPError
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from bpftrace_perf import __version__
from bpftrace_perf.util.urls import split_credentials

_CHUNK_BYTES = 1 << 20
_DEFAULT_PORTS = {"http": 80, "https": 443}


class DownloadError(Exception):
    """The message gives the cause, and never contains credentials."""


class NotFoundError(DownloadError):
    pass


class SizeLimitError(DownloadError):
    pass


def download(url: str, destination: IO[bytes], max_bytes: int, timeout_s: float) -> int:
    """Write the response body to `destination` and return its size. `timeout_s` applies to each socket call."""
    size = 0
    try:
        with build_opener(_RedirectHandler).open(_build_request(url), timeout=timeout_s) as response:
            while chunk := response.read1(_CHUNK_BYTES):
                if (size := size + len(chunk)) > max_bytes:
                    raise SizeLimitError(f"the response is larger than {max_bytes >> 20} MiB")
                destination.write(chunk)
            if getattr(response, "length", 0):
                raise DownloadError("the connection closed early")
        destination.flush()
    except HTTPError as error:
        error.close()
        message = f"the server answers with status {error.code}"
        if error.code == 401:
            message += ", so the URL needs a valid USER:PASSWORD@ before its host"
        raise (NotFoundError if error.code == 404 else DownloadError)(message) from None
    except (OSError, HTTPException, ValueError) as error:
        cause = getattr(error, "reason", error)  # for a file: URL, the error of open()
        raise (NotFoundError if isinstance(cause, FileNotFoundError) else DownloadError)(str(cause)) from None
    return size


def _build_request(url: str) -> Request:
    url, credentials = split_credentials(url)
    try:
        _get_origin(url)
    except ValueError:  # the error message quotes the port, which may be the start of a password
        raise DownloadError(
            "the URL has an invalid host or port; percent-encode any password in it"
        ) from None
    request = Request(url, headers={"User-Agent": f"bpftrace-perf/{__version__}"})
    if credentials:
        user, _, password = credentials.encode(errors="surrogateescape").partition(b":")
        encoded = b64encode(unquote_to_bytes(user) + b":" + unquote_to_bytes(password)).decode()
        request.add_unredirected_header("Authorization", f"Basic {encoded}")
    return request


def _get_origin(url: str) -> tuple[str, str | None, int | None]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or _DEFAULT_PORTS.get(parts.scheme)


class _RedirectHandler(HTTPRedirectHandler):
    def redirect_request(
        self, req: Request, fp: IO[bytes], code: int, msg: str, headers: Any, newurl: str
    ) -> Request:
        if not re.match("(?i)https:" if req.type == "https" else "(?i)https?:", newurl):
            fp.close()
            raise DownloadError(f"it redirects to an address that is not {req.type}")
        request = _build_request(newurl)
        source, target = _get_origin(req.full_url), _get_origin(request.full_url)
        is_tls_upgrade = (source, target) == (("http", source[1], 80), ("https", source[1], 443))
        authorization = req.get_header("Authorization")
        if authorization and (source == target or is_tls_upgrade):
            request.unredirected_hdrs.setdefault("Authorization", authorization)
        return request
