"""The JSON of a fit."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.files import FilePath, read_json_object
from emdsl.runtime.base.spec import Spec
from emdsl.runtime.dataset.dimensions import ANY_SPELLING

FIT_FORMAT = 1

_JSON_NUMBER = (int, float, type(None))
_SAVED_TYPES: dict[str, Any] = {
    **dict.fromkeys(["params", "derived", "dims", "labels", "set", "bind", "fixed", "reading", "gaps"], dict),
    **dict.fromkeys(["loglik", "objective", "n", "aic", "bic"], _JSON_NUMBER),
    **dict.fromkeys(["iterations", "passes", "n_params", "starts", "starts_at_best", "quadrature_level"], int),
    **dict.fromkeys(["converged", "hard", "interrupted"], bool),
    **dict.fromkeys(["trace", "warnings"], list),
}
# Keys that a fit of format 1 may lack, with what that means.
OPTIONAL_KEYS: dict[str, Any] = {
    "stop": None,
    "reml": False,
    "exact": True,
    "bound": None,
    "loglik_error": 0.0,
    "factors": None,
    "identified": None,
    "infinite": {},
    "totals": {},
    "codings": {ANY_SPELLING: []},
}
FIT_KEYS = ("format", "model", *_SAVED_TYPES, *OPTIONAL_KEYS)


def json_ready(value: Any) -> Any:
    """Plain lists and numbers, with None for those that strict JSON cannot hold."""
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "fiub" and np.isfinite(value).all():
            return value.tolist()
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(name): json_ready(item) for name, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset | range):
        return [json_ready(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else str(value)


def json_text(content: Mapping[str, Any]) -> str:
    """Strict JSON with a line for each key. Numbers are written so that they read back exactly."""
    lines = (f"  {json.dumps(name)}: {json.dumps(item, allow_nan=False)}" for name, item in content.items())
    return "{\n" + ",\n".join(lines) + "\n}"


def read_fit_record(spec: Spec, path: FilePath) -> dict[str, Any]:
    """A saved fit of this model, with its numbers as arrays."""
    record = read_json_object(path)
    if not isinstance(record.get("format"), int) or "model" not in record:
        raise InputError(f"{path} is not a saved fit; write one with `emdsl fit -o` or `fit.save`")
    if record["format"] > FIT_FORMAT:
        raise InputError(f"{path} has format {record['format']}, and this fitter reads {FIT_FORMAT}; upgrade emdsl")
    if record["model"] != spec.fingerprint:
        raise InputError(f"{path} is a fit of another model. If the model was edited, fit it again")
    for key, kind in _SAVED_TYPES.items():
        if key not in record or not isinstance(record[key], kind):
            raise InputError(f"{path} is damaged: '{key}' is absent or has the wrong type")
    try:
        for key in ("derived", "fixed", "stderr", "infinite"):
            if key in record:
                record[key] = {
                    name: np.array(value, bool if key == "infinite" else float) for name, value in record[key].items()
                }
        for key in ("dims", "labels", "bind", "codings"):
            if not all(isinstance(each, int | float | str) for items in record.get(key, {}).values() for each in items):
                raise TypeError(key)
        record["trace"] = [-math.inf if value is None else float(value) for value in record["trace"]]
    except (AttributeError, TypeError, ValueError):
        raise InputError(f"{path} is damaged: '{key}' has the wrong layout") from None
    for key, infinite in {"loglik": -math.inf, "objective": -math.inf, "aic": math.inf, "bic": math.inf}.items():
        record[key] = infinite if record[key] is None else record[key]
    return record
