import struct

import numpy as np
from PIL import Image

import torch_tfrecord as tfr


def test_cifar10(run, tmp_path):
    (tmp_path / "data_batch_1.bin").write_bytes(bytes(3073 * 5))
    (tmp_path / "test_batch.bin").write_bytes(bytes(3073))
    out = tmp_path / "out"
    written = run("convert", "cifar10", tmp_path, out, "--records-per-shard", 2, "--compression", "GZIP", "--json").json
    assert {name: (len(split["shards"]), split["records"]) for name, split in written.items()} == {
        "train": (3, 5),
        "test": (1, 1),
    }
    assert written["train"]["shards"] == sorted(map(str, out.glob("train-*")))
    assert (out / "test-00000-of-00001").read_bytes()[:2] == b"\x1f\x8b"
    assert run("verify", out).status == 0


def test_mnist_with_one_split(run, tmp_path):
    (tmp_path / "t10k-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, 2, 3, 3) + bytes(18))
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 2) + bytes(2))
    result = run("convert", "mnist", tmp_path, tmp_path / "out")
    assert result.out.startswith(f"{tmp_path / 'out' / 'test'}-*: 2 records in 1 shard")
    assert (len(result.out.splitlines()), result.err) == (1, "")


def test_images(run, tmp_path):
    (tmp_path / "in" / "cat").mkdir(parents=True)
    Image.new("RGB", (5, 4), (1, 2, 3)).save(tmp_path / "in" / "cat" / "1.png")
    assert run("convert", "images", tmp_path / "in", tmp_path / "out", "--raw", "--name", "val").status == 0
    (sample,) = tfr.TFRecordDataset(tmp_path / "out" / "val-*")
    np.testing.assert_array_equal(sample["image"], np.full((4, 5, 3), (1, 2, 3)))


def test_given_classes_are_stored_and_outlast_a_new_index(run, tmp_path):
    (tmp_path / "in" / "cat").mkdir(parents=True)
    Image.new("L", (1, 1)).save(tmp_path / "in" / "cat" / "1.png")
    assert run("convert", "images", tmp_path / "in", tmp_path / "out", "--classes", 'dog,"ox, wild",cat').status == 0
    assert run("index", tmp_path / "out").status == 0
    dataset = tfr.TFRecordDataset(tmp_path / "out")
    assert ([int(sample["label"]) for sample in dataset], dataset.class_names) == (
        [2],
        {"label": ["dog", "ox, wild", "cat"]},
    )


def test_csv_takes_several_files_and_their_dialect(run, tmp_path):
    (tmp_path / "a").write_bytes("title\n007\tKöln\t-\n".encode("cp1252"))
    (tmp_path / "b").write_bytes(b"title\n008\tUlm\t2\n")
    flags = (
        r"--no-header --names zip,town,x --delimiter \t --skip-rows 1 --encoding cp1252 --na-values - --dtype zip=str"
    )
    assert run("convert", "csv", tmp_path / "a", tmp_path / "b", tmp_path / "out", *flags.split()).status == 0
    first, second = tfr.TFRecordDataset(tmp_path / "out")
    assert (first["zip"], first["town"], bool(first["x"].isnan()), second["x"]) == ("007", "Köln", True, 2)


def test_a_wrong_source_is_one_line(run, tmp_path):
    for kind in "cifar10", "mnist", "images", "csv":
        assert str(tmp_path / "none") in run("convert", kind, tmp_path / "none", tmp_path / "out").error
    assert not (tmp_path / "out").exists()
