"""Models whose every statement is drawn freely, and the twists that any model may get."""

import re
from dataclasses import dataclass

from .forms import CONDITIONS, FIRST_STEPS, POINTS
from .formulas import Formulas, Known
from .parts import Choice, Scope, states
from .recipes.layouts import groups, lagged, rows, steps
from .recipes.restricted import ANY_LOSSES, REAL_LOSSES, put_between
from .sketch import LOOP_DIMS, Prior, indexed

FINITE = "BKO"
# The axes that a hidden value adds to the oracle's grids, of which a model may have two.
GRID_AXES = {"R": 1, "P": 1, "U": 1, "N": 1, "V": 2, "W": 2}
FUNCTIONS_OF_FINITE = ["{} + {}", "max({}, {})", "{} * 2 > {}", "abs({} - {})", "({} + {}) % 2"]


@dataclass
class Level:
    loops: str
    reaches: dict  # by the loops of each level above, the index by which this one reads its variables


def levels_of(model):
    """The loops of a model, outermost first."""
    layout = model.choose("rows", "rows", "rows", "cells", "groups", "groups", "steps", "steps")
    if layout == "steps":
        loops = steps(model, 9).loops
        above = {"i": "i"} if loops == "it" else {"g": f"{model.by}[t]"} if model.by else {}
        return [*(Level(outer, {}) for outer in above), Level(loops, above)]
    rows(model, 6 if layout == "cells" else 10)
    if layout == "groups":
        return [Level("g", {}), Level("i", {"g": groups(model, 3)[1][1:-1]})]
    if layout == "cells":
        model.dim("J", 2)
        return [Level("i", {}), Level("ij", {"i": "i"})]
    return [Level("", {}), Level("i", {"": ""})] if model.chance(0.08) else [Level("i", {})]


def has_groups(model):
    """Whether a row reads a variable of its group. Otherwise G is a plain dimension, with no labels or empty cells."""
    owned = "|".join(name for name, each in model.variables.items() if each.loops == "g")
    return bool(model.by or (owned and re.search(rf"\b({owned})\[\w+\[", model.text())))


