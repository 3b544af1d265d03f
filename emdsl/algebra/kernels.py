"""The runtime functions that an expression may call, each with its operands and results in order.

All other code finds an operand or a result by the name given here. Where a call has more of either than are listed,
the last name stands for the rest. The meanings are printed wherever the derivation has no formula for a result.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Kernel:
    operands: tuple[str, ...]
    results: dict[str, str]  # each with its meaning
    symmetric: tuple[str, ...] = ()  # results whose first two axes may change places
    broadcasts: bool = False  # it takes operands with a length of 1 on any axis that they lack


_LOG_NORM = {"log_norm": "the log of the normalising constant"}
_MOMENTS = {"mean": "the mean", "mean_log": "the mean of the logarithm", "variance": "the variance", **_LOG_NORM}
_NODES = {"nodes": "a node of the quadrature rule", "log_weight": "the log of a node's weight in the quadrature rule"}
_NORMAL = {
    "inverse": "the inverse of the precision",
    "covariance": "the covariance",
    "log_volume": "half the log determinant of 2π times the covariance",
}
_CHAIN_TERMS = ("precision", "back_precision", "cross", "linear", "back_linear", "seen_precision", "seen_linear")
_CHAIN_MOMENTS = {
    "mean": "the smoothed mean",
    "covariance": "the smoothed covariance",
    "lag_covariance": "the smoothed covariance with the step before",
    "log_volume": "this step's share of half the log determinant of 2π times the whole chain's covariance",
}


_JOINT_NORMAL = {
    "element_numbers": (("start", "size"), {"number": "each element's place among those of all the latents"}),
    "PrecisionPattern": (("size", "elements"), {"pattern": "which elements share a term, and how to factorise that"}),
    "pattern_entries": (("pattern", "first", "second"), {"entry": "the place of a pair of elements in the pattern"}),
    "LinearTerms": (("elements", "slope"), {"terms": "terms that are linear in the latents"}),
    "QuadraticTerms": (("entries", "precision"), {"terms": "terms that are quadratic in the latents"}),
    "RepeatedElements": (("elements", "weight"), {"repeats": "how often each element is repeated"}),
    "ElementsRead": (("pattern", "elements"), {"read": "the elements that a term holds"}),
    "LinearForms": (("read", "slope"), {"forms": "the linear forms of the latents that a term depends on"}),
    "Site": (("log_density", "forms"), {"site": "a term that is not quadratic, as a function of its linear forms"}),
    "joint_normal": (
        ("pattern", "terms"),
        {
            "field": "the joint normal q",
            "means": "the mean of each element under q",
            "covariances": "the covariance under q of each pair of elements that share a term",
            "shares": "an element's share of the bound, less the quadratic terms at the means",
        },
    ),
    "field_nodes": (
        ("field", "forms"),
        {"weight": "the weight of a Gauss–Hermite node under q", "nodes": "a value at a Gauss–Hermite node under q"},
    ),
}

_FACTORISED = {
    "NaturalShape": (("size",), {"shape": "the shape of a natural parameter"}),
    "Sweep": (("bound", "update"), {"sweep": "the bound, and the update of each natural parameter"}),
    "mean_field": (("sweep", "shape"), {"state": "the natural parameters that their updates leave as they are"}),
    "natural_parameter": (("state",), {"value": "a natural parameter of the factorised q"}),
}

_DRAW = {"draw": "a draw from the posterior"}
_PREDICTION = {
    "draw_dirichlet": (("noise", "cells", "alpha"), _DRAW),
    "draw_field": (("noise", "field"), _DRAW),
    "draw_law": (("noise", "cells", "low", "high", "argument"), _DRAW),
    "draw_node": (("noise", "cells", "nodes", "probability", "log_weight", "low", "high"), _DRAW),
    "draw_normal": (("noise", "cells", "mean", "covariance"), _DRAW),
    "draw_normal_path": (("noise", "cells", "mean", "covariance", "lag_covariance", "previous"), _DRAW),
    "draw_path": (("noise", "cells", "previous", "probability", "move"), _DRAW),
    "draw_split": (("noise", "cells", "total", "seen", "mean"), _DRAW),
    "draw_state": (("noise", "cells", "probability"), _DRAW),
    "draw_vector_node": (("noise", "cells", "nodes", "probability"), _DRAW),
    "field_covariance": (("field", "covariances", "first", "second"), {"covariance": "the covariance of two elements"}),
    "law_nodes": (("low", "high", "argument"), {"nodes": "a quantile of the law", "weight": "its weight"}),
    "law_shares": (
        ("at", "low", "high", "argument"),
        {"below": "the probability below the threshold", "above": "the probability above the threshold"},
    ),
}

KERNELS = {
    **{name: Kernel(*kernel) for name, kernel in _PREDICTION.items()},
    **{name: Kernel(*parts, broadcasts=True) for name, parts in (_JOINT_NORMAL | _FACTORISED).items()},
    "": Kernel(("value",), {"value": "its one operand"}),
    "any_from_here_on": Kernel(("values", "previous"), {"any": "1 where this step or a later one has a value above 0"}),
    "configurations": Kernel(("values", "length"), {"value": "the value of one element in each joint configuration"}),
    "dirichlet_posterior": Kernel(("alpha",), _MOMENTS),
    "expected_paths": Kernel(
        ("rates", "time", "weights", "dead", "timed"),
        {"jumps": "the expected number of jumps between two states", "stay": "the expected time spent in a state"},
    ),
    "expm": Kernel(("matrix", "time"), {"expm": "the matrix exponential of the matrix times the time"}),
    "expm_gradient": Kernel(
        ("matrix", "time", "weights"), {"slope": "the gradient of the weighted sum of the exponential's elements"}
    ),
    "finite_chain": Kernel(
        ("log_local", "log_move"),
        {
            "probability": "the probability of a state",
            "before": "the forward message into a move",
            "link": "a move's own factor; times the two messages, it is the move's probability",
            "after": "the backward message into a move",
            "log_norm": "this step's share of the log of the total weight of all paths",
        },
    ),
    "finite_posterior": Kernel(("log_joint",), {"probability": "the probability of a value", **_LOG_NORM}),
    "gamma_posterior": Kernel(("shape", "rate", "low", "high"), _MOMENTS),
    "gap_slots": Kernel(
        ("seen",),
        {
            "slots": "1 where a slot holds this empty cell",
            "idle": "a diagonal matrix that marks the slots which hold no cell",
            "count": "the number of slots",
        },
    ),
    "interval_nodes": Kernel(("log_density", "low", "high"), _NODES),
    "inverse": Kernel(("matrix",), {"inverse": "the inverse"}),
    "inverse_and_logdet": Kernel(
        ("matrix",), {"inverse": "the inverse", "logdet": "the log determinant"}, symmetric=("inverse",)
    ),
    "jump_probabilities": Kernel(
        ("rates", "time", "dead", "timed"),
        {"transition": "the probability of the second state after that time, from the first; for a death, its density"},
    ),
    "log_softmax": Kernel(("values",), {"log_share": "the logarithm of the softmax"}),
    "log_sum_exp": Kernel(("values",), {"log_total": "the logarithm of the sum of the exponentials"}),
    "mean_on_nodes": Kernel(("weights", "values"), {"mean": "the weighted mean over the nodes"}),
    "most_probable_split": Kernel(
        ("total", "seen", "rate"),
        {"peak": "the log weight of the most probable split", "mode": "a count in the most probable split"},
    ),
    "normal_chain": Kernel(_CHAIN_TERMS, _CHAIN_MOMENTS, symmetric=("covariance",)),
    "normal_posterior": Kernel(("precision",), _NORMAL, symmetric=("inverse", "covariance")),
    "place_of_max": Kernel(("values",), {"place": "the position of the largest"}),
    "place_of_min": Kernel(("values",), {"place": "the position of the smallest"}),
    "quadrature_nodes": Kernel(("log_density", "low", "high"), _NODES),
    "refuse_where": Kernel(("failure",), {"nothing": "0, once the data have passed a check"}),
    "scalar_normal_chain": Kernel(_CHAIN_TERMS, _CHAIN_MOMENTS),
    "scalar_normal_posterior": Kernel(("precision",), _NORMAL | {"covariance": "the variance"}),
    "steps_back": Kernel(("previous",), {"step": "the position of an earlier step"}),
    "truncated_normal_posterior": Kernel(
        ("centre", "precision", "low", "high"),
        {
            "mean": "the mean",
            "variance": "the variance",
            "log_volume": "the log of the integral, less that of the integrand at the mean",
        },
    ),
    "vector_quadrature_nodes": Kernel(
        ("log_density", "length"),
        {
            **_NODES,
            "before": "a point just before one at which an argument enters or leaves its domain",
            "after": "a point just after one at which an argument enters or leaves its domain",
            "weight": "the weight of the gap between those two points",
        },
    ),
    "wall_sides": Kernel(
        ("broken", "nodes", "low", "high"),
        {
            "before": "a value just below one at which an argument enters or leaves its domain",
            "after": "a value just above one at which an argument enters or leaves its domain",
        },
    ),
}
