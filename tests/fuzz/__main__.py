"""Runs one target under atheris. It continues after an exception: each new crash site is printed and its input saved."""

import gc
import os
import sys
import traceback
from itertools import count
from pathlib import Path
from random import Random

import atheris

name, directory, *options = sys.argv[1:]
scratch, corpus, faults = (Path(directory, name, part).absolute() for part in ("scratch", "corpus", "faults"))
for path in (scratch, corpus, faults):
    path.mkdir(parents=True, exist_ok=True)
os.environ |= {"XDG_CACHE_HOME": str(scratch), "XDG_DATA_HOME": str(scratch), "DEBUGINFOD_URLS": ""}

atheris.instrument_imports(include=["bpftrace_perf"]).__enter__()  # never exited: many imports are lazy
from tests.fuzz.targets import TARGETS  # noqa: E402

target, crash_sites, run_counter = TARGETS[name], set(), count()


def run_input(content):
    gc.unfreeze()  # each CLI run freezes the previous run's garbage, which adds up to gigabytes
    if next(run_counter) % 200 == 0:
        gc.collect()
    try:
        target.run(content, scratch)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        package_frames = [frame for frame in frames if "/bpftrace_perf/" in frame.filename] or frames
        crash_site = (
            f"{type(error).__name__}-{Path(package_frames[-1].filename).stem}-{package_frames[-1].lineno}"
        )
        if crash_site not in crash_sites:
            crash_sites.add(crash_site)
            (faults / crash_site).write_bytes(content)
            print(f"FAULT {faults / crash_site}: {str(error)[:200]!r}", file=sys.__stderr__, flush=True)


def mutate(content, max_size, seed):
    rng = Random(seed)
    return (target.mutate(content, rng) if rng.random() < 0.7 else atheris.Mutate(content, max_size))[
        :max_size
    ]


for index, seed in enumerate(target.seeds(scratch)):
    (corpus / f"seed-{index}").write_bytes(seed)
    for space_count in range(20):  # warm up: instrumenting a lazy import would exceed -timeout
        run_input(seed + b" " * space_count)
limits = ["-timeout=10", "-rss_limit_mb=1500", "-max_len=250000", f"-artifact_prefix={faults}/"]
atheris.Setup([name, str(corpus), *limits, *options], run_input, custom_mutator=mutate)
atheris.Fuzz()
