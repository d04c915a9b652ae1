import gzip
import os
import struct

import numpy as np
import pytest
import torch
from PIL import Image

import torch_tfrecord as tfr
from torch_tfrecord.writing.converters import convert_cifar10, convert_csv, convert_images, convert_mnist


def whole(files):
    return tfr.collate(list(tfr.TFRecordDataset(files, scan=False)))


def noise(*shape):
    return np.random.default_rng(sum(shape)).integers(0, 256, shape, np.uint8)


def write_cifar(folder, **counts):
    folder.mkdir(exist_ok=True)
    records = {name: noise(count, 3073) for name, count in counts.items()}
    for name, table in records.items():
        table[:, 0] %= 10
        table.tofile(folder / f"{name}.bin")
    return records


def write_idx(path, array, count=None):
    shape = (len(array) if count is None else count, *array.shape[1:])
    data = struct.pack(f">I{array.ndim}I", 0x800 + array.ndim, *shape) + array.tobytes()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


def save(path, picture):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path)


def test_cifar10_keeps_every_record_in_order(tmp_path):
    records = write_cifar(tmp_path / "cifar-10-batches-bin", data_batch_1=4, data_batch_2=3, test_batch=2)
    shards = convert_cifar10(tmp_path, tmp_path / "out", records_per_shard=3)
    assert [os.path.basename(path) for path in shards["train"]] == [f"train-0000{n}-of-00003" for n in range(3)]
    expected = {"train": np.concatenate(list(records.values())[:2]), "test": records["test_batch"]}
    for split, table in expected.items():
        batch = whole(tmp_path / "out" / f"{split}-*")
        assert batch["label"].dtype == torch.int64
        np.testing.assert_array_equal(batch["label"], table[:, 0])
        np.testing.assert_array_equal(batch["image"], table[:, 1:].reshape(-1, 3, 32, 32))


@pytest.mark.parametrize(("tail", "told"), [(b"\0" * 100, "truncated"), (b"\x0a" * 3073, "label is 10")])
def test_a_bad_cifar10_file_is_refused_and_spoils_nothing(tmp_path, tail, told):
    write_cifar(tmp_path, data_batch_1=2, test_batch=1)
    convert_cifar10(tmp_path, tmp_path / "out")
    with open(tmp_path / "data_batch_1.bin", "ab") as file:
        file.write(tail)
    with pytest.raises(tfr.DataError, match=f"data_batch_1.bin, record 2 .*{told}"):
        convert_cifar10(tmp_path, tmp_path / "out")
    assert len(whole(tmp_path / "out")["label"]) == 3


def test_a_gap_among_cifar10s_files_is_refused(tmp_path):
    write_cifar(tmp_path, data_batch_1=1, data_batch_3=1, test_batch=1)
    with pytest.raises(tfr.DataError, match=r"no data_batch_2\.bin"):
        convert_cifar10(tmp_path, tmp_path / "out")


def test_cifar10s_python_version_is_refused(tmp_path):
    (tmp_path / "data_batch_1").touch()
    with pytest.raises(tfr.DataError, match="binary version"):
        convert_cifar10(tmp_path, tmp_path / "out")


def test_mnist_as_tensorflow_reads_it(tmp_path, tf):
    images, labels = noise(5, 4, 6), noise(5) % 10
    for stem, suffix in ("train", ".gz"), ("t10k", ""):
        write_idx(tmp_path / f"{stem}-images-idx3-ubyte{suffix}", images)
        write_idx(tmp_path / f"{stem}-labels.idx1-ubyte{suffix}", labels)
    spec = {name: tf.io.FixedLenFeature([], tf.int64) for name in ("label", "height", "width", "depth")}
    shards = convert_mnist(tmp_path, tmp_path / "out")
    for split in "train", "test":
        payloads = next(iter(tf.data.TFRecordDataset(shards[split]).batch(10)))
        found = tf.io.parse_example(payloads, spec | {"image_raw": tf.io.FixedLenFeature([], tf.string)})
        assert [int(found[name][0]) for name in ("height", "width", "depth")] == [4, 6, 1]
        np.testing.assert_array_equal(found["label"], labels)
        np.testing.assert_array_equal(tf.io.decode_raw(found["image_raw"], tf.uint8), images.reshape(5, -1))


