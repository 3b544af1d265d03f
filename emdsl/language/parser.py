"""Text to a syntax tree, with syntax errors in plain words."""

from __future__ import annotations

import functools
import unicodedata
from dataclasses import dataclass, field
from importlib import resources

from lark import Lark, Token, Tree
from lark.exceptions import UnexpectedCharacters, UnexpectedToken

from emdsl.language.errors import ModelError, did_you_mean
from emdsl.language.layout import KEYWORDS, KEYWORDS_OF_STATEMENTS, token_span, with_layout
from emdsl.language.limits import MAX_CHARACTERS, MAX_DEPTH
from emdsl.language.model import Span

_FORMS = {
    "dim": 'dim N, D   or   dim K = 3   or   dim Face = 1..6   or   dim Sex = ["F", "M"]',
    "const": "const a = 2.5",
    "param": "param mu[K] : real",
    "input": "input x[N] : real   or   input x[N, P] = design(age + sex)",
    "prior": "prior w ~ Dirichlet(2)",
    "fix": "fix b[0] = 0",
    "let": "let eta[i] = a + b * x[i]",
    "latent": "latent z[i] ~ Categorical(w)",
    "observed": "observed y[i] ~ DIST   or   observed y[i] = EXPR   or   observed x[i] between LO and HI",
    "distribution": "distribution Name(x | a, b) on real = LOG_DENSITY",
    "given": "given caught[i] > 0",
    "for": "for i in N:",
}
_REPLACEMENTS = {
    "“”„‘’`": 'straight quotes, as in "A"',
    "−–—‐‑": "'-'",
    "×·⋅∗": "'*'",
    "÷": "'/'",
    "∼˜": "'~'",
    "≤": "'<='",
    "≥": "'>='",
    "≠": "'!='",
    "∞": "'inf'",
    "&": "'and'",
    "!": "'not', or '!='",
    ".": "backticks around a column's name in a formula, as in `Sepal.Length`",
    ";": "one statement on each line",
    "{}": "an indented block after ':', or square brackets for a list",
    "\\": "brackets around an expression that runs over several lines",
}


@dataclass(frozen=True)
class Syntax:
    """`kind` is a rule of the grammar. Names, numbers, strings and operators have `text` and no `parts`."""

    kind: str
    parts: tuple[Syntax, ...]
    text: str
    span: Span = field(compare=False, repr=False)


@functools.cache
def _lark() -> Lark:
    grammar = resources.files("emdsl.grammar").joinpath("emdsl.lark").read_text(encoding="utf-8")
    return Lark(grammar, parser="lalr", lexer="basic", propagate_positions=True, maybe_placeholders=False)


def parse(source: str) -> tuple[Syntax, ...]:
    """The statements of a text whose lines end in line feeds."""
    if len(source) > MAX_CHARACTERS:
        raise ModelError(Span(1, 1, 1, 1), f"the model is longer than the limit of {MAX_CHARACTERS:,} characters")
    parser = _lark().parse_interactive()
    line: list[Token] = []
    try:
        for token in with_layout(_lark().lex(source), source):
            parser.feed_token(token.update(type="_GIVEN") if token == "given" and not line else token)
            if token.type == "_NEWLINE":
                line = []
            elif token:
                line.append(token)
        end = Span(source.rstrip().count("\n") + 1, 1, 1, 1)
        tree = parser.feed_token(Token("$END", "", 0, end.line, 1, end.line, 1))
    except UnexpectedCharacters as error:
        raise _bad_character(error) from None
    except UnexpectedToken as error:
        raise _bad_token(error.token, set(error.expected), line) from None
    return tuple(_convert(child, 0) for child in tree.children)


