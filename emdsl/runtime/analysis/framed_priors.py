"""A normal prior on slopes whose input is fitted in another basis.

Generated code applies the prior to the slopes as it finds them. It is meant for the user's, which are those times a
matrix, so the difference is added to the objective, to its gradient and to the M-step. That difference is quadratic.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from string import ascii_letters
from typing import Any

import numpy as np

from emdsl.runtime.base.spec import Array, Form, Givens, Spec, Values
from emdsl.runtime.objective.constraints import Slot, Space

Restating = Callable[[Mapping[str, Array]], dict[str, Array]]

_LONG_STEP = 1e8


def prior_precisions(space: Space, slot: Slot) -> Array:
    """The curvature of the log prior in each element of a real parameter, by second differences."""
    origin = space.settle(space.join({name: each.domain != "real" for name, each in space.slots.items()}))
    origin += space.join({n: np.eye(s.shape[-1]) for n, s in space.slots.items() if s.domain == "covariance"})

    def log_prior(at: int, step: float) -> float:
        return float(space.spec.log_prior(space.values(origin + step * (np.arange(space.size) == at)), space.givens))

    elements = range(slot.span.start, slot.span.stop)
    falls = [2 * log_prior(at, 0) - log_prior(at, _LONG_STEP) - log_prior(at, -_LONG_STEP) for at in elements]
    return np.maximum(np.nan_to_num(falls), 0).reshape(slot.shape) / _LONG_STEP**2


class _Difference:
    """For one parameter: the gradient of the difference is `offset - curvature @ slopes`."""

    def __init__(self, slot: Slot, form: Form, state: tuple[Values, Values, Givens], restated: Restating) -> None:
        p, sums, g = state
        no_data = Values(**{name: each * (np.asarray(each).dtype != float) for name, each in vars(sums).items()})
        self.slot, units = slot, np.eye(slot.held.size).reshape(-1, *slot.shape)

        def prior_score(slopes: Array) -> Array:
            score = form.score(Values(**{**vars(p), slot.attribute: slopes}), no_data, g)[slot.name]
            return np.broadcast_to(score, slot.shape).ravel()

        at_zero = prior_score(np.zeros(slot.shape))
        precision = np.array([at_zero - prior_score(_LONG_STEP * unit) for unit in units]) / _LONG_STEP
        turn = np.array([restated({slot.name: unit})[slot.name].ravel() for unit in units])
        self.offset, self.curvature = turn @ at_zero - at_zero, turn @ precision @ turn.T - precision

    def gradient(self, p: Values) -> Array:
        return (self.offset - self.curvature @ np.ravel(getattr(p, self.slot.attribute))).reshape(self.slot.shape)

    def piece(self) -> tuple[str, str, str, Array]:
        rank, name = len(self.slot.shape), self.slot.name
        subscripts = f"{ascii_letters[:rank]},{ascii_letters[rank : 2 * rank]}"
        return name, name, subscripts, self.curvature.reshape(self.slot.shape * 2)


class _CorrectedUpdater:
    def __init__(self, step: Any, p: Values, differences: Mapping[str, _Difference]) -> None:
        self._step, self._p, self._differences = step, p, differences

    def __getattr__(self, method: str) -> Any:
        def corrected(names: Sequence[str], gradients: Sequence[Array], curvature: Sequence[Any]) -> Any:
            own = self._differences
            gradients = [each + own[n].gradient(self._p) if n in own else each for n, each in zip(names, gradients)]
            return getattr(self._step, method)(
                names, gradients, [*curvature, *(own[n].piece() for n in names if n in own)]
            )

        return corrected if method in ("solve", "newton") else getattr(self._step, method)


def with_framed_priors(space: Space, names: Sequence[str], restated: Restating) -> Spec:
    """The model, with its prior applied to these parameters as `restated` gives them."""
    spec, slots = space.spec, [space.slots[name] for name in names]

    def log_prior(p: Values, g: Givens) -> float:
        own = restated({slot.name: getattr(p, slot.attribute) for slot in slots})
        return spec.log_prior(Values(**{**vars(p), **{slot.attribute: own[slot.name] for slot in slots}}), g)

    def corrected(form: Form) -> Form:
        known: dict[str, _Difference] = {}

        def differences(*state: Any) -> dict[str, _Difference]:
            known.update({s.name: _Difference(s, form, state, restated) for s in slots if s.name not in known})
            return known

        def score(p: Values, s: Values, g: Givens) -> dict[str, Array]:
            found = form.score(p, s, g)
            return found | {name: found[name] + each.gradient(p) for name, each in differences(p, s, g).items()}

        def m_step(p: Values, s: Values, g: Givens, step: Any) -> None:
            form.m_step(p, s, g, _CorrectedUpdater(step, p, differences(p, s, g)))

        return replace(form, score=score, m_step=m_step)

    forms = {name: form for name, form in vars(spec).items() if isinstance(form, Form)}
    distinct = {id(form): corrected(form) for form in forms.values()}
    changes: dict[str, Any] = {name: distinct[id(form)] for name, form in forms.items()}
    return replace(spec, log_prior=log_prior, **changes)
