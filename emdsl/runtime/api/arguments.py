"""The command-line options of a fit, shared by `emdsl fit` and `python FITTER.py`."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterable
from typing import Any

from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.files import read_json_object


def add_set_argument(group: argparse._ActionsContainer, about: str) -> None:
    group.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help=about)


def add_memory_argument(group: argparse._ActionsContainer) -> None:
    about = "stream files that need more than this: 2GB; default: half the machine's"
    group.add_argument("--memory", metavar="SIZE", help=about)


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading the data")
    add = group.add_argument
    add("--bind", action="append", default=[], metavar="NAME=COLUMNS", help="a variable's columns: y=a,b or 'y=item*'")
    add("--weights", metavar="COLUMN", help="count each row this many times")
    add("--cells", metavar="ROW,COLUMN", help="read a matrix of counts as a row for each nonzero cell")
    add("--missing", action="append", metavar="CODE", help="another code for an empty cell: --missing=-99")
    add("--encoding", metavar="NAME", help="of a text file that is not UTF-8: cp1252")
    add("--columns", metavar="NAMES", help="the columns of a file with no header: a,b,c")
    add("--drop-incomplete", action="store_true", help="drop rows with an empty input, instead of refusing them")


def add_robust_arguments(add: Callable[..., object]) -> None:
    add("--robust", action="store_true", help="standard errors by the sandwich, over rows, groups or sequences")
    add("--cluster", metavar="COLUMN", help="the same, over the labels of this column")


def add_fit_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="a CSV, TSV, Excel or Parquet file, or a pattern: 'days/*.csv'")
    add_data_arguments(parser)
    group = parser.add_argument_group("fitting")
    add = group.add_argument
    add_set_argument(group, "the size of a dim or the value of a const: --set K=3")
    add("--init", metavar="FILE.json", help="starting values by name, some or all; or a saved fit")
    add("--fix", metavar="FILE.json", help="values held still; null leaves an element free")
    add("--restarts", type=int, metavar="R", help="how many starts to try")
    add("--seed", type=int, metavar="S", help="seed of the starts; a call repeats exactly, with or without one")
    add("--max-iter", type=int, metavar="M", help="most iterations; 0 only evaluates")
    add("--tol", type=float, metavar="T", help="tolerance of convergence; 0 runs all M iterations")
    add("--plain", action="store_true", help="textbook EM: one E-step and one M-step an iteration")
    add("--hard", action="store_true", help="use the most probable hidden values instead of the expectation")
    add("--reml", action="store_true", help="restricted maximum likelihood, for a normal model")
    add("--threads", type=int, metavar="T", help="default: the cores available")
    add_memory_argument(group)
    add("--scheduler", metavar="ADDRESS", help="fit on a Dask cluster, whose workers read the files")
    add = parser.add_argument_group("results").add_argument
    add("--stderr", action="store_true", help="add standard errors, from the observed information")
    add_robust_arguments(add)
    add("--report", metavar="FILE.html", help="write estimates, plots and the derivation on one page")
    add("--json", action="store_true", help="print JSON instead of tables")
    add("-o", "--output", metavar="FILE.json", help="save the fit")


def named_arguments(option: str, texts: Iterable[str], example: str) -> dict[str, str]:
    """`["K=3"]` as `{"K": "3"}`."""
    named: dict[str, str] = {}
    for text in texts:
        name, _, value = (part.strip() for part in text.partition("="))
        if not name or not value:
            raise InputError(f"{option} takes a name and a value, as in {option} {example}; got '{text}'")
        if name in named:
            raise InputError(f"{option} gives '{name}' twice")
        named[name] = value
    return named


def number_argument(option: str, name: str, text: str) -> int | float:
    try:
        number = float(text)
    except ValueError:
        raise InputError(f"{option} {name} must be a number, not '{text}'") from None
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def set_argument(args: argparse.Namespace) -> dict[str, int | float]:
    named = named_arguments("--set", args.set, "K=3")
    return {name: number_argument("--set", name, text) for name, text in named.items()}


def comma_separated(text: str) -> list[str]:
    """Split at commas, except within double quotes."""
    import csv

    return [part.strip() for part in next(csv.reader([text.replace("\n", " ")], skipinitialspace=True))]


def data_keywords(args: argparse.Namespace) -> dict[str, Any]:
    """The options of `add_data_arguments` that were given, as Python's keywords."""
    bind = {name: comma_separated(text) for name, text in named_arguments("--bind", args.bind, "y=a,b").items()}
    keywords = {
        "bind": bind,
        "weights": args.weights,
        "cells": args.cells and tuple(comma_separated(args.cells)),
        "missing": args.missing,
        "encoding": args.encoding,
        "columns": args.columns and comma_separated(args.columns),
        "drop_incomplete": args.drop_incomplete,
    }
    return {name: value for name, value in keywords.items() if value}


def fit_keywords(args: argparse.Namespace) -> dict[str, Any]:
    """The options of `add_fit_arguments` as Python's keywords."""
    return {
        **data_keywords(args),
        **{name: getattr(args, name) for name in ("restarts", "seed", "max_iter", "tol", "hard", "reml", "threads")},
        "memory": args.memory,
        "scheduler": args.scheduler,
        "set": set_argument(args),
        "init": args.init and values_in_file(args.init),
        "fixed": args.fix and values_in_file(args.fix),
        "accelerate": not args.plain,
    }


def values_in_file(path: str) -> dict[str, Any]:
    content = read_json_object(path)
    return content["params"] if "format" in content and isinstance(content.get("params"), dict) else content
