"""The examples that ship with emdsl."""

from __future__ import annotations

import shlex
import shutil
import textwrap
from importlib.resources import files
from pathlib import Path

from emdsl.runtime.api.keywords import refuse_unknown_name
from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.files import read_json_object

COPIED = ("model.em", "data.csv", "example.json")


def example_folders() -> dict[str, Path]:
    return {path.parent.name: path.parent for path in sorted(Path(str(files("emdsl.examples"))).glob("*/example.json"))}


def list_examples() -> str:
    folders = example_folders()
    indent = max(map(len, folders), default=0) + 2
    width = max(shutil.get_terminal_size().columns - 1, indent + 30)
    entries = (
        textwrap.fill(
            read_json_object(folder / "example.json")["about"],
            width,
            initial_indent=name.ljust(indent),
            subsequent_indent=" " * indent,
        )
        for name, folder in folders.items()
    )
    return "\n".join([*entries, "", "Copy one, with its data: emdsl examples NAME"])


def copy_example(name: str, target: Path) -> str:
    """Copy an example into a folder, unless that would overwrite a file, and say how to run it."""
    folders = example_folders()
    if name not in folders:
        raise refuse_unknown_name("example", name, folders)
    for file in COPIED:
        if (target / file).exists() or (target / file).is_symlink():
            raise InputError(f"{target / file} exists already; name another folder: emdsl examples {name} FOLDER")
    target.mkdir(parents=True, exist_ok=True)
    for file in COPIED:
        shutil.copyfile(folders[name] / file, target / file)
    example = read_json_object(target / "example.json")
    command = shlex.join(["emdsl", "fit", str(target / "model.em"), str(target / "data.csv"), *example.get("args", [])])
    return f"{example['about']}\nData: {example['credit']}\n\nCopied to {target}. To fit it:\n  {command}"
