"""Run many numbered random models:  python -m tests.properties.sweep --first 0 --count 5000

Each verdict is appended to the log, and the models already there are not run again. Once a check is slow, it and the
later ones take only a few of the rows. A model that is slow even then is unfinished, and a slow default fit is
postponed. To judge those, add `--again unfinished postponed --seconds 120`. `--show 17` prints one model, and runs it
until the first traceback; add `--few-rows` if its failure was logged so.
"""

import argparse
import gc
import json
import math
import os
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import pytest

from . import stages
from .verdicts import Verdict, checks_for, is_final, numbered_trial, settle, verdict_of

MOST_SECONDS, SHARE_WITH_ALL_ROWS = 12, 0.2
DERIVING_SECONDS = 60
FURTHER_TRIES = 2


class TooSlow(BaseException):
    pass


def stop(*_):
    raise TooSlow


def patient_trial(number, few_rows, fitting_seconds):
    trial = numbered_trial(number, few_rows)
    trial.fitting_seconds, trial.further_tries = fitting_seconds, FURTHER_TRIES
    return trial


def verdict_within(seconds, trial, check):
    try:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        verdict = verdict_of(trial, check)
        signal.setitimer(signal.ITIMER_PROF, 0)
    except TooSlow:
        return Verdict("unfinished", check.__name__, "out of time")
    return verdict


def run(number, most_seconds, kept):
    """`kept` are the verdicts of an earlier run that still stand."""
    due = [check for check in checks_for(number) if all(check.__name__ != each["stage"] for each in kept)]
    few_rows, checks, began = any(each["few_rows"] for each in kept), [], time.process_time()
    trial = patient_trial(number, few_rows, math.inf if few_rows else most_seconds)
    for check in due:
        if check is stages.derivation_renders:
            verdict = verdict_within(DERIVING_SECONDS, trial, check)
        elif check is stages.a_default_fit_is_sound:  # with fewer rows there would be nothing to search for
            few_rows, trial = False, patient_trial(number, False, most_seconds) if few_rows else trial
            verdict = verdict_within(most_seconds * SHARE_WITH_ALL_ROWS, trial, check)
            verdict.outcome = verdict.outcome.replace("unfinished", "postponed")
        else:
            verdict = verdict_within(most_seconds * (1 if few_rows else SHARE_WITH_ALL_ROWS), trial, check)
            if verdict.outcome in ("unfinished", "postponed") and not few_rows:
                few_rows, trial = True, patient_trial(number, True, math.inf)
                verdict = verdict_within(most_seconds, trial, check)
        checks.append({**vars(verdict), "few_rows": few_rows, "seconds": round(time.process_time() - began, 3)})
        began = time.process_time()
        if is_final(verdict) or verdict.outcome == "unfinished":
            break
    for name in [name for name in sys.modules if name.startswith("emdsl_model_")]:
        del sys.modules[name]
    return {"number": number, "checks": kept + checks}


def summarise(records):
    """Prints the causes and the counts, and gives the number of models that failed."""
    causes, tallies, seconds = defaultdict(list), defaultdict(Counter), Counter()
    for record in records:
        for check in record["checks"]:
            tallies[check["stage"]][check["outcome"]] += 1
            seconds[check["stage"]] += check["seconds"]
            if check["cause"]:
                causes[check["outcome"], check["cause"]].append(record["number"])
    for (outcome, cause), numbers in sorted(causes.items()):
        print(f"{outcome} {len(numbers)}: {cause}  {list(dict.fromkeys(numbers))[:8] if outcome != 'skipped' else ''}")
    for stage, counts in tallies.items():
        print(f"{stage:42}{seconds[stage]:7.1f} s  {', '.join(f'{n} {outcome}' for outcome, n in counts.items())}")
    models = Counter(outcome for record in records for outcome in {check["outcome"] for check in record["checks"]})
    trimmed = sum(any(check["few_rows"] for check in record["checks"]) for record in records)
    print(
        f"{len(records)} models: {models['failed']} failed, {models['refused']} met a refusal, "
        f"{models['unfinished']} unfinished, {models['postponed']} with a default fit postponed, "
        f"{trimmed} on few rows; {seconds.total() / len(records):.2f} s of CPU each"
    )
    return models["failed"]


def show(number, few_rows):
    trial = patient_trial(number, few_rows, math.inf)
    print(trial.text, trial.options, sep="")
    for check in checks_for(number):
        with suppress(pytest.skip.Exception):
            settle(trial, check)


def sweep(numbers, log, most_seconds, again):
    records = {each["number"]: each for each in map(json.loads, log.read_text().splitlines())} if log.exists() else {}
    gc.set_threshold(100_000)  # the algebra makes many small objects
    signal.signal(signal.SIGPROF, stop)
    for number in numbers:
        earlier = records[number]["checks"] if number in records else []
        kept = [check for check in earlier if check["outcome"] not in again]
        if not earlier or kept != earlier:
            records[number] = run(number, most_seconds, kept)
            with log.open("a") as file:
                print(json.dumps(records[number]), file=file)
            for check in records[number]["checks"]:
                if check["outcome"] in ("failed", "unfinished"):
                    print(f"{number}{' --few-rows' * check['few_rows']} {check['stage']}: {check['cause']}", flush=True)
    return summarise([records[number] for number in numbers])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--only", type=int, nargs="+", help="these models instead")
    parser.add_argument("--log", type=Path, default=Path("sweep.jsonl"), help="delete it to start again")
    parser.add_argument("--seconds", type=float, default=MOST_SECONDS, help="of CPU, the most for one check")
    parser.add_argument(
        "--again",
        nargs="+",
        default=(),
        choices=("failed", "unfinished", "postponed", "refused"),
        help="repeat the checks so logged",
    )
    parser.add_argument("--show", type=int, metavar="NUMBER")
    parser.add_argument("--few-rows", action="store_true", help="with --show")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["EMDSL_CACHE"]:
        if options.show is not None:
            return show(options.show, options.few_rows)
        numbers = options.only or range(options.first, options.first + options.count)
        return bool(sweep(numbers, options.log, options.seconds, options.again))


if __name__ == "__main__":
    sys.exit(main())
