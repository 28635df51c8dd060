"""Debug messages on the `bpftrace_perf` logger, which --verbose prints.

This module does not import `logging`, to save start-up time: if nothing else has, no handler is configured.
"""

import sys
from typing import Any

LOGGER_NAME = "bpftrace_perf"
_DEBUG = 10  # logging.DEBUG


def _get_logger() -> Any:
    # Another thread may be in the middle of importing the module.
    get_logger = getattr(sys.modules.get("logging"), "getLogger", None)
    return get_logger and get_logger(LOGGER_NAME)


def is_debug_enabled() -> bool:
    logger = _get_logger()
    return bool(logger and logger.isEnabledFor(_DEBUG))


def log_debug(message: str, *arguments: object) -> None:
    if logger := _get_logger():
        logger.debug(message, *arguments, stacklevel=2)
