import io
import random
import struct
import zlib

import numpy as np
import PIL.Image
import pytest

import torch_tfrecord as tfr
from tests.payloads import encoded, noise, one_batch, write
from torch_tfrecord import Image, Sequence, VarLen
from torch_tfrecord.errors import BadRow
from torch_tfrecord.formats.images import decode_images
from torch_tfrecord.records import Records

MODES = ["L", "LA", "RGB", "RGBA"]
SMOOTH = PIL.Image.fromarray(noise(3, 4, 4)).resize((37, 21), PIL.Image.Resampling.BICUBIC)
RGB = SMOOTH.convert("RGB")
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


@pytest.fixture
def read(tmp_path):
    return lambda images, spec: one_batch(write(tmp_path / "data", [{"a": [x]} for x in images]), {"a": spec})["a"]


def planes(picture):
    return np.atleast_3d(picture).transpose(2, 0, 1)


def distance(ours, theirs):
    assert ours.numpy().dtype == np.uint8 and ours.shape == theirs.shape
    return np.abs(ours.numpy().astype(int) - theirs).max()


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


@pytest.mark.parametrize("other", [b"", bytes(12), encoded(RGB, "GIF"), encoded(RGB, "BMP")], ids=len)
def test_other_bytes_are_refused(read, other):
    with pytest.raises(tfr.FeatureError, match=r'record 1 .*"a": expected a JPEG or PNG.*Raw'):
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
    """Just before the end, where Pillow reads it after the pixels."""
    chunk = struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
    return png[:-12] + chunk + png[-12:]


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
        records = Records.of([data])
        try:
            decode_images(Image(rng.choice(MODES)), records.data, records.spans)
        except BadRow:
            refused += 1
    assert 100 < refused < 1400
