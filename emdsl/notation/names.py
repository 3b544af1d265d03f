"""The symbols of one model: its variables, its labels, and a letter for each dimension's index."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from emdsl.language import model as tree
from emdsl.language.trees import nodes_in
from emdsl.notation.layout import Fenced, Math, Name, Word, indexed, number, printable

_SPELLED = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi psi "
    "omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)
GREEK = dict(zip(_SPELLED.split(), "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"))
SPARE_LETTERS = "jklnsqvhgcuw"
UNCLEAR_LETTERS = "eoprm"  # these mean something else in the report


class Names:
    """With `greek`, a name that spells a Greek letter is shown as that letter."""

    def __init__(self, model: tree.Model, greek: bool = True) -> None:
        self.model, self.greek = model, greek
        self.declared = {*model.variables, *model.dimensions}
        self.rank = {name: place for place, name in enumerate(model.variables)}
        self.taken = {self._spelled(name, greek) for name in self.declared for greek in (False, True)}
        self.letters: dict[str, str] = {}
        for node in nodes_in((model.statements, model.priors, model.derived)):
            if isinstance(node, tree.LoopIndex) and node.name not in (*self.letters.values(), *self.declared):
                self.letters.setdefault(str(node.labels), node.name)
        self.taken.update(self.letters.values())
        for dim in sorted(model.dimensions, key=lambda dim: (len(dim) > 1, dim.startswith("#"))):
            if not dim.startswith("#"):
                self.letter(dim)
        self.theta = self.fresh("θ", "Θ")

    def spelling(self, name: str) -> str:
        return self._spelled(name, self.greek)

    def _spelled(self, name: str, greek: bool) -> str:
        stem, digits = re.findall(r"(?s)^(.*?)([0-9]*)$", name)[0]
        letter = GREEK.get(stem) if greek and stem != "pi" else None
        return letter + digits if letter and letter + digits not in self.declared else printable(name)

    def variable(self, name: str) -> Math:
        return Name(self.spelling(name))

    def element(self, name: str, subscripts: Iterable[Math], tag: str | None = None) -> Math:
        """Also of the latents that the compiler adds, such as `y#gap`."""
        stem, _, added = name.lstrip("#").partition("#")
        return indexed(self.variable(stem), subscripts, Word(added or tag or "") if added or tag else None)

    def fresh(self, *choices: str) -> Math:
        """The first choice that is not the user's."""
        text = next((choice for choice in choices if choice not in self.taken), choices[0])
        while text in self.taken:
            text += "∗"
        return Name(text)

    def letter(self, dim: str) -> str:
        if dim not in self.letters:
            own = "q" if dim == "#nodes" else "" if dim.startswith("#") else dim[0].lower()
            choices = [each for each in own + SPARE_LETTERS if each.isalpha() and each not in UNCLEAR_LETTERS]
            numbered = f"j{len(self.letters)}"
            self.letters[dim] = next((each for each in choices if each not in self.taken), numbered)
            self.taken.add(self.letters[dim])
        return self.letters[dim]

    def index(self, dim: str, in_use: Sequence[Math] = ()) -> Math:
        text = self.letter(dim)
        while Name(text) in in_use:
            text += "′"
        return Name(text)

    def indices(self, dims: Iterable[str]) -> list[Math]:
        found: list[Math] = []
        for dim in dims:
            found.append(self.index(dim, found))
        return found

    def labels(self, dim: str | None) -> tuple[tree.LabelText, ...] | None:
        """Those that the text fixes."""
        dimension = self.model.dimensions.get(dim or "")
        return None if dimension is None or dimension.settable else dimension.labels

    def size(self, dim: str) -> Math:
        if dim.startswith("#") and (labels := self.labels(dim)):
            return number(len(labels))
        name = Name(printable(dim.lstrip("#")))
        return name if len(dim) == 1 else Fenced(name, "|", "|")


def label(value: tree.LabelText) -> Math:
    return number(value) if isinstance(value, int) else Word(f"“{printable(value)}”")