@pytest.mark.parametrize(
    ("spoil", "told"),
    [
        (lambda path: write_idx(path, noise(4)), "4 labels for the 5 images"),
        (lambda path: write_idx(path, noise(4), count=5), "gives 5 records, and it holds 4"),
        (lambda path: write_idx(path, noise(5, 2, 2)), "not an idx1 file"),
        (lambda path: path.write_text("<html>"), "HTML"),
        (lambda path: path.unlink(), "no train-labels"),
    ],
)
def test_idx_files_that_disagree_are_refused(tmp_path, spoil, told):
    write_idx(tmp_path / "train-images-idx3-ubyte", noise(5, 2, 2))
    write_idx(tmp_path / "train-labels-idx1-ubyte", noise(5))
    spoil(tmp_path / "train-labels-idx1-ubyte")
    with pytest.raises(tfr.DataError, match=told):
        convert_mnist(tmp_path, tmp_path / "out")


def test_one_set_of_emnist_is_converted(tmp_path):
    write_idx(tmp_path / "emnist-digits-test-images-idx3-ubyte.gz", noise(5, 2, 2))
    write_idx(tmp_path / "emnist-digits-test-labels-idx1-ubyte.gz", np.arange(5, dtype=np.uint8))
    assert whole(convert_mnist(tmp_path, tmp_path / "out")["test"])["label"].tolist() == [0, 1, 2, 3, 4]
    write_idx(tmp_path / "emnist-letters-test-images-idx3-ubyte.gz", noise(5, 2, 2))
    with pytest.raises(tfr.DataError, match="several datasets"):
        convert_mnist(tmp_path, tmp_path / "out")


def test_real_mnist(real_data, tmp_path):
    batch = whole(convert_mnist(real_data / "mnist", tmp_path)["test"])
    pixels = gzip.decompress((real_data / "mnist" / "t10k-images-idx3-ubyte.gz").read_bytes())[16:]
    assert batch["image_raw"].shape == (10_000, 28, 28, 1)
    assert batch["image_raw"].numpy().tobytes() == pixels
    assert batch["label"][:5].tolist() == [7, 2, 1, 0, 4]


@pytest.mark.parametrize("raw", [False, True])
def test_images_come_back_as_pillow_reads_them(tmp_path, raw):
    modes = {"b/1.png": "RGBA", "b/deep/2.BMP": "RGB", "b/3.gif": "P", "a [x]/4.tif": "CMYK", "a [x]/5.pgm": "L"}
    for number, (name, mode) in enumerate(modes.items()):
        save(tmp_path / "in" / name, Image.fromarray(noise(5 + number, 9, 3)).convert(mode))
    samples = list(tfr.TFRecordDataset(convert_images(tmp_path / "in", tmp_path / "out", raw=raw)["data"]))
    assert sorted(sample["filename"] for sample in samples) == sorted(modes)
    for sample in samples:
        with Image.open(tmp_path / "in" / sample["filename"]) as picture:
            expected = np.asarray(picture.convert("RGB"))
        np.testing.assert_array_equal(sample["image"] if raw else sample["image"].permute(1, 2, 0), expected)
        assert (sample["height"], sample["width"], sample["channels"]) == expected.shape
        assert sample["class_name"] == ["a [x]", "b"][sample["label"]] == sample["filename"].partition("/")[0]


def test_a_jpeg_is_stored_as_it_was(tmp_path):
    save(tmp_path / "in" / "a" / "1.jpg", Image.fromarray(noise(9, 9, 3)))
    (sample,) = tfr.TFRecordDataset(convert_images(tmp_path / "in", tmp_path / "out")["data"], {"image": "bytes"})
    assert sample["image"] == (tmp_path / "in" / "a" / "1.jpg").read_bytes()


