"""Sums of products over named axes, and gathering and scattering by label. An axis of length 1 always broadcasts."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.base.threads import for_each_piece, shares
from emdsl.runtime.kernels.sparse_table import SparseTable

_PairProduct = Callable[[Array, Array], Array]
_AxisSizes = dict[str, int]
_PairOrder = tuple[tuple[int, int, str], ...]  # two operands' positions, and the axes of their product, which goes last

_TINY_CONTRACTION = 2500  # products; so few take less time than the calls that would save some
_SMALL_PRODUCT = 150_000  # multiplications
_SHORTEST_PIECE, _LONGEST_PIECE = 64, 2048
_MOST_DOTS = 1200
FREEING_RESULT = 512  # elements; matmul keeps the interpreter's lock for fewer
_MOST_PLANS = 8192
_SHAPE_OF = operator.attrgetter("shape")
_CACHE_LINE = 64  # bytes
_SMALLEST_SPARSE_TABLE = 20_000  # cells
_EXHAUSTIVE_OPERANDS = 4  # with more operands than this, the cheapest pair is taken without looking ahead


def aligned_empty(*shape: int) -> Array:
    """An array that begins at a cache line, which makes products within the cache a fifth quicker."""
    memory = np.empty(math.prod(shape) + _CACHE_LINE // 8)
    return np.ndarray(shape, float, memory, -memory.__array_interface__["data"][0] % _CACHE_LINE)


def padded_empty(*shape: int) -> Array:
    """`aligned_empty`, with rows an odd number of cache lines apart, so that they do not evict each other."""
    line = _CACHE_LINE // 8
    return aligned_empty(*shape[:-1], (-(-shape[-1] // line) | 1) * line)[..., : shape[-1]]


def in_pieces(matrix: Array, length: int) -> Array:
    """A view [piece, row, length] of the columns that make up whole pieces."""
    count = matrix.shape[1] // length
    return matrix[:, : count * length].reshape(len(matrix), count, length).swapaxes(0, 1)


def _piece_length(a: Array, b: Array) -> int:
    """BLAS is several times quicker on a thin product when it is small. 0 where it is not worth cutting."""
    if b.shape[1] < 2 * _SHORTEST_PIECE:
        return 0
    length = min(_SMALL_PRODUCT // (len(a) * len(b) or _SMALL_PRODUCT), _LONGEST_PIECE)
    return length if _SHORTEST_PIECE <= length <= b.shape[1] // 2 else 0


def _matmul_by_piece(left: Array, right: Array, out: Array) -> None:
    def multiply(run: slice) -> None:
        np.matmul(left[run] if left.ndim == 3 else left, right[run], out=out[run])

    for_each_piece(multiply, shares(len(out), right[0].size + max(out[0].size, left.shape[-2] * left.shape[-1])))


def times_long(a: Array, b: Array) -> Array:
    """`a @ b`, where `b` has very many columns."""
    if len(b) == 1:
        return a * b
    if not (length := _piece_length(a, b)) or b.strides[1] != b.itemsize:
        return a @ b
    result, whole = np.empty((len(a), b.shape[1])), b.shape[1] // length * length
    _matmul_by_piece(a, in_pieces(b, length), in_pieces(result, length))
    result[:, whole:] = a @ b[:, whole:]
    return result


def few_dots(left: int, right: int) -> list[slice]:
    """Ranges of the rows of `b` for `a @ b.T`, given the rows of each. BLAS is twice as quick on a small result."""
    groups = -(-right // (_MOST_DOTS // max(left, 1))) if 8 * left <= _MOST_DOTS else 1
    return [slice(right * group // groups, right * (group + 1) // groups) for group in range(groups)]


def over_long(a: Array, b: Array) -> Array:
    """`a @ b.T`, where both have very many columns."""
    if not (length := _piece_length(a, b)):
        return np.dot(a, b.T)
    # Unlike dot, matmul lets other threads run only if its result is large enough.
    length = min(length, max(b.shape[1] * len(a) * len(b) // FREEING_RESULT, _LONGEST_PIECE // 4))
    if len(a) * len(b) == 1:
        return np.dot(a, b.T)
    left, right, whole = in_pieces(a, length), in_pieces(b, length).swapaxes(1, 2), b.shape[1] // length * length
    pieces = np.empty((len(left), len(a), len(b)))
    for rows in few_dots(len(a), len(b)):
        _matmul_by_piece(left, right[..., rows], pieces[..., rows])
    return pieces.sum(0) + np.dot(a[:, whole:], b[:, whole:].T)


def _extent(axes: str, sizes: _AxisSizes) -> int:
    return math.prod(sizes[axis] for axis in axes)


def _axes_among(axes: str, wanted: str) -> str:
    return "".join(axis for axis in axes if axis in wanted)


def _axes_outside(axes: str, unwanted: str) -> str:
    return "".join(axis for axis in axes if axis not in unwanted)


def _regrouping(axes: str, groups: list[str], sizes: _AxisSizes) -> tuple[list[int], list[int]]:
    """The transposition and the shape that make one axis of each group. Axes that are absent count as length 1."""
    groups = [_axes_among(group, axes) for group in groups]
    return [axes.index(axis) for axis in "".join(groups)], [_extent(group, sizes) for group in groups]


def _plan_multiply(left: str, right: str, out: str, sizes: _AxisSizes) -> _PairProduct:
    left_order, left_shape = _regrouping(left, list(out), sizes)
    right_order, right_shape = _regrouping(right, list(out), sizes)
    return lambda a, b: np.multiply(
        a.transpose(left_order).reshape(left_shape), b.transpose(right_order).reshape(right_shape), order="C"
    )


def _matrix_axes(axes: str, other: str, out: str, sizes: _AxisSizes) -> str:
    """The free axes that form one side of a matrix. The others are looped over, where merging them would copy."""
    free = _axes_outside(axes, other)
    run = next(free[start:] for start in range(len(free) + 1) if free[start:] in axes and free[start:] in out)
    return run if _extent(run, sizes) ** 2 >= _extent(free, sizes) else free


def _plan_matmul(left: str, right: str, out: str, sizes: _AxisSizes) -> _PairProduct:
    if out and out[-1] not in right:
        swapped = _plan_matmul(right, left, out, sizes)
        return lambda a, b: swapped(b, a)
    summed = _axes_outside(max(left, right, key=lambda axes: _extent(axes, sizes)), out)
    rows, columns = _matrix_axes(left, right, out, sizes), _matrix_axes(right, left, out, sizes)
    looped = _axes_outside(out, rows + columns)
    left_order, left_shape = _regrouping(left, [*looped, rows, summed], sizes)
    right_order, right_shape = _regrouping(right, [*looped, summed, columns], sizes)
    made = looped + rows + columns
    shape, order = [sizes[axis] for axis in made], [made.index(axis) for axis in out]
    product: Any = np.matmul if looped else times_long if _extent(out, sizes) > 512 else lambda a, b: over_long(a, b.T)
    return lambda a, b: (
        product(a.transpose(left_order).reshape(left_shape), b.transpose(right_order).reshape(right_shape))
        .reshape(shape)
        .transpose(order)
    )


def _pair_method(left: str, right: str, out: str, sizes: _AxisSizes) -> str:
    shared = _axes_among(left, right)
    if not _axes_outside(shared, out):
        return "multiply"
    batch = _axes_among(shared, out)
    strided = left[-1] in batch or right[-1] in batch
    sides = [_extent(axes, sizes) // _extent(shared, sizes) for axes in (left, right)]
    work = math.prod(sides) * _extent(_axes_outside(shared, out), sizes)
    # BLAS pays only for matrices that lie whole in memory, or are large enough to be worth gathering.
    return "einsum" if (strided and min(sides) < 12) or (batch and work < 32) else "matmul"


def _plan_pair(left: str, right: str, out: str, sizes: _AxisSizes) -> _PairProduct:
    method = _pair_method(left, right, out, sizes)
    if method == "einsum":
        return functools.partial(np.einsum, f"{left},{right}->{out}")
    larger = max(left, right, key=lambda axes: _extent(axes, sizes))
    summed = _axes_outside(larger, out)
    if summed not in larger and 64 * _extent(summed[0] + out, sizes) < _extent(larger, sizes):
        inner = _plan_pair(left, right, summed[0] + out, sizes)  # merging axes that lie apart would copy the operand
        return lambda a, b: inner(a, b).sum(0)
    return (_plan_multiply if method == "multiply" else _plan_matmul)(left, right, out, sizes)


def _pair_cost(left: str, right: str, out: str, sizes: _AxisSizes) -> float:
    """Roughly, in elements moved."""
    per_product = 0.1 if _pair_method(left, right, out, sizes) == "matmul" else 1.0
    moved = _extent(left, sizes) + _extent(right, sizes) + 2 * _extent(out, sizes)
    return moved + per_product * _extent(left + _axes_outside(right, left), sizes)


def _product_axes(left: str, right: str, wanted: str, sizes: _AxisSizes) -> str:
    """The axes of an intermediate product: shared ones first, and the longer of the operands' last axes last."""
    axes = _axes_among(left, right) + _axes_outside(left, right) + _axes_outside(right, left)
    last = max(left[-1:], right[-1:], key=lambda axis: _extent(axis, sizes))
    return _axes_among(_axes_outside(axes, last) + last, wanted)


