"""A fitter that needs no emdsl: the model's code, and below it the modules of the runtime that it imports."""

from __future__ import annotations

import re

from emdsl.version import runtime_sources, runtime_version

RUNTIME_IMPORTS = re.compile(r"^import emdsl\n\nemdsl\.require_runtime\(.*\)\n((?:.+\n)+)", re.MULTILINE)
IMPORTED_MODULE = re.compile(r"^ *from (emdsl\.runtime[\w.]*) import \(?\s*(\w+)", re.MULTILINE)
IMPORTER = "emdsl.runtime.base.embedding"
LAST_SECTION = "\nSPEC = specification()"
RULE = "# " + "-" * 118
RUNTIME_HEADING = f"""{RULE}
# Below is the runtime, which is the same for every model: whole modules of emdsl, each under its own name.
{RULE}"""


def _modules_reached(python: str) -> list[str]:
    """The modules that `python` imports, directly or not, with the packages that hold them."""
    sources, waiting = runtime_sources(), [python]
    reached: set[str] = set()
    while waiting:
        for module, first in IMPORTED_MODULE.findall(waiting.pop()):
            parts = f"{module}.{first}".split(".")
            new = {".".join(parts[:depth]) for depth in range(len(parts) + 1)} & sources.keys() - reached
            reached |= new
            waiting += [sources[name] for name in new]
    return sorted(reached)


def standalone_text(slim: str) -> str:
    """The standalone form of a fitter that imports emdsl's runtime. Any other fitter is standalone already."""
    imports = RUNTIME_IMPORTS.search(slim)
    if not imports:
        return slim
    sources, package = runtime_sources(), "emdsl_runtime_" + runtime_version().partition("+")[2]
    model, _, description = slim.replace(f"\n{imports[0]}", "", 1).rpartition(LAST_SECTION)
    modules = [f"RUNTIME[\"{name}\"] = r'''\n{sources[name]}'''" for name in _modules_reached(imports[1])]
    importer = sources[IMPORTER].partition("from __future__ import annotations\n")[2]
    sections = [
        model.rstrip(),
        f"{RUNTIME_HEADING}\n\nRUNTIME = {{}}",
        *modules,
        importer.strip(),
        f'EmbeddedRuntime("{package}", "{runtime_version()}", RUNTIME).install()\n\n'
        + imports[1].replace("from emdsl.runtime", f"from {package}")
        + LAST_SECTION
        + description,
    ]
    return "\n\n\n".join(sections)
