"""Models as modules, compiled in memory."""

from __future__ import annotations

import linecache
import sys
from contextlib import suppress
from html import escape
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any
from warnings import warn

from emdsl.cache import Compiled, compiled
from emdsl.runtime.api.listing import html_grid
from emdsl.runtime.base.faults import InputError, entry_point
from emdsl.runtime.base.files import FilePath, read_text_file
from emdsl.version import runtime_version

if TYPE_CHECKING:
    from emdsl.derivation_view import DerivationView


class ModelModule(ModuleType):
    """A fitter: the module that `emdsl compile` writes, with `fit`, `select`, `load` and `simulate`."""

    def __init__(self, text: str, filename: str, fitter: Compiled) -> None:
        super().__init__(_module_name(fitter))
        self.__model__, self.__filename__, self.__python__ = text, filename, fitter.python
        # The text is for tracebacks and `inspect.getsource`.
        self.__file__ = place = fitter.bytecode.co_filename
        linecache.cache[place] = (len(fitter.python), None, fitter.python.splitlines(keepends=True), place)
        exec(fitter.bytecode, vars(self))

    def python(self, slim: bool = False) -> str:
        """The source of the standalone fitter; or with `slim`, of the model's own code alone."""
        from emdsl.standalone import standalone_text

        return self.__python__ if slim else standalone_text(self.__python__)

    def derivation(self) -> DerivationView:
        """The derivation of the algorithm. It prints as text, and displays itself in a notebook."""
        from emdsl.derivation_view import DerivationView

        return DerivationView(self._model_text(), self.__filename__)

    def _model_text(self) -> str:
        return self.SPEC.source if _is_python(self.__filename__) else self.__model__

    def __reduce__(self) -> tuple[Any, ...]:
        return _module_for, (self.__model__, self.__filename__)

    def _repr_html_(self) -> str:
        rows = [[each.name, ", ".join(each.dims), each.domain, each.update] for each in self.SPEC.parameters]
        table = html_grid([["parameter", "dimensions", "domain", "update"], *rows], labelled=4)
        return f"<div><pre>{escape(self._model_text().strip())}</pre>{table}</div>"

    def __repr__(self) -> str:
        names = ", ".join(parameter.name for parameter in self.SPEC.parameters)
        return f"<emdsl model {self.__filename__}, with parameters {names}>"


@entry_point
def load(path: FilePath) -> ModelModule:
    """Compile a `.em` file, or run a `.py` fitter that `emdsl compile` wrote."""
    text = read_text_file(path)
    model = _module_for(text, str(path))
    if _is_python(str(path)) and runtime_version() not in text:
        warn(f"{path} is from another version of emdsl, so only its model was used; compile it again", stacklevel=3)
    return model


@entry_point
def loads(text: str) -> ModelModule:
    """Compile a model from its text."""
    if not isinstance(text, str):
        raise InputError(f"loads takes a model's text, not {type(text).__name__}; emdsl.load takes a path")
    return _module_for(text, "<model>")


def _module_for(text: str, filename: str) -> ModelModule:
    fitter = compiled(text, Path(filename).name, lambda: _fitter_text(text, filename))
    name = _module_name(fitter)
    model = sys.modules.get(name)
    if not isinstance(model, ModelModule):
        model = ModelModule(text, filename, fitter)
        model.FITTER.module = model  # by which its fits are pickled
        sys.modules[name] = model
    return model


def _fitter_text(text: str, filename: str) -> str:
    """The Python source for a model, or for a file that is a fitter already."""
    if _is_python(filename):
        model = _model_in_fitter(text, filename)
        if runtime_version() in text:
            return text
        text = model
    from emdsl.compiler import compile_source

    return compile_source(text, filename)


def _model_in_fitter(python: str, filename: str) -> str:
    """The text of the model, which a fitter of any version holds as `Spec(source="".join(LINES), ...)`."""
    import ast

    with suppress(SyntaxError, ValueError, TypeError):
        for node in ast.walk(ast.parse(python)):
            match node:
                case ast.Call(ast.Name("Spec"), keywords=[ast.keyword("source", ast.Call(args=[lines])), *_]):
                    return "".join(ast.literal_eval(lines))
    raise InputError(f"{filename} is not a fitter written by emdsl compile. If it was one, compile it again")


def _is_python(filename: str) -> bool:
    return filename.endswith(".py")


def _module_name(fitter: Compiled) -> str:
    return f"emdsl_model_{fitter.key[:16]}"
