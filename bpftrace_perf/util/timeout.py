"""A timeout for blocking calls that have no timeout parameter."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


def run_with_timeout[Result](timeout_s: float, function: Callable[[], Result]) -> Result:
    """Call `function` in a daemon thread. After `timeout_s`, raise TimeoutError and leave it running.

    A socket timeout limits neither DNS resolution nor the total time of a slow response.
    """
    result: Future[Result] = Future()

    def run() -> None:
        try:
            result.set_result(function())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result.result(timeout_s)
