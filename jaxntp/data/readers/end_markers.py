"""A plain text file whose documents are parted by end-of-text markers, as TinyStories' are."""

from __future__ import annotations

import re

from jaxntp.data.readers.records import RECORD_LIMIT, TextFile

_SPELLINGS = ("<|endoftext|>", "<|end_of_text|>")
"""GPT-2's and Llama 3's. `</s>` is left alone, since it is also a tag of HTML."""
END_MARKER = re.compile("|".join(map(re.escape, _SPELLINGS)))
_LONGEST = max(map(len, _SPELLINGS))
_BLOCK = 2**20


class Sections:
    """Reads the text between a file's markers, one section after another, without holding the whole file."""

    def __init__(self, file: TextFile) -> None:
        self._file, self._text, self._position = file, file.read(RECORD_LIMIT + 2), 0
        self._exhausted = len(self._text) < RECORD_LIMIT + 2
        self.line = 1
        """The line of the next character."""
        self.several = sum(bool(each.strip()) for each in END_MARKER.split(self._text, maxsplit=8)) > 1
        """Whether the start of the file has text on both sides of a marker."""

    def read(self, size: int) -> str:
        """`size` characters, or fewer at the end of the section."""
        parts = []
        while size > 0:
            self._fill()
            # A marker that begins in the buffer's last characters may end beyond them.
            end = min(self._position + size, len(self._text) - _LONGEST * (not self._exhausted))
            marker = END_MARKER.search(self._text, self._position, end + _LONGEST)
            part = self._text[self._position : min(end, marker.start()) if marker else end]
            if not part:
                break
            parts.append(part)
            self._position, self.line = self._position + len(part), self.line + part.count("\n")
            size -= len(part)
        return "".join(parts)

    def next(self) -> bool:
        """Step over the marker that ends this section, once all of it is read. False at the end of the file."""
        self._fill()
        if marker := END_MARKER.match(self._text, self._position):
            self._position = marker.end()
        return marker is not None

    def _fill(self) -> None:
        if len(self._text) - self._position <= _LONGEST and not self._exhausted:
            more = self._file.read(_BLOCK)
            self._text, self._position, self._exhausted = self._text[self._position :] + more, 0, len(more) < _BLOCK
