"""Run many numbered random models:  python -m tests.properties.sweep --first 0 --count 5000

Each verdict is appended to the log, and the models already there are not run again. To judge those that ran out of
time, add `--again unfinished postponed --seconds 120`. `--show 17` prints one model, and runs it until the first
traceback.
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

from .trial import Trial
from .verdicts import checks_for, judge, numbered_trial, settle

MOST_SECONDS = 6


class TooSlow(BaseException):
    pass


def stop(*_):
    raise TooSlow


def run(number, most_seconds, fitting_seconds, kept):
    """`kept` are the verdicts of an earlier run that still stand."""
    due = [check for check in checks_for(number) if all(check.__name__ != each["stage"] for each in kept)]
    checks, began = [], time.process_time()
    signal.setitimer(signal.ITIMER_PROF, most_seconds)
    try:
        for verdict in judge(number, fitting_seconds, due):
            checks.append({**vars(verdict), "seconds": round(time.process_time() - began, 3)})
            began = time.process_time()
    except TooSlow:
        stage = due[len(checks)].__name__
        seconds = round(time.process_time() - began, 3)
        checks.append({"outcome": "unfinished", "stage": stage, "cause": "out of time", "seconds": seconds})
    signal.setitimer(signal.ITIMER_PROF, 0)
    for name in [name for name in sys.modules if name.startswith("emdsl_model_")]:
        del sys.modules[name]
    return {"number": number, "checks": kept + checks}


def summarise(records):
    """Prints the causes and the counts, and gives the number of models that failed."""
    causes, stages, seconds = defaultdict(list), defaultdict(Counter), Counter()
    for record in records:
        for check in record["checks"]:
            stages[check["stage"]][check["outcome"]] += 1
            seconds[check["stage"]] += check["seconds"]
            if check["cause"]:
                causes[check["outcome"], check["cause"]].append(record["number"])
    for (outcome, cause), numbers in sorted(causes.items()):
        print(f"{outcome} {len(numbers)}: {cause}  {list(dict.fromkeys(numbers))[:8] if outcome != 'skipped' else ''}")
    for stage, counts in stages.items():
        print(f"{stage:42}{seconds[stage]:7.1f} s  {', '.join(f'{n} {outcome}' for outcome, n in counts.items())}")
    models = Counter(outcome for record in records for outcome in {check["outcome"] for check in record["checks"]})
    print(
        f"{len(records)} models: {models['failed']} failed, {models['refused']} met a refusal, "
        f"{models['unfinished']} unfinished, {models['postponed']} with a check postponed; "
        f"{seconds.total() / len(records):.2f} s of CPU each"
    )
    return models["failed"]


def show(number):
    trial = numbered_trial(number)
    trial.fitting_seconds = math.inf
    print(trial.text, trial.options, sep="")
    for check in checks_for(number):
        with suppress(pytest.skip.Exception):
            settle(trial, check)


def sweep(numbers, log, most_seconds, again):
    records = {each["number"]: each for each in map(json.loads, log.read_text().splitlines())} if log.exists() else {}
    gc.set_threshold(100_000)  # the algebra makes many small objects
    signal.signal(signal.SIGPROF, stop)
    fitting_seconds = most_seconds / MOST_SECONDS if "postponed" in again else Trial.fitting_seconds
    for number in numbers:
        earlier = records[number]["checks"] if number in records else []
        kept = [check for check in earlier if check["outcome"] not in again]
        if not earlier or kept != earlier:
            records[number] = run(number, most_seconds, fitting_seconds, kept)
            with log.open("a") as file:
                print(json.dumps(records[number]), file=file)
            for check in records[number]["checks"]:
                if check["outcome"] in ("failed", "unfinished"):
                    print(f"{number} {check['stage']}: {check['cause']}", flush=True)
    return summarise([records[number] for number in numbers])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--only", type=int, nargs="+", help="these models instead")
    parser.add_argument("--log", type=Path, default=Path("sweep.jsonl"), help="delete it to start again")
    parser.add_argument("--seconds", type=float, default=MOST_SECONDS, help="of CPU, the most for one model")
    parser.add_argument(
        "--again",
        nargs="+",
        default=(),
        choices=("failed", "unfinished", "postponed", "refused"),
        help="repeat the checks so logged",
    )
    parser.add_argument("--show", type=int, metavar="NUMBER")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["EMDSL_CACHE"]:
        if options.show is not None:
            return show(options.show)
        numbers = options.only or range(options.first, options.first + options.count)
        return bool(sweep(numbers, options.log, options.seconds, options.again))


if __name__ == "__main__":
    sys.exit(main())
