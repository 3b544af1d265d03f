"""Reference cases: folders that hold `model.em`, `data.csv`, and a `case.json` with `args` and the best known fit."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import emdsl


@dataclass(frozen=True)
class Case:
    name: str
    model: Any
    data: Path
    options: dict
    known: dict


def read_cases(root, words=()):
    for path in sorted(Path(root).rglob("case.json")):
        if words and not any(word in str(path.parent) for word in words):
            continue
        known, options = json.loads(path.read_text(encoding="utf-8")), {"set": {}, "bind": {}}
        flags = [word for word in known.get("args", []) if word != "--reml"]
        options["reml"] = "--reml" in known.get("args", [])
        for flag, value in zip(flags[::2], flags[1::2]):
            name, _, text = value.partition("=")
            if flag == "--weights":
                options["weights"] = value
            else:
                options[flag[2:]][name] = json.loads(text) if flag == "--set" else text.split(",")
        yield Case(path.parent.name, emdsl.load(path.with_name("model.em")), path.with_name("data.csv"), options, known)
