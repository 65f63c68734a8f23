"""Traces lines of the generated source back to the author's, by marks that ride through the templates."""

from __future__ import annotations

from ckw.errors import Location

_MARK = "\0"  # No author's text gets into the source with one.


class Origins:
    def __init__(self) -> None:
        self._locations: list[Location] = []

    def mark(self, text: str, location: Location) -> str:
        self._locations.append(location)
        return "\n".join(line and f"{line}{_MARK}{len(self._locations) - 1}{_MARK}" for line in text.split("\n"))

    def extract(self, marked: str) -> tuple[str, dict[int, Location]]:
        """The source without its marks, and the location for each line that had one, counted from 1."""
        pieces = marked.split(_MARK)
        found, line = {}, 1
        for text, number in zip(pieces[::2], pieces[1::2], strict=False):
            line += text.count("\n")
            found[line] = self._locations[int(number)]
        return "".join(pieces[::2]), found
