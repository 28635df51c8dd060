"""Fetches debug files from the servers in DEBUGINFOD_URLS. If it is unset, neither a server nor the cache is
used.
"""

import math
import os
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import IO

from bpftrace_perf.util import disk_cache
from bpftrace_perf.util.urls import redact_url

MAX_CACHE_BYTES = 2 << 30  # also limits a single file
_MAX_CACHE_FILES = 4096
_DEFAULT_TIMEOUT_S = 20.0  # per file; DEBUGINFOD_MAXTIME overrides it
_RETRY_INTERVAL_S = 600  # as in elfutils
_failures: dict[str, tuple[float, str]] = {}  # (time, message) of each server's last failure


class DebuginfodError(Exception):
    """A request failed, so it is unknown whether the server has the file."""


def fetch_debug_file(build_id: str, is_valid: Callable[[IO[bytes]], bool]) -> str | None:
    """Return the cache path of the debug file for `build_id`, or None. An empty cache file records a miss."""
    servers = [url.rstrip("/") for url in os.environ.get("DEBUGINFOD_URLS", "").split() if "://" in url]
    if not servers:
        return None
    try:
        directory = disk_cache.create_subdirectory("debuginfod")
        path = f"{directory}/{build_id}"
        miss_path = f"{path}.{zlib.crc32(os.fsencode(' '.join(map(redact_url, servers)))):x}"
        with suppress(FileNotFoundError):
            with open(path, "rb") as file:
                if is_valid(file):
                    os.utime(path)
                    return path
            os.unlink(path)
        with suppress(FileNotFoundError):
            if time.time() - os.stat(miss_path).st_mtime < _RETRY_INTERVAL_S:
                return None
        is_found = _download_from_servers(servers, build_id, path, is_valid)
        if not is_found:
            open(miss_path, "wb").close()
        disk_cache.evict_oldest_files(directory, _MAX_CACHE_FILES, MAX_CACHE_BYTES)
    except OSError as error:
        raise DebuginfodError(f"debuginfod's cache cannot be used: {error.strerror}") from None
    return path if is_found else None


def _download_from_servers(
    servers: list[str], build_id: str, path: str, is_valid: Callable[[IO[bytes]], bool]
) -> bool:
    import tempfile  # lazy imports: these modules are slow to load

    from bpftrace_perf.util.download import DownloadError, NotFoundError, download
    from bpftrace_perf.util.timeout import run_with_timeout

    error_message, timeout_s = "", _get_timeout()
    for server in servers:
        failed_at, failure = _failures.get(server, (-math.inf, ""))
        if time.monotonic() - failed_at < _RETRY_INTERVAL_S:
            error_message = failure
            continue
        with tempfile.NamedTemporaryFile(dir=os.path.dirname(path)) as temporary_file:
            url = f"{server}/buildid/{build_id}/debuginfo"
            try:
                # Closing `temporary_file` aborts the download.
                run_with_timeout(
                    timeout_s, partial(download, url, temporary_file, MAX_CACHE_BYTES, timeout_s + 1)
                )
            except NotFoundError:
                continue
            except (DownloadError, TimeoutError) as error:
                reason = str(error)
                if isinstance(error, TimeoutError):
                    reason = f"the download took over {timeout_s:g} s; raise DEBUGINFOD_MAXTIME"
                error_message = f"{_describe_server(server)} failed: {reason}"
                _failures[server] = time.monotonic(), error_message
                continue
            if is_valid(temporary_file):
                with suppress(FileExistsError):  # a concurrent run stored the file first
                    os.link(temporary_file.name, path)
                return True
            error_message = f"{_describe_server(server)} sent a file with a different build id"
    if error_message:
        raise DebuginfodError(error_message)
    return False


def _describe_server(server: str) -> str:
    """Describe `server` without its password, because reports are shared."""
    return f"debuginfod at {redact_url(server).partition('://')[2] or 'an invalid URL'}"


def _get_timeout() -> float:
    with suppress(ValueError):
        if 0 < (timeout_s := float(os.environ.get("DEBUGINFOD_MAXTIME", ""))) < 1e6:
            return timeout_s
    return _DEFAULT_TIMEOUT_S
