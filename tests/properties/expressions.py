"""Expressions of the language, read by Python's own parser and evaluated at many points at once."""

import ast
import operator
from functools import cache, reduce
from itertools import combinations, pairwise, takewhile

import numpy as np
from scipy import special

from .laws import LAWS, Law, either, expm, pick


def contract(a, b):
    left, right = "ij"[3 - a.ndim :], "jk"[: b.ndim - 1]
    return np.einsum(f"{left}...,{right}...->{(left + right).replace('j', '')}...", a, b)


def stationary(move):
    return np.linalg.matrix_power(np.moveaxis(move, -1, 0), 4096)[:, 0].T


def rivals(values):
    """What `min` or `max` chooses among."""
    return values if len(values) > 1 else values[0]


OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: contract,
    ast.USub: operator.neg,
    ast.Not: np.logical_not,
    ast.And: np.logical_and,
    ast.Or: np.logical_or,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
FUNCTIONS = {
    **{name: getattr(np, name) for name in ("exp", "log", "sqrt", "abs", "floor", "round", "sin", "cos")},
    "min": lambda *values: reduce(np.minimum, rivals(values)),
    "max": lambda *values: reduce(np.maximum, rivals(values)),
    "lgamma": special.gammaln,
    "sigmoid": special.expit,
    "normal_cdf": special.ndtr,
    "softmax": lambda v: special.softmax(v, axis=0),
    "diag": lambda v: np.eye(len(v))[..., None] * v,
    "eye": lambda size: np.eye(int(size.item()))[..., None],
    "stationary": stationary,
    "transpose": lambda matrix: matrix.swapaxes(0, 1),
    "expm": expm,
    "generator": lambda rates: rates - np.eye(len(rates))[..., None] * rates.sum(1, keepdims=True),
    **LAWS,
}
# From its arguments, values that change sign wherever a function bends or jumps.
SWITCHES = {
    "abs": lambda x: [x],
    "floor": lambda x: [np.sin(np.pi * x)],
    "round": lambda x: [np.cos(np.pi * x)],
    **dict.fromkeys(["min", "max"], lambda *values: [a - b for a, b in combinations(rivals(values), 2)]),
}


@cache
def parsed(text):
    return ast.parse(text.replace("^", "**"), mode="eval").body


def number(value):
    return np.array([value], float)


class Evaluator:
    """`read(name, indices)` gives a random variable. Labels are held as positions, and are numbers in arithmetic.

    `switches` gathers the values whose signs choose among the smooth pieces of what was evaluated.
    """

    def __init__(self, model, params, loops, read, switches=None):
        self.model, self.params, self.loops, self.read = model, params, loops, read
        self.switches = [] if switches is None else switches

    def __call__(self, text):
        return self.value(parsed(text))

    def inside(self, loops):
        return Evaluator(self.model, self.params, {**self.loops, **loops}, self.read, self.switches)

    def value(self, node):
        match node:
            case ast.Constant(str(label)):
                return number(next(labels.index(label) for labels in self.model.labels.values() if label in labels))
            case ast.Constant(value):
                return number(value)
            case ast.Subscript(whole, index) if not isinstance(whole, ast.Name):
                return pick(self.value(whole), self.position(index))
            case ast.Name() | ast.Subscript():
                return self.reference(node, as_position=False)
            case ast.List(items):
                return np.stack(np.broadcast_arrays(*map(self.value, items)))
            case ast.UnaryOp(op, operand):
                return 1.0 * OPERATORS[type(op)](self.value(operand))
            case ast.Compare(left, ops, others):
                sides = list(pairwise(map(self.value, [left, *others])))
                self.switches += [a - b for a, b in sides]
                return reduce(operator.mul, [OPERATORS[type(op)](*pair) for op, pair in zip(ops, sides)], 1.0)
            case ast.BinOp(left, op, right) | ast.BoolOp(op, [left, right]):
                return 1.0 * OPERATORS[type(op)](self.value(left), self.value(right))
            case ast.IfExp(test, body, otherwise):
                condition, first, second = self.value(test) != 0, self.value(body), self.value(otherwise)
                return (either if isinstance(first, Law) else np.where)(condition, first, second)
            case ast.Call(ast.Name("sum"), [ast.GeneratorExp(term, [loop])]):
                places = range(self.model.sizes[loop.iter.id])
                return sum(self.inside({loop.target.id: place}).value(term) for place in places)
            case ast.Call(ast.Name("Jump"), [rates, state, time, *dead]):
                first_label = (self.value(state) - self.position(state))[:1]
                dead = [self.value(label) - first_label for label in dead]
                return LAWS["Jump"](self.value(rates), self.position(state), self.value(time), *dead)
            case ast.Call(ast.Name(name), arguments):
                values = list(map(self.value, arguments))
                self.switches += SWITCHES[name](*values) if name in SWITCHES else []
                return FUNCTIONS[name](*values)
        raise NotImplementedError(ast.unparse(node))

    def position(self, node):
        match node:
            case ast.BinOp(ast.Name("t"), ast.Sub(), ast.Constant(lag)):
                return number(self.model.previous(self.loops["t"], lag))
            case ast.Name() | ast.Subscript():
                return self.reference(node, as_position=True)
        return self.value(node)

    def cells(self, name, place):
        shape = self.model.shape(name)
        if len(place) == len(shape):
            return self.read(name, place)
        return np.stack(np.broadcast_arrays(*(self.cells(name, (*place, k)) for k in range(shape[len(place)]))))

    def reference(self, node, as_position):
        model, indices = self.model, []
        if isinstance(node, ast.Subscript):
            parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            node, indices = node.value, [self.position(part) for part in parts]
        name = node.id
        if name in model.lets:
            loops, text = model.lets[name]
            whole = self.inside({loop: int(index.item()) for loop, index in zip(loops, indices)})(text)
            return reduce(pick, indices[len(loops) :], whole)
        if name in model.variables:
            depth = len(model.variables[name].loops)
            known = list(takewhile(lambda index: index.size == 1, indices[:depth]))
            whole, indices = self.cells(name, tuple(int(index.item()) for index in known)), indices[len(known) :]
        else:
            scopes = (self.loops, self.params, model.inputs, model.consts, model.sizes, {"inf": np.inf, "pi": np.pi})
            whole = np.asarray(next(scope[name] for scope in scopes if name in scope), float)[..., None]
            whole = model.for_copies(name, whole)
        found = reduce(pick, indices, whole)
        return found if as_position else found + model.first_number(name)