def _cheapest_order(terms: list[str], out: str, sizes: _AxisSizes) -> tuple[float, _PairOrder]:
    if len(terms) == 1:
        return 0.0, ()
    choices = []
    for i, j in itertools.combinations(range(len(terms)), 2):
        others = [term for k, term in enumerate(terms) if k not in (i, j)]
        made = _product_axes(terms[i], terms[j], out + "".join(others), sizes) if others else out
        choices.append((_pair_cost(terms[i], terms[j], made, sizes), (i, j, made), [*others, made]))
    if len(terms) > _EXHAUSTIVE_OPERANDS:
        choices = [min(choices)]
    orders = []
    for cost, pair, remaining in choices:
        later_cost, later_pairs = _cheapest_order(remaining, out, sizes)
        orders.append((cost + later_cost, (pair, *later_pairs)))
    return min(orders)


@functools.lru_cache(maxsize=4096)
def _remembered_order(terms: tuple[str, ...], out: str, sizes: tuple[tuple[str, int], ...]) -> _PairOrder:
    return _cheapest_order(list(terms), out, dict(sizes))[1]


class _ContractionPlan:
    """All that follows from the subscripts and shapes. Axes of length 1 are dropped, and put back at the end."""

    def __init__(self, subscripts: str, shapes: tuple[tuple[int, ...], ...]) -> None:
        inputs, out = subscripts.split("->")
        sizes = dict.fromkeys(inputs, 1)
        terms = []
        for axes, shape in zip(inputs.split(","), shapes, strict=True):
            long = {axis: size for axis, size in zip(axes, shape, strict=True) if size != 1}
            if any(sizes[axis] not in (1, size) for axis, size in long.items()):
                raise ValueError(f"shapes {shapes} do not fit {subscripts}")
            sizes |= long
            terms.append("".join(long))
        self.shape = [sizes[axis] for axis in out]
        self.subscripts = subscripts
        self.direct = math.prod(sizes.values()) <= (_TINY_CONTRACTION if len(terms) > 1 else 0)
        if self.direct:
            return
        out = _axes_among(out, "".join(terms))
        self.operands: list[tuple[list[int], str]] = []  # a shape, and a sum over the axes that nothing else has
        for k, axes in enumerate(terms):
            terms[k] = _axes_among(axes, out + "".join(terms[:k] + terms[k + 1 :])) if len(terms) > 1 else out
            self.operands.append(([sizes[axis] for axis in axes], f"{axes}->{terms[k]}" if axes != terms[k] else ""))
        self.pairs: list[tuple[int, int, _PairProduct]] = []
        # Blocks differ a little in length, and need not each search for an order.
        rough = tuple((axis, size if size < 64 else 1 << size.bit_length()) for axis, size in sizes.items())
        for i, j, made in _remembered_order(tuple(terms), out, rough):
            right, left = terms.pop(j), terms.pop(i)
            self.pairs.append((i, j, _plan_pair(left, right, made, sizes)))
            terms.append(made)

    def run(self, operands: list[Array]) -> Array:
        if self.direct:
            return np.einsum(self.subscripts, *operands, order="C")
        arrays = [
            np.einsum(own_sum, operand.reshape(shape)) if own_sum else operand.reshape(shape)
            for operand, (shape, own_sum) in zip(operands, self.operands)
        ]
        for i, j, product in self.pairs:
            right = arrays.pop(j)
            arrays.append(product(arrays.pop(i), right))
        return np.array(arrays[0], order="C", copy=None if self.pairs else True).reshape(self.shape)


