"""The formulas of one update."""

from __future__ import annotations

from emdsl.derive.closed import Closed
from emdsl.derive.derivation import Algorithm, Derivation
from emdsl.derive.maximise import System


def update_lines(derivation: Derivation, algorithm: Algorithm, update: Closed | System) -> list[str]:
    """Plain text, free of line breaks and control characters."""
    if isinstance(update, Closed):
        return [f"{update.name}: closed form"]
    return [f"{', '.join(update.names)}: {'one linear solve' if update.kind == 'solve' else 'a Newton step'}"]
