"""Downloads one CPU model's PMU event database. The directory changes only after all files are downloaded and
parsed.
"""

import io
import os
import re
import tempfile

from bpftrace_perf.errors import ProfilerError, UsageError, make_unknown_name_error
from bpftrace_perf.events.pmu_events.database import PmuEventDatabase, load_event_database
from bpftrace_perf.events.pmu_events.mapfile import (
    MAPFILE,
    decode_text,
    parse_entries,
    parse_mapfile,
    select_model_rows,
)
from bpftrace_perf.util.download import DownloadError, SizeLimitError, download
from bpftrace_perf.util.timeout import run_with_timeout
from bpftrace_perf.util.urls import redact_url

MAX_DOWNLOAD_BYTES = 128 << 20
MAX_DOWNLOAD_FILES = 200

_PERFMON_URL = "https://raw.githubusercontent.com/intel/perfmon/main"
_LINUX_URL = (
    "https://git.kernel.org/pub/scm/linux/kernel/git/torvalds/linux.git/plain/tools/perf/pmu-events/arch"
)
_ARCHITECTURES = {
    r"authenticamd|amd": "x86",
    r"0x[0-9a-f]{8}$|power": "powerpc",
    r"0x|neoverse|cortex|\w+/": "arm64",
}
_SAFE_PATH = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*", re.ASCII)
_LINK_TO_JSON = re.compile(r"""href=["'](?:[^"']{0,500}/)?([\w.+-]+\.json)["'?]""")


def get_default_url(cpu_model: str) -> str:
    """Prefer Intel's perfmon, which has more counter constraints than Linux's copy."""
    architectures = (name for pattern, name in _ARCHITECTURES.items() if re.match(pattern, cpu_model.lower()))
    return next((f"{_LINUX_URL}/{architecture}" for architecture in architectures), _PERFMON_URL)


class _DatabaseClient:
    def __init__(self, url: str, timeout_s: float) -> None:
        self._url_with_credentials, self._url, self._timeout_s = url, redact_url(url), timeout_s
        self._bytes_left, self._files_left = MAX_DOWNLOAD_BYTES, MAX_DOWNLOAD_FILES

    def get(self, path: str) -> bytes:
        limit_error = _make_download_error(
            self._url, f"the tables exceed {MAX_DOWNLOAD_BYTES >> 20} MiB or {MAX_DOWNLOAD_FILES} files"
        )
        if not self._files_left:
            raise limit_error
        self._files_left -= 1
        content = io.BytesIO()
        try:
            url = f"{self._url_with_credentials}/{path}"
            self._bytes_left -= download(url, content, self._bytes_left, self._timeout_s)
        except SizeLimitError:
            raise limit_error from None
        except DownloadError as error:
            raise _make_download_error(f"{self._url}/{path}", str(error)) from None
        return content.getvalue()

    def list_json_files(self, directory: str) -> list[str]:
        """Return the JSON files that the server's index page for `directory` links to."""
        return [
            directory + name for name in sorted(set(_LINK_TO_JSON.findall(decode_text(self.get(directory)))))
        ]

    def download_model(self, cpu_model: str) -> tuple[str, dict[str, bytes]]:
        # Keep the complete mapfile: a later row's pattern also matches the CPUs of earlier rows.
        files = {MAPFILE: self.get(MAPFILE)}
        all_rows = parse_mapfile(decode_text(files[MAPFILE]))
        if not all_rows:
            raise _make_download_error(f"{self._url}/{MAPFILE}", "it is not a mapfile")
        if not (rows := select_model_rows(all_rows, cpu_model)):
            raise make_unknown_name_error(
                f"processor at {self._url}:", cpu_model, [row.model for row in all_rows]
            )
        for row in rows:
            if not _SAFE_PATH.fullmatch(row.path) or not _SAFE_PATH.fullmatch(row.model):
                raise _make_download_error(f"{self._url}/{MAPFILE}", f"{row.path!r} is not a path below it")
            paths = [row.path] if row.path.endswith(".json") else self.list_json_files(f"{row.path}/")
            files |= {path: self.get(path) for path in paths}
        if any(b'"ArchStdEvent"' in content for content in files.values()):
            files |= {path: self.get(path) for path in self.list_json_files("")}
        for path in files.keys() - {MAPFILE}:
            parse_entries(decode_text(files[path]), f"{self._url}/{path}")
        if len(files) == 1:
            raise _make_download_error(f"{self._url}/{rows[0].path}/", "it lists no JSON files")
        return rows[0].model, files


def _make_download_error(url: str, reason: str) -> ProfilerError:
    return ProfilerError(f"cannot download {url}: {reason}. Try again, or name a mirror with --url.")


def _download_with_timeout(url: str, cpu_model: str, timeout_s: float) -> tuple[str, dict[str, bytes]]:
    try:
        return run_with_timeout(
            timeout_s, lambda: _DatabaseClient(url, timeout_s + 1).download_model(cpu_model)
        )
    except TimeoutError:
        raise ProfilerError(
            f"cannot download {redact_url(url)} in {timeout_s:g} s. Allow longer with --timeout."
        ) from None


def fetch_tables(url: str, cpu_model: str, directory: str, timeout_s: float) -> tuple[str, PmuEventDatabase]:
    """Return the model's directory and the database loaded from it."""
    if not re.match(r"https?://[^/]", url):
        raise UsageError(
            f"--url needs an http or https address, not {redact_url(url)!r}. For a directory, use --tables"
        )
    if os.path.exists(os.path.join(directory, MAPFILE)):
        raise UsageError(
            f"{directory} has a {MAPFILE} of its own, which would hide new tables: choose another"
        )
    os.makedirs(directory, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".fetching-", dir=directory) as temporary_directory:
        model, files = _download_with_timeout(url.rstrip("/"), cpu_model, timeout_s)
        staged_path, destination = f"{temporary_directory}/new", os.path.join(directory, model)
        for path, content in files.items():
            os.makedirs(os.path.dirname(f"{staged_path}/{path}"), exist_ok=True)
            with open(f"{staged_path}/{path}", "wb") as file:
                file.write(content)
        tables = load_event_database(staged_path, cpu_model)
        _replace_directory(destination, staged_path, f"{temporary_directory}/old")
    return destination, tables


def _replace_directory(destination: str, staged_path: str, backup_path: str) -> None:
    if os.path.lexists(destination) and not os.path.exists(f"{destination}/{MAPFILE}"):
        raise ProfilerError(f"{destination} already exists and is not an earlier download. Move it.")
    try:
        if os.path.lexists(destination):
            os.rename(destination, backup_path)
        os.rename(staged_path, destination)
    finally:
        if os.path.lexists(backup_path) and not os.path.lexists(destination):
            os.rename(backup_path, destination)
