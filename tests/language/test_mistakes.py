"""Each file in mistakes/ gives its message in mistakes.txt. UPDATE_SNAPSHOTS=1 rewrites that file; read the diff."""

import os
import pickle
import random
import re
from pathlib import Path

import pytest

from emdsl.language.checker import check_source
from emdsl.language.errors import ModelError

HERE = Path(__file__).parent
MODELS = sorted((HERE / "models").glob("*.em"))


def error_of(text, filename="bad.em"):
    with pytest.raises(ModelError) as caught:
        check_source(text, filename)
    return caught.value


def test_each_mistake_gives_its_message():
    paths = sorted((HERE / "mistakes").glob("*.em"))
    transcript = "\n".join(f"{error_of(path.read_text('utf-8'), path.name)}\n" for path in paths)
    snapshot = HERE / "mistakes.txt"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        snapshot.write_text(transcript, "utf-8")
    assert transcript == snapshot.read_text("utf-8")


def test_the_first_mistake_is_the_one_reported():
    assert error_of("let a = b\nparam c : nonsense\n").span.line == 1


def test_an_error_survives_pickling():
    error = error_of("dim N, N")
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_control_characters_are_not_echoed():
    assert "\x1b" not in str(error_of("dim N, N # \x1b[2J"))


def with_mean(mean, lets=""):
    return f"dim N\nparam a : real\n{lets}\nfor i in N:\n    observed y[i] ~ Normal({mean}, 1)\n"


def chain_of_lets(form, count):
    return "let e0 = a\n" + "".join(f"let e{n + 1} = {form.format(f'e{n}')}\n" for n in range(count))


PAST_A_LIMIT = {
    "length": "#" * 200_000,
    "brackets": with_mean("(" * 5000 + "a" + ")" * 5000),
    "signs": with_mean("-" * 5000 + "a"),
    "powers": with_mean("a^" * 5000 + "a"),
    "divisions": with_mean("a/" * 5000 + "a"),
    "choices": with_mean("a if a > 0 else " * 3000 + "a"),
    "indices": with_mean("a" + "[0]" * 5000),
    "sums": with_mean("sum(a " + "for k in N " * 3000 + ")"),
    "deep lets": with_mean("a", chain_of_lets("sin({0})", 500)),
    "doubling lets": with_mean("a", chain_of_lets("{0} + {0}", 50)),
    "many large lets": with_mean("+".join(["e12"] * 5000), chain_of_lets("{0} + {0}", 12)),
    "blocks": "dim N\n" + "".join(f"{' ' * n}for i{n} in N:\n" for n in range(300)) + " " * 300 + "let a = 1",
    "loops": "dim N\nfor " + ", ".join(f"i{n} in N" for n in range(3000)) + ":\n let a = 1",
    "digits": with_mean("9" * 10_000),
    "labels": "".join(f"dim K{n} = 90000\n" for n in range(3000)),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_model_past_a_limit_is_refused(name):
    error = error_of(PAST_A_LIMIT[name])
    assert "the limit of" in error.message
    assert len(str(error)) < 600


@pytest.mark.parametrize("operator", ["+", "-", "*", "> 0 or"])
def test_a_long_flat_chain_is_within_the_limits(operator):
    model = check_source(with_mean(f"a {operator} " * 200 + "(a > 0)"), "long.em")
    assert [statement.name for statement in model.statements] == ["y"]


def edited(text, vocabulary, generator):
    tokens = re.findall(r'\w+|"\w*"|\s+|.', text)
    for _ in range(generator.choice([1, 1, 2])):
        at = generator.randrange(len(tokens))
        kind = generator.random()
        if kind < 0.7:  # a word for a word mostly parses, and so reaches the checker
            at = generator.choice([n for n, token in enumerate(tokens) if token[-1:].isalnum() or token[:1] == '"'])
            tokens[at] = generator.choice(vocabulary)
        elif kind < 0.85:
            tokens[at] = ""
        else:
            tokens.insert(at, generator.choice([*tokens, "\t", "\0", "é", "[0]", "[:]", "-1", "[t-1]"]))
    return "".join(tokens)


def check_random_edits(text, seed, count):
    generator = random.Random(seed)
    text = re.sub("#.*", "", text)
    vocabulary = re.findall(r'\w+\[[^][]*\]|"\w+"|\w+', text) + ["inf", "0", "[1, 2]", '["A", "B"]', "(1 > 0)"]
    for _ in range(count):
        source = edited(text, vocabulary, generator)
        try:
            model = check_source(source, "edit.em")
        except ModelError as error:
            assert re.match(r"edit\.em:\d+:\d+: \S", str(error)), source
            assert 1 <= error.span.line <= source.count("\n") + 1, source
        else:
            named = re.findall(r"labels='([^']*)'", repr((model.statements, model.priors, model.derived)))
            assert set(named) <= set(model.dimensions), source


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_random_edits_give_a_model_or_a_located_message(path):
    check_random_edits(path.read_text("utf-8"), seed=1, count=300)
