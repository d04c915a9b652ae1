"""The core's short cuts change nothing: not the stored values, not the specs, and with threads not the bytes."""

import cProfile
import gzip
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given, settings, strategies as st

import torch_tfrecord as tfr
from tests.support import frame
from torch_tfrecord.writing import encoding

_SCALARS = [0, 1, -(2**63), 2**63, 0.5, 2.0**24 + 1, 1e39, True, "é", b"a", None, np.float32(2), np.int8(-1)]
_VALUES = st.sampled_from(
    [
        *_SCALARS,
        *([item] * length for item in _SCALARS[:10] for length in (1, 2)),
        *(
            np.ones(shape, dtype)
            for shape in ((), (0,), (2,), (1, 2), (2, 0))
            for dtype in ("i8", "u1", "f4", "f8", "?")
        ),
        *([], [[]], [[1, 2]], [1, 0.5], (1, 2), np.float64(0.1), torch.ones(2), bytearray(b"ab"), np.ones(4)[::2]),
        *(0.1, 1.7e9 + 0.25, 1e12, 1.7e18 + 512, 1e30, [0.5, 1.7e9 + 0.25]),
    ]
)
_SPECS = [None] * 6 + ["int8", "float32", "float64", "bool", "str", tfr.VarLen("float32"), tfr.VarLen("int64", (2,))]
_SPECS += [tfr.Fixed("int64", (2,), 0), tfr.Raw("float64"), tfr.Raw("uint8", (-1,)), tfr.Raw("float32", (2,))]


def outcome(values, spec, indexed):
    encoder = encoding.Encoder(spec and tfr.features.as_features({"x": spec}), indexed=indexed)
    try:
        return [encoder.encode({"x": value}) for value in values], indexed and encoder.features()
    except tfr.FeatureError as error:
        return str(error)


@settings(max_examples=600)
@given(st.lists(_VALUES, min_size=1, max_size=2), st.sampled_from(_SPECS))
def test_a_rule_stores_a_value_as_protobuf_would_have(values, spec):
    values = [values[0], *values, values[-1]]
    fast = outcome(values, spec, True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoding, "rule_for", lambda *_, **__: None)
        assert fast == outcome(values, spec, True)


@settings(max_examples=300)
@given(_VALUES, _VALUES.filter(lambda value: not isinstance(value, list) or value))
def test_in_one_file_a_record_does_not_depend_on_the_one_before(before, value):
    alone, after = outcome([value], None, False), outcome([before, value], None, False)
    if not isinstance(outcome([before], None, False), str):
        assert after == alone if isinstance(alone, str) else after[0][1:] == alone[0]


def test_usual_values_reach_python_only_once(monkeypatch):
    inferred = encoding.InferredFeature
    seen, accept = [], inferred.accept
    monkeypatch.setattr(inferred, "accept", lambda self, value: seen.append(self.name) or accept(self, value))
    sample = {"i": 1, "f": 0.5, "s": "a", "l": [1, 2], "a": np.ones((2, 2), "u1"), "t": torch.ones(2), "n": {"x": 1}}
    encoder = encoding.Encoder()
    assert len({encoder.encode(sample) for _ in range(5)}) == 1
    assert seen == ["i", "f", "s", "l", "a", "t", "n/x"]


def test_the_work_for_sparse_names_grows_with_their_number_and_no_faster(tmp_path):
    def calls(names):
        with cProfile.Profile() as profile:
            tfr.write_shards(tmp_path / "a", ({"id": n, f"k{n}": 1} for n in range(names)))
        return sum(entry.callcount for entry in profile.getstats())

    calls(1)  # imports
    assert calls(1000) < 4.2 * calls(250)
    sparse = {f"k{n}": tfr.VarLen("int64") for n in range(250)}
    assert tfr.TFRecordDataset(tmp_path).features == {"id": tfr.Fixed("int64")} | sparse


@pytest.mark.parametrize("compression", [None, "gzip", "zlib"])
def test_threads_change_no_byte_even_if_the_caller_reuses_its_arrays(tf, tmp_path, monkeypatch, compression):
    monkeypatch.setattr("torch_tfrecord.writing.writer.WRITE_BYTES", 5000)
    images = np.random.default_rng(0).integers(0, 4, (60, 3, 16, 16), np.uint8)

    def samples():
        sample = {"image": np.empty((3, 16, 16), np.uint8), "photo": PIL.Image.new("L", (4, 4)), "id": np.zeros(1, int)}
        for number, image in enumerate(images):
            sample["image"][:], sample["id"][:] = image, number
            sample["photo"].paste(number, (0, 0, 4, 4))
            yield sample

    def write(threads):
        options = {"features": {"image": tfr.Image(), "photo": tfr.Image("L")}, "compression": compression}
        tfr.write_shards(tmp_path / str(threads) / "a", samples(), records_per_shard=35, threads=threads, **options)
        return {path.name: path.read_bytes() for path in (tmp_path / str(threads)).iterdir()}

    assert write(0) == write(1) == write(3)
    batch = tfr.collate(list(tfr.TFRecordDataset(tmp_path / "3")))
    assert np.array_equal(batch["image"], images)
    assert batch["id"][:, 0].tolist() == batch["photo"][:, 0, 0, 0].tolist() == list(range(60))
    paths = sorted(map(str, (tmp_path / "3").glob("a-*")))
    theirs = tf.data.TFRecordDataset(paths, (compression or "").upper())
    assert list(theirs.as_numpy_iterator()) == list(tfr.read_records(paths))


@pytest.mark.parametrize(("compression", "undo"), [("gzip", gzip.decompress), ("zlib", zlib.decompress)])
def test_compressed_parts_join_into_one_stream_whichever_thread_made_them(tmp_path, compression, undo):
    rng = np.random.default_rng(0)
    payloads = [rng.integers(0, 9, size, np.uint8).tobytes() for size in rng.integers(0, 100_000, 60)]
    written = {
        Path(*tfr.write_shards(tmp_path / "a", payloads, compression=compression, threads=threads)).read_bytes()
        for threads in (0, 1, 2, 5)
    }
    assert list(map(undo, written)) == [b"".join(map(frame, payloads))]


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_threads_may_share_a_writer(tmp_path, monkeypatch, compression):
    monkeypatch.setattr("torch_tfrecord.writing.writer.WRITE_BYTES", 50_000)
    samples = [{"id": number, "noise": os.urandom(20_000)} for number in range(200)]
    with tfr.TFRecordWriter(tmp_path / "a", compression) as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(writer.write, samples))
    found = tfr.TFRecordDataset(tmp_path / "a", {"id": "int64", "noise": "bytes"})
    assert sorted((int(s["id"]), s["noise"]) for s in found) == [tuple(sample.values()) for sample in samples]
