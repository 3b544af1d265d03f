"""The text of a fitter: the model's own code, which imports the runtime."""

from __future__ import annotations

import dataclasses
import math

from emdsl.codegen.functions import queries
from emdsl.codegen.functions.forms import FormBuilder
from emdsl.codegen.functions.prediction import build_predictions, law_functions, prediction_facts, targets_of
from emdsl.codegen.functions.simulation import Simulation, simulation_text
from emdsl.codegen.linking import runtime_imports, runtime_names
from emdsl.codegen.spec import facts
from emdsl.codegen.text.glossary import Glossary
from emdsl.codegen.text.program import Identifiers, Printer, comment, wrapped
from emdsl.derive.density.domains import BARRIER_WEIGHT
from emdsl.derive.derivation import Derivation
from emdsl.derive.m_step.closed import Closed
from emdsl.runtime.base.spec import BARRIER

HEADER = '''"""An EM fitter, written by emdsl for the model below.

    fit(data, ...)    select(data, K=range(1, 7))    load("fit.json")    simulate(params, N=1000)

In the model's own functions `p` holds the parameters, `d` a block of the data with its rows on the last axis, `g` the
sizes and constants, `c` the coefficients, `post` a block's posterior and `s` the statistics of all the blocks.

S1, S2, ... and the quantities of the E-step have the names that `emdsl derive` gives them. Any other name spells its
formula or stands under it, and has that one meaning throughout. Formulas give subscripts in the derivation's order, and
the note at the end of a line gives the axes as they are stored. After the E-step, `_old` marks the parameters that it
used. Sums and counts of rows are weighted. `soft` is 1, but 0 in hard EM. `g.moved` measures an input from the origin
that the driver chose.
"""'''
GENERAL = """\
# The same algorithm in its general form, for data with empty cells, and for data in which tight groups lie so far
# apart that a square must not be multiplied out. It also answers the questions that are put to a fit."""
INTERIOR = """\
# The general form once more, with `p.barrier_` times the logarithm of each argument's distance from the edge of its
# domain. The driver uses it only to find a valid start, or a maximum on such an edge."""
BEYOND_LIMITS = """\
# The general form under an approximate q. It takes over where a latent vector is too long for quadrature, or finite
# latents have too many joint values."""
LAWS = "# The law of each variable and `let`, given the values of all that it depends on."
SPECIFICATION = '''def specification():
    """All that the driver knows of the model: its dimensions, parameters, columns and functions."""'''
ENTRY_POINTS = """SPEC = specification()
FITTER = Fitter(SPEC, __name__)
fit, select, load, simulate = FITTER.fit, FITTER.select, FITTER.load, FITTER.simulate

if __name__ == "__main__":
    raise SystemExit(FITTER.main())
"""
MODULE_NAMES = ("np", "emdsl", "SPEC", "FITTER", "draw_sample", "specification")
FORM_FUNCTIONS = ("centres", "prepare", "coefficients", "e_step", "statistics", "m_step", "score")
CURVATURES = ("scores", "score_slopes", "curvature", "statistics_of_curvature", "diagonal", "statistics_of_diagonal")
POSTERIOR_QUERIES = ("unit_loglik", "marginals", "variances", "expected_loglik", "posterior_draw", "predictive")
QUERIES = (*POSTERIOR_QUERIES, "log_prior", "derived")
PREFIXES = ("", "general_", "interior_", "beyond_limits_")


class Code(str):
    """Text that is already Python."""


def python_text(value: object) -> str:
    if isinstance(value, Code):
        return value
    if dataclasses.is_dataclass(value):
        given = [(f, getattr(value, f.name)) for f in dataclasses.fields(value)]
        parts = [
            ("" if f.default is dataclasses.MISSING else f"{f.name}=") + python_text(v)
            for f, v in given
            if v != f.default
        ]
        return f"{type(value).__name__}({', '.join(parts)})"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(python_text, value))}{',' * (len(value) == 1)})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{python_text(key)}: {python_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, float) and math.isinf(value):
        return "np.inf" if value > 0 else "-np.inf"
    text = repr(value)
    return f'"{text[1:-1]}"' if isinstance(value, str) and "'" not in value and '"' not in value else text


def _call(function: str, arguments: dict[str, object]) -> Code:
    return Code(f"{function}({', '.join(f'{name}={python_text(value)}' for name, value in arguments.items())})")


def _form(builder: FormBuilder) -> Code:
    whole = [u.name for u in builder.algorithm.m_step.updates if isinstance(u, Closed) and u.whole_rows]
    functions: dict[str, object] = {name: Code(builder.prefix + name) for name in FORM_FUNCTIONS}
    for name, shapes in builder.curvatures.items():
        own = [Code(builder.prefix + each) for each in (f"statistics_of_{name}", name)]
        functions[name] = Code(f"CurvatureCode{python_text([*own, shapes])}")
    optional: dict[str, object] = {"integrals": sorted(builder.lower.integrals), "whole_rows": whole}
    complete = not builder.algorithm.e_step.conditionals and not builder.algorithm.paths
    optional |= {"expands_squares": bool(builder.separator.residuals), "complete": complete}
    optional["in_pieces"] = builder.lower.tables.in_pieces
    optional |= {
        "separated": builder.separated,
        builder.scores: builder.scores and Code(builder.prefix + builder.scores),
    }
    given = {name: value for name, value in optional.items() if value}
    return _call("Form", functions | {"widths": builder.lower.widths} | given)


