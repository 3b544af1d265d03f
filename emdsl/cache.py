"""Compiled models on disk, so that a repeated fit starts without the compiler.

An entry is named by a hash of the model, of emdsl's own source and of the Python version. It holds a checksum, the
fitter's text and its bytecode. An entry that cannot be read, verified or written is simply compiled again.
"""

from __future__ import annotations

import hashlib
import marshal
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from types import CodeType
from typing import NamedTuple

import emdsl.grammar
from emdsl.runtime.base.files import write_atomically

MOST_ENTRIES = 256
CHECKSUM_BYTES = 32


class Compiled(NamedTuple):
    key: str
    python: str
    bytecode: CodeType


def compiled(text: str, name: str, translate: Callable[[], str]) -> Compiled:
    """The fitter for the model `text` in a file called `name`. `translate` gives its Python, if the cache cannot."""
    key = hashlib.sha256(_compiler_stamp() + ascii((name, text)).encode()).hexdigest()[:32]
    with suppress(OSError, RuntimeError):  # RuntimeError: there is no home directory
        stored = (cache_folder() / f"{key}.fitter").read_bytes()
        content = stored[CHECKSUM_BYTES:]
        if stored[:CHECKSUM_BYTES] == _checksum(key, content):
            return Compiled(key, *marshal.loads(content))
    python = translate()
    bytecode = compile(python, f"<fitter {name} {key[:8]}>", "exec", dont_inherit=True)
    with suppress(OSError, RuntimeError):
        _store(key, marshal.dumps((python, bytecode)))
    return Compiled(key, python, bytecode)


def cache_folder() -> Path:
    if chosen := os.environ.get("EMDSL_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "emdsl"


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _store(key: str, content: bytes) -> None:
    folder = cache_folder()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_atomically(folder / f"{key}.fitter", _checksum(key, content) + content)
    for old in sorted(folder.glob("*.fitter"), key=os.path.getmtime)[:-MOST_ENTRIES]:
        old.unlink(missing_ok=True)


@cache
def _compiler_stamp() -> bytes:
    stamp = hashlib.sha256(MAGIC_NUMBER)
    for root in (Path(__file__).parent, Path(emdsl.grammar.__file__).parent):
        for folder, inner, names in os.walk(root):
            inner[:] = sorted(set(inner) - {"__pycache__", "examples"})
            for name in sorted(names):
                if name.endswith((".py", ".lark")):
                    stamp.update(name.encode() + Path(folder, name).read_bytes())
    return stamp.digest()
