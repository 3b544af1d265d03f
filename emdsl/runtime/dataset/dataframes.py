"""The columns of pandas, Polars and Arrow, and any other array-like, as cells. None of those libraries is imported."""

from __future__ import annotations

from typing import Any

import numpy as np

from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import Array
from emdsl.runtime.dataset.cells import CodedCells, Levels, drop_unused_values, masked_cells


def offers(data: Any, *names: str) -> bool:
    """Whether its class has one of these attributes. A pandas frame also answers to the names of its columns."""
    return any(hasattr(type(data), name) for name in names)


def is_dask_frame(data: Any) -> bool:
    return offers(data, "npartitions") and offers(data, "columns")


def _pandas_cells(series: Any) -> Array | CodedCells:
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "biufM":
        return series.to_numpy()
    if series.dtype.kind == "f":
        return series.to_numpy(float, na_value=np.nan)
    codes, values = series.factorize()
    return drop_unused_values(codes + 1, [None, *values.tolist()])


def _arrow_cells(series: Any) -> Array | CodedCells:
    series = series.combine_chunks() if hasattr(series, "combine_chunks") else series
    kind = str(series.type)
    if kind.startswith(("string", "large_string", "dictionary")):
        coded = series.dictionary_encode()
        values = [*coded.dictionary.to_pylist(), None]
        return drop_unused_values(coded.indices.cast("int64").fill_null(len(values) - 1).to_numpy(), values)
    if kind.startswith(("int", "uint")) and series.null_count:
        return masked_cells(series.fill_null(0).to_numpy(), series.is_null().to_numpy(zero_copy_only=False))
    return series.to_numpy(zero_copy_only=False)


def _polars_cells(series: Any) -> Array | CodedCells:
    kind = str(series.dtype)
    if kind.startswith(("String", "Categorical", "Enum", "Int128", "UInt128")):
        text = series.cast(str).fill_null("")
        values = text.unique().to_list()
        return CodedCells(text.replace_strict(values, range(len(values))).to_numpy().astype(np.intp), values)
    if kind.startswith(("Int", "UInt")) and series.null_count():
        return masked_cells(series.fill_null(0).to_numpy(), series.is_null().to_numpy())
    return series.to_numpy()


def declared_levels(series: Any) -> Levels | None:
    """The categories that a column's type lists. Those of a plain Arrow dictionary only follow the rows."""
    if offers(series, "dictionary_encode"):
        if not getattr(series.type, "ordered", False):
            return None
        series = series.combine_chunks() if hasattr(series, "combine_chunks") else series
        return Levels(series.dictionary.to_pylist(), ordered=True)
    kind: Any = getattr(series, "dtype", None)
    if str(kind) == "category":
        return Levels(kind.categories.tolist(), bool(kind.ordered))
    return Levels(list(kind.categories), ordered=True) if str(kind).startswith("Enum") else None


def array_cells(values: Any, name: str) -> Array | CodedCells:
    """Any array-like as cells, with its first axis moved last."""
    if offers(values, "factorize"):
        values = _pandas_cells(values)
    elif offers(values, "dictionary_encode"):
        values = _arrow_cells(values)
    elif offers(values, "replace_strict"):
        values = _polars_cells(values)
    elif offers(values, "toarray"):
        values = values.toarray()
    elif isinstance(values, np.ndarray) and offers(values, "mask"):
        values = masked_cells(values.view(np.ndarray), np.ma.getmaskarray(values))
    if isinstance(values, CodedCells):
        return CodedCells(_first_axis_last(values.codes), values.values)
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"the rows of {name!r} differ in length. Pad the short ones with NaN.") from None
    if isinstance(values, list | tuple) and array.dtype.kind == "f" and (np.abs(array) >= 2**53).any():
        array = np.array(values, object)  # whole numbers beside NaN keep their digits
    return _first_axis_last(array)


def _first_axis_last(array: Array) -> Array:
    return np.moveaxis(array, 0, -1) if array.ndim > 1 else array
