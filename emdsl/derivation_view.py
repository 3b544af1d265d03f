"""What `model.derivation()` returns. The compiler is imported only when one is made."""

from __future__ import annotations

from html import escape

from emdsl.compiler import derive_source
from emdsl.runtime.base.faults import InputError
from emdsl.symbolic.export import SymbolicDerivation, export
from emdsl.writeup.render import render

FORMATS = ("text", "latex", "html", "json")


class DerivationView:
    """A model's derivation. It prints as text; `render` gives the other formats, and `sympy` the formulas."""

    def __init__(self, text: str, filename: str) -> None:
        self.derived = derive_source(text, filename)

    def render(self, format: str = "text") -> str:
        """As `text`, `latex`, `html` or `json`."""
        if format not in FORMATS:
            raise InputError(f"unknown format '{format}'. The choices are: {', '.join(FORMATS)}")
        return render(self.derived, format)

    def sympy(self) -> SymbolicDerivation:
        """The joint, the log-likelihood, Q, the conditionals and the updates, as SymPy objects."""
        return export(self.derived.complete)

    def __repr__(self) -> str:
        return self.render()

    def _repr_html_(self) -> str:
        # In a frame of its own, the page's styles and the notebook's leave each other alone.
        style = "width:100%;height:40em;border:0;resize:vertical;background:white"
        return f'<iframe sandbox title="Derivation" style="{style}" srcdoc="{escape(self.render("html"))}"></iframe>'
