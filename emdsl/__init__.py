"""Write a model with hidden variables; get its EM algorithm, derived and compiled.

mixture = emdsl.load("mixture.em")
fit = mixture.fit(frame, K=3)
print(fit.summary())
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from emdsl.version import __version__ as __version__
from emdsl.version import require_runtime as require_runtime

if TYPE_CHECKING:
    from emdsl.estimator import Estimator as Estimator
    from emdsl.language.errors import ModelError
    from emdsl.loading import load, loads
    from emdsl.notebook import load_ipython_extension as load_ipython_extension
    from emdsl.runtime.api.hypotheses import compare
    from emdsl.runtime.base.faults import FitError, InputError

__all__ = ["FitError", "InputError", "ModelError", "compare", "load", "loads"]

# Imported on first use, so that `import emdsl` costs nothing and needs no extra.
_HOMES = {
    "compare": "runtime.api.hypotheses",
    "load": "loading",
    "loads": "loading",
    "Estimator": "estimator",
    "load_ipython_extension": "notebook",
    "ModelError": "language.errors",
    "InputError": "runtime.base.faults",
    "FitError": "runtime.base.faults",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'emdsl' has no attribute '{name}'")
    return getattr(import_module(f"emdsl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
