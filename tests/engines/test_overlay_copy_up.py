"""Libraries that overlayfs copies to its upper layer during a run."""

import os
import re
import shutil

import pytest

from tests.workloads.unwinding import FLAGS, IN_ARENA

pytestmark = [pytest.mark.usefixtures("needs_root"), pytest.mark.full]
# The first process calls the library before and after the copy-up, and the second maps the upper file.
# Each sleep lets the profiler open a file, which has no path outside the mount namespace.
SCRIPT = """
set -e
mount -t tmpfs none layers; mkdir layers/upper layers/work; mkfifo ready
mount -t overlay none -o lowerdir=lower,upperdir=layers/upper,workdir=layers/work merged
{{ read _ <ready; sleep 1; {modification}; echo; }} | {program} loaded wait_for_input loaded >ready
sleep 1 | {program} loaded wait_for_input
"""


@pytest.mark.parametrize(
    "modification",
    ["touch $LIBRARY", "cat other.so >$LIBRARY"],
    ids=["touched", "overwritten"],
)
def test_both_layers_have_their_names_and_rules(tool, workloads, tmp_path, modification):
    for directory in ("lower", "layers", "merged"):
        (tmp_path / directory).mkdir()
    for path, name, flags in (
        ("lower/librelay.so", "lib-fomit-frame-pointer.so", ("-O2", "-fomit-frame-pointer")),
        ("other.so", "lib-aligned.so", ("-O0", "-falign-functions=256")),
    ):
        shutil.copy(
            workloads.build(name, "unwinding.c", *flags, "-DLIBRARY", "-fPIC", "-shared"), tmp_path / path
        )
    script = SCRIPT.format(
        program=workloads.build("unwinding", "unwinding.c", *FLAGS), modification=modification
    )
    environment = os.environ | {"LIBRARY": str(tmp_path / "merged/librelay.so")}
    command = "unshare", "--mount", "sh", "-c", script
    options = "--call-graph", "dwarf", "--by", "stack", "--where", IN_ARENA
    stacks = tool.faults(*options, "--", *command, cwd=tmp_path, env=environment).samples("stack")

    assert stacks.total() == 3
    assert all(re.fullmatch(r"_start .* main loaded relay touch", " ".join(stack)) for stack in stacks), (
        stacks
    )
