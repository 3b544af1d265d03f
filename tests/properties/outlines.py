"""Recipes made from the paragraphs of outlines.txt."""

import re
from functools import partial
from pathlib import Path

SIZES = {"N": 8, "T": 12, "G": 3, "K": 2, "F": 2, "J": 2, "L": 2, "C": 3, "D": 3}
DOMAINS = {
    **dict.fromkeys("abcm", "real"),
    **dict.fromkeys("rsv", "positive"),
    **dict.fromkeys("pq", "unit"),
    **dict.fromkeys(["w", "w2"], "simplex"),
    "S": "covariance",
    "rho": "between -1 and 1",
    "cut": "ordered",
}
INPUTS = {"x": "real", "e": "positive", "n": "count", "d": "binary", "G": "G", "J": "J", "L": "L"}
STATEMENT = re.compile(r"(\w+) (\w+)(?:\[(.*?)\])? ([~=]) (.*?)(?: initially (.*))?")


def build(outline, model):
    text, _, numeric = re.sub(r"\{(.*?)\}", lambda found: model.choose(*found[1].split("|")), outline).partition(" # ")
    statements = [STATEMENT.fullmatch(line).groups("") for line in text.splitlines()]
    model.numbered, model.rows = False, "N" if re.search(r"\[i\b", text) else "T"

    def dim(name):
        size = 3 if name == "T" and model.rows == "N" else SIZES[name]
        return model.dim(name, size, "data" if name in (model.rows, "G") else "sized")

    for loop in sorted({loop for statement in statements for loop in statement[2].replace(", ", "")}):
        dim({"i": "N"}.get(loop, loop.upper()))
    for name in dict.fromkeys(re.findall(r"\b[A-Za-z]\w*", text)):
        stem, _, dims = name.partition("_")
        if stem in DOMAINS:
            model.param(name, DOMAINS[stem], list(map(dim, dims)), closed=name not in numeric.split())
        elif stem in INPUTS and dims:
            model.input(name, list(map(dim, dims)), dim(stem) if stem in SIZES else INPUTS[stem])
        elif name in SIZES:
            dim(name)
    if model.rows == "T" and model.chance(0.5):
        model.by = model.input("subject", ["T"], model.dim("G", 2, "data"))
    for role, name, loops, sign, law, first in statements:
        # Empty cells here would make a switching Kalman filter or a chain of counts, which are beyond the rules.
        whole = f"{name}[t-1]" in law and ("Poisson" in law or ("Normal" in law and "z[t]" in law))
        details = {"initially": first or None, "normal": role == "normal", "gaps": not whole}
        role = "function" if sign == "=" else role.replace("normal", "latent")
        model.add(role, name, loops.replace(", ", ""), law, **details)


PARAGRAPHS = Path(__file__).with_name("outlines.txt").read_text().strip().split("\n\n")[1:]
OUTLINES = {f"outline_{number}": partial(build, outline) for number, outline in enumerate(PARAGRAPHS)}
BOUNDED = [name for name, outline in zip(OUTLINES, PARAGRAPHS) if outline.endswith("# bounded")]
