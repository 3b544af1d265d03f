"""Running a fit from the command line: progress, output and the exit status."""

from __future__ import annotations

import argparse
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
from emdsl.runtime.base.files import check_output_paths

# By name, since each fitter has its own copies of these classes.
EXIT_STATUSES = {"InputError": 2, "ModelError": 2, "MissingExtra": 2, "OSError": 2, "FitError": 1, "MemoryError": 1}
PROGRESS_SECONDS = 0.25


def exit_status_of(command: Callable[[], None]) -> int:
    """Run a command. A user's fault becomes a message and a status; anything else is a bug, and keeps its traceback."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with catch_warnings(record=True) as caught:
            command()
        print_warnings(dict.fromkeys(str(each.message) for each in caught))
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, `head` say, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except Exception as fault:
        kind = next((each.__name__ for each in type(fault).__mro__ if each.__name__ in EXIT_STATUSES), None)
        if kind is None:
            raise
        print("\n".join(map(printable, _fault_message(fault, kind).expandtabs().split("\n"))), file=sys.stderr)
        return EXIT_STATUSES[kind]
    return 0


def _fault_message(fault: Exception, kind: str) -> str:
    if kind == "ModelError":
        return str(fault)
    if isinstance(fault, OSError) and fault.filename:
        return f"error: {fault.filename}: {fault.strerror}"
    return f"error: out of memory. {fault}" if kind == "MemoryError" else f"error: {fault}"


def print_warnings(messages: Iterable[str]) -> None:
    for message in messages:
        print(f"warning: {printable(message)}", file=sys.stderr)


@contextmanager
def terminal_progress() -> Iterator[Callable[[str, int, float], None] | None]:
    """A callback that keeps one line of a terminal up to date; None where standard error is not a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    due, width = time.monotonic() + 2 * PROGRESS_SECONDS, 0

    def show(stage: str, iteration: int, objective: float) -> None:
        nonlocal due, width
        if time.monotonic() >= due:
            line = f"{stage}: iteration {iteration}, objective {objective:.10g}"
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


def write_fit_files(fitted: Any, args: argparse.Namespace) -> None:
    if args.output:
        fitted.save(args.output)
    if args.report:
        fitted.report(args.report, args.data, memory=args.memory, scheduler=args.scheduler, **data_keywords(args))


def run_fit_command(fit_data: Callable[..., Any], args: argparse.Namespace) -> None:
    check_fit_paths(args)
    with terminal_progress() as progress:
        fitted = fit_data(args.data, progress=progress, **fit_keywords(args))
    if args.stderr:
        fitted.stderr()
    print_warnings(fitted.warnings)
    write_fit_files(fitted, args)
    print(fitted.to_json() if args.json else fitted.summary(warnings=False))


def run_fitter_script(fit_data: Callable[..., Any], argv: Sequence[str] | None) -> int:
    """`python FITTER.py DATA [options]`."""
    parser = argparse.ArgumentParser(usage="%(prog)s DATA [options]", description="Fit this model to a table.")
    add_fit_arguments(parser)
    parser.set_defaults(model=sys.argv[0])
    args = parser.parse_args(argv)
    return exit_status_of(lambda: run_fit_command(fit_data, args))
