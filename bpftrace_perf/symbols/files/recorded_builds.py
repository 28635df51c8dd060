"""Compares recorded build ids, and locates files in perf's build-id cache."""

import os

from bpftrace_perf.records.perf_data import Recording


def is_same_build_id(recorded: str, actual: str) -> bool:
    """perf stores at most 20 bytes of a build id, and old versions pad a shorter one with zeros."""
    return bool(actual) and recorded.ljust(40, "0") == actual[:40].ljust(40, "0")


def get_buildid_cache_path(build_id: str) -> str:
    """The path is a symlink to a directory, or in old versions of perf to the file itself."""
    directory = os.environ.get("PERF_BUILDID_DIR") or os.path.expanduser("~/.debug")
    return f"{directory}/.build-id/{build_id[:2]}/{build_id[2:]}"


def matches_local_feature(recording: Recording, feature: int, local_value: str) -> bool:
    """Return whether the header's `feature` equals `local_value` or is absent."""
    return recording.header.texts.get(feature, local_value) == local_value
