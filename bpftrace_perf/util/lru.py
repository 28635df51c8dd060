"""A dictionary of bounded size that evicts its least recently used entry."""

from collections.abc import Iterable


class LruDict[Key, Value](dict[Key, Value]):
    """Iterates from the least to the most recently used key. Only put() counts as a use, so a lookup
    never reorders the entries.
    """

    def __init__(self, max_size: int, items: Iterable[tuple[Key, Value]] = ()) -> None:
        super().__init__(items)
        self._max_size = max_size

    def put(self, key: Key, value: Value) -> list[Key]:
        """Store `value` as the most recently used entry. Return the keys that were evicted."""
        self.pop(key, None)
        self[key] = value
        evicted_keys = []
        while len(self) > self._max_size:
            evicted_keys.append(next(iter(self)))
            del self[evicted_keys[-1]]
        return evicted_keys