class Composer:
    def __init__(self, model):
        self.model, self.levels = model, levels_of(model)
        self.axes = model.choose(0, 0, 0, 1, 1, 1, 1, 1, 1, 2)
        model.kinks = self.axes < 2 and model.chance(0.4)
        self.added = {}  # the kind of each variable that others may use, and the dimension of its values
        self.childless = set()
        self.kinds = {}  # of every variable that is drawn

    def formulas(self, level, axis=None, earlier=()):
        """Most variables that nothing depends on are to be used. So are those `earlier`, at the previous step."""
        model, needed, optional, known = self.model, [], [], []
        for name, (kind, dim) in [*self.added.items(), *earlier]:
            loops = model.variables[name].loops if name in model.variables else level.loops
            if loops != level.loops and loops not in level.reaches:
                continue
            text = indexed(name, loops) if loops == level.loops else indexed(name, [level.reaches[loops]] * bool(loops))
            text = lagged(text, model.choose(1, 1, 1, 2)) if name == "SELF" else text
            wanted = name == "SELF" or model.chance(0.95 if name in self.childless else 0.4)
            labels = dim if kind == "K" else None
            if kind in "BK" and (model.chance(0.8) or isinstance(model.labels[dim][0], str)):
                (needed if wanted else optional).append(Choice(text, dim, labels))
            elif wanted:
                known.append(Known(text, "N" if kind in FINITE else kind))
        optional += [Choice("j", "J", "J")] * ("j" in level.loops)
        scope = Scope(model, level.loops, tuple(needed), tuple(optional), plain=not level.loops)
        return Formulas(scope, known, axis, model.kinks)

    def add(self, role, level, kind, reused=True):
        """Gives the name, and the kind and the dimension of its values as others use them."""
        model, details = self.model, {}
        axis = states(model, (2, 3)) if kind == "K" and model.chance(0.6) else None
        dim = model.dim("Two", 2) if kind == "B" else axis or model.dim("E", 2 if kind == "V" else model.choose(2, 3))
        # A chain of hidden values is finite here; the recipes draw normal ones.
        chain = level.loops[-1:] == "t" and model.chance(0.7 if role == "latent" else 0.3)
        chain &= kind in "BK" or (role == "observed" and kind in "RPUN")
        used_as = kind
        if role == "observed" and kind in "BO" and model.chance(0.4):
            used_as, dim, details["typed"] = "K", model.levels(3 if kind == "O" else 2), True
        formulas = self.formulas(level, axis, [("SELF", (used_as, dim))] * chain)
        formulas.numbers = used_as == kind
        has_point = used_as in POINTS and level.loops and model.chance(0.12)
        condition = formulas.draw("C", 1) if has_point else None
        law = formulas.law(model.choose(0, 0, 1, 1, 1, 2), kind)
        if has_point:
            law = f"Exactly({model.choose(*POINTS[kind][: 1 if reused or chain else None])}) if {condition} else {law}"
        if "SELF" in law:
            details |= {"conditioned": role == "observed" and model.chance(0.5), "gaps": kind in FINITE}
            plain = FIRST_STEPS.get(kind) or f"Categorical({[1 / model.sizes[dim]] * model.sizes[dim]})"
            details["initially"] = (
                plain if details["conditioned"] else self.formulas(level, axis).law(0, kind, used_as == kind)
            )
        details |= {"gaps": False} if kind == "M" else {}
        details |= {"labels": dim} if used_as == "K" else {"categories": 3} if (kind, role) == ("O", "observed") else {}
        name = model.add(role, "u" if role == "latent" else "y", level.loops, law, **details)
        self.childless = {other for other in self.childless if not self.is_used(other)}
        self.kinds[name] = kind
        return name, (used_as, dim)

    def is_used(self, name):
        texts = (line for _, line in self.model.body)
        return sum(bool(re.search(rf"\b{name}\b", text)) for text in texts) > 1

    def latent(self):
        model, level = self.model, self.model.choose(*self.levels)
        wide = "VVW" if model.sizes.get("E", 2) == 2 and not model.kinks else ""
        kinds = ["BBKKKKO", "RRRRPPPUNN", "RRPPUN" + wide][self.axes] if model.chance(0.75) else "BBKKKO"
        kind = model.choose(*kinds)
        self.axes -= GRID_AXES.get(kind, 0)
        name, self.added[name] = self.add("latent", level, kind)
        own = indexed(name, level.loops)
        if level is self.levels[-1] and kind in "RPUN" and model.chance(0.2):
            put_between(model, name, whole=kind == "N")
        elif level is self.levels[-1] and kind in "RP" and "Exactly" not in model.body[-1][1] and model.chance(0.2):
            losses = ANY_LOSSES | (REAL_LOSSES if kind == "R" else {})
            form = model.choose(*losses)
            model.add("function", "f", level.loops, form.format(own), preimage=losses[form])
        else:
            self.childless.add(name)

    def observation(self, kinds="RRRRRPPPPUUNNNNBBKOVVWZM"):
        model = self.model
        first = all(each.role != "observed" for each in model.variables.values())
        level = self.levels[-1] if first or model.chance(0.6) or not self.levels[0].loops else self.levels[0]
        kind = model.choose(*kinds)
        reused = kind in "BKRPUN" and model.chance(0.25)
        name, values = self.add("observed", level, kind, reused)
        model.variables[name].gaps &= level.loops != "g" or has_groups(model)
        if reused:  # its empty cells then become latents
            self.added[name] = values
            model.variables[name].gaps &= self.axes >= GRID_AXES.get(kind, 0)
            self.axes -= GRID_AXES.get(kind, 0) * model.variables[name].gaps

    def function_of_finite(self):
        model, loops = self.model, self.levels[-1].loops
        numbers = [
            indexed(name, loops)
            for name, (kind, dim) in self.added.items()
            if kind in FINITE and model.variables[name].loops == loops and model.variables[name].role == "latent"
            if not isinstance(model.labels[dim][0], str)
        ]
        if len(numbers) > 1:
            model.add("function", "f", loops, model.choose(*FUNCTIONS_OF_FINITE).format(*numbers[-2:]))

    def selection(self):
        """A condition on one observation of the rows. To find its probability, the oracle hides them all."""
        model = self.model
        name, variable = model.choose(*(each for each in model.variables.items() if each[1].role == "observed"))
        kind, own = self.kinds[name], indexed(name, variable.loops)
        hidden = [other for other in self.kinds if other in (name, *self.added)]
        if variable.typed or sum(GRID_AXES.get(self.kinds[other], 0) for other in hidden) > 2:
            return
        if any(each.conditioned for each in model.variables.values()):
            return
        if kind in CONDITIONS and variable.loops == "i":
            condition, intervals = model.choose(*CONDITIONS[kind].items())
            model.select(condition.format(own), lambda _: ([], intervals))
        elif kind in "BO":
            loop = variable.loops[1:]
            total = f"sum({own} for {loop} in {LOOP_DIMS[loop]})" if loop else own
            model.select(f"{total} {model.choose('> 0', '> 0', '< 2') if loop or kind == 'O' else '> 0'}")
        variable.gaps &= not model.given


