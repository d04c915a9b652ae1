"""`Mask` gives the values that an image of one channel stores."""

import numpy as np
import PIL.Image
import pytest
import torch

import torch_tfrecord as tfr
from tests.features.files import RGB, grey_png
from tests.payloads import encoded, noise, one_batch, write
from torch_tfrecord.features.image_files import is_mask

CLASSES = noise(6, 9) % 21


def with_palette(values):
    picture = PIL.Image.fromarray(values)
    picture.putpalette(noise(768).tobytes())
    return picture


@pytest.mark.parametrize(
    ("values", "image"),
    [
        (CLASSES, encoded(CLASSES)),
        (CLASSES, encoded(with_palette(CLASSES), transparency=0)),
        (CLASSES % 4, encoded(with_palette(CLASSES % 4), bits=2)),
        (CLASSES, encoded(with_palette(CLASSES), "GIF", optimize=False)),
        (CLASSES, encoded(with_palette(CLASSES), "BMP")),
        (noise(6, 9, dtype=np.uint16), encoded(noise(6, 9, dtype=np.uint16))),
        *((CLASSES % 2**bits, grey_png(CLASSES % 2**bits, bits)) for bits in (1, 2, 4)),
    ],
    ids=range(9),
)
def test_a_mask_holds_the_stored_values(read, values, image):
    masks = read([image, image], tfr.Mask("int64"))
    assert masks.dtype == torch.int64 and masks.tolist() == [values.tolist()] * 2


@pytest.mark.parametrize(
    ("name", "key", "values"), [("palette_mask", "mask", [0, 1, 15, 255]), ("png16", "depth", [100, 255, 500, 800])]
)
def test_a_reported_mask_keeps_its_values(real_data, name, key, values):
    path = str(real_data / "cases" / "images" / f"{name}.tfrecord")
    assert one_batch(path, {key: tfr.Mask("int32")})[key].unique().tolist() == values
    assert all(map(is_mask, one_batch(path, {key: "bytes"})[key]))


@pytest.mark.parametrize("size", [(3, 3), (12, 18), (5, 7), (11, 4)])
@pytest.mark.parametrize("stored", [np.uint8, np.uint16])
def test_size_takes_the_nearest_value(read, size, stored):
    values = noise(6, 9, dtype=stored)
    expected = PIL.Image.fromarray(values.astype(np.int32)).resize(size[::-1], PIL.Image.Resampling.NEAREST)
    assert read([encoded(values)], tfr.Mask("int32", size))[0].tolist() == np.asarray(expected).tolist()


@pytest.mark.parametrize("size", [None, 1])
def test_a_value_that_does_not_fit_is_an_error_even_where_resizing_would_drop_it(read, size):
    values = np.array([[500, 1, 1], [1, 1, 1], [1, 1, 1]], np.uint16)
    with pytest.raises(tfr.FeatureError, match=r'record 1 .*"a": the value 500 does not fit in uint8.*Mask\("int32"\)'):
        read([encoded(CLASSES), encoded(values)], tfr.Mask(size=size))


def test_colours_are_not_taken_for_classes(read):
    with pytest.raises(tfr.FeatureError, match=r'record 0 .*"a": expected an image of one channel, found 3.*Image'):
        read([encoded(RGB)], tfr.Mask())
    assert not any(map(is_mask, [encoded(RGB), encoded(CLASSES), encoded(RGB, "JPEG"), b"\x89PNG\r\n\x1a\n"]))


def test_masks_of_many_sizes_are_a_list_and_lists_of_masks_are_padded(read, tmp_path):
    assert [mask.shape for mask in read([encoded(CLASSES), encoded(CLASSES[:2])], tfr.Mask())] == [(6, 9), (2, 9)]
    path = write(tmp_path / "lists", [{"a": [encoded(CLASSES)] * 2}, {}])
    batch = one_batch(path, {"a": tfr.VarLen(tfr.Mask(size=(6, 9)), pad=255)})
    assert batch["a"].tolist() == [[CLASSES.tolist()] * 2, np.full((2, 6, 9), 255).tolist()]
