"""The whole E-step of a joint density."""

from __future__ import annotations

import dataclasses
from copy import copy

from emdsl.derive.density.joint import Joint
from emdsl.derive.e_step.coupled import CoupledElimination
from emdsl.derive.e_step.eliminate import Elimination, EStep
from emdsl.derive.e_step.truncation import is_unseen, truncate


def _part(joint: Joint, unseen: bool) -> Joint:
    part = copy(joint)
    part.terms = [term for term in joint.terms if is_unseen(joint, term.about) == unseen]
    part.hidden = {name: latent for name, latent in joint.hidden.items() if is_unseen(joint, name) == unseen}
    return part


def e_step_of(joint: Joint, with_posteriors: bool) -> EStep:
    elimination = CoupledElimination if joint.plates.coupled else Elimination
    if not joint.model.given:
        return elimination(joint, with_posteriors).run()
    unseen, recorded = Elimination(_part(joint, True), False).run(), elimination(_part(joint, False), with_posteriors)
    divisor, gained = truncate(joint, unseen.loglik, unseen.expected)
    recorded.pool.append(divisor)
    for key, term in enumerate(gained, len(joint.terms)):
        recorded.wanted[key] = term
        recorded.q_keys.append(key)
    found = recorded.run()
    return dataclasses.replace(found, conditionals=unseen.conditionals + found.conditionals)
