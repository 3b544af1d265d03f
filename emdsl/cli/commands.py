"""What each subcommand does. Each imports only what it needs, so that a cached fit starts quickly."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import emdsl
from emdsl.runtime.api.arguments import (
    comma_separated,
    data_keywords,
    fit_keywords,
    named_arguments,
    number_argument,
    set_argument,
    values_in_file,
)
from emdsl.runtime.api.command import (
    check_fit_paths,
    deliver_fit,
    print_warnings,
    run_fit_command,
    terminal_progress,
)
from emdsl.runtime.api.listing import printable
from emdsl.runtime.api.record import json_ready, json_text
from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.files import check_output_paths, read_json_object, read_text_file, write_atomically

DERIVATION_FORMATS = {".txt": "text", ".tex": "latex", ".html": "html", ".json": "json"}


def check(args: Namespace) -> None:
    """Check a model, and that its algorithm can be derived."""
    spec = emdsl.load(args.model).SPEC
    groups = {
        "parameters with closed updates": [each.name for each in spec.parameters if each.update == "closed"],
        "parameters with numeric updates": [each.name for each in spec.parameters if each.update != "closed"],
        "latents": [each.name for each in spec.latents if each.name not in {c.name for c in spec.columns}],
        "observations": [each.name for each in spec.columns if each.observed],
        "inputs": [each.name for each in spec.columns if not each.observed],
    }
    print(f"{args.model}: ok", *(f"  {kind}: {', '.join(names)}" for kind, names in groups.items() if names), sep="\n")
    for note in spec.notes:
        print(f"  note: {printable(note)}")


def derive(args: Namespace) -> None:
    """Show the derivation: the E-step, Q and each update."""
    from emdsl.derivation_view import DerivationView

    check_output_paths([args.output], [args.model])
    chosen = args.format or DERIVATION_FORMATS.get(Path(args.output or "").suffix.lower(), "text")
    _write(args.output, DerivationView(read_text_file(args.model), args.model).render(chosen).rstrip("\n") + "\n")


def compile_model(args: Namespace) -> None:
    """Write a model's fitter: a Python module that needs only NumPy and SciPy."""
    check_output_paths([args.output], [args.model])
    _write(args.output, emdsl.load(args.model).python(args.slim))


def fit(args: Namespace) -> None:
    """Fit a model to a table."""
    run_fit_command(emdsl.load(args.model).fit, args)


def select(args: Namespace) -> None:
    """Fit a model under several settings, and choose the best by BIC."""
    check_fit_paths(args)
    keywords = fit_keywords(args)
    for name, text in named_arguments("--over", args.over, "K=1..6").items():
        if name in keywords["set"]:
            raise InputError(f"'{name}' is in both --set and --over")
        keywords["set"][name] = _values_to_try(name, text)
    with terminal_progress() as progress:
        selection = emdsl.load(args.model).select(args.data, progress=progress, **keywords)
    print_warnings(selection.warnings)

    def tables() -> str:
        return "\n\n".join(each.summary(warnings=False) for each in (selection, selection.best))

    deliver_fit(selection.best, args, selection.to_json if args.json else tables)


def _saved_fit(args: Namespace) -> tuple[Any, dict[str, Any]]:
    """And the options by which to read its data."""
    check_output_paths([args.output], [args.model, args.fit, args.data, getattr(args, "inputs", None)])
    fitted = emdsl.load(args.model).load(args.fit)
    return fitted, fitted.data_options({"memory": args.memory, **data_keywords(args)})


def predict(args: Namespace) -> None:
    """Write the posteriors of the latents, or predictions and forecasts, as CSV."""
    from emdsl.cli.predicting import predictions
    from emdsl.cli.sheets import posterior_columns, prediction_columns, target_columns
    from emdsl.data.writing import csv_bytes
    from emdsl.runtime.analysis.intervals import normal_quantile
    from emdsl.runtime.api.data_questions import target_named

    fitted, options = _saved_fit(args)
    latents, targets, keep = (
        list(dict.fromkeys(name for text in texts for name in comma_separated(text)))
        for texts in (args.latent, args.target, args.keep)
    )
    normal_quantile(args.level)
    if args.steps is None and args.inputs is None:
        asked = [target_named(fitted.spec, name) for name in targets]
        sheet = (
            partial(target_columns, fitted, targets, args.level, args.seed)
            if targets
            else partial(posterior_columns, latents)
        )
        _write(args.output, predictions(fitted, args.data, sheet, keep, options, asked))
        return
    if args.steps is None or keep or latents:
        raise InputError("a forecast takes --steps and --target, and neither --keep nor --latent")
    options.pop("memory", None)
    found = [
        fitted.forecast(args.data, name, args.steps, args.inputs, args.level, seed=args.seed, **options)
        for name in targets or [target_named(fitted.spec, None).name]
    ]
    columns = [column for each in found for column in prediction_columns(each.dataset, each, fitted.spec.plates[0])]
    _write(args.output, csv_bytes([*found[0].rows.items(), *columns]))


