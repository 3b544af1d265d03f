"""A model under construction: its text, its inputs, and a way to draw its parameters and data."""

import re
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from .expressions import Evaluator
from .forms import DESIGNS
from .laws import DEFINITIONS, MOST_REJECTIONS, Untamed

LOOP_DIMS = {"i": "N", "j": "J", "g": "G", "h": "H", "t": "T", "b": "B"}
LARGEST_DRAW = 60


@dataclass
class Parameter:
    domain: str
    dims: tuple
    closed: bool  # a statistician would find its update in closed form
    span: tuple | None = None
    held: dict = field(default_factory=dict)  # the values that are fixed, by place


@dataclass
class Prior:
    law: str
    loop: str | None = None  # the variable of a loop over the parameter's first axis
    only: int | None = None  # or the one place on that axis which has the prior


@dataclass
class Given:
    condition: str  # for row i
    preimage: object  # as for a function, whose value is 1


@dataclass
class Variable:
    role: str  # latent, observed or function
    loops: str
    text: str
    initially: str | None = None
    conditioned: bool = False  # `initially given`: the first steps are drawn by `initially`, which the model lacks
    labels: str | None = None
    typed: bool = False  # the statement names the dimension of its labels
    gaps: bool = True  # its cells may be empty
    categories: int = 0  # the data must show this many
    # Of a function: from its value, the points (with their weights) and intervals in which its latents may lie.
    preimage: object = None
    bounds: tuple | None = None  # of a latent: the two inputs that it lies between
    censor: object = None  # from its value, those bounds
    normal: bool = False  # given all other kinds of latent, it is jointly normal with those so marked


