"""Folders that TFDS wrote come as TFDS reads them, with channels first."""

import numpy as np
import PIL.Image
import pytest

import torch_tfrecord as tfr
from tests.features.files import RGB, SMOOTH, VARIANTS
from tests.index.conftest import tfds  # noqa: F401
from tests.payloads import encoded, noise, one_batch


@pytest.fixture
def prepare(tf, tfds, tmp_path):  # noqa: F811
    def prepare(features, samples):
        """The folder, and the samples that TFDS reads from it."""
        folder, features = tmp_path / "toy" / "1.0.0", tfds.features.FeaturesDict(features)
        folder.mkdir(parents=True)
        with tf.io.TFRecordWriter(str(folder / "toy-train.tfrecord-00000-of-00001")) as writer:
            for sample in samples:
                writer.write(features.serialize_example(sample))
        splits = [tfds.core.SplitInfo("train", shard_lengths=[len(samples)], num_bytes=0)]
        tfds.folder_dataset.write_metadata(
            data_dir=folder, features=features, split_infos=splits, filename_template=None, check_data=False
        )
        return folder, list(tfds.builder_from_directory(folder).as_dataset(split="train").as_numpy_iterator())

    prepare.features = tfds.features
    return prepare


def test_an_image_of_unknown_channels_has_those_that_it_stores(tf, prepare):
    files = [encoded(SMOOTH.convert(mode)) for mode in ("RGBA", "RGB", "LA", "L", "1")]
    files += [encoded(RGB.quantize(8)), encoded(RGB.quantize(8), transparency=3), encoded(noise(4, 5, dtype=np.uint16))]
    files += [encoded(RGB, transparency=RGB.getpixel((0, 0)))]
    files += [encoded(RGB.convert("L"), transparency=RGB.convert("L").getpixel((0, 0)))]
    files += [tf.image.encode_png(noise(4, 5, channels, dtype=np.uint16)).numpy() for channels in (2, 3, 4)]
    files += [image for name, image in VARIANTS.items() if name.startswith(("png", "bmp"))]
    files += [encoded(PIL.Image.new(mode, (8, 8)), "JPEG") for mode in ("L", "RGB")]
    folder, theirs = prepare({"a": prepare.features.Image(shape=(None,) * 3)}, [{"a": file} for file in files])
    expected = [sample["a"].transpose(2, 0, 1).tolist() for sample in theirs]
    assert [len(image) for image in expected[:4]] == [4, 3, 2, 1]
    assert [len(sample["a"]) for sample in tfr.TFRecordDataset(folder)] == list(map(len, expected))
    assert [image.tolist() for image in one_batch(folder)["a"]] == expected
    assert tfr.decode_image(files[0], mode=None).tolist() == expected[0]


def test_an_empty_sequence_of_images_has_the_declared_shape(prepare, tmp_path):
    kinds = {
        "masks": ((6, 5, 1), np.uint8),
        "widths": ((None, 5, 3), np.uint8),
        "sizes": ((None, None, 3), np.uint8),
        "channels": ((6, 5, None), np.uint8),
        "depths": ((6, 5, 1), np.uint16),
    }
    made = prepare.features
    features = {name: made.Sequence(made.Image(shape=shape, dtype=dtype)) for name, (shape, dtype) in kinds.items()}
    features["video"] = made.Video((None, 6, 5, 3))
    frames = {name: noise(6, 5, shape[2] or 4, dtype=dtype) for name, (shape, dtype) in kinds.items()}
    frames["video"] = noise(6, 5, 3)
    folder, theirs = prepare(features, [{name: [one] * n for name, one in frames.items()} for n in (0, 2)])
    for ours, sample in zip(tfr.TFRecordDataset(folder), theirs, strict=True):
        for name, images in sample.items():
            np.testing.assert_array_equal(ours[name].numpy(), images.transpose(0, 3, 1, 2), name, strict=True)
    assert next(iter(tfr.TFRecordDataset(folder, batch_size=1)))["masks"].shape == (1, 0, 1, 6, 5)
    assert one_batch(folder)["masks"].shape == (2, 2, 1, 6, 5)
    stored = {"masks": tfr.TFRecordDataset(folder).features["masks"]}
    copied = tfr.write_shards(tmp_path / "copy", [{"masks": []}], features=stored)
    assert next(iter(tfr.TFRecordDataset(copied)))["masks"].shape == (0, 1, 6, 5)


def test_a_uint64_keeps_its_top_bit(prepare, tmp_path):
    made, large = prepare.features, np.array([2**64 - 1, 2**63, 7], np.uint64)
    features = {"a": made.Tensor(shape=(3,), dtype=np.uint64), "b": made.Tensor(shape=(None,), dtype=np.uint64)}
    features |= {"c": made.Scalar(np.uint64), "d": made.Sequence(made.Scalar(np.uint64))}
    folder, _ = prepare(features, [{"a": large, "b": large, "c": large[0], "d": large}])
    for files in folder, tfr.reshard(folder, tmp_path / "copy"):
        (sample,) = tfr.TFRecordDataset(files)
        assert [sample[name].tolist() for name in "abd"] == [large.tolist()] * 3 and sample["c"].item() == 2**64 - 1
