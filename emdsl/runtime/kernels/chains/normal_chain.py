"""The posterior of a chain of normal latents, whose precision is block-tridiagonal.

Cyclic reduction integrates out every other step at once, which leaves a chain half as long; the moments of those steps
then follow from their neighbours'. This is a Cholesky factorisation in another order, and is as stable.

Below `normal_chain`, matrices are [D, D, batch, rows] and vectors [D, 1, batch, rows]. `coupling[t]` is the precision's
block between steps t - 1 and t, and is 0 at the first step of a sequence.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.kernels.chains.filtering import filtered_moments
from emdsl.runtime.kernels.chains.sequences import ChainAxes, Sequences
from emdsl.runtime.kernels.chains.steady_chain import steady_chain
from emdsl.runtime.kernels.chains.stiff_chain import block_product, stiff_chain
from emdsl.runtime.kernels.functions import whitening

_DENSE_CHAIN = 32  # a chain with no more unknowns than this is solved as one matrix
_SHORTEST_STEADY_CHAIN = 16384  # unknowns
_SETTLED = 1e-10
_VECTOR_TERMS = (3, 4, 6)
_STIFFNESS_PROBES = 256
_NEVER_STIFF, _STIFFEST, _STIFFEST_FAR = 10.0, 2e3, 1e19
_CHAIN_PIECE = 49152  # elements of one matrix-valued array that are worked on at a time, to stay in the cache


class ChainMoments(NamedTuple):
    mean: Array
    covariance: Array
    lag_covariance: Array  # of the previous step (first axis) with this one
    log_volume: Array  # its sum over a sequence is log det(2 pi C) / 2, where C is the joint covariance


def normal_chain(infer: Any, sequences: Sequences | None, *terms: Array) -> ChainMoments:
    """The moments of the density whose log is the sum over steps, with x this step's value and w the previous, of

        - x' own x / 2 - w' back w / 2 - w' cross x + linear' x + linear_back' w - x' seen x / 2 + linear_seen' x.

    The `terms` come in that order. The last two may be left out; with them, the others must be a law of x given w.
    Matrices are [D, D, *batch, T] and vectors [D, *batch, T]; without `sequences`, time comes before the batch axes.
    Terms in w are ignored at first steps. A precision that is not positive definite gives NaN.
    """
    operands = [term[:, None] if place in _VECTOR_TERMS else term for place, term in enumerate(terms)]
    axes = ChainAxes(sequences, np.broadcast_shapes(*(operand.shape[2:] for operand in operands)))
    own, back, cross, linear, linear_back, *seen = flat = [axes.flatten(operand, 2) for operand in operands]
    size, starts = max(len(operand) for operand in flat), axes.sequences.starts
    tail = max(operand.shape[2] for operand in flat), axes.sequences.rows

    shift = _with_next_step(linear, linear_back, starts, (size, 1, *tail))
    if seen:
        shift += seen[1]
    joined = own + seen[0] if seen else own, back, cross
    found = _mostly_steady_moments(*joined, shift, starts) or _moments(*joined, shift, starts)
    if seen and _is_stiff(own, found):
        found = ChainMoments(*stiff_chain(own, cross, linear, seen[0], seen[1], starts, shift.shape))
    if infer.filtered:
        mean, covariance = filtered_moments(flat, starts, shift.shape)
        found = found._replace(mean=mean, covariance=covariance)
    log_volume = found.log_volume
    log_volume += size * math.log(2 * math.pi) / 2
    if infer.hard:
        for spread in found[1:]:
            spread *= 0.0  # keeps a NaN
    return ChainMoments(*map(axes.restore, found, ((size,), (size, size), (size, size), ())))


def scalar_normal_chain(infer: Any, sequences: Sequences | None, *terms: Array) -> ChainMoments:
    """`normal_chain` without the D axes."""
    with_axes = [term[None] if place in _VECTOR_TERMS else term[None, None] for place, term in enumerate(terms)]
    mean, variance, lag_covariance, log_volume = normal_chain(infer, sequences, *with_axes)
    return ChainMoments(mean[0], variance[0, 0], lag_covariance[0, 0], log_volume)


def _is_stiff(own: Array, found: ChainMoments) -> bool:
    """Whether a step varies so much more than its move does that adding precisions has lost what was seen."""
    size, steps = len(found.mean), slice(None, None, found.mean.shape[-1] // _STIFFNESS_PROBES + 1)
    variance = found.covariance[range(size), range(size), :, steps]
    ratio = variance * np.broadcast_to(own, (size, size, *own.shape[2:]))[range(size), range(size), :, steps]
    # The mean's relative error grows as the square of this ratio, which counts for more where the mean is far from 0.
    accurate = (ratio < _STIFFEST) & (ratio**3 * found.mean[:, 0, :, steps] ** 2 < _STIFFEST_FAR * variance)
    return not (accurate | (ratio < _NEVER_STIFF) & (ratio >= 0)).all()


def _with_next_step(own: Array, back: Array, starts: Array, shape: tuple[int, ...]) -> Array:
    total = np.empty(shape)
    total[..., :-1] = back[..., 1:] if back.shape[-1] > 1 else back
    total[..., starts - 1] = 0.0
    total += own
    return total


def _moments(own: Array, back: Array, cross: Array, shift: Array, starts: Array) -> ChainMoments:
    """Overwrites `shift`. The log volume lacks its constant."""
    precision = _with_next_step(own, back, starts, (len(shift), len(shift), *shift.shape[2:]))
    coupling = np.empty(precision.shape)
    coupling[...] = cross
    coupling[..., starts] = 0.0
    log_volume = np.empty(shift.shape[2:])
    _reduce_chain(precision, coupling, shift, log_volume)
    return ChainMoments(shift, precision, coupling, log_volume)


def _at_steps(matrices: Array, steps: Array) -> Array:
    return matrices.take(steps, -1) if matrices.shape[-1] > 1 else matrices


def _unusual_steps(terms: tuple[Array, ...], usual: list[Array], starts: Array, rows: int) -> Array:
    """The ends of sequences, and the steps whose terms are not the usual ones."""
    unusual = np.zeros(rows, bool)
    for term, value in zip(terms, usual):
        if term.shape[-1] > 1:
            unusual |= (term != value).any((0, 1, 2))
    unusual[starts] = unusual[starts - 1] = True
    return np.flatnonzero(unusual)


def _mostly_steady_moments(own: Array, back: Array, cross: Array, shift: Array, starts: Array) -> ChainMoments | None:
    """`_moments`, if nearly all steps have the same matrices.

    Far from the other steps the chain is in its steady state. Cutting those stretches out leaves a short chain that is
    right near the unusual steps, and that shows the steady covariance where it was cut.
    """
    size, _, batch, rows = shift.shape
    if rows * size < _SHORTEST_STEADY_CHAIN:
        return None
    usual = [_at_steps(term, np.array([rows * 3 // 7])) for term in (own, back, cross)]
    unusual = _unusual_steps((own, back, cross), usual, starts, rows)
    stretches = 1 + np.count_nonzero(np.diff(unusual) > 1)
    matrices = [np.broadcast_to(m[..., 0], (size, size, batch)).transpose(2, 0, 1) for m in usual]
    if not (
        steady := steady_chain(matrices[0] + matrices[1], matrices[2], (rows - 2 * len(unusual)) // (8 * stretches))
    ):
        return None
    reach = steady.reach + 1  # a step's terms reach the step before
    edges = unusual[np.diff(unusual, prepend=-2) > 1], unusual[np.diff(unusual, append=rows + 1) > 1]
    inner, kept = (
        np.union1d(unusual, np.clip(np.concatenate(edges)[:, None] + np.arange(-far, far + 1), 0, rows - 1))
        for far in (reach, 2 * reach)
    )
    own, back, cross = (_at_steps(term, kept) for term in (own, back, cross))
    short = _moments(own, back, cross, shift.take(kept, -1), np.searchsorted(kept, starts))
    is_inner = np.isin(kept, inner)
    outer = short.covariance[..., ~is_inner]
    if not outer.size:
        return None
    # An unstable state that nothing observes never settles, though the steady chain says that it does.
    spread = np.sqrt(outer[range(size), range(size), :, :1])
    if not (abs(outer - outer[..., :1]) <= _SETTLED * spread * spread[:, None]).all():
        return None

    shift[..., unusual] = 0.0
    mean = steady.means(shift[:, 0].swapaxes(0, 1)).swapaxes(0, 1)[:, None]
    settled = [np.repeat(part[..., [is_inner.argmin()]], rows, -1) for part in short[1:3]]
    found = ChainMoments(mean, settled[0], settled[1], np.repeat(steady.log_volume, rows, -1))
    for whole, part in zip(found[:3], short):
        whole[..., inner] = part[..., is_inner]
    found.log_volume[:, kept] = short.log_volume
    return found


def _reduce_chain(precision: Array, coupling: Array, shift: Array, log_volume: Array) -> None:
    """Overwrites the first three with the covariance, the lag covariance and the mean, and fills in `log_volume`."""
    size, _, batch, rows = precision.shape
    if rows == 1 or (rows * size <= _DENSE_CHAIN and batch <= 4):
        _solve_dense_chain(precision, coupling, shift, log_volume)
        return
    # The even steps are kept. One more, which nothing touches, is the right neighbour of a last step that is odd.
    odd_count, even_count = rows // 2, (rows + 1) // 2
    kept = [np.zeros((*values.shape[:-1], odd_count + 1)) for values in (precision, coupling, shift)]
    kept_precision, kept_coupling, kept_shift = kept
    for target, values in zip(kept, (precision, coupling, shift), strict=True):
        target[..., :even_count] = values[..., ::2]
    left, right, both = slice(0, size), slice(size, 2 * size), slice(0, 2 * size)
    stride = max(_CHAIN_PIECE // (size * (size + 1) * batch), 256)

    eliminated = []
    for low in range(0, odd_count, stride):
        high = min(low + stride, odd_count)
        odd, earlier, later = slice(2 * low + 1, 2 * high, 2), slice(low, high), slice(low + 1, high + 1)
        whiten, log_volume[:, odd] = whitening(precision[..., odd])
        ties = np.concatenate([coupling[..., odd].swapaxes(0, 1), kept_coupling[..., later], shift[..., odd]], axis=1)
        ties = block_product(whiten, ties)
        from_left = block_product(ties[:, left].swapaxes(0, 1), ties)
        from_right = block_product(ties[:, right].swapaxes(0, 1), ties[:, size:])
        kept_precision[..., earlier] -= from_left[:, left]
        kept_precision[..., later] -= from_right[:, left]
        kept_shift[..., earlier] -= from_left[:, -1:]
        kept_shift[..., later] -= from_right[:, -1:]
        np.negative(from_left[:, right], out=kept_coupling[..., later])
        eliminated.append((odd, earlier, later, whiten.swapaxes(0, 1), ties))

    kept_precision, kept_coupling, kept_shift = (values[..., :even_count] for values in kept)
    _reduce_chain(kept_precision, kept_coupling, kept_shift, log_volume[:, ::2])
    precision[..., ::2], shift[..., ::2] = kept_precision, kept_shift
    covariance, lag, mean = kept

    for odd, earlier, later, root, ties in eliminated:
        # Given its neighbours n, an odd step has mean `gain[:, -1] - gain[:, both] @ n` and covariance `root @ root'`.
        gain = block_product(root, ties)
        joint = np.empty((2 * size, 2 * size + 1, *root.shape[2:]))
        joint[left, left], joint[left, right] = covariance[..., earlier], lag[..., later]
        joint[right, left], joint[right, right] = lag[..., later].swapaxes(0, 1), covariance[..., later]
        joint[left, -1:], joint[right, -1:] = mean[..., earlier], mean[..., later]
        pulled = block_product(gain[:, both], joint)
        spread = block_product(pulled[:, both], gain[:, both].swapaxes(0, 1))
        spread += block_product(root, root.swapaxes(0, 1))
        precision[..., odd] = spread if size == 1 else 0.5 * (spread + spread.swapaxes(0, 1))
        np.subtract(gain[:, -1:], pulled[:, -1:], out=shift[..., odd])
        coupling[..., odd] = -pulled[:, left].swapaxes(0, 1)
        following = coupling[..., odd.start + 1 : odd.stop + 1 : 2]
        following[...] = -pulled[:, right, :, : following.shape[-1]]


def _solve_dense_chain(precision: Array, coupling: Array, shift: Array, log_volume: Array) -> None:
    """`_reduce_chain` for a short chain, in few calls."""
    size, _, batch, rows = precision.shape
    step = np.arange(rows)
    dense = np.zeros((batch, rows, size, rows, size))  # only the lower triangle is read
    dense[:, step, :, step] = precision.transpose(3, 2, 0, 1)
    dense[:, step[1:], :, step[:-1]] = coupling[..., 1:].transpose(3, 2, 1, 0)
    try:
        factor = np.linalg.cholesky(dense.reshape(batch, rows * size, -1))
        root = np.linalg.inv(factor.swapaxes(1, 2))  # upper triangular, so that no rows are exchanged
    except np.linalg.LinAlgError:
        root = np.full((batch, rows * size, rows * size), np.nan)
    whiten = root.swapaxes(1, 2)
    log_volume[...] = np.log(root.diagonal(0, 1, 2)).reshape(batch, rows, size).sum(axis=-1)
    mean = root @ (whiten @ shift.transpose(2, 3, 0, 1).reshape(batch, -1, 1))
    shift[...] = mean.reshape(batch, rows, size, 1).transpose(2, 3, 0, 1)
    dense = (root @ whiten).reshape(dense.shape)
    blocks = dense[:, step, :, step].transpose(2, 3, 1, 0)
    precision[...] = 0.5 * (blocks + blocks.swapaxes(0, 1))
    coupling[..., 1:] = dense[:, step[:-1], :, step[1:]].transpose(2, 3, 1, 0)
