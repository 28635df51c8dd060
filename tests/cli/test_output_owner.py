"""The owner and mode of a report that -o writes."""

import json
import os
import stat
import tempfile
from pathlib import Path

import pytest

from tests.tool import PROGRAM, run_cli

pytestmark = pytest.mark.usefixtures("needs_root")

SUDO_ENVIRONMENT = {"SUDO_UID": "1234", "SUDO_GID": "2345"}


def write_report(path, arguments=("profile",), prefix=()):
    command = *arguments, "-o", path, "--", "true"
    result = run_cli(*command, program=(*prefix, *PROGRAM), env=os.environ | SUDO_ENVIRONMENT, umask=0o027)
    assert result.returncode == 0, result.stderr
    assert json.loads(path.read_text())["schema"] == 1
    status = path.stat()
    return status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)


def create_old_report(path, mode):
    path.write_text("old" * 10_000)
    os.chown(path, 4321, 5432)
    path.chmod(mode)


@pytest.mark.parametrize("arguments", [("profile",), ("stat",), ("stat", "-I", "9s")], ids=" ".join)
def test_new_report_belongs_to_the_sudo_user(arguments, tmp_path):
    assert write_report(tmp_path / "report.json", arguments) == (1234, 2345, 0o640)


def test_replaced_report_keeps_owner_and_mode(tmp_path):
    create_old_report(tmp_path / "report.json", 0o604)
    assert write_report(tmp_path / "report.json") == (4321, 5432, 0o604)


def test_report_replaced_by_another_user_keeps_owner_and_mode():
    capabilities = "+perfmon,+dac_override"  # to sample, and to read the checkout
    as_group_member = "setpriv", "--reuid=4322", "--regid=5432", "--clear-groups"
    prefix = *as_group_member, f"--inh-caps={capabilities}", f"--ambient-caps={capabilities}"
    with tempfile.TemporaryDirectory() as directory:  # only root can enter tmp_path's ancestors
        os.chmod(directory, 0o777)
        create_old_report(Path(directory, "report.json"), 0o664)
        assert write_report(Path(directory, "report.json"), ("stat",), prefix) == (4321, 5432, 0o664)
