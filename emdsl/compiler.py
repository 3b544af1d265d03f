"""The compiler's stages, in order.

check     text        -> Model       names resolved and expressions typed (language/)
derive    Model       -> Derivation  the joint density, the E-step, Q and each update (derive/, on algebra/)
print     Derivation  -> text        array operations, in a module with the runtime that they use (codegen/)
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from emdsl.codegen.module import module_text
from emdsl.derive.derivation import Derivation, derive
from emdsl.language.checker import check_source
from emdsl.language.errors import ModelError
from emdsl.language.model import Model


@contextmanager
def _faults_located(model: Model) -> Iterator[None]:
    try:
        yield
    except ModelError as fault:
        raise fault.located(model.source, model.filename) from None


def derive_source(text: str, filename: str) -> Derivation:
    model = check_source(text, filename)
    with _faults_located(model):
        return derive(model)


def compile_source(text: str, filename: str) -> str:
    derivation = derive_source(text, filename)
    with _faults_located(derivation.model):
        return module_text(derivation)