_contraction_plan = functools.lru_cache(_MOST_PLANS)(_ContractionPlan)
_known_tiny: set[tuple[Any, ...]] = set()  # subscripts and shapes; for these, any further call would double the time


def _with_squares(subscripts: str, arrays: list[Array]) -> tuple[str, list[Array]]:
    """A strided operand that comes twice is squared as it lies. A plan's product would transpose it."""
    inputs, out = subscripts.split("->")
    kept: dict[object, tuple[str, Array]] = {}
    for place, (axes, array) in enumerate(zip(inputs.split(","), arrays)):
        key = place if array.flags.c_contiguous else (axes, id(array))
        kept[key] = axes, array * kept[key][1] if key in kept else array
    return ",".join(axes for axes, _ in kept.values()) + "->" + out, [array for _, array in kept.values()]


def contract(subscripts: str, *operands: Any) -> Array:
    """`np.einsum` with an explicit output, as a fresh C-contiguous array of floats."""
    try:
        key: Any = (subscripts, *map(_SHAPE_OF, operands))
    except AttributeError:
        key = None
    if key in _known_tiny:
        return np.einsum(subscripts, *operands, dtype=float, order="C")
    if SparseTable in map(type, operands):
        inputs, out = subscripts.split("->")
        (axes, table), *others = sorted(zip(inputs.split(","), operands), key=lambda o: type(o[1]) is not SparseTable)
        if (sums := table.contracted(axes, others, out)) is not None:
            return sums
    arrays = [np.asarray(operand, dtype=float) for operand in operands]
    if len(set(map(id, arrays))) < len(arrays):
        subscripts, arrays = _with_squares(subscripts, arrays)
    plan = _contraction_plan(subscripts, tuple(map(_SHAPE_OF, arrays)))
    if plan.direct and key and len(_known_tiny) < _MOST_PLANS:
        _known_tiny.add(key)
    return plan.run(arrays)


