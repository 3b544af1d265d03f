"""The `emdsl` command: its subcommands, their options and their help."""

from __future__ import annotations

import argparse
import atexit
import gc
import sys
from collections.abc import Callable, Sequence

from emdsl import __version__
from emdsl.cli import commands
from emdsl.runtime.api.arguments import (
    add_data_arguments,
    add_fit_arguments,
    add_memory_argument,
    add_robust_arguments,
    add_set_argument,
)
from emdsl.runtime.api.command import exit_status_of

FIRST_STEPS = """\
to begin:
  emdsl examples                 list the gallery
  emdsl fit model.em data.csv    fit a model
  emdsl COMMAND --help           a command's options

exit status: 0 for a result; 2 for a fault in the model, data or options; 1 when no valid fit exists"""
MODEL_OR_FITTER = "a .em file, or a fitter written by emdsl compile"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="emdsl",
        description="Write a model with hidden variables; get its EM algorithm, derived and compiled.",
        epilog=FIRST_STEPS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"emdsl {__version__}")
    subcommands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(run: Callable[..., None], usage: str, example: str, model: str | None) -> argparse.ArgumentParser:
        name = usage.split()[0]
        about = run.__doc__ or ""
        added = subcommands.add_parser(
            name,
            help=about[:1].lower() + about[1:-1],
            description=about,
            usage=f"emdsl {usage}",
            prog=f"emdsl {name}",
            epilog=f"example:\n  emdsl {name} {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        added.set_defaults(run=run)
        if model:
            added.add_argument("model", metavar="MODEL", help=model)
        return added

    def add_output(added: argparse.ArgumentParser, metavar: str) -> None:
        added.add_argument("-o", "--output", metavar=metavar, help="write here instead of to standard output")

    command(commands.check, "check MODEL.em", "mixture.em", "a .em file")

    derive = command(commands.derive, "derive MODEL.em [options]", "mixture.em -o mixture.html", "a .em file")
    formats = list(commands.DERIVATION_FORMATS.values())
    derive.add_argument("--format", choices=formats, help="default: by the suffix of FILE, or else text")
    add_output(derive, "FILE")

    compiling = command(
        commands.compile_model, "compile MODEL.em [-o FITTER.py]", "mixture.em -o mixture.py", "a .em file"
    )
    compiling.add_argument("--slim", action="store_true", help="write the model's code alone, which imports emdsl")
    add_output(compiling, "FITTER.py")

    example = "mixture.em faithful.csv --bind y=eruptions,waiting --set K=3 -o fit.json"
    add_fit_arguments(command(commands.fit, "fit MODEL DATA [options]", example, MODEL_OR_FITTER))

    example = "mixture.em faithful.csv --over K=1..6 -o best.json"
    select = command(commands.select, "select MODEL DATA --over K=1..6 [options]", example, MODEL_OR_FITTER)
    about = "values to try: K=1..6 or a=0.5,1,2; repeat it for every combination"
    select.add_argument("--over", action="append", required=True, metavar="NAME=VALUES", help=about)
    add_fit_arguments(select)

    def on_later_data(run: Callable[..., None], example: str) -> argparse.ArgumentParser:
        added = command(run, f"{run.__name__} MODEL FIT.json DATA [options]", example, MODEL_OR_FITTER)
        added.add_argument("fit", metavar="FIT.json", help="from emdsl fit -o")
        added.add_argument("data", metavar="DATA", help="a table; by default it is read as the fit's data were")
        add_memory_argument(added)
        add_output(added, "OUT.csv")
        add_data_arguments(added)
        return added

    predict = on_later_data(commands.predict, "mixture.em fit.json new.csv --keep id -o classes.csv")
    add = predict.add_mutually_exclusive_group().add_argument
    add("--latent", action="append", default=[], metavar="NAME", help="default: every latent")
    add("--target", action="append", default=[], metavar="NAME", help="predict this observation, latent or let")
    add = predict.add_argument
    add("--keep", action="append", default=[], metavar="COLUMN", help="copy a column of the data")
    add("--level", type=float, default=0.95, help="of a target's intervals; default: 0.95")
    add("--steps", type=int, metavar="H", help="forecast this many steps after the end of each sequence")
    add("--inputs", metavar="DATA", help="a table of the inputs at those steps")
    add("--seed", type=int, default=0, metavar="S", help="of the draws, where no rule gives a target's distribution")

    impute = on_later_data(commands.impute, "normal.em fit.json gaps.csv -o filled.csv")
    impute.add_argument("--seed", type=int, metavar="S", help="fill with a random draw, instead of with means")

    example = "logit.em fit.json data.csv 'exp(b[1] - b[0])' --cluster school"
    usage = "estimate MODEL FIT.json DATA [EXPRESSION ...] [options]"
    estimate = command(commands.estimate, usage, example, MODEL_OR_FITTER)
    estimate.add_argument("fit", metavar="FIT.json", help="from emdsl fit -o")
    estimate.add_argument("data", metavar="DATA", help="the table that was fitted")
    estimate.add_argument("expressions", nargs="*", metavar="EXPRESSION", help="default: every parameter")
    estimate.add_argument("--level", type=float, default=0.95, help="of the intervals; default: 0.95")
    add = estimate.add_mutually_exclusive_group().add_argument
    add("--test", action="store_true", help="give the joint Wald test that all are 0")
    add("--profile", action="store_true", help="give profile-likelihood intervals, of parameters or their elements")
    add_robust_arguments(estimate.add_argument)
    estimate.add_argument("--json", action="store_true", help="print JSON instead of a table")
    add_output(estimate, "OUT.csv")
    add_data_arguments(estimate)

    example = "mixture.em two.json mixture.em three.json data.csv --bootstrap 200"
    usage = "compare MODEL FIT.json LARGER_MODEL LARGER_FIT.json [DATA] [options]"
    compare = command(commands.compare, usage, example, MODEL_OR_FITTER)
    compare.add_argument("fit", metavar="FIT.json", help="of the smaller model")
    compare.add_argument("larger", metavar="LARGER_MODEL", help="it may be the same file")
    compare.add_argument("larger_fit", metavar="LARGER_FIT.json")
    compare.add_argument("data", nargs="?", metavar="DATA", help="the table that was fitted")
    compare.add_argument(
        "--bootstrap", type=int, default=0, metavar="B", help="find p from this many simulated data sets"
    )
    compare.add_argument("--seed", type=int, default=0, metavar="S", help="of the bootstrap")
    compare.add_argument("--json", action="store_true", help="print JSON instead of a table")
    add_data_arguments(compare)

    example = "mixture.em fit.json --set N=1000 --seed 1 -o drawn.csv"
    simulate = command(commands.simulate, "simulate MODEL FIT.json [options]", example, MODEL_OR_FITTER)
    simulate.add_argument("fit", metavar="FIT.json", help="from emdsl fit -o, or values by name as for --init")
    add_set_argument(simulate, "the size of a dim or the value of a const: --set N=1000")
    simulate.add_argument("--inputs", metavar="DATA", help="a table of the model's inputs, which sets the rows")
    simulate.add_argument("--seed", type=int, metavar="S", help="another seed gives other data")
    add_output(simulate, "OUT.csv")
    add_data_arguments(simulate)

    examples = command(commands.examples, "examples [NAME [FOLDER]]", "NAME", None)
    examples.add_argument("name", nargs="?", metavar="NAME", help="the example to copy")
    examples.add_argument("folder", nargs="?", metavar="FOLDER", help="where to put it; default: ./NAME")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser, words = build_parser(), sys.argv[1:] if argv is None else argv
    if not words:
        parser.print_help(sys.stderr)
        return 2
    args = parser.parse_args(words)
    gc.set_threshold(50_000)  # imports and syntax trees make many objects, and little garbage
    atexit.register(gc.freeze)  # the last search for garbage would take a tenth of a small fit's time
    return exit_status_of(lambda: args.run(args))
