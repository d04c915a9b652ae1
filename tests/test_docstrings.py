"""`help()` is enough for every public name: its docstring names each argument, and has an example that runs.

Examples are doctests. They start with `tfr`, `torch` and `np` imported, in a new folder that holds the files
of the `data` fixture.
"""

import ast
import doctest
import functools
import importlib
import inspect
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import torch_tfrecord as tfr

MODULES = ("queues", "writing.converters", "lightning", "transformers")
TRAINERS = ("lightning", "transformers")  # their callbacks' methods are the trainer's to call


def _is_ours(thing):
    return (getattr(thing, "__module__", None) or "").startswith("torch_tfrecord")


def _public(module):
    """The functions and classes in a module's `__all__`, by name."""
    things = {name: getattr(module, name) for name in module.__all__}
    return {name: thing for name, thing in things.items() if _is_ours(thing)}


def _members(kind):
    """The methods and properties that a class itself defines for its users."""
    members = {name: getattr(kind, name) for name in vars(kind) if not name.startswith("_")}
    members = {name: getattr(member, "fget", getattr(member, "func", member)) for name, member in members.items()}
    return {name: member for name, member in members.items() if inspect.isroutine(member) and _is_ours(member)}


def _arguments(thing):
    if inspect.isclass(thing) and not _is_ours(thing.__init__) and not _is_ours(thing.__new__):
        return []
    named = inspect.signature(thing).parameters.values()
    return [one.name for one in named if one.name != "self" and one.kind is not one.VAR_KEYWORD]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docstrings") / "data"
    words = ["cat", "dog", "bird"]
    samples = [
        {"id": n, "label": n % 3, "word": words[n % 3], "x": [n / 2, n / 4], "tokens": list(range(1, n % 4 + 2))}
        for n in range(100)
    ]
    tfr.write_shards(folder / "train", samples, records_per_shard=25)
    for label, word in enumerate(words):
        (folder / "photos" / word).mkdir(parents=True)
        Image.new("RGB", (48, 32), (100 * label, 0, 0)).save(folder / "photos" / word / "0.png")
    photos = [(folder / "photos" / word / "0.png").read_bytes() for word in words]
    tfr.write_shards(folder / "images", [{"image": photo, "label": label} for label, photo in enumerate(photos)])
    (folder / "cities.csv").write_text(
        "city,people,area\nOslo,717710,454.0\nBergen,291940,465.3\nBodø,53712,1395.0\n", "utf-8"
    )
    (folder / "lines.txt").write_text("one fish\ntwo fish\nred fish\nblue fish\n")
    (folder / "rows.bin").write_bytes(bytes(range(20)))
    return folder


@pytest.fixture
def folder(data, tmp_path, monkeypatch):
    shutil.copytree(data, tmp_path / "data")
    monkeypatch.chdir(tmp_path)


def _check(name, thing, needs_example=True):
    text = inspect.getdoc(thing) or ""
    assert text, f"{name} has no docstring"
    assert [one for one in _arguments(thing) if not re.search(rf"\b{one}\b", text)] == [], f"{name} leaves these out"
    names = {"tfr": tfr, "torch": torch, "np": np}
    example = doctest.DocTestParser().get_doctest(text, names, name, str(Path(inspect.getfile(thing))), 0)
    assert example.examples or not needs_example, f"{name} has no example"
    report = []
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert not runner.run(example, out=report.append).failed, "".join(report)


@functools.cache
def _names():
    """Those of the trainers' modules are left out, since importing a trainer takes seconds."""
    modules = [tfr, *(importlib.import_module(f"torch_tfrecord.{name}") for name in MODULES if name not in TRAINERS)]
    return {name: thing for module in modules for name, thing in _public(module).items()}


def test_editors_see_the_same_names_as_programs():
    (block,) = [node for node in ast.parse(inspect.getsource(tfr)).body if isinstance(node, ast.If)]
    seen = {
        one.asname: getattr(importlib.import_module(line.module), one.name) for line in block.body for one in line.names
    }
    assert seen == {name: getattr(tfr, name) for name in tfr.__all__}


@pytest.mark.parametrize("name", _names())
def test_a_public_name_is_explained(name, folder):
    _check(name, _names()[name])


_METHODS = {
    f"{name}.{member}": method
    for name, kind in _names().items()
    if inspect.isclass(kind) and not kind.__module__.startswith("torch_tfrecord.features")  # specs are only declared
    for member, method in _members(kind).items()
    if not any(member in vars(base) for base in kind.__mro__[1:] if base in (dict, object))
}


@pytest.mark.parametrize("name", _METHODS)
def test_a_public_method_is_explained(name, folder):
    method = _METHODS[name]
    if name.endswith("to_pandas"):
        pytest.importorskip("pandas")
    _check(name, method, needs_example=bool(_arguments(method)) and not name.startswith("Format."))


@pytest.mark.slow
@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_trainers_callback_is_explained(trainer, folder):
    pytest.importorskip(trainer)
    _check("Resume", importlib.import_module(f"torch_tfrecord.{trainer}").Resume)
