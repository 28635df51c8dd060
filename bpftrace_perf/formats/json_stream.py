"""Decodes JSON one member or element at a time, so that a large file is never in memory as a whole."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_READ_CHARACTERS = 1 << 18
_LOOKAHEAD = 32  # within this distance of the buffer's end, a number or an escape may be cut off


class JsonSyntaxError(Exception):
    pass


class JsonStream:
    def __init__(self, read_text: Callable[[int], str]) -> None:
        """`read_text` takes a character count, and returns "" at the end."""
        self._read_text, self._decode = read_text, json.JSONDecoder().raw_decode
        self._text, self._offset, self._discarded_count = "", 0, 0
        self._is_at_end = False

    def _fill_buffer(self) -> None:
        """At least double the unread text, so that decoding one large value takes linear time."""
        more_text = self._read_text(max(_READ_CHARACTERS, len(self._text) - self._offset))
        self._discarded_count += self._offset
        self._text, self._offset, self._is_at_end = self._text[self._offset :] + more_text, 0, not more_text

    def peek_character(self) -> str:
        """Skip white space, and return the next character, or "" at the end."""
        while not (match := _NOT_SPACE.search(self._text, self._offset)):
            self._offset = len(self._text)
            if self._is_at_end:
                return ""
            self._fill_buffer()
        self._offset = match.start()
        return match[0]

    def read_value(self) -> Any:
        self.peek_character()
        while True:
            try:
                value, end = self._decode(self._text, self._offset)
            except json.JSONDecodeError as error:
                is_cut_off = error.pos + _LOOKAHEAD > len(self._text) or error.msg.startswith("Unterminated")
                if self._is_at_end or not is_cut_off:
                    raise self._make_error(error.msg, error.pos) from None
            else:
                if self._is_at_end or end + _LOOKAHEAD < len(self._text):
                    self._offset = end
                    return value
            self._fill_buffer()

    def iter_elements(self, closing_bracket: str = "]") -> Iterator[None]:
        """Yield before each element of the array that comes next. The caller must read that element."""
        self._offset += 1
        is_closed = self._accept(closing_bracket)
        while not is_closed:
            yield
            if not self._accept(",") and not (is_closed := self._accept(closing_bracket)):
                raise self._make_error("Expecting ',' delimiter", self._offset)

    def iter_member_names(self) -> Iterator[str]:
        """Yield each name of the object that comes next. The caller must read its value."""
        for _ in self.iter_elements("}"):
            if not isinstance(name := self.read_value(), str) or not self._accept(":"):
                raise self._make_error("Expecting a property name and ':'", self._offset)
            yield name

    def _accept(self, character: str) -> bool:
        is_next = self._text.startswith(character, self._offset) or self.peek_character() == character
        self._offset += is_next
        return is_next

    def _make_error(self, message: str, offset: int) -> JsonSyntaxError:
        return JsonSyntaxError(f"{message}: character {self._discarded_count + offset:,}")
