"""Notebooks: the `%%em` magic, and models and derivations that display themselves."""

from __future__ import annotations

import keyword
from html import escape
from typing import TYPE_CHECKING, Any

from emdsl.runtime.api.listing import html_grid
from emdsl.runtime.base.faults import InputError

if TYPE_CHECKING:
    from emdsl.runtime.base.spec import Spec

FORMATS = ("text", "latex", "html", "json")


class Derivation:
    """A model's derivation. It prints as text; `render` gives the other formats."""

    def __init__(self, text: str, filename: str) -> None:
        from emdsl.compiler import derive_source

        self.derived = derive_source(text, filename)

    def render(self, format: str = "text") -> str:
        """As `text`, `latex`, `html` or `json`."""
        from emdsl.writeup.render import render

        if format not in FORMATS:
            raise InputError(f"unknown format '{format}'. The choices are: {', '.join(FORMATS)}")
        return render(self.derived, format)

    def __repr__(self) -> str:
        return self.render()

    def _repr_html_(self) -> str:
        # In a frame of its own, the page's styles and the notebook's leave each other alone.
        style = "width:100%;height:40em;border:0;resize:vertical;background:white"
        return f'<iframe sandbox title="Derivation" style="{style}" srcdoc="{escape(self.render("html"))}"></iframe>'


def model_html(spec: Spec, text: str) -> str:
    rows = [[each.name, ", ".join(each.dims), each.domain, each.update] for each in spec.parameters]
    table = html_grid([["parameter", "dimensions", "domain", "update"], *rows], labelled=4)
    return f"<div><pre>{escape(text.strip())}</pre>{table}</div>"


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext emdsl`."""
    from IPython.core.error import UsageError

    from emdsl.language.errors import ModelError
    from emdsl.loading import loads

    def em(line: str, cell: str) -> Any:
        """`%%em NAME` compiles the cell as a model, and calls it NAME, or `model` where no name is given."""
        name = line.strip() or "model"
        if not name.isidentifier() or keyword.iskeyword(name):
            raise UsageError(f"%%em takes the name of a variable, as in %%em mixture; got '{name}'")
        try:
            shell.user_ns[name] = loads(cell)
        except ModelError as fault:
            raise UsageError(str(fault)) from None  # shown without a traceback
        return shell.user_ns[name]

    shell.register_magic_function(em, "cell", "em")
