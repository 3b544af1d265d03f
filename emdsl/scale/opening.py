"""Decide where the data of a fit go: into memory, onto disk in parts, or onto a cluster."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from emdsl.runtime.base.extras import require_own_runtime
from emdsl.runtime.base.faults import InputError, option
from emdsl.runtime.base.formulas import formula_columns
from emdsl.runtime.base.spec import Spec
from emdsl.runtime.dataset.binding import Binding
from emdsl.runtime.dataset.dataframes import is_dask_frame
from emdsl.runtime.dataset.dataset import FitData
from emdsl.runtime.dataset.design.matrix import likely_width
from emdsl.runtime.dataset.design.predictors import Predictors
from emdsl.runtime.objective.block_sizes import pass_width
from emdsl.scale.budget import Budget, machine_memory, parse_memory

if TYPE_CHECKING:
    from emdsl.scale.dataset import PartedDataset
    from emdsl.scale.parts import Parts
    from emdsl.scale.recipe import Recipe
    from emdsl.scale.sources import Source

_PROBED_ROWS = 4096


def _why_undivided(binding: Binding, weights: Any) -> str:
    """What keeps these data in one piece, as the subject of a sentence; or nothing."""
    book, spec = binding.book, binding.book.spec
    if not spec.plates or not spec.divisible:
        return "the model does not fall into separate rows or groups, so the table"
    if spec.sequence and len(spec.plates) == 1:
        return "the data are one sequence, which"
    if not isinstance(weights, str | None):
        return "the weights are an array and not a column, so the table"
    for plate in spec.plates:
        if book.size_of(plate) is not None:
            return f"the model or {option('set')} gives the size of {plate}, so the table"
    for column in spec.columns:
        if column.dims[0] not in spec.plates if column.dims else column.observed or column.labels:
            return f"{column.name} is not repeated over the model's rows or groups, so the table"
    return ""


def _source_of(binding: Binding, data: Any) -> Source | None:
    from emdsl.data.database import FileTable
    from emdsl.data.sets import FileSet
    from emdsl.scale.sources import FileSource, FrameSource

    table = binding.table
    if is_dask_frame(data):
        return FrameSource(data[[name for at, name in enumerate(data.columns) if at in binding.wanted]])
    return FileSource(table, binding.hints) if isinstance(table, FileTable | FileSet) else None


def _design_columns(binding: Binding, source: Source, budget: Budget) -> int:
    """How many the formulas give, to judge by a fit's labels or else by the first rows."""
    designs = [column for column in binding.book.spec.columns if column.formula]
    known = [binding.book.size_of(column.dims[1]) for column in designs]
    if all(known):
        return sum(filter(None, known))
    head, places = source.head(_PROBED_ROWS, budget), binding.formula_positions()
    own = {name: head.locate(binding.table.names[at], "which a formula names") for name, at in places.items()}
    cells = head.read({own[name]: binding.wanted[at] for name, at in places.items()}, binding.missing)
    total = 0
    for column in designs:
        names = {name: head.names[own[name]] for name in formula_columns(column.formula)}
        rows = Predictors({name: cells[own[name]] for name in names}, names, head.describe_row, binding.missing)
        total += likely_width(column, rows, binding.formula_levels())
    return total


def open_data(
    spec: Spec, data: Any, memory: Any = None, scheduler: Any = None, keep: Sequence[str] | None = None, **options: Any
) -> FitData:
    """As `bind_data`, but files that need more than `memory`, and Dask frames, are taken in parts.

    With `keep`, there must be room for posteriors too, and parts carry those columns.
    """
    require_own_runtime(spec)
    allowed = machine_memory() // 2 if memory is None else parse_memory(memory)
    dask = is_dask_frame(data) and options.get("cells") is None
    binding = Binding(spec, data._meta if dask else data, **options)
    source = None if options.get("cells") else _source_of(binding, data)
    if source is None:
        if scheduler is not None:
            raise InputError(f"a scheduler takes CSV or Parquet files or a Dask frame, and not {option('cells')}")
        return binding.dataset()
    sizes = {dim: size for dim in binding.book.dims if (size := binding.book.size_of(dim))}
    kept = [binding.table.locate(name, "which --keep names") for name in keep or ()]
    budget = Budget(allowed, binding.wanted | {~position: True for position in kept}, pass_width(spec.general, sizes))
    budget = replace(budget, built=_design_columns(binding, source, budget))
    if subject := _why_undivided(binding, options.get("weights")):
        # Nothing can be streamed, so by default all of the machine is at the fit's disposal.
        budget = replace(budget, memory=machine_memory()) if memory is None else budget
        if (rows := source.estimated_rows()) > budget.unit_rows:
            raise budget.too_large(subject, rows, "about")
        dataset = (Binding(spec, source.frame, **options) if hasattr(source, "frame") else binding).dataset()
        if scheduler is not None:
            dataset.notes.append(f"the cluster was not used: {subject} must be in memory at once")
        return dataset
    row_bytes = budget.row_bytes if keep is None else budget.unit_row_bytes
    if not dask and scheduler is None and source.estimated_rows() * row_bytes <= budget.memory:
        return binding.dataset()
    return _in_parts(_recipe(binding, options, kept), source, budget, scheduler, dask, memory is None)


def _recipe(binding: Binding, options: dict[str, Any], kept: Sequence[int]) -> Recipe:
    from emdsl.scale.recipe import Recipe

    spec = binding.book.spec
    holder = spec.parents[spec.plates[-2]] if len(spec.plates) > 1 else None
    unit_column = next((each.positions[0] for each in binding.sources if each.column.name == holder), None)
    levels = {position: binding.table.levels(position) for position in binding.wanted}
    return Recipe(spec, options, binding.table.names, binding.wanted, levels, binding.missing, unit_column, kept)


def _in_parts(
    recipe: Recipe, source: Source, budget: Budget, scheduler: Any, dask: bool, default: bool
) -> PartedDataset:
    from emdsl.scale.cluster import ClusterStore, current_client
    from emdsl.scale.dataset import PartedDataset
    from emdsl.scale.parts import load_parts
    from emdsl.scale.stores import DiskStore

    def load() -> Parts:
        cluster = current_client() if scheduler is None and dask else scheduler
        store = DiskStore() if cluster is None else ClusterStore(cluster)
        try:
            limit = store.worker_memory() if default and isinstance(store, ClusterStore) else None
            own = replace(budget, memory=min(budget.memory, limit // 2)) if limit else budget
            return load_parts(recipe, source, store, own)
        except BaseException:
            store.close()
            raise

    return PartedDataset(load, budget)
