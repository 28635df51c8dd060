"""Parses a recording with perf, into Samples that can be compared or replayed."""

import re
import struct
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tests.lab.cache import run_command
from tests.lab.guest import Guest
from tests.lab.machine import SHARED
from tests.lab.script import Branch, Sample, pack_weights
from tests.skips import skip_unavailable

# The parts of one record in the output of `perf script -D`.
_RECORD_START = re.compile(r"^\. \.\.\. raw event: size", re.MULTILINE)
_RAW_BYTES = re.compile(r"^\.  [0-9a-f]{4}: ((?: [0-9a-f]{2}){1,16})", re.MULTILINE)
_SAMPLE = re.compile(r"PERF_RECORD_SAMPLE\(.*?\): \S+: (\w+) period: (\d+) addr: (\w+)")
_WEIGHT = re.compile(r"^\.\.\. weight: (\d+)(?:,(\w+))?", re.MULTILINE)
_DATA_SRC = re.compile(r"^ \. data_src: (\w+)", re.MULTILINE)
_BRANCH_LIST = re.compile(r"^\.\.\. branch (stack|callstack): nr:\d+\n((?:\.{5} .*\n)*)", re.MULTILINE)
_FIRST_ADDRESS = re.compile(r"\d: ([0-9a-f]{16})")


def record(guest: Guest, options: str, command: Sequence[str]) -> Path:
    """Run `perf record` in the guest. The file that it returns can be read on the host."""
    recording = guest.create_directory() / "perf.data"
    # Collecting build ids afterwards, and the BPF side band, cost seconds under emulation.
    fast_options = ("--buildid-mmap", "--no-buildid", "--no-bpf-event", "--mmap-pages=8M")
    guest.run(
        ["perf", "record", *fast_options, "-o", recording, *options.split(), "--", *command], check=True
    )
    return recording


def require_real_recording(name: str) -> Path:
    """Return the path of the hardware recording `name`, which is outside the checkout, or skip the test."""
    recording = SHARED / "perfdata" / name
    if not recording.exists():
        skip_unavailable(f"{recording} is missing")
    return recording


def run_script(recording: Path, *options: str) -> str:
    return run_command("perf", "script", "--force", "-i", recording, *options)


def read_samples(recording: Path) -> list[Sample]:
    """Return the samples in time order. A member that was not recorded is 0."""
    has_hw_idx = "HW_INDEX" in run_command("perf", "evlist", "--force", "-v", "-i", recording)
    dumps = _RECORD_START.split(run_script(recording, "-D", "-F", "tid"))
    return [_parse_sample(dump, has_hw_idx) for dump in dumps if _SAMPLE.search(dump)]


def read_printed_branches(recording: Path) -> list[Sample]:
    """Like read_samples, but perf has decoded the flags: prediction and cycles, and no others."""
    lines = run_script(recording, "-F", "tid,brstack").splitlines()
    return [
        replace(sample, branches=tuple(map(_parse_branch, line.split()[1:])))
        for sample, line in zip(read_samples(recording), lines, strict=True)
    ]


def _parse_branch(text: str) -> Branch:
    from_, to, prediction, _, _, cycles, *_ = text.split("/")
    flags = {"mispredicted": prediction == "M", "predicted": prediction == "P", "cycles": int(cycles)}
    return Branch(int(from_, 16), int(to, 16), **flags)


def read_data_src_texts(recording: Path) -> dict[int, str]:
    """Return perf's description of each data_src value in the recording."""
    lines = (line.split(maxsplit=1) for line in run_script(recording, "-F", "data_src").splitlines())
    return {int(word, 16): text.strip() for word, text in lines}


def _parse_sample(dump: str, has_hw_idx: bool) -> Sample:
    """Parse one record of `perf script -D`. perf 6.1 omits weight3, hw_idx and some branch flags, so they are
    located in the raw bytes relative to the values that it prints."""
    raw = bytes.fromhex("".join(_RAW_BYTES.findall(dump)))
    words = struct.unpack(f"<{len(raw) // 8}Q", raw)
    ip, period, addr = (int(number, 0) for number in _SAMPLE.search(dump).groups())
    data_src = tuple(int(word, 16) for word in _DATA_SRC.findall(dump))
    branches, word_before_branches = _parse_branch_stack(dump, words)
    return Sample(
        ip=ip,
        addr=addr,
        period=period,
        weight=_parse_weight(dump, words, followed_by=data_src),
        data_src=data_src[0] if data_src else 0,
        branches=branches,
        hw_idx=word_before_branches if has_hw_idx else 0,
    )


def _parse_weight(dump: str, words: tuple[int, ...], followed_by: tuple[int, ...]) -> int:
    if not (match := _WEIGHT.search(dump)):
        return 0
    if match[2] is None:
        return int(match[1])
    first_two = pack_weights(int(match[1]), int(match[2], 16))
    return next(
        word
        for index, word in reversed(list(enumerate(words)))
        if word % 2**48 == first_two and words[index + 1 :][: len(followed_by)] == followed_by
    )


def _parse_branch_stack(dump: str, words: tuple[int, ...]) -> tuple[tuple[Branch, ...], int]:
    listing = _BRANCH_LIST.search(dump)
    sources = [int(address, 16) for address in _FIRST_ADDRESS.findall(listing[2])] if listing else []
    if sources and listing[1] == "callstack":
        del sources[0]  # the newest entry's target
    if not sources:
        return (), 0
    for start in range(2, len(words)):
        entries = [words[index : index + 3] for index in range(start, start + 3 * len(sources), 3)]
        if len(sources) in words[start - 2 : start] and [entry[0] for entry in entries] == sources:
            return tuple(Branch.from_words(*entry) for entry in entries), words[start - 1]
    raise ValueError(f"the branches that perf lists are not in the record:\n{dump}")
