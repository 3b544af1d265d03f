"""The `%%em` magic of a notebook."""

from __future__ import annotations

import keyword
from typing import Any

from emdsl.language.errors import ModelError
from emdsl.loading import loads


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext emdsl`."""
    from IPython.core.error import UsageError

    def em(line: str, cell: str) -> Any:
        """`%%em NAME` compiles the cell as a model, and calls it NAME, or `model` where no name is given."""
        name = line.strip() or "model"
        if not name.isidentifier() or keyword.iskeyword(name):
            raise UsageError(f"%%em takes the name of a variable, as in %%em mixture; got '{name}'")
        try:
            shell.user_ns[name] = loads(cell)
        except ModelError as fault:
            raise UsageError(str(fault)) from None  # shown without a traceback
        return shell.user_ns[name]

    shell.register_magic_function(em, "cell", "em")
