"""Whatever `tf.io.decode_image` decodes, we decode."""

import io
import random
import subprocess
import sys

import numpy as np
import PIL.Image
import pytest

import torch_tfrecord as tfr
from tests.features.files import RGB, SMOOTH, VARIANTS, distance, planes
from tests.payloads import encoded, noise, one_batch, write
from torch_tfrecord.features import image_files

MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
IMPORTS_IN_THREADS = """
import pickle, sys, threading
import torch_tfrecord as tfr

late = []
class Watch:
    def find_spec(name, *rest):
        if threading.current_thread() is not threading.main_thread():
            late.append(name)
sys.meta_path.insert(0, Watch)

path, count = sys.argv[1], int(sys.argv[2])
for spec in (tfr.Image("RGBA", 8), tfr.RandomResizedCrop(8, flip=True), tfr.CenterCrop(8, 9)):
    assert len(list(pickle.loads(pickle.dumps(tfr.TFRecordDataset(path, {"a": spec}, threads=2))))) == count
undecoded = tfr.TFRecordDataset(path, {"a": "bytes"}, threads=2, transform=lambda s: {"a": tfr.decode_image(s["a"])})
assert len(list(undecoded)) == count
assert not late, late
"""


def tensorflows(tf, image):
    if image.startswith(b"\xff\xd8"):
        return planes(tf.io.decode_jpeg(image, 3, dct_method="INTEGER_ACCURATE"))
    return planes(tf.io.decode_image(image, expand_animations=False))


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_tensorflows_pixels(tf, read, name):
    theirs = tensorflows(tf, VARIANTS[name])
    (ours,) = read([VARIANTS[name]], tfr.Image(MODES[len(theirs)]))
    assert distance(ours, theirs) <= ("CMYK" in name)


@pytest.mark.parametrize("name", ["big_iccp", "bad_ancillary_crc", "gif", "bmp", "webp"])
def test_a_reported_file_gives_tensorflows_pixels(tf, real_data, name):
    path = str(real_data / "cases" / "images" / f"{name}.tfrecord")
    images = one_batch(path, {"image": "bytes"})["image"]
    for ours, image in zip(one_batch(path, {"image": tfr.Image()})["image"], images, strict=True):
        assert distance(ours, planes(tf.io.decode_image(image, 3, expand_animations=False))) == 0


def test_a_tfds_folder_of_bmps_is_decoded(tf, real_data):
    folder = real_data / "cases" / "tfds" / "image_bmp" / "1.0.0"
    images = one_batch(str(folder), {"image": "bytes"}, split="train")["image"]
    assert any(image.startswith(b"BM") for image in images)
    for ours, image in zip(one_batch(str(folder), split="train")["image"], images, strict=True):
        assert distance(ours, tensorflows(tf, image)) == 0


def test_a_bmp_with_a_palette_gives_its_colours_where_tensorflow_gives_its_indices(read):
    picture = RGB.quantize(20)
    assert distance(read([encoded(picture, "BMP")], tfr.Image())[0], planes(picture.convert("RGB"))) == 0


@pytest.mark.parametrize("shape", [(5, 7), (8, 16, 2), (300, 200, 3), (9, 600, 4), (90, 160, 3), (16, 40, 3)])
@pytest.mark.parametrize("options", [{"lossless": True}, {"distance": 2.0, "usecontainer": True}], ids=len)
def test_jpeg_xl_gives_tensorflows_pixels(tf, read, shape, options):
    image = pytest.importorskip("imagecodecs").jpegxl_encode(noise(*shape), **options)
    theirs = tensorflows(tf, image)
    assert distance(read([image], tfr.Image(MODES[len(theirs)]))[0], theirs) <= ("distance" in options)


@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_a_jpeg_repacked_as_jpeg_xl_is_turned_as_tensorflow_turns_it(tf, read, orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    image = pytest.importorskip("imagecodecs").jpegxl_encode_jpeg(encoded(RGB, "JPEG", exif=exif))
    assert distance(read([image], tfr.Image())[0], tensorflows(tf, image)) <= 1


def test_jpeg_xl_without_its_package_names_the_package(read, monkeypatch):
    monkeypatch.setattr(image_files, "HAS_JPEG_XL", False)
    with pytest.raises(tfr.FeatureError, match=r'record 0 .*"a": JPEG XL needs .*pip install imagecodecs'):
        read([b"\xff\x0a" + bytes(20)], tfr.Image())


@pytest.mark.parametrize("name", ["gif", "bmp", "bmp alpha", "webp", "png with a large profile"])
def test_a_cut_image_is_corrupt(read, name):
    with pytest.raises(tfr.CorruptRecordError, match=r'record 1 .*"a": the image is damaged'):
        read([VARIANTS[name], VARIANTS[name][:-60]], tfr.Image("RGBA"))


@pytest.mark.filterwarnings("ignore")
def test_damage_to_any_format_gives_pixels_or_our_error():
    rng, refused, images = random.Random(0), 0, list(VARIANTS.values())
    if image_files.HAS_JPEG_XL:
        encode = pytest.importorskip("imagecodecs").jpegxl_encode
        images += [encode(np.asarray(SMOOTH), usecontainer=boxed) for boxed in (False, True)]
    for _ in range(1500):
        data = bytearray(rng.choice(images))
        data[rng.randrange(min(len(data), rng.choice((60, 1000))))] = rng.choice((0, 1, 2, 8, 0xC3, 0xFF))
        try:
            tfr.decode_image(bytes(data[: rng.choice((None, None, 19, 30, 60))]), rng.choice(list(MODES.values())))
        except tfr.DataError:
            refused += 1
    assert 100 < refused < 1400


def test_decode_image_gives_what_the_spec_gives(read):
    jpeg = encoded(RGB, "JPEG")
    assert distance(tfr.decode_image(jpeg), planes(PIL.Image.open(io.BytesIO(jpeg)))) == 0
    assert distance(tfr.decode_image(bytearray(jpeg), "L", (4, 6)), read([jpeg], tfr.Image("L", (4, 6)))[0]) == 0
    with pytest.raises(tfr.CorruptRecordError, match=r"^the image is damaged"):
        tfr.decode_image(jpeg[:-60])
    with pytest.raises(TypeError, match="bytes"):
        tfr.decode_image([jpeg])


@pytest.mark.slow
def test_no_thread_imports_anything(tmp_path):
    images = [*VARIANTS.values()]
    if image_files.HAS_JPEG_XL:
        images.append(pytest.importorskip("imagecodecs").jpegxl_encode(np.asarray(RGB)))
    path = write(tmp_path / "data", [{"a": [image]} for image in images])
    command = [sys.executable, "-c", IMPORTS_IN_THREADS, path, str(len(images))]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
