"""The posterior of each step of a sequence, given the steps up to it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from emdsl.runtime.analysis.evaluation import Evaluation, as_one_block
from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import Array, Givens, Values
from emdsl.runtime.dataset.blocks import cut_block
from emdsl.runtime.kernels.inference import Inference


def filter_steps(evaluation: Evaluation, ask: Callable[[Evaluation], dict[str, Array]]) -> dict[str, Array]:
    """By latent that lies on the steps: what `ask` gives."""
    spec, dataset = evaluation.spec, evaluation.dataset
    if not any(latent.chain for latent in spec.latents) and not spec.sequence:
        raise InputError("only a chain can be filtered, and this model has none")
    if spec.filtered_by_rule:
        general = spec.general

        def e_step(d: Values, c: Values, g: Givens, infer: Inference) -> Values:
            return general.e_step(d, c, g, replace(infer, filtered=True))

        spec = replace(spec, general=replace(general, e_step=e_step))
        evaluation = Evaluation(spec, dataset, evaluation.params, evaluation.level, evaluation.threads)
        return {name: values for name, values in ask(evaluation).items() if name in spec.filtered_by_rule}
    if not spec.sequence:
        raise InputError("this chain can be filtered only if its steps are the rows of the data")
    # Something besides the chain ties the steps together, so each length of the sequences takes an E-step.
    block, rows = as_one_block(dataset), spec.plates[0]
    position = np.arange(dataset.rows)
    age = position - np.maximum.accumulate(position * (block.first != 0))
    places, count = dataset.places.get(rows, (position, dataset.rows))
    found: dict[str, Array] = {}
    for last in range(age.max() + 1):
        kept = np.flatnonzero(age <= last)
        shorter = replace(dataset, whole=cut_block(spec, block, block.origin | {rows: kept}), places={})
        for name, values in ask(evaluation.of(shorter)).items():
            if rows in (loops := evaluation.latents[name].loops):
                values = np.moveaxis(values, loops.index(rows), 0)
                whole = found.setdefault(name, np.full((count, *values.shape[1:]), np.nan))
                whole[places[age == last]] = values[age[kept] == last]
    return {name: np.moveaxis(values, 0, evaluation.latents[name].loops.index(rows)) for name, values in found.items()}
