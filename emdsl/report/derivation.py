"""`emdsl derive`: the derivation of a model, written up."""

from __future__ import annotations

import json

from emdsl.derive.derivation import Derivation


def render(derivation: Derivation, format: str) -> str:
    if format != "json":
        raise ValueError(f"unknown format {format!r}; the formats are json")
    numeric = derivation.complete.m_step.numeric
    names = [name for name, variable in derivation.model.variables.items() if variable.role == "param"]
    params = {name: {"update": "numeric" if name in numeric else "closed"} for name in names}
    return json.dumps({"params": params}, indent=2) + "\n"