def composed(model):
    model.twisted, composer = True, Composer(model)
    for _ in range(model.choose(0, 0, 1, 1, 1, 1, 1, 2, 2, 3)):
        composer.latent()
    if model.chance(0.3):
        composer.function_of_finite()
    for _ in range(3):
        simplex = any(composer.added[name][0] == "W" for name in composer.childless)
        composer.observation(*["ZZK"] * simplex)
        if model.parameters and not composer.childless and model.chance(0.85):
            break
    if composer.levels[0].loops == "i" and model.chance(0.3):
        composer.selection()


def add_fixes(model):
    unlabelled = {"N", "T"} if has_groups(model) else {"N", "T", "G"}
    for name, parameter in model.parameters.items():
        dims, domain = parameter.dims, parameter.domain
        if parameter.held or set(dims) & unlabelled or len(model.parameters) < 2 or not model.chance(0.1):
            continue
        place = [model.choose(None, 0, 1) for _ in dims]
        if domain in ("correlation", "orthogonal"):
            continue
        if domain == "generator":
            model.fix(name, [*place[:-2], 0, 1], model.choose(0, 0.5))
        elif domain in ("simplex", "ordered"):
            model.fix(name, [*place[:-1], 0], -0.7 if domain == "ordered" else model.choose(0.25, 0.25, 0))
        elif domain == "covariance":
            model.fix(name, [*place[:-2], 0, 0], 1.9)
        else:
            model.fix(name, place, parameter.span[0] if parameter.span else {"positive": 1}.get(domain, 0.5))


class Hyperparameters(Formulas):
    """The arguments of a prior: numbers, inputs, and the parameters declared before."""

    def __init__(self, scope, name, axis):
        super().__init__(scope, axis=axis)
        names = list(scope.model.parameters)
        self.earlier = {other: scope.model.parameters[other] for other in names[: names.index(name)]}

    def named(self, text):
        return f"({text})"

    def draw(self, kind, depth):
        return super().draw("P" if kind == "LINE" else kind, depth)

    def leaf(self, kind):
        model = self.model
        if kind in "VQW":
            size = model.sizes[self.dim()]
            return str([1 / size] * size if kind == "W" else [1 + place / 2 for place in range(size)])
        if kind == "G":
            return f"generator(eye({self.dim()}) + 0.5)"
        if kind in "TMYL":
            return f"eye({self.dim()})"
        domain = {"R": "real", "P": "positive", "U": "unit"}.get(kind)
        alike = [name for name, each in self.earlier.items() if each.domain == domain and not each.dims]
        if alike and model.chance(0.3):
            return model.choose(*alike)
        return super().leaf({"R": "X"}.get(kind, kind)) if kind not in "PU" else str(model.choose(0.5, 0.7))


def add_any_priors(model):
    """A parameter of each row has little else to go by, so it usually gets one."""
    share = model.choose(0, 0, 0.3, 0.8)
    for name, parameter in list(model.parameters.items()):
        dims, domain = parameter.dims, parameter.domain
        if name in model.priors or not model.chance(0.85 if {model.rows, "G"} & set(dims) else share):
            continue
        if domain in ("correlation", "orthogonal") or (domain == "generator" and parameter.held):
            continue
        vector = domain == "real" and dims and dims[-1] not in LOOP_DIMS.values() and model.chance(0.3)
        kinds = {"positive": "PPPPR", "unit": "UUUPR", "simplex": "W", "covariance": "M", "generator": "P"}.get(
            domain, "R"
        )
        kind = "V" if vector else model.choose(*kinds)
        prior = model.priors[name] = Prior("")
        if len(dims) > {"V": 1, "W": 1, "M": 2}.get(kind, 2 * (domain == "generator")) and model.chance(0.5):
            if dims[0] in LOOP_DIMS.values() or model.chance(0.6):
                prior.loop = {dim: loop for loop, dim in LOOP_DIMS.items()}.get(dims[0], "k")
            else:
                prior.only = 1
        scope = Scope(model, prior.loop if prior.loop in LOOP_DIMS else "", plain=prior.loop not in LOOP_DIMS)
        formulas = Hyperparameters(scope, name, dims[-1] if kind in "VWM" else None)
        prior.law = formulas.law(model.choose(0, 0, 1), kind, 1)
