"""What is decoded ahead is bounded in bytes."""

import io

import PIL.Image
import pytest

import torch_tfrecord as tfr
from torch_tfrecord.formats.tfrecord import ExampleFormat


def png(side):
    file = io.BytesIO()
    PIL.Image.new("L", (side, side)).save(file, "PNG")
    return file.getvalue()


@pytest.mark.parametrize("threads", [0, 2])
@pytest.mark.parametrize("small", [0, 20])
def test_large_images_are_decoded_one_at_a_time_even_after_small_ones(tmp_path, monkeypatch, threads, small):
    images = [png(4)] * small + [png(2048)] * 16
    paths = tfr.write_shards(tmp_path / "a", ({"image": image} for image in images))
    large, decode = [], ExampleFormat.decode

    def counting(format, records, request):
        columns = decode(format, records, request)
        large.extend(None for image in columns["image"] if image.shape[-1] > 4)
        return columns

    monkeypatch.setattr(ExampleFormat, "decode", counting)
    samples = iter(tfr.TFRecordDataset(paths, {"image": tfr.Image()}, threads=threads))
    assert [next(samples)["image"].shape[-1] for _ in range(small + 1)] == [4] * small + [2048]
    assert 1 <= len(large) <= 1 + 2 * threads
    assert len(list(samples)) == 15
