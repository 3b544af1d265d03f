"""A fault in a model, and the one place where it is put into words."""

from __future__ import annotations

import difflib
import unicodedata
from collections.abc import Iterable

from emdsl.language.model import Span
from emdsl.runtime.base.faults import Fault

_SHOWN_WIDTH = 160


class ModelError(Fault, ValueError):
    """A mistake at `span`. Once `located`, it prints as FILE:LINE:COLUMN: message, above the line itself."""

    heading = ""

    def __init__(self, span: Span, message: str, hint: str = "") -> None:
        super().__init__(span, message, hint)
        self.span = span
        self.message = message
        self.hint = hint
        self.source: str | None = None
        self.filename = "<model>"

    def located(self, source: str, filename: str) -> ModelError:
        self.source = plain_lines(source)
        self.filename = filename
        return self

    def __str__(self) -> str:
        lines = [f"{self.filename}:{self.span.line}:{self.span.column}: {self.message}", *self._excerpt()]
        lines += [f"  {line}" for line in self.hint.splitlines()]
        return "\n".join("".join(c if c.isprintable() else " " for c in line).rstrip() for line in lines)

    def _excerpt(self) -> list[str]:
        span = self.span
        lines = [] if self.source is None else self.source.split("\n")
        if not 1 <= span.line <= len(lines):
            return []
        text = lines[span.line - 1]
        start = span.column - 1
        end = span.end_column - 1 if span.end_line == span.line else len(text.rstrip())
        if len(text) > _SHOWN_WIDTH:
            left = max(0, start - _SHOWN_WIDTH // 2)
            text, start, end = text[left : left + _SHOWN_WIDTH], start - left, end - left
        carets = " " * _width(text[:start]) + "^" * max(1, _width(text[start:end]))
        return [f"  {span.line} | {text}", f"  {' ' * len(str(span.line))} | {carets}"]


def _width(text: str) -> int:
    """Terminal columns."""
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def plain_lines(text: str) -> str:
    """The text without a byte-order mark, and with every line ended by a line feed."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def closest(name: str, candidates: Iterable[str]) -> str | None:
    """The candidate that `name` most likely misspells. Very short names must match but for case."""
    folded = {unicodedata.normalize("NFKC", c).casefold(): c for c in candidates if c != name}
    matches = difflib.get_close_matches(unicodedata.normalize("NFKC", name[:100]).casefold(), folded, 1, 0.72)
    return folded[matches[0]] if matches else None


def did_you_mean(name: str, candidates: Iterable[str], otherwise: str = "") -> str:
    match = closest(name, candidates)
    return f"Did you mean '{match}'?" if match else otherwise


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count} {one if count == 1 else many or one + 's'}"
