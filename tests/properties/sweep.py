"""Run many numbered random models:  python -m tests.properties.sweep --first 0 --count 5000

Each verdict is appended to the log, and the models already there are not run again. `--show 17` prints one model, and
runs it until the first traceback.
"""

import argparse
import gc
import json
import os
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import pytest

from .verdicts import checks_for, judge, numbered_trial, settle

MOST_SECONDS = 6  # of CPU, for one model


class TooSlow(BaseException):
    pass


def stop(*_):
    raise TooSlow


def run(number):
    checks, began = [], time.process_time()
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
    try:
        for verdict in judge(number):
            checks.append({**vars(verdict), "seconds": round(time.process_time() - began, 3)})
            began = time.process_time()
    except TooSlow:
        stage = checks_for(number)[len(checks)].__name__
        checks.append({"outcome": "unfinished", "stage": stage, "cause": "out of time", "seconds": MOST_SECONDS})
    signal.setitimer(signal.ITIMER_PROF, 0)
    for name in [name for name in sys.modules if name.startswith("emdsl_model_")]:
        del sys.modules[name]
    return {"number": number, "checks": checks}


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
        f"{models['unfinished']} unfinished; {seconds.total() / len(records):.2f} s of CPU each"
    )
    return models["failed"]


def show(number):
    trial = numbered_trial(number)
    print(trial.text, trial.options, sep="")
    for check in checks_for(number):
        with suppress(pytest.skip.Exception):
            settle(trial, check)


def sweep(numbers, log):
    records = {each["number"]: each for each in map(json.loads, log.read_text().splitlines())} if log.exists() else {}
    gc.set_threshold(100_000)  # the algebra makes many small objects
    signal.signal(signal.SIGPROF, stop)
    for number in numbers:
        if number not in records:
            records[number] = run(number)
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
    parser.add_argument("--show", type=int, metavar="NUMBER")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["EMDSL_CACHE"]:
        if options.show is not None:
            return show(options.show)
        return bool(sweep(options.only or range(options.first, options.first + options.count), options.log))


if __name__ == "__main__":
    sys.exit(main())
