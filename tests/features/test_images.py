"""`Image` gives the right pixels for JPEGs and PNGs in every mode, and clear errors for damaged ones."""

import io
import random
import struct

import numpy as np
import PIL.Image
import pytest

import torch_tfrecord as tfr
from tests import wire
from tests.features.files import RGB, SMOOTH, chunk, distance, planes
from tests.payloads import encoded, noise, one_batch, write
from torch_tfrecord import Image, Sequence, VarLen
from torch_tfrecord.errors import BadRow
from torch_tfrecord.features.images import decode_one
from torch_tfrecord.formats.base import NoRoom, Request
from torch_tfrecord.formats.example import ExampleDecoder
from torch_tfrecord.records import Records

MODES = ["L", "LA", "RGB", "RGBA"]
FILES = {
    **{f"png {mode}": encoded(SMOOTH.convert(mode)) for mode in MODES},
    "png 1 bit": encoded(RGB.convert("1")),
    "png palette": encoded(RGB.quantize(16)),
    "png palette with alpha": encoded(SMOOTH.quantize(16)),
    "png grey with a clear colour": encoded(RGB.convert("L"), transparency=RGB.convert("L").getpixel((0, 0))),
    "jpeg": encoded(RGB, "JPEG"),
    "jpeg 4:4:4": encoded(RGB, "JPEG", subsampling=0),
    "jpeg progressive": encoded(RGB, "JPEG", progressive=True),
    "jpeg grey": encoded(RGB.convert("L"), "JPEG"),
    "jpeg CMYK": encoded(RGB.convert("CMYK"), "JPEG"),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", FILES)
def test_every_kind_of_file_gives_pillows_pixels_in_every_mode(read, name, mode):
    picture = PIL.Image.open(io.BytesIO(FILES[name]))
    if mode == "L" and picture.format == "JPEG":
        picture.draft("L", None)  # the stored luma, as in TensorFlow
    expected = picture.convert("RGBA").convert(mode)
    assert distance(read([FILES[name]], Image(mode))[0], planes(expected)) <= name.startswith("jpeg")


@pytest.mark.parametrize("name", FILES)
def test_rgb_agrees_with_tensorflow(tf, read, name):
    jpeg = name.startswith("jpeg")
    theirs = (
        tf.io.decode_jpeg(FILES[name], 3, dct_method="INTEGER_ACCURATE") if jpeg else tf.io.decode_png(FILES[name], 3)
    )
    assert distance(read([FILES[name]], Image())[0], planes(theirs)) <= jpeg


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_sixteen_bits_keep_their_high_byte(tf, read, channels):
    pixels = noise(5, 4, channels, dtype=np.uint16)
    assert distance(read([tf.io.encode_png(pixels).numpy()], Image(MODES[channels - 1]))[0], planes(pixels >> 8)) == 0


@pytest.mark.parametrize("name", ["jpeg", "jpeg grey", "png palette", "png RGBA"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_size_is_height_then_width(read, name, mode):
    whole = read([FILES[name]], Image(mode))[0].permute(1, 2, 0).squeeze(2).numpy()
    expected = PIL.Image.fromarray(whole).resize((9, 5), PIL.Image.Resampling.BILINEAR)
    assert distance(read([FILES[name]], Image(mode, (5, 9)))[0], planes(expected)) == 0


def test_images_of_different_sizes_batch_as_bytes_as_a_list_or_resized(read):
    images = [encoded(noise(2, 3, 3)), FILES["jpeg"]]
    assert read(images, "bytes") == images
    assert [image.shape for image in read(images, Image())] == [(3, 2, 3), (3, 21, 37)]
    assert read(images, Image(size=8)).shape == (2, 3, 8, 8)


def test_lists_and_sequences_of_images_are_padded(tmp_path):
    pixels = noise(2, 3, 3)
    png = encoded(pixels)
    path = write(tmp_path / "data", [({"a": [png, png]}, {"b": [[png], [png]]}), ({"a": [png]}, {"b": [[png]]})])
    batch = one_batch(path, {"a": VarLen(Image()), "b": Sequence(Image())})
    expected = np.array([[planes(pixels)] * 2, [planes(pixels), 0 * planes(pixels)]])
    assert distance(batch["a"], expected) == distance(batch["b"], expected) == 0


@pytest.mark.parametrize("other", [b"", bytes(12), encoded(RGB, "TIFF"), b"BM is not enough to make a bitmap"], ids=len)
def test_other_bytes_are_refused(read, other):
    with pytest.raises(tfr.FeatureError, match=r'record 1 .*"a": expected a JPEG, PNG, .*Raw'):
        read([FILES["jpeg"], other], Image())


@pytest.mark.parametrize("name", ["jpeg", "jpeg CMYK", "jpeg progressive", "png RGB"])
@pytest.mark.parametrize("stop", [20, -60])
def test_a_cut_image_is_corrupt(read, name, stop):
    with pytest.raises(tfr.CorruptRecordError, match=r'record 1 .*"a": the image is damaged'):
        read([FILES[name], FILES[name][:stop], FILES[name]], Image())


def test_a_jpeg_with_stray_bytes_between_its_segments_is_read(read):
    odd = FILES["jpeg"].replace(b"\xff\xdb", b"\0\0\xff\xdb", 1) + b"trailer"
    assert distance(read([odd], Image())[0], read([FILES["jpeg"]], Image())[0].numpy()) <= 1


def with_chunk(png, kind, body):
    """Insert a PNG chunk just before the end, where Pillow reads it after the pixels."""
    return png[:-12] + chunk(kind, body) + png[-12:]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_damage_gives_pixels_or_a_bad_row_and_nothing_else():
    rng, refused = random.Random(0), 0
    for _ in range(1500):
        data = bytearray(rng.choice(list(FILES.values())))
        if data[1:4] == b"PNG" and rng.random() < 0.7:
            kind = rng.choice(b"IHDR PLTE tRNS gAMA cHRM sRGB iCCP pHYs zTXt iTXt acTL fcTL fdAT eXIf".split())
            data = with_chunk(data, kind, bytes(rng.choices(b"\0\1a", k=rng.choice((0, 1, 3, 13, 26)))))
        else:
            data[rng.randrange(min(len(data), 200))] = rng.choice((0, 1, 2, 8, 0xC3, 0xFF))
        try:
            decode_one(data, rng.choice(MODES))
        except BadRow:
            refused += 1
    assert 100 < refused < 1400


def test_a_batch_with_no_images_has_the_usual_axes(tmp_path):
    batch = one_batch(write(tmp_path / "data", [{"c": [1]}] * 2), {"a": VarLen(Image()), "b": VarLen(tfr.Mask())})
    assert (batch["a"].shape, batch["b"].shape) == ((2, 0, 3, 0, 0), (2, 0, 0, 0))


@pytest.mark.parametrize(
    ("spec", "size"),
    [(Image(), 3 * 2**26), (Image("L", 8), 64), (tfr.Mask("int32"), 4 * 2**26), (tfr.CenterCrop(8), 3 * 64)],
    ids=str,
)
def test_the_decoded_size_is_asked_for_before_anything_is_decoded(spec, size):
    """The images are only headers, so decoding one would be an error."""
    header = FILES["png L"][:8] + chunk(b"IHDR", struct.pack(">IIB4x", 8192, 8192, 8)) + chunk(b"IDAT", b"")
    records, decoder = Records.of([wire.example({"a": [header]})] * 16), ExampleDecoder({"a": spec}, strict=False)
    with pytest.raises(NoRoom):
        decoder.decode(records, Request(room=16 * size - 1))
    with pytest.raises(BadRow, match="damaged"):
        decoder.decode(records.take([0]), Request(room=size))
