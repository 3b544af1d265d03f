"""The importer of a standalone fitter. Its text is copied there, and nothing in emdsl runs it."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType


class EmbeddedRuntime:
    """Serves the modules in `sources` under the name `package`.

    Where the very same runtime is installed, that is used instead, and brings emdsl's file readers, plots and reports.
    """

    def __init__(self, package: str, version: str, sources: dict[str, str]) -> None:
        self.package, self.sources = package, sources
        try:
            self.installed = import_module("emdsl.version").runtime_version() == version
        except ImportError:
            self.installed = False

    def install(self) -> None:
        sys.meta_path.insert(0, self)  # type: ignore[arg-type]

    def _own_name(self, name: str) -> str:
        return name.replace(self.package, "emdsl.runtime", 1)

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if not name.startswith(self.package) or self._own_name(name) not in self.sources:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def get_source(self, name: str) -> str:
        return self.sources[self._own_name(name)][1:].replace("from emdsl.runtime", f"from {self.package}")

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if self.installed:
            sys.modules[name] = import_module(self._own_name(name))
        else:
            exec(compile(self.get_source(name), self._own_name(name), "exec"), vars(module))