def test_classes_are_mixed_in_an_order_that_repeats(tmp_path):
    for number in range(60):
        save(tmp_path / "in" / "abc"[number // 20] / f"{number}.png", Image.new("L", (1, 1)))
    first, second = (whole(convert_images(tmp_path / "in", tmp_path / out)["data"]) for out in ("one", "two"))
    assert first["filename"] == second["filename"]
    assert set(first["label"][:15].tolist()) == {0, 1, 2}


@pytest.mark.filterwarnings("error::UserWarning")
def test_images_are_found_by_their_bytes_and_other_files_are_passed_over(tmp_path):
    formats = {"b/1.jfif": "JPEG", "b/2": "PNG", "b/3.dib": "BMP", "b/4.x": "GIF", "b/5.x": "TIFF", "b/6.x": "WEBP"}
    for name in "a", "b":
        (tmp_path / "in" / name).mkdir(parents=True)
    for name, format in formats.items():
        Image.new("RGB", (1, 1)).save(tmp_path / "in" / name, format)
    (tmp_path / "in" / "b" / "loop").symlink_to(".")
    for name in "b/notes.txt", "b/.DS_Store", "README":
        (tmp_path / "in" / name).write_text("BMW, and other cars")
    batch = whole(convert_images(tmp_path / "in", tmp_path / "out")["data"])
    assert (sorted(batch["filename"]), batch["label"].tolist()) == (list(formats), [1] * 6)


def test_no_image_is_left_out_unasked(tmp_path):
    for name in "a/1.png", "2.png":
        save(tmp_path / "in" / name, Image.new("L", (1, 1)))
    with pytest.raises(tfr.DataError, match=r'no class\'s folder: "2\.png"'):
        convert_images(tmp_path / "in", tmp_path / "out")
    assert whole(convert_images(tmp_path / "in", tmp_path / "out", classes=["a"])["data"])["filename"] == ["a/1.png"]
    (tmp_path / "in" / "a" / "3.HEIC").touch()
    with pytest.raises(tfr.DataError, match=r'cannot be converted: "a/3\.HEIC"'):
        convert_images(tmp_path / "in", tmp_path / "out", classes=["a"])


@pytest.mark.parametrize(("name", "keep"), [("1.jpg", 900), ("1.png", 900), ("1.bmp", 900), ("1.jpg", 0)])
def test_a_cut_image_is_named(tmp_path, name, keep):
    save(tmp_path / "in" / "a" / name, Image.fromarray(noise(64, 64, 3)))
    os.truncate(tmp_path / "in" / "a" / name, keep)
    with pytest.raises(tfr.DataError, match=f"a/{name}: .*Replace the file"):
        convert_images(tmp_path / "in", tmp_path / "out")
    assert os.listdir(tmp_path / "out") == []


def test_images_need_classes_and_an_output_outside_them(tmp_path):
    save(tmp_path / "in" / "1.png", Image.new("L", (1, 1)))
    with pytest.raises(tfr.DataError, match="Give each class a folder"):
        convert_images(tmp_path / "in", tmp_path / "out")
    with pytest.raises(tfr.DataError, match="outside"):
        convert_images(tmp_path, tmp_path / "out")


def test_csv_keeps_each_type(tmp_path):
    text = 'n,x,wide,flag,note\n-9007199254740993,0.1,16777217.25,true,"a\nb"\n2,,,false,\n3,1e3,0,true,猫\n'
    (tmp_path / "a.csv").write_text(text, encoding="utf-8")
    batch = whole(convert_csv(tmp_path / "a.csv", tmp_path / "out", records_per_shard=2)["data"])
    assert batch.pop("note") == ["a\nb", "", "猫"]
    expected = {
        "n": torch.tensor([-9007199254740993, 2, 3]),
        "x": torch.tensor([0.1, torch.nan, 1000]),
        "wide": torch.tensor([16777217.25, torch.nan, 0], dtype=torch.float64),
        "flag": torch.tensor([True, False, True]),
    }
    torch.testing.assert_close(batch, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("dtypes", "told"), [({"c": "str"}, 'no column is called "c"'), ({"a": "text"}, "one of")])
def test_wrong_column_types_are_refused(tmp_path, dtypes, told):
    (tmp_path / "a.csv").write_text("a,b\n1,2\n")
    with pytest.raises(ValueError, match=told):
        convert_csv(tmp_path / "a.csv", tmp_path / "out", dtypes=dtypes)


def test_a_bad_row_stops_the_conversion(tmp_path):
    (tmp_path / "a.csv").write_text("a,b\n" + "1,2\n" * 200 + "1,2,3\n")
    with pytest.raises(tfr.DataError, match="line 202"):
        convert_csv(tmp_path / "a.csv", tmp_path / "out", records_per_shard=10)
    assert os.listdir(tmp_path / "out") == []


def test_real_csv_as_pandas_reads_it(real_data, tmp_path):
    pandas = pytest.importorskip("pandas")
    frame = pandas.read_csv(real_data / "csv" / "winequality-red.csv", sep=";")
    batch = whole(convert_csv(real_data / "csv" / "winequality-red.csv", tmp_path)["data"])
    assert list(batch) == list(frame)
    for name, column in batch.items():
        np.testing.assert_allclose(column, frame[name], rtol=1e-7)
