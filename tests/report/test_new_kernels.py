"""A kernel or a family that the derivation has no layout for still prints, in every format and in the fitter."""

import dataclasses
import json

import pytest

from emdsl.algebra import matrices
from emdsl.algebra.calls import invoke
from emdsl.algebra.expr import Operand
from emdsl.algebra.kernels import KERNELS, Kernel
from emdsl.codegen.module import module_text
from emdsl.compiler import derive_source
from emdsl.writeup.render import render

SOURCE = """dim N, J
input x[N, J] : real
param b[J], a : real
for i in N:
    latent u[i] ~ Normal(a, 1)
    observed y[i] ~ Normal(softmax(x[i]) @ b + u[i], 1)
"""


def running_total(vector, index):
    return invoke("running_total", [Operand((index,), vector)], {"so_far": (index.dim,)})[0](index)


@pytest.fixture
def derivation(monkeypatch):
    monkeypatch.setitem(KERNELS, "running_total", Kernel(("values",), {"total": "the sum up to each place"}))
    monkeypatch.setattr(matrices, "softmax", running_total)
    return derive_source(SOURCE, "new.em")


@pytest.mark.parametrize("format", ["text", "latex", "html", "json"])
def test_a_kernel_shows_its_operands_and_its_meaning(derivation, format):
    shown = render(derivation, format).replace("\xa0", " ")
    assert "running total" in shown and "the sum up to each place" in shown


def test_a_kernel_is_explained_in_the_fitter(derivation):
    assert "so_far[i,j] = running total((x[i,j′])[j′])[j]" in render(derivation, "text")
    assert "# so_far[i,j] = the sum up to each place\n    so_far = running_total(" in module_text(derivation)


@pytest.mark.parametrize(("rule", "family"), [("bound", "joint Normal"), ("conjugate", "Wald")])
def test_a_family_is_shown_with_its_quantities(derivation, rule, family):
    e_step = derivation.complete.e_step
    (known,) = e_step.conditionals
    quantities = dict(zip(("sharpness", "pull"), known.quantities.values()))
    novel = dataclasses.replace(known, rule=rule, family=family, quantities=quantities)
    complete = dataclasses.replace(derivation.complete, e_step=dataclasses.replace(e_step, conditionals=(novel,)))
    changed = dataclasses.replace(derivation, complete=complete)
    for shown in (render(changed, "text"), module_text(changed)):
        assert f"∼ {family}(" in shown and "(pull)" in shown
    assert json.loads(render(changed, "json"))["conditionals"][0]["family"] == family
