"""The history of a value that threads inherit, such as their comm, for samples that carry only a tid."""

import re
from bisect import bisect_right
from collections import deque
from operator import itemgetter


class TaskHistory[Value]:
    def __init__(self) -> None:
        self._histories: dict[int, list[tuple[int, Value | None]]] = {}
        self._eviction_queue: deque[tuple[int, int, bool]] = deque()  # (time, tid, has_exited)

    def set(self, time: int, tid: int, value: Value | None) -> None:
        history = self._histories.setdefault(tid, [])
        if history:
            self._eviction_queue.append((time, tid, False))
        history.append((time, value))

    def fork(self, time: int, tid: int, parent_tid: int) -> None:
        if parent_tid in self._histories:
            self.set(time, tid, self._histories[parent_tid][-1][1])
        elif tid in self._histories and time:
            self.set(time, tid, None)

    def exit(self, time: int, tid: int) -> None:
        self._eviction_queue.append((time, tid, True))

    def get(self, tid: int, time: int) -> Value | None:
        history = self._histories.get(tid)
        return history[max(bisect_right(history, time, key=itemgetter(0)) - 1, 0)][1] if history else None

    def evict_before(self, time: int) -> None:
        while self._eviction_queue and self._eviction_queue[0][0] < time:
            change_time, tid, has_exited = self._eviction_queue.popleft()
            history = self._histories.get(tid, [])
            del history[: max(bisect_right(history, change_time, key=itemgetter(0)) - (not has_exited), 0)]
            if not history:
                self._histories.pop(tid, None)


class CommHistory(TaskHistory[str]):
    def get_comm(self, tid: int, time: int) -> str:
        """Return the comm of `tid` at `time`. An unknown thread gets perf's placeholder, `:TID` or `swapper`."""
        if (comm := self.get(tid, time)) is not None:
            return comm
        return f":{tid - (1 << 32) if tid >> 31 else tid}" if tid else "swapper"


def normalize_comm(comm: str) -> str:
    """Each CPU's idle task has its own comm, but all have tid 0, so perf calls them all `swapper`."""
    return "swapper" if re.fullmatch(r"swapper/\d+", comm) else comm
