"""The scripts in docs/guides/writing.md: parts from many processes, and a Parquet file."""

import runpy
import subprocess
import sys

import pytest

import torch_tfrecord as tfr
from tests.test_docs import script


def assert_four_parts(folder):
    dataset = tfr.TFRecordDataset(folder / "data" / "train-part*", scan=False)
    assert (len(dataset), dataset.features) == (4000, {"id": tfr.Fixed("int64"), "tokens": tfr.VarLen("int64")})
    found = [(int(sample["id"]), len(sample["tokens"])) for sample in dataset]
    assert found == [(number, 1 + number % (number // 1000 + 1)) for number in range(4000)]


def test_parts_from_a_process_pool_read_back_as_one_dataset(tmp_path):
    (tmp_path / "write_parts.py").write_text(script("write_parts.py"))
    subprocess.run([sys.executable, "write_parts.py"], cwd=tmp_path, check=True)
    assert_four_parts(tmp_path)


def test_the_parquet_recipe(tmp_path, monkeypatch):
    parquet, arrow = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")
    monkeypatch.chdir(tmp_path)
    parquet.write_table(arrow.table({"site": ["a", "b"]}), "clicks.parquet")
    (tmp_path / "recipe.py").write_text(script("from_parquet.py"))
    runpy.run_path("recipe.py")
    assert [sample["site"] for sample in tfr.TFRecordDataset("data")] == ["a", "b"]
