"""`RandomResizedCrop` and `CenterCrop` give torchvision's boxes and pixels, and the same crops after a resume."""

import io
import itertools

import numpy as np
import PIL.Image
import pytest
import torch
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from tests.features.files import RGB, VARIANTS, distance, planes
from tests.payloads import encoded, noise, one_batch, write
from torch_tfrecord.features import images as specs
from torch_tfrecord.features.images import FLIP, LENGTH, START

DEFAULTS = {"scale": (0.08, 1.0), "ratio": (3 / 4, 4 / 3)}
NOISE = PIL.Image.fromarray(noise(90, 120, 3))
PROGRESSIVE, END = encoded(NOISE, "JPEG", progressive=True), b"\xff\xd9"
FILES = {
    "4:2:0": encoded(NOISE, "JPEG"),
    "4:4:4 upright": encoded(NOISE.transpose(PIL.Image.Transpose.ROTATE_90), "JPEG", subsampling=0),
    "progressive": PROGRESSIVE,
    "progressive, first scan only": PROGRESSIVE[: PROGRESSIVE.index(b"\xff\xc4", PROGRESSIVE.index(b"\xff\xda"))] + END,
    "grey": encoded(NOISE.convert("L"), "JPEG"),
    "CMYK": encoded(NOISE.convert("CMYK"), "JPEG"),
    "odd sides": encoded(RGB, "JPEG"),
    "one pixel": encoded(noise(1, 1, 3), "JPEG"),
    "png": encoded(NOISE),
}


def opened(image):
    return PIL.Image.open(io.BytesIO(image)).convert("RGB")


@pytest.fixture
def windows(monkeypatch):
    """A list that collects the random windows that the decoder chooses."""
    found, random_windows = [], specs.random_windows

    def record(*arguments, **options):
        found.extend(result := random_windows(*arguments, **options))
        return result

    monkeypatch.setattr(specs, "random_windows", record)
    return found


def largest_gap(ours, theirs):
    """The Kolmogorov-Smirnov statistic of two equally long lists of numbers."""
    values = np.concatenate([ours, theirs])
    below = [np.searchsorted(np.sort(sample), values, "right") for sample in (ours, theirs)]
    return np.abs(below[0] - below[1]).max() / len(ours)


@pytest.mark.parametrize(
    ("shape", "bounds"),
    [
        ((375, 500), DEFAULTS),
        ((500, 100), DEFAULTS),
        ((3, 4), DEFAULTS),
        ((60, 60), {"scale": (0.9, 1.1), "ratio": (0.3, 2.0)}),
        ((10, 900), DEFAULTS),
        ((901, 10), DEFAULTS),
        ((30, 33), {"scale": (2.0, 3.0), "ratio": (0.5, 2.0)}),
    ],
    ids=str,
)
def test_boxes_have_torchvisions_distribution(torchvision, shape, bounds):
    count, image = 1500, torch.empty(1, *shape)
    torch.manual_seed(0)
    theirs = np.array([torchvision.transforms.RandomResizedCrop.get_params(image, **bounds) for _ in range(count)])
    sizes, keys = np.tile(shape, (count, 1)), np.arange(count, dtype=np.uint64)
    found = specs.random_windows(sizes, keys, (8, 8), **bounds, flip=True)
    ours = np.hstack([found[..., START], found[..., LENGTH]])

    def figures(top, left, height, width):
        return top, left, height, width, height * width, width / height, top + height, left + width, top - left

    # Draws from one distribution stay under 0.08 in all but one trial in 7,000.
    assert max(map(largest_gap, figures(*ours.T), figures(*theirs.T))) < 0.08
    assert (ours[:, :2] >= 0).all() and (ours[:, :2] + ours[:, 2:] <= shape).all()
    assert 0.45 < found[:, 1, FLIP].mean() < 0.55 and not found[:, 0, FLIP].any()


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("size", [(24, 33), (100, 64)], ids=str)
def test_a_random_crop_has_torchvisions_pixels(torchvision, read, windows, name, size):
    ours, picture = read([FILES[name]] * 12, tfr.RandomResizedCrop(size, flip=True)), opened(FILES[name])
    functional = torchvision.transforms.v2.functional
    for crop, window in zip(ours, windows[-12:], strict=True):
        box = *window[:, START].tolist(), *window[:, LENGTH].tolist()
        for source in (picture, torch.tensor(planes(picture))):
            theirs = functional.to_image(functional.resized_crop(source, *box, size, antialias=True))
            assert distance(crop, theirs.flip(2) if window[1, FLIP] else theirs) <= 1


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("size", "resize"), [(24, 27), (64, 64), (112, 128), ((20, 45), 31), (16, None), ((25, 95), None)], ids=str
)
def test_a_centre_crop_has_torchvisions_pixels(torchvision, read, name, size, resize):
    v2, picture = torchvision.transforms.v2, opened(FILES[name])
    theirs = v2.CenterCrop(size)(v2.Resize(resize)(picture) if resize else picture)
    assert distance(read([FILES[name]], tfr.CenterCrop(size, resize))[0], planes(theirs)) <= bool(resize)


