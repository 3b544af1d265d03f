"""`emdsl derive`: the derivation of a model, written up in one of four formats."""

from __future__ import annotations

import json

from emdsl.derive.derivation import Derivation
from emdsl.derive.m_step.closed import Closed
from emdsl.notation.formulas import update_lines
from emdsl.notation.layout import Block, Diagram, Formulas, Heading
from emdsl.notation.text import text
from emdsl.writeup.document import write_up
from emdsl.writeup.print_html import as_html
from emdsl.writeup.print_latex import as_latex, latex
from emdsl.writeup.print_text import as_text, drawing, prose
from emdsl.writeup.updates import proof_of

PRINTERS = {"text": as_text, "latex": as_latex, "html": as_html}


def render(derivation: Derivation, format: str) -> str:
    """As `text`, `latex`, `html` or `json`."""
    if format == "json":
        return json.dumps(_summary(derivation), indent=2) + "\n"
    if format not in PRINTERS:
        raise ValueError(f"unknown format '{format}'. The choices are: {', '.join(PRINTERS)}, json")
    return PRINTERS[format](write_up(derivation))


def _summary(derivation: Derivation) -> dict[str, object]:
    algorithm, document = derivation.complete, write_up(derivation)
    numeric = algorithm.m_step.numeric
    params: dict[str, dict[str, object]] = {
        name: {"update": "numeric", "reason": numeric[name]} if name in numeric else {"update": "closed"}
        for name in algorithm.m_step.at
    }
    for update in algorithm.m_step.updates:  # an exact update comes after any Newton step that also moves it
        lines = update_lines(derivation, algorithm, update)
        for name in (update.name,) if isinstance(update, Closed) else update.names:
            params[name] |= {"step": update.kind, "formula": lines, "proof": proof_of(update)}
    return {
        "params": params,
        "conditionals": [
            {"latents": each.names, "rule": each.rule, "family": None if each.rule == "quadrature" else each.family}
            for each in algorithm.e_step.conditionals
        ],
        "title": document.title,
        "sections": [{"title": each.title, "blocks": list(map(_block, each.blocks))} for each in document.sections],
    }


def _block(block: Block) -> dict[str, object]:
    if isinstance(block, Formulas):
        return {"formulas": [{"text": text(line), "latex": latex(line)} for line in block.lines]}
    if isinstance(block, Diagram):
        return {"diagram": drawing(block)}
    return {"heading" if isinstance(block, Heading) else "paragraph": prose(block)}