@dataclass
class Sketch:
    rng: np.random.Generator
    sizes: dict = field(default_factory=dict)
    labels: dict = field(default_factory=dict)
    consts: dict = field(default_factory=dict)
    inputs: dict = field(default_factory=dict)
    input_dims: dict = field(default_factory=dict)
    label_dims: dict = field(default_factory=dict)
    parameters: dict = field(default_factory=dict)
    priors: dict = field(default_factory=dict)
    lets: dict = field(default_factory=dict)
    variables: dict = field(default_factory=dict)
    declarations: list = field(default_factory=list)
    body: list = field(default_factory=list)  # (loops, line)
    observations: dict = field(default_factory=dict)
    designs: list = field(default_factory=list)  # inputs that the data lack, since a formula builds them
    predictors: list = field(default_factory=list)  # the columns that those formulas read
    given: Given | None = None
    rows: str = "N"
    by: str | None = None
    names: int = 0
    numbered: bool = True
    twisted: bool = False  # parameters may be shared, fixed and indexed by the rows, and have any prior
    kinks: bool = False  # a distribution may bend or jump as a continuous latent moves
    origins: dict = field(default_factory=dict)  # by dimension, the element of which each is a copy

    def chance(self, probability):
        return self.rng.random() < probability

    def twist(self, probability):
        return self.twisted and self.chance(probability)

    def choose(self, *options):
        return options[self.rng.integers(len(options))]

    def fresh(self, stem):
        self.names += 1
        return f"{stem}{self.names}" if self.numbered or stem in self.inputs else stem

    def dim(self, name, size, style="sized"):
        """`style` is sized, range, text, or data for one that the data give."""
        if name not in self.sizes:
            self.sizes[name] = size
            texts = [f"{name.lower()}_{place:02}" for place in range(size)]
            self.labels[name] = {"sized": list(range(size)), "range": list(range(1, size + 1))}.get(style, texts)
            written = {"sized": f" = {size}", "range": f" = 1..{size}", "text": f" = {texts}".replace("'", '"')}
            self.declarations.append(f"dim {name}{written.get(style, '')}")
        return name

    def levels(self, size):
        """A dimension whose labels are not in sorted order."""
        name = f"Level{size}"
        if name not in self.sizes:
            self.sizes[name], self.labels[name] = size, {2: ["off", "active"], 3: ["low", "mid", "high"]}[size]
            self.declarations.append(f"dim {name} = {self.labels[name]}")
        return name

    def label(self, dim, position):
        return repr(self.labels[dim][position] if dim else position).replace("'", '"')

    def first_number(self, name):
        dim = self.label_dims.get(name)
        return int(dim is not None and self.labels[dim][0] == 1)

    def const(self, value):
        name = self.fresh("c") if self.numbered else f"known{len(self.consts)}"
        self.consts[name] = value
        self.declarations.append(f"const {name} = {value}")
        return name

    def param(self, stem, domain, dims=(), closed=False, span=None, zero=None):
        name = self.fresh(stem)
        self.parameters[name] = Parameter(domain, tuple(dims), closed, span)
        self.declarations.append(f"param {indexed(name, dims)} : {domain}")
        if zero is not None:
            self.fix(name, zero, 0)
        return name

    def fix(self, name, place, value):
        """`place` has None for a whole axis."""
        parameter = self.parameters[name]
        parameter.held |= dict.fromkeys(
            product(*(range(self.sizes[dim]) if at is None else [at] for dim, at in zip(parameter.dims, place))), value
        )
        labels = [":" if at is None else self.label(dim, at) for dim, at in zip(parameter.dims, place)]
        self.declarations.append(f"fix {indexed(name, labels)} = {value}")

    def for_copies(self, name, values):
        """A parameter's values, with those of a row or a group repeated for its copies."""
        for axis, dim in enumerate(self.parameters[name].dims if name in self.parameters else ()):
            values = values.take(self.origins[dim], axis) if dim in self.origins else values
        return values

    def input(self, stem, dims, kind):
        """`kind` is a domain or a dimension. Each label of a dimension occurs."""
        name, shape, rng = self.fresh(stem), [self.sizes[dim] for dim in dims], self.rng
        if kind in self.sizes:
            size, self.label_dims[name] = self.sizes[kind], kind
            values = np.concatenate([np.arange(size), rng.integers(size, size=np.prod(shape) - size)])
            values = rng.permutation(values).reshape(shape)
        elif kind in ("count", "binary"):
            values = rng.integers(*{"count": (1, 6), "binary": (0, 2)}[kind], shape)
        else:
            values = rng.uniform(*{"real": (-1, 1), "positive": (0.6, 1.6), "unit": (0.1, 0.9)}[kind], shape).round(2)
        self.inputs[name], self.input_dims[name] = values.astype(float), tuple(dims)
        self.declarations.append(f"input {indexed(name, dims)} : {kind}")
        return name

    def design(self):
        """A matrix of inputs for the rows, and the dimension of its columns."""
        if not self.designs:
            formula, columns = self.choose(*DESIGNS.items())
            declared, level = len(self.declarations), self.dim("Site", 3, "data")
            v, w, f = (self.input(stem, [self.rows], kind) for stem, kind in zip("vwf", ("real", "positive", level)))
            del self.declarations[declared:]
            names = dict(v=v, w=w, f=f, **dict(zip("abc", self.labels[level])))
            columns = columns(self.inputs[v], self.inputs[w], *np.eye(3)[self.inputs[f].astype(int)].T)
            name, dim = self.fresh("design"), self.dim("Term", len(columns), "data")
            self.labels[dim] = [label.format(**names) for label in columns]
            self.inputs[name], self.input_dims[name] = np.column_stack([*columns.values()]), (self.rows, dim)
            self.declarations.append(f"input {name}[{self.rows}, {dim}] = design({formula.format(**names)})")
            self.designs, self.predictors = [name], [each for each in (v, w, f) if each in formula.format(**names)]
        return self.designs[0], "Term"

    def let(self, text, loops=""):
        name = self.fresh("e")
        self.lets[name] = loops, text
        self.body.append((loops, f"let {indexed(name, loops)} = {text}"))
        return indexed(name, loops)

    def add(self, role, stem, loops, text, **details):
        """Declare a variable. In `text`, `SELF` stands for its name."""
        name = self.fresh(stem)
        variable = self.variables[name] = Variable(role, loops, text.replace("SELF", name), **details)
        if variable.labels:
            self.label_dims[name] = variable.labels
        keyword, sign = ("observed", "=") if role == "function" else (role, "~")
        sign = f": {variable.labels} {sign}" if variable.typed else sign
        first = f" initially {'given' if variable.conditioned else variable.initially}" if variable.initially else ""
        self.body.append((loops, f"{keyword} {indexed(name, loops)} {sign} {variable.text}{first}"))
        return name

    def confine(self, name, censor):
        variable = self.variables[name]
        dims = [LOOP_DIMS[loop] for loop in variable.loops]
        variable.censor, variable.bounds = censor, (self.input("low", dims, "real"), self.input("high", dims, "real"))
        own, low, high = (indexed(each, variable.loops) for each in (name, *variable.bounds))
        self.body.append((variable.loops, f"observed {own} between {low} and {high}"))

    def previous(self, step, lag=1):
        earlier = [row for row in range(step) if not self.by or self.inputs[self.by][row] == self.inputs[self.by][step]]
        return earlier[-lag] if len(earlier) >= lag else None

    def shape(self, name):
        return tuple(self.sizes[LOOP_DIMS[loop]] for loop in self.variables[name].loops)

    def select(self, condition, preimage=None):
        self.given = Given(condition, preimage)
        self.body.append(("i", f"given {condition}"))

    def is_first(self, key):
        """Whether a step comes before its variable's longest lag."""
        variable = self.variables[key[0]]
        lag = max(map(int, re.findall(r"\bt-(\d)", variable.text)), default=1)
        return bool(variable.initially) and self.previous(key[1][variable.loops.index("t")], lag) is None

    def is_conditioned_on(self, key):
        return self.variables[key[0]].conditioned and self.is_first(key)

    def cells(self):
        """Each element of each variable, in order: its name and place, its loops' values, and its right-hand side."""
        for name, variable in self.variables.items():
            for place in product(*map(range, self.shape(name))):
                loops = dict(zip(variable.loops, place))
                yield (name, place), loops, variable.initially if self.is_first((name, place)) else variable.text

    def text(self):
        lines, current = list(self.declarations), ""
        for name, prior in self.priors.items():
            dims = self.parameters[name].dims
            index = [prior.loop] if prior.loop else [] if prior.only is None else [self.label(dims[0], prior.only)]
            loop = f"for {prior.loop} in {dims[0]}:\n    " if prior.loop else ""
            lines.append(f"{loop}prior {indexed(name, index)} ~ {prior.law}")
        for loops, line in self.body:
            if loops and loops != current:
                for depth, loop in enumerate(loops):
                    by = f" by {self.by}" if self.by and loop == "t" else ""
                    lines.append("    " * depth + f"for {loop} in {LOOP_DIMS[loop]}{by}:")
            lines.append("    " * len(loops) + line)
            current = loops
        text = "\n".join(lines) + "\n"
        used = [line for name, line in DEFINITIONS.items() if re.search(rf"\b{name}\(", text)]
        return "".join(f"distribution {line}\n" for line in used) + text

    def draw_params(self):
        return {name: self.draw_param(parameter) for name, parameter in self.parameters.items()}

    def draw_param(self, parameter):
        rng, shape = self.rng, [self.sizes[dim] for dim in parameter.dims]
        spans = {"positive": (0.7, 1.6), "unit": (0.2, 0.8), "simplex": (0.3, 1), "ordered": (0.5, 1.2)}
        spans["generator"] = 0.5, 1.2
        values = np.array(rng.uniform(*(parameter.span or spans.get(parameter.domain, (-0.9, 0.9))), shape))
        held = np.full(shape, np.nan)
        for place, value in parameter.held.items():
            held[place] = value
        if parameter.domain == "simplex":
            values *= np.isnan(held)
            values = values / values.sum(-1, keepdims=True) * (1 - np.nansum(held, -1, keepdims=True))
        elif parameter.domain in ("covariance", "correlation"):
            values = values @ values.swapaxes(-1, -2) / 2 + 0.6 * np.eye(shape[-1])
            scale = np.sqrt(values.diagonal(0, -2, -1))[..., None] if parameter.domain == "correlation" else None
            values = values if scale is None else values / scale / scale.swapaxes(-1, -2)
        elif parameter.domain == "orthogonal":
            values = np.linalg.qr(values)[0]
        elif parameter.domain == "generator":
            values = np.where(np.isnan(held), values, held)
            values -= np.eye(shape[-1]) * values.sum(-1, keepdims=True)
        elif parameter.domain == "ordered":
            values = values.cumsum(-1) - 1.2
        return np.where(np.isnan(held), values, held)

    def draw_data(self, params, gaps):
        drawn, cells = {}, list(self.cells())
        if not self.given:
            self.draw_cells(cells, drawn, params, gaps)
        for row in range(self.sizes["N"] if self.given else 0):
            for _ in range(MOST_REJECTIONS // 10):
                self.draw_cells([cell for cell in cells if cell[1]["i"] == row], drawn, params, gaps)
                if Evaluator(self, params, {"i": row}, lambda *key: drawn[key])(self.given.condition).item():
                    break
            else:
                raise Untamed

    def draw_cells(self, wanted, drawn, params, gaps):
        for key, loops, text in wanted:
            (name, place), variable = key, self.variables[key[0]]
            found = Evaluator(self, params, loops, lambda *other: drawn[other])(text)
            drawn[key] = value = found if variable.role == "function" else np.asarray(found.draw(self.rng), float)
            if not abs(value).max() < LARGEST_DRAW:
                raise Untamed
            order = np.ravel_multi_index(place, self.shape(name)) if place else 0
            if order < variable.categories:
                drawn[key] = value = np.array([float(order)])
            if variable.bounds:
                for bound, limit in zip(variable.bounds, variable.censor(value.item())):
                    self.inputs[bound][place] = limit
            if variable.role != "latent":
                cells = self.observations.setdefault(name, np.zeros(self.shape(name) + value.shape[:-1]))
                cells[place] = value[..., 0]
                if variable.gaps and order >= max(variable.categories, 2) and not self.is_conditioned_on(key):
                    each = np.shape(cells[place]) if getattr(found, "kind", "") == "normal vector" else ()
                    cells[place] = np.where(self.rng.random(each) < gaps, np.nan, cells[place])

    def data(self):
        """The columns as a user would give them."""
        columns = {}
        for name, values in {**self.inputs, **self.observations}.items():
            if name in self.label_dims:
                labels = self.labels[self.label_dims[name]]
                options = np.array([*labels, None], object) if isinstance(labels[0], str) else np.r_[labels, np.nan]
                values = options[np.nan_to_num(values, nan=-1).astype(int)]
            columns[name] = np.where(np.isinf(values), np.nan, values) if values.dtype == float else values
        return {name: values for name, values in columns.items() if name not in self.designs}


def indexed(name, indices):
    return f"{name}[{', '.join(indices)}]" if indices else name
