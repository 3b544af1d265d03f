"""How many rows a block of a pass has: few enough for the cache, and enough to repay what each block costs."""

from __future__ import annotations

import math
from collections.abc import Mapping

from emdsl.runtime.base.spec import GAPS, MAX_CONFIGURATIONS, Form, Spec, joint_parts
from emdsl.runtime.dataset.dataset import Dataset
from emdsl.runtime.kernels.limits import states_along
from emdsl.runtime.kernels.quadrature.scalar import most_nodes

_BLOCK_CELLS = 1 << 21  # numbers that a pass makes for one block
_BLOCK_ROWS = (512, 131_072)
_SHORT_BLOCK_ROWS = 4096
_DESIGN_BLOCK_CELLS, _FEWEST_DESIGN_ROWS = 1 << 19, 256
_FEATURES_PER_CELL = 3
_ELEMENTS_PER_CALL = 4096
_CELLS_PER_ELEMENT = 12
# Sequences advance together, so a step works on a small part of its block, and small steps gain nothing from threads.
_SEQUENCE_BLOCK_CELLS = (1_600_000, 3_000_000)
_CELLS_PER_GAP = 4  # of a vector, as a guess
_USUAL_QUADRATURE_NODES = 32
_QUADRATURE_BLOCK_ROWS = 16_384
_LARGEST_NODE_ARRAY = 1 << 25


def _axis_length(dim: str, size: Mapping[str, int]) -> int:
    """Besides dimensions, the axes of a pass are gaps, quadrature nodes and joint states."""
    if dim.startswith(GAPS):
        return math.ceil(_axis_length(dim.removeprefix(GAPS), size) / _CELLS_PER_GAP)
    if parts := joint_parts(dim):
        joint, factorised = states_along(dim, size), math.prod(states_along(part, size) for part in parts)
        return joint if joint <= MAX_CONFIGURATIONS else factorised
    return size.get(dim, _USUAL_QUADRATURE_NODES)


def pass_width(form: Form, size: Mapping[str, int]) -> int:
    """The numbers that a pass makes for each row."""
    return 1 + sum(math.prod(_axis_length(dim, size) for dim in dims) for dims in form.widths)


def _quadrature_rows(form: Form, size: Mapping[str, int]) -> int:
    """Placing nodes takes hundreds of calls a block, so blocks are as long as memory allows at the most nodes."""
    size = {**size, "#nodes": max(most_nodes(integral, size) for integral in form.integrals)}
    widest = max((math.prod(_axis_length(dim, size) for dim in dims) for dims in form.widths), default=1)
    return min(_LARGEST_NODE_ARRAY // max(widest, 1), _QUADRATURE_BLOCK_ROWS)


def _rows_in_cache(spec: Spec, dataset: Dataset, form: Form, width: int) -> int:
    # The data's features should stay in the cache too, but are not worth very short blocks.
    short = min(_SHORT_BLOCK_ROWS, _BLOCK_CELLS // (2 * dataset.width + 1))
    rows = max(_BLOCK_CELLS // (width + _FEATURES_PER_CELL * dataset.width), short)
    rows = min(max(min(rows, _BLOCK_CELLS // width), _BLOCK_ROWS[0]), _BLOCK_ROWS[1])
    if form.in_pieces:  # which leaves fewer blocks to set up, under the interpreter's lock
        rows *= 2
    if spec.unimodal and spec.designs:  # a regression reads its design twice in a pass, and does little else
        rows = min(rows, max(_DESIGN_BLOCK_CELLS // (width + dataset.width), _FEWEST_DESIGN_ROWS))
    return rows


def _overhead_cells(spec: Spec, dataset: Dataset, form: Form) -> int:
    """What a block costs whatever its rows: a call for each array, or statistics as large as the parameters."""
    elements = sum(math.prod(dataset.givens.size[dim] for dim in parameter.dims) for parameter in spec.parameters)
    return max(min(_ELEMENTS_PER_CALL * len(form.widths), _LARGEST_NODE_ARRAY // 2), _CELLS_PER_ELEMENT * elements)


def block_rows(spec: Spec, dataset: Dataset, form: Form, width: int) -> int:
    rows = max(
        _rows_in_cache(spec, dataset, form, width),
        _overhead_cells(spec, dataset, form) // (width + dataset.width),
        _quadrature_rows(form, dataset.givens.size) if form.integrals else 0,
    )
    if spec.factorised:  # a sweep makes few of a pass's arrays, and is many small calls
        rows = max(rows, min(4 * rows, -(-dataset.rows // 2)))
    if spec.sequence:
        least, most = (cells // width for cells in _SEQUENCE_BLOCK_CELLS)
        rows = max(rows, least, min(-(-dataset.rows // 2), most))
    count = max(-(-dataset.rows // rows), 1)
    count += count % 2 if count > 1 else 0  # an even number of blocks leaves no thread idle
    return -(-max(dataset.rows, 1) // count)
