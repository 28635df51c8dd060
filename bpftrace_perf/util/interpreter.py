"""The Python interpreter that runs this process, for starting workers."""

import os
import sys


def find_interpreter() -> str:
    """After a change of user, sys.executable can be a link through a directory that is no longer searchable."""
    return sys.executable if os.access(sys.executable, os.X_OK) else os.readlink("/proc/self/exe")