def _convert(tree: Tree, depth: int, in_formula: bool = False) -> Syntax:
    span = Span(tree.meta.line, tree.meta.column, tree.meta.end_line, tree.meta.end_column)
    if depth > MAX_DEPTH:
        raise ModelError(span, f"this is nested deeper than the limit of {MAX_DEPTH} levels")
    if tree.data == "quoted" and not in_formula:
        raise ModelError(span, "backticks are for a column's name in a formula", 'Use straight quotes, as in "A".')
    in_formula = in_formula or tree.data == "formula"
    parts = tuple(_convert(child, depth + 1, in_formula) for child in tree.children if isinstance(child, Tree))
    if tree.data == "group":
        return Syntax(parts[0].kind, parts[0].parts, parts[0].text, span)
    return Syntax(str(tree.data), parts, "".join(c for c in tree.children if isinstance(c, Token)), span)


def _bad_character(error: UnexpectedCharacters) -> ModelError:
    character = error.char
    span = Span(error.line, error.column, error.line, error.column + 1)
    if character in "\"'":
        return ModelError(span, "this string has no closing quote on its line")
    if character == "\0":
        return ModelError(span, "the file holds a zero byte", "Save the model as plain text, in UTF-8.")
    name = unicodedata.name(character, f"U+{ord(character):04X}").lower()
    shown = f"'{character}'" if character.isprintable() else "invisible"
    hint = next((f"Use {text}." for group, text in _REPLACEMENTS.items() if character in group), "")
    return ModelError(span, f"unexpected character: {shown} ({name})", hint)


def _bad_token(token: Token, expected: set[str], line: list[Token]) -> ModelError:
    span = token_span(token)
    if expected == {"_INDENT"}:
        return ModelError(span, "expected an indented block after the 'for' line")
    if token.type == "_INDENT":
        return ModelError(span, "this line is indented, but no 'for' opens a block here")
    if not line:
        starts = (*KEYWORDS_OF_STATEMENTS, "given", "for")
        hint = did_you_mean(token, starts, f"A statement starts with one of: {', '.join(starts)}.")
        if token.type != "NAME" or token == "initially":
            hint = "A statement continues on the next line only inside brackets."
        return ModelError(span, f"a statement cannot start with '{token}'", hint)
    if token in KEYWORDS and line[0] == "input" and "QUOTED" in expected:
        return ModelError(span, f"'{token}' is a keyword", f"Put a column of that name in backticks:  `{token}`")
    if token in KEYWORDS and "NAME" in expected and line[-1].type != "NAME" and "NUMBER" not in expected:
        return ModelError(span, f"'{token}' is a keyword, so it cannot be a name")
    found = "the end of the line" if token.type == "_NEWLINE" else f"'{token}'"
    hint = f"The form is:  {_FORMS[line[0]]}"
    if token == "|" and line[0] == "input":
        hint = "A formula holds fixed effects only. Write a random effect as a 'latent'."
    elif token == "=" and "PLUS" in expected and line[0] != "fix" and any(t in ("~", "=") for t in line):
        hint = "Compare with '=='. Arguments are given in order, without names."
    elif "NUMBER" in expected:
        return ModelError(span, f"expected a value after '{line[-1]}', but found {found}")
    elif "PLUS" in expected and token.type in ("NAME", "NUMBER", "LPAR") and any(t in ("~", "=") for t in line):
        hint = did_you_mean(token, ("initially", "else"), "An operator such as '*', or a comma, may be missing.")
    elif token.type == "_NEWLINE" and line.count("if") > line.count("else"):  # type: ignore[arg-type]
        return ModelError(span, "this 'if' needs an 'else'", "The form is:  A if CONDITION else B")
    elif token == "=" and line[0] == "latent":
        hint = "A latent has a distribution, after '~'. To name an expression, use 'let'."
    elif token.type == "NUMBER" and line[-1] in ("[", ",") and line[0] in ("param", "input"):
        hint = f"An axis is a named dimension. Declare one first:  dim K = {token}"
    elif token == "initially":
        hint = "'initially' comes once, after the distribution of a 'latent' or 'observed ... ~' statement."
    elif token.type == "_NEWLINE" and line[0] == "for" and "COLON" in expected:
        return ModelError(span, "expected ':' at the end of the 'for' line")
    return ModelError(span, f"did not expect {found} after '{line[-1]}'", hint)
