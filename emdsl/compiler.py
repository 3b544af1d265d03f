"""The compiler's stages, in order.

check     text        -> Model       names resolved and expressions typed (language/)
derive    Model       -> Derivation  the joint density, the E-step, Q and each update (derive/, on algebra/)
print     Derivation  -> text        array operations, in a module that imports the runtime (codegen/)
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from emdsl.algebra.budget import MOST_NODES, OverBudget, limited
from emdsl.algebra.collect import TooLarge
from emdsl.codegen.module import module_text
from emdsl.derive.derivation import Derivation, derive
from emdsl.language.checker import check_source
from emdsl.language.errors import ModelError
from emdsl.language.model import Model
from emdsl.language.trees import nodes_in


@contextmanager
def _within_limits(model: Model) -> Iterator[None]:
    """Gives each fault its source line, and refuses a model whose algebra grows without end."""
    try:
        with limited():
            yield
    except ModelError as fault:
        raise fault.located(model.source, model.filename) from None
    except (OverBudget, TooLarge, RecursionError):
        longest = max(model.statements, key=lambda statement: sum(1 for _ in nodes_in(statement)))
        message = f"this model's derivation is too large: the limit is {MOST_NODES:,} steps of algebra"
        hint = "Nest fewer functions, or write many like terms with one array, as in x[i] @ b."
        raise ModelError(longest.span, message, hint).located(model.source, model.filename) from None


def derive_source(text: str, filename: str) -> Derivation:
    model = check_source(text, filename)
    with _within_limits(model):
        return derive(model)


def compile_source(text: str, filename: str) -> str:
    model = check_source(text, filename)
    with _within_limits(model):
        return module_text(derive(model))
