"""Process execution and file sharing in the guest."""

import signal
import subprocess

import pytest


def test_command_receives_stdin_and_returns_output(guest):
    result = guest.run("cat; echo $WORD >&2; exit 3", input=b"in", env={"WORD": "err"})

    assert (result.returncode, result.stdout, result.stderr) == (3, "in", "err\n")


def test_kernel_matches_requested_series(guest):
    assert guest.run(["uname", "-r"]).stdout.startswith(f"{guest.series}.")


def test_scratch_directory_is_coherent_between_host_and_guest(guest):
    file = guest.create_directory() / "file"
    guest.write(file, "from the guest")
    assert file.read_text() == guest.read(file) == "from the guest"
    file.write_text("from the host")
    assert guest.read(file) == "from the host"


def test_background_process_can_be_interrupted(guest):
    with guest.start("echo ready; exec sleep 100") as process:
        process.wait_for_output("ready")
        process.send_signal(signal.SIGINT)
        assert process.wait().returncode == -signal.SIGINT


def test_guest_is_usable_after_timeout(guest):
    with pytest.raises(subprocess.TimeoutExpired):
        guest.run(["sleep", "100"], timeout=0.2)
    assert guest.run(["true"]).returncode == 0
