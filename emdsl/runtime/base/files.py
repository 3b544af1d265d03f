"""Reading and writing the small files around a fit: models, starting values, saved fits."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from emdsl.runtime.base.faults import InputError

FilePath = str | os.PathLike[str]


def read_text_file(path: FilePath) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as fault:
        raise InputError(f"cannot read {path}: {fault.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"cannot read {path}: it is not UTF-8 text") from None


def read_json_object(path: FilePath) -> dict[str, Any]:
    try:
        content = json.loads(read_text_file(path))
    except json.JSONDecodeError as fault:
        raise InputError(f"{path}:{fault.lineno}:{fault.colno}: not valid JSON ({fault.msg})") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None
    if not isinstance(content, dict):
        raise InputError(f'{path} must hold a JSON object of values by name, such as {{"mu": [0, 1]}}')
    return content


def write_atomically(path: FilePath, content: bytes | str | Iterable[bytes]) -> None:
    """Write a file so that a reader, or a crash, finds either all of the old content or all of the new."""
    encoded = content.encode() if isinstance(content, str) else content

    def write_to(file: Path) -> None:
        with file.open("wb") as stream:
            stream.writelines([encoded] if isinstance(encoded, bytes) else encoded)

    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device must not be replaced
        write_to(Path(path))
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        write_to(draft)
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except OSError as fault:
        raise OSError(fault.errno, fault.strerror, os.fspath(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def check_output_paths(outputs: Iterable[str | None], inputs: Iterable[str | None]) -> None:
    """Refuse, before any work is done, an output that cannot be written or that would destroy another file in use."""
    in_use = [path for path in inputs if path]
    for output in filter(None, outputs):
        if os.path.isdir(output):
            raise InputError(f"cannot write {output}: it is a folder")
        if not Path(output).parent.is_dir():
            raise InputError(f"cannot write {output}: there is no folder {Path(output).parent}")
        if os.path.exists(output) and not os.path.isfile(output):
            continue
        if any(_is_same_file(output, other) for other in in_use):
            raise InputError(f"{output} would overwrite a file that this command uses; choose another name")
        in_use.append(output)


def _is_same_file(output: str, other: str) -> bool:
    if os.path.exists(output) and os.path.exists(other):
        return os.path.samefile(output, other)
    from fnmatch import fnmatch

    output, other = os.path.realpath(output), os.path.realpath(other)
    return output == other or fnmatch(output, other)  # data may be a pattern
