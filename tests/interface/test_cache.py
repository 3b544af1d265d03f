import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from emdsl import cache


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("EMDSL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def answer(text, python):
    namespace = {}
    exec(cache.compiled(text, "model.em", lambda: python).bytecode, namespace)
    return namespace["x"]


def test_an_entry_serves_one_text_and_one_compiler(store, monkeypatch):
    assert [answer("a", "x = 1"), answer("a", "x = 2"), answer("b", "x = 3")] == [1, 1, 3]
    monkeypatch.setattr(cache, "_compiler_stamp", lambda: b"edited")
    assert answer("a", "x = 4") == 4


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-5], lambda b: b.replace(b"x = 1", b"x = 7")])
def test_a_damaged_entry_is_replaced(store, damage):
    answer("a", "x = 1")
    (entry,) = store.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [answer("a", "x = 2"), answer("a", "x = 3")] == [2, 2]


def test_a_cache_that_cannot_be_written_does_no_harm(store):
    store.write_text("a file, not a folder")
    assert [answer("a", "x = 1"), answer("a", "x = 2")] == [1, 2]


def test_concurrent_runs_agree_and_the_cache_stays_bounded(store, monkeypatch):
    monkeypatch.setattr(cache, "MOST_ENTRIES", 3)
    numbers = [*range(6)] * 20
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda number: answer(str(number), f"x = {number}"), numbers)) == numbers
    answer("last", "x = 0")
    assert len(list(store.iterdir())) <= 3


def modules_after(script):
    done = subprocess.run([sys.executable, "-c", f"{script}\nimport sys; print(*sys.modules)"], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return set(done.stdout.decode().splitlines()[-1].split())


def test_a_cached_fit_imports_no_compiler(run):
    run("check mixture.em")
    imported = modules_after("from emdsl.cli.main import main; assert main(['fit', 'mixture.em', 'data.csv']) == 0")
    assert "numpy" in imported and not imported & {"sympy", "lark", "pandas", "emdsl.compiler"}


def test_importing_emdsl_is_lazy():
    assert "numpy" not in modules_after("import emdsl")
