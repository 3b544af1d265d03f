"""Lines and indentation: the tokens that the grammar declares but cannot match."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from lark import Token

from emdsl.language.errors import ModelError
from emdsl.language.model import Span

KEYWORDS_OF_STATEMENTS = ("dim", "const", "param", "input", "prior", "fix", "let", "latent", "observed", "distribution")
KEYWORDS = (*KEYWORDS_OF_STATEMENTS, "for", "in", "between", "initially", "if", "else", "and", "or", "not")
_CLOSERS = {"(": ")", "[": "]"}


def token_span(token: Token) -> Span:
    return Span(token.line or 1, token.column or 1, token.end_line or 1, token.end_column or 1)


def with_layout(tokens: Iterable[Token], source: str) -> Iterator[Token]:
    """Add the end of each statement and the edges of each block. A line continues inside brackets."""
    lines = source.split("\n")
    margins = [""]
    brackets: list[Token] = []
    last: Token | None = None
    for token in tokens:
        if last is None or token.line != last.line:
            if brackets and token in KEYWORDS_OF_STATEMENTS:
                raise _unclosed(brackets[-1])
            if not brackets:
                if last is not None:
                    yield _line_end(last)
                span = token_span(token)
                margin = "".join(c if c == "\t" else " " for c in lines[span.line - 1][: span.column - 1])
                yield from _block_edges(margins, margin, token)
        _match_bracket(brackets, token)
        yield token
        last = token
    if brackets:
        raise _unclosed(brackets[-1])
    if last is not None:
        yield _line_end(last)
        yield from (Token.new_borrow_pos("_DEDENT", "", last) for _ in margins[1:])


def _line_end(last: Token) -> Token:
    return Token("_NEWLINE", "", last.end_pos, last.end_line, last.end_column, last.end_line, last.end_column)


def _block_edges(margins: list[str], margin: str, token: Token) -> Iterator[Token]:
    if margin != margins[-1] and margin.startswith(margins[-1]):
        margins.append(margin)
        yield Token.new_borrow_pos("_INDENT", "", token)
    if margin not in margins:
        mixed = {" ", "\t"} <= set(margin + margins[-1])
        hint = "The block mixes tabs and spaces; use one or the other." if mixed else ""
        raise ModelError(token_span(token), "this line's indentation matches no block above it", hint)
    while margins[-1] != margin:
        margins.pop()
        yield Token.new_borrow_pos("_DEDENT", "", token)


def _match_bracket(brackets: list[Token], token: Token) -> None:
    if token in _CLOSERS:
        brackets.append(token)
    elif token in _CLOSERS.values():
        if not brackets:
            raise ModelError(token_span(token), f"this '{token}' closes no bracket")
        opener = brackets.pop()
        if _CLOSERS[opener] != token:
            where = f"line {opener.line}, column {opener.column}"
            raise ModelError(token_span(token), f"expected '{_CLOSERS[opener]}' to close the '{opener}' at {where}")


def _unclosed(opener: Token) -> ModelError:
    return ModelError(token_span(opener), f"this '{opener}' is never closed")