def _spec(
    derivation: Derivation, attributes: dict[str, str], forms: dict[str, FormBuilder], further: dict[str, object]
) -> Code:
    model, plates = derivation.model, derivation.plates
    conditionals = derivation.complete.e_step.conditionals + derivation.general.e_step.conditionals
    lines = model.source.splitlines(keepends=True)
    fields = {
        "source": Code(f'"".join({python_text(lines)})'),
        "fingerprint": model.fingerprint,
        "dims": facts.dims(derivation),
        "consts": {name: float(v.value) for name, v in model.variables.items() if v.role == "const"},
        "parameters": facts.parameters(derivation),
        "columns": facts.columns(derivation),
        "latents": facts.latents(derivation),
        "attribute": attributes,
        "plates": plates.order,
        "parents": {dim: parent.name for dim, parent in plates.parents.items()},
        "divisible": facts.is_divisible(derivation),
        "fast": _form(forms[""]),
        "general": _form(forms["general_"]),
        **{name: Code(name) for name in QUERIES},
        "simulate": Code("draw_sample"),
    }
    optional = {
        "derived_dims": {d.name: (*[index.labels for index in d.indices], *d.value.shape) for d in model.derived},
        "size_rules": [dataclasses.astuple(rule) for rule in model.size_rules],
        "intervals": facts.intervals(derivation),
        "sequence": plates.sequence,
        "sequence_by": plates.sequence_by,
        "interior": derivation.interior and _form(forms["interior_"]),
        "factorised": derivation.factorised,
        "approximation": derivation.approximation,
        "notes": derivation.notes,
        "outcomes_in_inputs": facts.has_outcomes_in_inputs(model),
        "has_prior": bool(model.priors),
        "has_quadrature": bool(
            derivation.factorised or any(c.rule == "quadrature" or not c.exact for c in conditionals)
        ),
        "unimodal": facts.is_unimodal(derivation),
        **further,
        "designs": derivation.designs,
        "quadratic_in": facts.quadratic_columns(derivation),
    }
    spec = _call("Spec", fields | {name: value for name, value in optional.items() if value})
    if not derivation.beyond_limits:
        return spec
    answers = ", ".join(f"{name}=beyond_limits_{name}" for name in POSTERIOR_QUERIES)
    return Code(f"beyond_limits({spec}, {python_text(derivation.limits)}, {_form(forms['beyond_limits_'])}, {answers})")


def module_text(derivation: Derivation) -> str:
    names = Identifiers()
    attributes = {name: names.new(name) for name, v in derivation.model.variables.items() if v.role == "param"}
    divisible = facts.is_divisible(derivation)
    sweeps = [f"statistics_{n}" for n in range(len(attributes) + 3)]
    functions = [prefix + name for prefix in PREFIXES for name in (*FORM_FUNCTIONS, *CURVATURES, *QUERIES, *sweeps)]
    reserved = {*runtime_names(), *MODULE_NAMES, *functions, *(f"s{n}" for n in range(len(sweeps)))}
    glossary = Glossary(derivation, reserved)
    algorithms = derivation.complete, derivation.general, derivation.interior, derivation.beyond_limits
    forms = {}
    for prefix, algorithm in zip(PREFIXES, algorithms):
        if algorithm:
            own = attributes | {BARRIER_WEIGHT.name: BARRIER} if algorithm.joint.interior else attributes
            forms[prefix] = FormBuilder(derivation, algorithm, own, divisible, prefix, glossary)
            forms[prefix].build()
    fast, general = forms[""], forms["general_"]
    queries.build_posterior_queries(general, "")
    queries.build_scores(general)
    if not general.scores:
        queries.build_scores(fast)
    queries.build_log_prior(forms.get("interior_", general))
    queries.build_derived(general)
    targets = list(targets_of(derivation.model, derivation.plates, facts.columns(derivation)))
    build_predictions(general, "", targets)
    if derivation.beyond_limits:
        queries.build_posterior_queries(forms["beyond_limits_"], "beyond_limits_")
        build_predictions(forms["beyond_limits_"], "beyond_limits_", targets)
    shifts = queries.build_shifts(general).items()
    movable = {name: (Code(function), derivation.shifts[name].origin.dims) for name, function in shifts}
    model = "\n".join(comment(f"    {line}") for line in derivation.model.source.splitlines())
    headings = dict(zip(PREFIXES, (model, GENERAL, INTERIOR, BEYOND_LIMITS)))
    body = [
        text for prefix, form in forms.items() for text in (headings[prefix], *Printer(form.scopes, glossary).functions)
    ]
    laws = law_functions(Simulation(derivation, attributes, glossary, fast.commentary), targets)
    body += [LAWS, *Printer(list(laws.values()), glossary).functions]
    body.append(simulation_text(Simulation(derivation, attributes, glossary, fast.commentary)))
    further: dict[str, object] = {"movable": movable, "pinned": derivation.pinned}
    further |= prediction_facts(derivation, targets, [Code(law.name) for law in laws.values()])
    spec = wrapped("return " + _spec(derivation, attributes, forms, further), "    ")
    body.append(f"{SPECIFICATION}\n{spec}")
    code = "\n\n\n".join([*body, ENTRY_POINTS])
    return f"{HEADER}\n\nfrom __future__ import annotations\n\nimport numpy as np\n\n{runtime_imports(code)}\n\n{code}"
