"""Rows, cells, groups and steps."""

from dataclasses import replace

from ..parts import Choice, Scope, finite
from ..sketch import indexed


def rows(model, count=12):
    model.dim("N", count, "data")
    return Scope(model, "i")


def cells(scope):
    scope.model.dim("J", scope.model.choose(2, 3))
    return replace(scope, loops=scope.loops + "j", optional=(*scope.optional, Choice("j", "J", "J")))


def groups(model, count=4):
    """The scope of a group, and the index of a row's group."""
    model.dim("G", count, "data")
    return Scope(model, "g"), f"[{model.input('group', ['N'], 'G')}[i]]"


def under(choice, index):
    return replace(choice, text=choice.text.split("[")[0] + index)


def perhaps_mixed(scope, probability=0.4):
    return scope.given(finite(scope)) if scope.model.chance(probability) else scope


def latent(scope, law, **details):
    return indexed(scope.model.add("latent", "u", scope.loops, law, **details), scope.loops)


def row_or_group(model, count=9):
    """The scope of a latent, that of its children, and how they refer to it."""
    scope = rows(model, count)
    if model.chance(0.6):
        scope = perhaps_mixed(scope)
        return scope, cells(scope.lesser()) if model.chance(0.3) else scope.lesser(), "[i]"
    group, index = groups(model)
    return perhaps_mixed(group, 0.3), scope, index


def steps(model, count, above=0.0):
    """The scope of a step, in one of the three layouts. With probability `above`, a sequence has a finite latent."""
    layout = model.choose("long", "by", "by", "wide")
    if layout == "wide":
        outer = rows(model, 3)
        model.dim("T", count // 3)
        return replace(perhaps_mixed(outer, above), loops="it")
    model.rows = model.dim("T", count, "data")
    scope = Scope(model, "t")
    if layout == "by":
        model.by = model.input("subject", ["T"], model.dim("G", 3, "data"))
        if model.chance(above):
            scope = scope.given(under(finite(Scope(model, "g")), f"[{model.by}[t]]"))
    return scope


def lagged(text, lag=1):
    return text.replace("t]", f"t-{lag}]")
