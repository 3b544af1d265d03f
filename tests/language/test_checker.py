"""What valid models mean."""

import ast
import math
import operator
import random
import re
from pathlib import Path

import pytest
from pygments.token import Keyword, Name

from emdsl.language.catalog import FAMILIES, FUNCTIONS
from emdsl.language.checker import check_source
from emdsl.language.constants import constant
from emdsl.language.lexer import EmLexer
from emdsl.language.model import Label, LabelOf, LabelValue, Number, Pick, Previous, Total, Use
from emdsl.language.trees import nodes_in, uses_in

MODELS = Path(__file__).parent / "models"


def source(name):
    return (MODELS / f"{name}.em").read_text("utf-8")


def checked(declarations, *body):
    return check_source(f"dim N\n{declarations}\nfor i in N:\n" + "".join(f"  {line}\n" for line in body), "m.em")


def first_argument(model, position=-1):
    return model.statements[position].distribution.arguments[0]


def rules(model):
    return {(rule.dim, rule.other, rule.offset) for rule in model.size_rules}


@pytest.mark.parametrize(
    "retype",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("    ", "\t"),
        lambda text: text.replace(" ", "\u00a0"),
        lambda text: text.replace("\n", "  \n"),
        lambda text: text.replace("\n", " # a (comment\n\n  # another\n"),
        str.rstrip,
    ],
)
def test_the_way_a_file_is_saved_leaves_its_meaning_alone(retype):
    text = source("tables")
    assert check_source(retype(text), "a.em").fingerprint == check_source(text, "b.em").fingerprint


def test_a_change_of_meaning_changes_the_fingerprint():
    text = source("tables")
    assert check_source(text.replace("% 2", "% 3"), "a.em").fingerprint != check_source(text, "a.em").fingerprint


def test_precedence_is_pythons():
    rules = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
    rules |= {ast.Mod: operator.mod, ast.Pow: operator.pow}

    def value(node):
        if isinstance(node, ast.BinOp):
            return rules[type(node.op)](value(node.left), value(node.right))
        return -value(node.operand) if isinstance(node, ast.UnaryOp) else node.value

    generator = random.Random(0)
    for _ in range(100):
        terms = [generator.choice(["3", "-5", "1.5", "7**2", "-2**2", "2**-1", "2**3**2"]) for _ in range(6)]
        text = "".join(term + generator.choice("+-*/%") for term in terms)[:-1]
        model = checked("", f"observed y[i] ~ Normal({text}, 1)")
        assert constant(first_argument(model)) == pytest.approx(value(ast.parse(text, mode="eval").body))


def test_declarations():
    model = check_source(source("continuous"), "m.em")
    assert (model.dimensions["K"].labels, model.dimensions["K"].settable) == ((0, 1), True)
    assert model.dimensions["N"].labels is None
    assert model.variables["rho"].bounds == (-1, 1)
    assert model.variables["time"].support == "nonnegative"
    assert model.variables["life"].support == "positive"
    assert model.variables["y"].dims == ("N", "D")
    assert model.variables["grade"].labels == "#grade"
    assert model.fixes[0].values == ((1, 0), (None, None), (0, 1))
    assert rules(model) == {("Cut", "#grade", -1), ("K", "#2", 0)}


def test_tables_and_labels():
    model = check_source(source("tables"), "m.em")
    blood = next(statement for statement in model.statements if statement.name == "blood").value
    assert model.dimensions["Face"].labels == (1, 2, 3, 4, 5, 6)
    assert model.dimensions["#blood"].labels == ("A", "AB", "B", "O")
    assert (blood.labels, blood.of.shape) == ("#blood", ("Allele", "Allele"))
    assert (model.variables["on"].support, model.variables["on"].labels) == ("binary", "#2")
    assert model.priors[0].distribution.arguments[0].shape == ("Face",)
    assert model.fixes[0].indices == (6,)
    assert [derived.name for derived in model.derived] == ["odds"]


def test_coupled_chains_see_the_previous_step_of_later_variables():
    model = check_source(source("chains"), "m.em")
    mood, _, y = model.statements
    assert mood.loops[0].by == "who"
    assert mood.initially.arguments[0].shape == ("Mood",)
    assert [index.labels for index in first_argument(model, 0).indices[:2]] == ["Mood", "K"]
    stepped = {
        use.name for use in uses_in(y.distribution.arguments[0]) if use.indices and isinstance(use.indices[0], Previous)
    }
    assert stepped == {"y", "dose"}


def test_a_chain_along_columns_with_text_labels():
    declarations = 'dim T = ["spring", "summer"]\nparam a : real'
    model = checked(declarations, "for t in T:", "  observed y[i, t] ~ Normal(a * y[i, t-1], 1) initially Normal(0, 1)")
    assert isinstance(first_argument(model).operands[1].indices[1], Previous)


def test_a_let_means_the_same_as_its_text_in_place():
    declarations = "input x[N] : real\nparam a : real"
    rest = "observed y[i] ~ Normal({}, 1) initially Normal(0, 1)"
    named = checked(declarations + "\nlet eta[j] = a * x[j]", rest.format("eta[i-1]"))
    assert first_argument(named) == first_argument(checked(declarations, rest.format("a * x[i-1]")))


