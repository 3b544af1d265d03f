"""How much memory a fit may use, and how many rows that is. Sizes are reckoned, not measured, so that fits repeat."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from emdsl.runtime.base.faults import InputError, option

_SIZE = re.compile(r"\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_LEAST_MEMORY = 100_000
_UNKNOWN_MACHINE_BYTES = 8 << 30
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

_MOST_PRODUCT_FEATURES = 256
_PART_ROWS = (256, 500_000)
_PIECE_ROWS = (2048, 2_000_000)
_SAMPLE_ROWS = (4000, 150_000)


def parse_memory(memory: object) -> int:
    """Bytes, from a number of them or from text such as 400MB or 1.5GiB."""
    found = _SIZE.fullmatch(f"{memory:f}" if isinstance(memory, float) else str(memory))
    if not found:
        raise InputError(f"memory must be a size such as 400MB or 2GB, not {memory!r}")
    number, prefix, binary = found.groups()
    size = int(float(number) * (1024 if binary else 1000) ** (" kmgt".index(prefix.lower()) if prefix else 0))
    if size < _LEAST_MEMORY:
        raise InputError(f"memory must be at least {show_bytes(_LEAST_MEMORY)}; {memory!r} is {size} bytes")
    return size


def show_bytes(size: float) -> str:
    power = min((len(str(int(size))) - 1) // 3, 4)
    return f"{size / 1000**power:.4g}{' kMGT'[power]}B"


def machine_memory() -> int:
    """Of the machine, or of the container if that has less."""
    sizes = []
    with suppress(AttributeError, ValueError, OSError):
        sizes.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _CONTAINER_LIMITS:
        with suppress(ValueError, OSError):
            sizes.append(int(Path(path).read_text()))
    return min(sizes, default=_UNKNOWN_MACHINE_BYTES)


def _within(rows: int, bounds: tuple[int, int]) -> int:
    return min(max(rows, bounds[0]), bounds[1])


@dataclass(frozen=True)
class Budget:
    """A quarter of the memory is for samples, a quarter for parts that stay prepared, and half for those in use."""

    memory: int
    wanted: Mapping[int, bool]  # the columns read, and whether each holds labels
    pass_width: int  # the numbers that an E-step makes for each row
    built: int = 0  # the columns of designs

    @property
    def row_bytes(self) -> int:
        """A row as it is read, checked and prepared: copies of its cells, their products, and one-hot labels."""
        cells, labels = len(self.wanted) + self.built, sum(self.wanted.values())
        return 8 * (8 + 6 * cells + min(cells * (cells + 1) // 2, _MOST_PRODUCT_FEATURES) + 8 * labels)

    @property
    def unit_row_bytes(self) -> int:
        """A row of a unit, all of whose E-step is in memory at once."""
        return self.row_bytes + 32 * self.pass_width

    @property
    def unit_rows(self) -> int:
        return max(self.memory // self.unit_row_bytes, _PART_ROWS[0])

    @property
    def part_rows(self) -> int:
        return min(_within(self.memory // 8 // self.row_bytes, _PART_ROWS), self.unit_rows)

    @property
    def piece_bytes(self) -> int:
        return self.memory // 8

    @property
    def piece_rows(self) -> int:
        """Read at once. A label may be a Python string by then."""
        return _within(self.piece_bytes // (8 * len(self.wanted) + 64 * sum(self.wanted.values()) + 16), _PIECE_ROWS)

    @property
    def kept_rows(self) -> int:
        return self.memory // 4 // self.row_bytes

    @property
    def sample_rows(self) -> int:
        return _within(self.kept_rows, _SAMPLE_ROWS)

    def parts_at_once(self, longest: int) -> int:
        each = self.row_bytes if longest <= self.part_rows else self.unit_row_bytes
        return max(1, self.memory // 2 // (longest * each))

    def too_large(self, what: str, rows: int, how_many: str) -> InputError:
        return InputError(
            f"{what} must be in memory at once, and has {how_many} {rows:,} rows. "
            f"The limit is {self.unit_rows:,} rows in {show_bytes(self.memory)}; "
            f"{rows:,} need {option('memory', show_bytes(1.01 * rows * self.unit_row_bytes))}."
        )
