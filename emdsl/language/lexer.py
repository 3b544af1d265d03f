"""Syntax highlighting of .em files, for Pygments."""

from __future__ import annotations

from pygments.lexer import RegexLexer, bygroups, words
from pygments.token import Comment, Keyword, Name, Number, Operator, Punctuation, String, Text, Whitespace

from emdsl.language.catalog import DOMAINS, FAMILIES, FUNCTIONS, INPUT_KINDS
from emdsl.language.layout import KEYWORDS

_NAME = r"[^\W\d][\w\u0300-\u036f]*"
_KINDS = "|".join(dict.fromkeys((*DOMAINS, *INPUT_KINDS)))


class EmLexer(RegexLexer):
    """`on`, `by`, `given`, domains and built-ins are free names, so they are marked only in their special sense."""

    name = "emdsl"
    aliases = ["emdsl", "em"]
    filenames = ["*.em"]
    mimetypes = ["text/x-emdsl"]

    tokens = {
        "root": [
            (r"(^|initially)([ \t]*)(given)\b(?!\[)", bygroups(Keyword, Whitespace, Keyword)),
            (r"\s*\n|\s+", Whitespace),
            (r"#.*", Comment.Single),
            (r"\"[^\"\n]*\"|'[^'\n]*'", String),
            (r"`[^`\n]+`", Name),
            (r"design(?=\s*\()", Name.Builtin),
            (r"([0-9]+(\.(?!\.)[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?", Number),
            (
                rf"(in)([ \t]+)({_NAME})([ \t]+)(by)\b",
                bygroups(Keyword, Whitespace, Name, Whitespace, Keyword),
            ),
            (rf"(on)([ \t]+)({_KINDS})\b", bygroups(Keyword, Whitespace, Keyword.Type)),
            (rf"(:)([ \t]*)({_KINDS})\b", bygroups(Punctuation, Whitespace, Keyword.Type)),
            (words(KEYWORDS, suffix=r"\b"), Keyword),
            (words((*FAMILIES, "Truncated", "Exactly"), suffix=r"(?=\s*\()"), Name.Class),
            (words(FUNCTIONS, suffix=r"(?=\s*\()"), Name.Builtin),
            (_NAME, Name),
            (r"\.\.|\*\*|[<>=!]=|[-+*/%@^<>=~|]", Operator),
            (r"[()\[\],:]", Punctuation),
            (r".", Text),
        ]
    }