@pytest.mark.parametrize("spec", [tfr.RandomResizedCrop(40, flip=True), tfr.CenterCrop(40, 45), tfr.Image()], ids=repr)
def test_the_pixels_are_the_same_without_the_library(read, monkeypatch, spec):
    images = [*FILES.values(), *VARIANTS.values()]
    usual = read(images, spec)
    monkeypatch.setattr(specs, "_agrees_with_pillow", lambda: False)
    assert all(itertools.starmap(torch.equal, zip(usual, read(images, spec), strict=True)))


@pytest.mark.skipif(tfr.backend() != "native", reason="the C core is not in use")
def test_no_python_runs_for_a_common_jpeg(read, monkeypatch):
    tfr.decode_image(FILES["grey"])  # the first image has Pillow check the library
    monkeypatch.setattr(specs, "image_files", None)
    assert read([FILES["4:2:0"], FILES["grey"], FILES["progressive"]], tfr.RandomResizedCrop(8)).shape == (3, 3, 8, 8)


@pytest.mark.parametrize("name", VARIANTS)
def test_crops_take_what_image_takes(read, name):
    (whole,) = read([VARIANTS[name]], tfr.Image())
    size = tuple(whole.shape[1:])
    assert torch.equal(read([VARIANTS[name]], tfr.CenterCrop(size))[0], whole)
    everything = tfr.RandomResizedCrop(size, scale=(1, 1), ratio=(size[1] / size[0],) * 2)
    assert torch.equal(read([VARIANTS[name]], everything)[0], whole)


@pytest.mark.parametrize("shape", [(1, 60_000), (60_000, 1)], ids=str)
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_thin_strip_gives_its_middle(read, shape, format):
    strip = np.zeros(60_000, np.uint8)
    strip[29_000:31_000] = 200
    image = encoded(strip.reshape(shape), format)
    assert distance(read([image], tfr.CenterCrop(224, 256))[0], np.full((3, 224, 224), 200)) <= 1
    assert distance(read([image], tfr.RandomResizedCrop(224))[0], np.full((3, 224, 224), 200)) <= 1


def test_a_cut_jpeg_is_corrupt_wherever_the_crop_falls(read):
    with pytest.raises(tfr.CorruptRecordError, match=r'record 1 .*"a": the image is damaged'):
        read([FILES["4:2:0"], FILES["4:2:0"][:-300]], tfr.CenterCrop(4))


def test_each_feature_of_each_record_has_one_crop_for_all_its_frames_whatever_shares_its_batch(tmp_path):
    jpeg, spec = FILES["4:2:0"], tfr.RandomResizedCrop(8, flip=True)
    record = {"a": [jpeg], "b": [jpeg], "list": [jpeg] * 2}, {"steps": [[jpeg]] * 2, "lists": [[jpeg] * 2] * 2}
    path = write(tmp_path / "data", [record] * 3)
    features = {"a": spec, "b": spec, "list": tfr.VarLen(spec), "steps": tfr.Sequence(spec)}
    features["lists"] = tfr.Sequence(tfr.VarLen(spec))
    batch = one_batch(path, features)
    clips = [batch[name][row].reshape(-1, 3 * 8 * 8) for name in features for row in range(3)]
    assert [len(clip.unique(dim=0)) for clip in clips] == [1] * 15
    assert len(torch.cat(clips)) == 30 and len(torch.cat(clips).unique(dim=0)) == 15
    *_, alone = tfr.TFRecordDataset(path, features, batch_size=2)
    assert all(torch.equal(alone[name][0], batch[name][2]) for name in features)


