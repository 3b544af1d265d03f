"""An array of generated code, with the index that each of its axes stands for."""

from __future__ import annotations

from collections.abc import Sequence, Sized
from dataclasses import dataclass

from emdsl.algebra.expr import Index
from emdsl.codegen.text.program import ATOM, Op, Scope

FORMED = "np.asarray({0})"  # of a posterior that may be held as its factors or its sums, which only kernels can use


@dataclass(frozen=True)
class Tensor:
    op: Op
    axes: tuple[Index, ...]


def view(op: Op, suffix: str, scope: Scope) -> Op:
    return scope.add("{0}" + suffix, op, cheap=True, fresh=False, needs=ATOM)


def aligned(value: Tensor, axes: Sequence[Index], full_rank: bool, scope: Scope) -> Op:
    """A view over `axes`. Without `full_rank`, leading axes that the value lacks are left to broadcasting."""
    op, own = value.op, [index for index in axes if index in value.axes]
    if tuple(own) != value.axes:
        order = [value.axes.index(index) for index in own]
        op = view(
            op, ".T" if order == sorted(order, reverse=True) else f".transpose({', '.join(map(str, order))})", scope
        )
    if not own:
        return (
            scope.add(f"np.reshape({{0}}, {(1,) * len(axes)})", op, cheap=True, fresh=False)
            if full_rank and axes
            else op
        )
    spelled = [":" if index in own else "None" for index in axes]
    spelled = spelled if full_rank else spelled[spelled.index(":") :]
    while spelled and spelled[-1] == ":":
        spelled.pop()
    return view(op, f"[{', '.join(spelled)}]", scope) if spelled else op


def slots(operands: Sized, start: int = 0) -> str:
    """The placeholders of a template, for these operands."""
    return ", ".join(f"{{{start + n}}}" for n in range(len(operands)))


def tuple_slots(operands: Sized, start: int = 0) -> str:
    return f"({slots(operands, start)}{',' * (len(operands) == 1)})"


def letters_for(indices: Sequence[Index]) -> dict[Index, str]:
    """A distinct letter for each index: its dimension's initial where that is free."""
    letters: dict[Index, str] = {}
    alphabet = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
    for index in dict.fromkeys(indices):
        initial = "q" if index.dim == "#nodes" else index.dim[0].lower()
        start = alphabet.find(initial) if initial in alphabet else 0
        letters[index] = next(c for c in alphabet[start:26] + alphabet if c not in letters.values())
    return letters
