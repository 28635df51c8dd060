"""Runs `top` in a real terminal."""

import os
import pty
import re
import shlex
import shutil
import signal
import subprocess
import termios
from pathlib import Path

import pytest

from tests.tool import PROGRAM, REPOSITORY, read_until, start_process, wait_until


def test_in_tmux_without_colour(needs_root, faults, tmp_path):
    if not shutil.which("tmux"):
        pytest.skip("tmux is not installed")

    def run_tmux(*arguments):
        return subprocess.check_output(
            ["tmux", "-u", "-f", "/dev/null", "-S", tmp_path / "socket", *arguments], encoding="utf-8"
        )

    def capture_screen(*options):
        return run_tmux("capture-pane", "-p", *options)

    start_fifo = tmp_path / "go"
    os.mkfifo(start_fifo)
    script = f"echo scribble; echo direct >/dev/tty; read line <{start_fifo}; exec {faults} hot 3000 exit 5"
    command_line = shlex.join(
        [*PROGRAM, "top", "-e", "page-faults", "--interval", "0.2", "--", "sh", "-c", script]
    )
    run_tmux(
        "new-session",
        "-d",
        "-x",
        "80",
        "-y",
        "24",
        "-c",
        REPOSITORY,
        f"NO_COLOR=1 {command_line} 2>{tmp_path}/stderr; echo status $?; stty -a; exec cat",
    )
    try:
        wait_until(lambda: "own CPU" in capture_screen())
        start_fifo.write_text("\n")
        wait_until(
            lambda: (
                "exited with status 5" in capture_screen()
                and re.search(r"▸.* 3,000 .* touch", capture_screen())
            )
        )
        assert "scribble" not in capture_screen() and "direct" not in capture_screen()
        assert not re.search(r"\x1b\[([0-9;]*;)?(3[0-8]|4[0-8]|9[0-7])[;m]", capture_screen("-e"))
        run_tmux("send-keys", "Enter")
        wait_until(lambda: "touch+0x" in capture_screen())
        run_tmux("send-keys", "Escape")  # no later input tells the parser that the sequence has ended
        wait_until(lambda: "touch+0x" not in capture_screen())
        shell_pid = run_tmux("display", "-p", "#{pane_pid}").strip()
        [top_pid] = Path(f"/proc/{shell_pid}/task/{shell_pid}/children").read_text().split()
        os.kill(int(top_pid), signal.SIGTSTP)
        wait_until(
            lambda: Path(f"/proc/{int(top_pid)}/stat").read_text().rpartition(")")[2].split()[0] == "T"
        )
        run_tmux("send-keys", "-R")  # clears the screen, as a shell would overwrite it
        os.kill(int(top_pid), signal.SIGCONT)
        wait_until(lambda: "▾share" in capture_screen())
        run_tmux("resize-window", "-x", "100", "-y", "30")
        wait_until(lambda: "q quit" in capture_screen().splitlines()[29])
        run_tmux("send-keys", "q")
        wait_until(lambda: " icanon" in capture_screen())
        assert "scribble" in capture_screen() and "status 5" in capture_screen()
    finally:
        run_tmux("kill-server")


def test_ctrl_c_key_interrupts_the_command_and_waits_for_its_cleanup(needs_root, tmp_path):
    script = "trap 'sleep 1.5; echo saved; exit 5' INT; touch ready; while :; do sleep 0.05; done"
    command = "env", "--default-signal=INT", *PROGRAM, "top", "--", "sh", "-c", script
    controller_fd, terminal_fd = pty.openpty()
    termios.tcsetwinsize(terminal_fd, (24, 80))
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal_fd)
    with start_process(*command, cwd=tmp_path, **streams) as process, open(controller_fd, "rb") as terminal:
        os.close(terminal_fd)
        read_until(terminal, "quit")
        wait_until((tmp_path / "ready").exists)
        os.write(controller_fd, b"\x03")
        read_until(terminal, "saved")
        assert process.wait() == 5