def test_a_video_is_cropped_as_torchvision_crops_it(torchvision, tmp_path, windows):
    frames = [encoded(noise(30, 40, 3, seed=seed), format) for seed, format in enumerate(["JPEG", "PNG", "JPEG"])]
    path = write(tmp_path / "data", [{"a": frames}] * 8)
    clips = one_batch(path, {"a": tfr.VarLen(tfr.RandomResizedCrop(12, flip=True))})["a"]
    video = torch.tensor(np.stack([planes(opened(frame)) for frame in frames]))
    for clip, window in zip(clips, windows[-24::3], strict=True):
        box = *window[:, START].tolist(), *window[:, LENGTH].tolist()
        theirs = torchvision.transforms.v2.functional.resized_crop(video, *box, (12, 12), antialias=True)
        assert distance(clip, theirs.flip(3) if window[1, FLIP] else theirs) <= 1


def test_a_single_image_has_the_crops_of_release_1_1(read, windows):
    read([FILES["png"]] * 2, tfr.RandomResizedCrop(8))
    assert [window[:, [START, LENGTH]].tolist() for window in windows[-2:]] == [
        [[1, 73], [34, 70]],
        [[9, 49], [61, 58]],
    ]


def test_a_mask_that_would_not_lie_over_a_random_crop_is_refused(tmp_path):
    path = write(tmp_path / "data", [{"a": [FILES["png"]], "b": [FILES["png"]], "mask": [FILES["grey"]]}])
    features = {"a": tfr.RandomResizedCrop(8), "mask": tfr.Mask(size=8)}
    with pytest.raises(ValueError, match=r'"mask" is resized whole.*crop of "a".*transform'):
        tfr.TFRecordDataset(path, features)
    assert one_batch(path, features | {"b": tfr.Image(size=8)})["mask"].shape == (1, 8, 8)
    assert one_batch(path, features | {"mask": tfr.Mask()})["mask"].shape == (1, 90, 120)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tfr.RandomResizedCrop(None), "size"),
        (lambda: tfr.RandomResizedCrop((3, 8, 8)), "size"),
        (lambda: tfr.RandomResizedCrop(8, scale=(1.0, 0.5)), "scale"),
        (lambda: tfr.RandomResizedCrop(8, scale=0.5), "scale"),
        (lambda: tfr.RandomResizedCrop(8, ratio=(0, 1)), "ratio"),
        (lambda: tfr.RandomResizedCrop(8, ratio=(1, float("nan"))), "ratio"),
        (lambda: tfr.CenterCrop(8, resize=0), "resize"),
        (lambda: tfr.Mask("float32"), "dtype"),
        (lambda: tfr.Image(stored_size=8), "stored_size"),
    ],
)
def test_a_bad_argument_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_crop_depends_on_the_seed_the_epoch_and_the_record_alone(tmp_path):
    files = [
        write(tmp_path / f"data-{shard}", [{"a": [FILES["4:2:0"]], "n": [10 * shard + n]} for n in range(10)])
        for shard in range(2)
    ]

    def crops(epoch=0, workers=0, **options):
        dataset = tfr.TFRecordDataset(files, {"a": tfr.RandomResizedCrop(8, flip=True), "n": "int64"}, **options)
        dataset.set_epoch(epoch)
        samples = DataLoader(dataset, None, num_workers=workers)
        return {int(sample["n"]): sample["a"].numpy().tobytes() for sample in samples}

    first = crops()
    assert first == crops(threads=2) == crops(workers=2) == crops(min_after_dequeue=5)
    assert len({*first.values(), *crops(epoch=1).values(), *crops(seed=1).values()}) == 60


def test_crops_repeat_after_a_resume(tmp_path):
    path = write(tmp_path / "data", [{"a": [FILES["4:2:0"]]}] * 12)

    def loader():
        dataset = tfr.TFRecordDataset(path, {"a": tfr.RandomResizedCrop(8)}, min_after_dequeue=5, num_epochs=2)
        return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(dataset, batch_size=4)

    first, second = loader(), loader()
    batches = iter(first)
    done, state = next(batches)["a"], first.state_dict()
    rest = torch.cat([batch["a"] for batch in batches])
    second.load_state_dict(state)
    assert torch.equal(torch.cat([batch["a"] for batch in second]), rest)
    assert len(torch.cat([done, rest]).unique(dim=0)) == 24