def impute(args: Namespace) -> None:
    """Write a table again, with its empty observations filled in."""
    from emdsl.cli.predicting import predictions
    from emdsl.cli.sheets import imputed_columns
    from emdsl.runtime.api.data_questions import LaterData

    fitted, options = _saved_fit(args)
    if options.get("cells") or not fitted.spec.plates or not any(each.observed for each in fitted.spec.columns):
        raise InputError("impute needs a table whose rows hold observations; predict gives latents")
    names = [name for name in LaterData(fitted, data_keywords(args)).table(args.data).names if name]
    _write(args.output, predictions(fitted, args.data, partial(imputed_columns, fitted, args.seed), names, options))


def estimate(args: Namespace) -> None:
    """Estimate expressions of a fit's parameters, with intervals, or test that all are 0."""
    from emdsl.data.writing import csv_bytes

    check_output_paths([args.output], [args.model, args.fit, args.data])
    fitted, keywords = emdsl.load(args.model).load(args.fit), data_keywords(args)
    asked, robust = args.expressions or list(fitted.params), {"robust": args.robust, "cluster": args.cluster}
    if args.profile and any(robust.values()):
        raise InputError("a profile is of the likelihood itself, so it cannot take --robust or --cluster")
    if args.test:
        rows = fitted.test(asked, args.data, **robust, **keywords).table()
    elif args.profile:
        rows = fitted.profile(asked, args.data, level=args.level, **keywords)
    else:
        rows = fitted.estimate(asked, args.data, level=args.level, **robust, **keywords)
    if args.output:
        _write(args.output, csv_bytes(rows.columns()))
    else:
        print(json.dumps(json_ready(rows)) if args.json else rows.text(most=len(rows)))


def compare(args: Namespace) -> None:
    """Test a fit against one of a larger model, by their likelihood ratio."""
    small, large = (
        emdsl.load(model).load(fit) for model, fit in ((args.model, args.fit), (args.larger, args.larger_fit))
    )
    keywords = {"seed": args.seed, **(data_keywords(args) if args.data else {})}
    found = emdsl.compare(small, large, args.data, args.bootstrap, **keywords)
    print(json_text(json_ready(vars(found))) if args.json else found)


def simulate(args: Namespace) -> None:
    """Draw new data from a fit, as CSV."""
    from emdsl.cli.sheets import simulated_columns
    from emdsl.data.writing import csv_bytes

    check_output_paths([args.output], [args.model, args.fit, args.inputs])
    model = emdsl.load(args.model)
    saved = {"format", "model"} <= read_json_object(args.fit).keys()
    params = model.load(args.fit) if saved else values_in_file(args.fit)
    keywords = {"set": set_argument(args), "inputs": args.inputs, "seed": args.seed, **data_keywords(args)}
    drawn, dataset = model.FITTER.draw(params, keywords)
    print_warnings(dataset.notes)
    _write(args.output, csv_bytes(simulated_columns(dataset, drawn, getattr(params, "bind", {}))))


def examples(args: Namespace) -> None:
    """List the gallery, or copy a model with its data."""
    from emdsl.cli.gallery import copy_example, list_examples

    print(copy_example(args.name, Path(args.folder or args.name)) if args.name else list_examples())


def _values_to_try(name: str, text: str) -> Sequence[float]:
    if ".." not in text:
        return [number_argument("--over", name, each) for each in comma_separated(text)]
    first, last = (number_argument("--over", name, each) for each in text.split("..", 1))
    if not (isinstance(first, int) and isinstance(last, int) and first <= last):
        raise InputError(f"--over takes a rising range of whole numbers, such as {name}=1..6; got '{text}'")
    return range(first, last + 1)


def _write(path: str | None, content: str | Iterable[bytes]) -> None:
    encoded = [content.encode()] if isinstance(content, str) else content  # UTF-8, whatever the terminal is
    if path:
        write_atomically(path, encoded)
    else:
        sys.stdout.buffer.writelines(encoded)