def take(a: Array, labels: Any, axis: int) -> Array:
    """`np.take`, where an axis of length 1 stands for every label."""
    if a.shape[axis] == 1:
        labels = np.zeros((1,) * np.ndim(labels), np.intp)
    elif np.ndim(labels) == 1 and len(labels) > 1000 and a.size >= 4 * a.shape[axis]:
        return take_runs(a, labels, axis, run_starts(labels))
    return a.take(labels, axis)


def take_runs(a: Array, labels: Array, axis: int, starts: Array | None) -> Array:
    """`np.take`, with one look-up for each run of a label, given `run_starts`."""
    if starts is None:
        return a.take(labels, axis)
    return a.take(labels[starts], axis).repeat(np.diff(starts, append=len(labels)), axis)


def run_starts(labels: Array) -> Array | None:
    """Where each run of one label begins, if the runs are long enough to be worth treating whole."""
    changes = labels[1:] != labels[:-1]
    if len(labels) < 8 * (np.count_nonzero(changes) + 1):
        return None
    return np.concatenate(([0], np.flatnonzero(changes) + 1))


def scatter(values: Any, labels: Array, size: int) -> Array:
    """Sum values[..., *labels.shape] by label, into [..., size]."""
    values, labels = np.asarray(values, dtype=float), np.asarray(labels)
    lead = values.shape[: max(values.ndim - labels.ndim, 0)]
    if values.shape[len(lead) :] != labels.shape:
        shape = np.broadcast_shapes(values.shape[len(lead) :], labels.shape)
        values, labels = np.broadcast_to(values, lead + shape), np.broadcast_to(labels, shape)
    labels = labels.ravel()
    rows = values.reshape(math.prod(lead), len(labels))
    return _sum_rows_by_label(rows, labels, size).reshape(*lead, size)


def _sum_rows_by_label(rows: Array, labels: Array, size: int) -> Array:
    count = len(labels)
    if len(rows) > 1 and count * size <= 4096 or len(rows) >= 4 and size <= min(max(len(rows), 8), 64):
        result = np.dot(rows, (labels == np.arange(size)[:, None]).astype(float).T)
        if np.isfinite(result).all():  # or 0 times one label's infinity has spoilt the other labels' sums
            return result
    result = np.zeros((len(rows), size))
    if (count >= 8 * size or len(rows) > 4) and (starts := run_starts(labels)) is not None:
        rows, labels = np.add.reduceat(rows, starts, axis=1), labels[starts]
        if (labels[1:] > labels[:-1]).all():
            result[:, labels] = rows
            return result
    if len(rows) > 4 and len(labels) < 1000:  # a call for each row would cost more than its sums
        places = np.add.outer(size * np.arange(len(rows)), labels)
        np.add.at(result.reshape(-1), places.ravel(), rows.ravel())
        return result
    for total, row in zip(result, rows):
        np.add.at(total, labels, row)
    return result


def flat_labels(labels: tuple[Array, ...], sizes: tuple[int, ...]) -> Array:
    """The position of each combination of labels in a flattened array of shape `sizes`."""
    position = np.asarray(labels[0])
    for label, size in zip(labels[1:], sizes[1:]):
        position = position * size + label
    return position


def scatter_at(values: Any, labels: tuple[Array, ...], sizes: tuple[int, ...]) -> Array:
    """Sum values by several labels at once, into [..., *sizes]."""
    sums = scatter(values, flat_labels(labels, sizes), math.prod(sizes))
    return sums.reshape(*sums.shape[:-1], *sizes)


def cross_table(values: Any, labels: tuple[Array, ...], sizes: tuple[int, ...]) -> Any:
    """`scatter_at` for one line of values. It is sparse where most cells would be empty."""
    if math.prod(sizes) <= max(_SMALLEST_SPARSE_TABLE, 2 * len(labels[0])):
        return scatter_at(values, labels, sizes)
    values, *places = np.broadcast_arrays(np.asarray(values, dtype=float), *labels)
    return SparseTable(values, tuple(places), sizes)