def test_a_sum_inside_a_let_does_not_capture_the_index_given_to_it():
    declarations = "dim K = 2\nparam m[K, K] : real\nlet row[j] = sum(m[j, k] for k in K)"
    outer = first_argument(checked(declarations, "observed y[i] ~ Normal(sum(row[k] for k in K), 1)"))
    inner = outer.body
    assert isinstance(inner, Total) and inner.index != outer.index
    assert inner.body.indices == (outer.index, inner.index)


def test_a_bernoulli_indexes_by_position_and_a_number_by_label():
    declarations = "dim J = 1..2\ninput n[N] : count\nparam m[J] : real"
    model = checked(declarations, "latent z[i] ~ Bernoulli(0.5)", "observed y[i] ~ Normal(m[z[i]] + m[n[i]] + m[2], 1)")
    kinds = [type(term.indices[0]) for term in first_argument(model).operands]
    assert kinds == [Use, LabelOf, Label]


def test_a_let_given_a_position_uses_the_label_at_that_position():
    declarations = "dim J = 5..6\nparam a : real\nfor j in J:\n  let e[j] = a * j"
    model = checked(declarations, "latent z[i] ~ Bernoulli(0.5)", "observed y[i] ~ Normal(e[z[i]], 1)")
    value = first_argument(model).operands[1]
    assert isinstance(value, LabelValue) and isinstance(value.of, Pick)
    assert [item.value for item in value.of.of.items] == [5, 6]


def test_a_list_that_a_setting_could_break_gives_a_rule():
    model = checked("dim K = 2\nparam w[K] : simplex", "latent z[i] ~ Categorical(w)", "observed y[i] = [3, 7][z[i]]")
    assert rules(model) == {("K", "#2", 0)}


@pytest.mark.parametrize(
    ("distribution", "support"),
    [
        ("Beta(1, 1) if x[i] else Gamma(1, 1)", "positive"),
        ("Exponential(1) if x[i] else Gamma(1, 1)", "nonnegative"),
        ("Normal(0, 1) if x[i] else Beta(1, 1)", "real"),
        ("Bernoulli(0.5) if x[i] else Poisson(1)", "count"),
        ("Truncated(Poisson(1), 1, inf)", "count"),
    ],
)
def test_the_support_is_the_union_over_branches(distribution, support):
    assert checked("input x[N] : binary", f"observed y[i] ~ {distribution}").variables["y"].support == support


def test_an_observed_condition_is_binary():
    y = checked("", "latent u[i] ~ Normal(0, 1)", "observed y[i] = u[i] > 0").variables["y"]
    assert (y.support, y.labels) == ("binary", None)


def test_a_dirichlet_can_take_its_size_from_the_data():
    model = checked("param a : positive", "latent p[i] ~ Dirichlet(a)", "observed y[i] ~ Multinomial(p[i])")
    assert model.variables["y"].dims == model.variables["p"].dims == ("N", "#p")


def test_free_names_shadow_built_ins():
    names = ["lambda", "by", "on", "pi", "gamma", "free", "sum", "real", "class", "inf", "exp", "µ", "μ", "initial"]
    model = checked(f"param {', '.join(names)} : real", f"observed y[i] ~ Normal({' + '.join(names)}, 1)")
    assert [use.name for use in uses_in(first_argument(model))] == names
    unshadowed = first_argument(checked("", "observed y[i] ~ Normal(pi, 1)"))
    assert [node.value for node in nodes_in(unshadowed) if isinstance(node, Number)] == [math.pi]


def test_highlighting_keeps_the_text_and_knows_free_names():
    text = source("tables") + source("chains") + source("continuous")
    tokens = list(EmLexer().get_tokens(text))
    assert "".join(piece for _, piece in tokens) == text
    assert {(Keyword, "by"), (Keyword, "on"), (Name, "on"), (Keyword.Type, "simplex"), (Name.Class, "Normal")} <= set(
        tokens
    )


def test_highlighting_marks_given_only_where_it_is_a_keyword():
    text = "for t in T:\n\n    observed y[t] ~ Exactly(given[t]) initially given\n    given given[t] > 0\n"
    tokens = list(EmLexer().get_tokens(text))
    assert [kind for kind, piece in tokens if piece == "given"] == [Name, Keyword, Keyword, Name]
    assert (Name.Class, "Exactly") in tokens and "".join(piece for _, piece in tokens) == text


def test_the_reference_shows_valid_models_and_every_built_in():
    page = (Path(__file__).parents[2] / "docs" / "language.md").read_text("utf-8")
    examples = re.findall(r"```em\n(.*?)```", page, re.DOTALL)
    assert examples and all(check_source(example, "language.md").statements for example in examples)
    assert [name for name, family in FAMILIES.items() if family.signature(name) not in page] == []
    assert set(FUNCTIONS) <= set(re.findall(r"\w+", page))
