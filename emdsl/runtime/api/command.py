"""Running a fit from the command line: progress, output and the exit status."""

from __future__ import annotations

import argparse
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from warnings import catch_warnings

from emdsl.runtime.api.arguments import add_fit_arguments, data_keywords, fit_keywords
from emdsl.runtime.api.listing import printable
from emdsl.runtime.base.extras import service
from emdsl.runtime.base.faults import Fault, naming_flags
from emdsl.runtime.base.files import check_output_paths

PROGRESS_SECONDS = 0.25


def exit_status_of(command: Callable[[], None]) -> int:
    """Run a command. A user's fault becomes a message and a status; anything else is a bug, and keeps its traceback."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with naming_flags(), catch_warnings(record=True) as caught:
            command()
        print_warnings(dict.fromkeys(str(each.message) for each in caught))
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, `head` say, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except (Fault, OSError, MemoryError) as fault:
        print("\n".join(map(printable, _fault_message(fault).expandtabs().split("\n"))), file=sys.stderr)
        return fault.status if isinstance(fault, Fault) else 2 if isinstance(fault, OSError) else 1
    return 0


def _fault_message(fault: Exception) -> str:
    if isinstance(fault, Fault):
        return f"{fault.heading}{fault}"
    if isinstance(fault, OSError) and fault.filename:
        return f"error: {fault.filename}: {fault.strerror}"
    return f"error: out of memory. {fault}" if isinstance(fault, MemoryError) else f"error: {fault}"


def print_warnings(messages: Iterable[str]) -> None:
    for message in messages:
        print(f"warning: {printable(message)}", file=sys.stderr)


@contextmanager
def terminal_progress() -> Iterator[Callable[[str, int, float], None] | None]:
    """A callback that keeps one line of a terminal or a notebook up to date; None where there is neither."""
    if not (sys.stderr.isatty() or "ipykernel" in sys.modules):
        yield None
        return
    due, width = time.monotonic() + 2 * PROGRESS_SECONDS, 0

    def show(stage: str, iteration: int, objective: float) -> None:
        nonlocal due, width
        if time.monotonic() >= due:
            line = f"{stage}: iteration {iteration}, objective {objective:.10g}"
            line = f"{stage}: {iteration} done" if math.isnan(objective) else line
            print(f"\r{line:{width}}", end="", file=sys.stderr, flush=True)
            due, width = time.monotonic() + PROGRESS_SECONDS, len(line)

    try:
        yield show
    finally:
        if width:
            print(f"\r{'':{width}}\r", end="", file=sys.stderr, flush=True)


def check_fit_paths(args: argparse.Namespace) -> None:
    check_output_paths([args.output, args.report], [args.model, args.data, args.init, args.fix])
    if args.report:
        service("write_report", "--report")  # found out now, not after a long fit


def deliver_fit(fitted: Any, args: argparse.Namespace, text: Callable[[], str]) -> None:
    """Save and print a fit. It is saved even if its standard errors or its report are interrupted, or fail."""
    known = len(fitted.warnings)
    try:
        if args.robust or args.cluster:
            fitted.errors = fitted.stderr(args.data, robust=True, cluster=args.cluster, **data_keywords(args))
            fitted.robust = args.cluster or True
        elif args.stderr:
            fitted.stderr()
        print_warnings(fitted.warnings[known:])
    finally:
        if args.output:
            fitted.save(args.output)
    if args.report:
        fitted.report(args.report, args.data, memory=args.memory, scheduler=args.scheduler, **data_keywords(args))
    print(text())


def run_fit_command(fit_data: Callable[..., Any], args: argparse.Namespace) -> None:
    check_fit_paths(args)
    with terminal_progress() as progress:
        fitted = fit_data(args.data, progress=progress, **fit_keywords(args))
    print_warnings(fitted.warnings)
    deliver_fit(fitted, args, lambda: fitted.to_json() if args.json else fitted.summary(warnings=False))


def run_fitter_script(fit_data: Callable[..., Any], argv: Sequence[str] | None) -> int:
    """`python FITTER.py DATA [options]`."""
    parser = argparse.ArgumentParser(usage="%(prog)s DATA [options]", description="Fit this model to a table.")
    add_fit_arguments(parser)
    parser.set_defaults(model=sys.argv[0])
    args = parser.parse_args(argv)
    return exit_status_of(lambda: run_fit_command(fit_data, args))
