"""`statistics` and `vocabulary`, beside pandas and NumPy."""

import gzip
import pickle
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import torch_tfrecord as tfr
from tests.conftest import examples
from torch_tfrecord import statistics as gathering
from torch_tfrecord.statistics import Accumulator, Detail, FeatureStatistics

QUANTILES = [0, 0.01, 0.25, 0.5, 0.9, 1]


def of_columns(folder, **columns):
    return tfr.TFRecordDataset(tfr.write_shards(folder / "data", [columns], batched=True, num_shards=3))


def commonest(values, most=None):
    return sorted(Counter(values).items(), key=lambda pair: (-pair[1], pair[0]))[:most]


def figures(found):
    return [np.asarray(one) for one in (found.min, found.max, found.mean, found.std, *found.quantile(QUANTILES))]


def assert_as_numpy(found, values, axis=None, rtol=1e-9):
    values = np.asarray(values, np.float64)
    expected = [function(values, axis) for function in (np.nanmin, np.nanmax, np.nanmean, np.nanstd)]
    np.testing.assert_allclose(figures(found), [*expected, *np.nanquantile(values, QUANTILES, axis)], rtol, 1e-12)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("winequality-red.csv", {"sep": ";"}),
        ("mtcars.csv", {}),
        ("partisan_lean_bom_crlf.csv", {}),
        ("iris.data", {"header": None}),
    ],
)
def test_a_real_table_is_as_pandas_says(real_data, name, options):
    frame = pytest.importorskip("pandas").read_csv(real_data / "csv" / name, **options)
    dataset = tfr.CSVDataset(real_data / "csv" / name)
    for (key, found), (_, column) in zip(dataset.statistics().items(), frame.items(), strict=True):
        assert (found.count, found.missing) == (column.count(), column.isna().sum())
        if column.dtype.kind in "if":
            assert_as_numpy(found, column.astype(found.type))
        if column.dtype.kind != "f":
            assert (found.top, found.distinct) == (commonest(column, 100), column.nunique())
            assert dataset.vocabulary(key) == [value for value, _ in commonest(column)]


def test_real_examples_with_gaps_are_as_protobuf_reads_them(real_data):
    (path,) = (real_data / "tfrecord" / "tfx-taxi").iterdir()
    records = [tfr.proto.Example.FromString(payload).features.feature for payload in tfr.read_records(path)]
    for name, found in tfr.TFRecordDataset(path).statistics().items():
        rows = [getattr(record[name], record[name].WhichOneof("kind") or "bytes_list").value for record in records]
        values = [value for row in rows for value in row]
        assert (found.count, found.missing) == (sum(map(bool, rows)), sum(not row for row in rows))
        if values and not isinstance(values[0], bytes):
            assert_as_numpy(found, values)
        if found.type != "float32":
            assert found.top == commonest(values, 100)


def test_real_images_are_measured_by_channel(real_data):
    path = real_data / "cifar10" / "test_batch.bin"
    found = tfr.FixedLengthDataset(path, {"label": tfr.Raw("uint8"), "image": tfr.Raw("uint8", (3, 32, 32))})
    pixels = np.fromfile(path, np.uint8).reshape(-1, 3073)[:, 1:].reshape(-1, 3, 1024).transpose(1, 0, 2).reshape(3, -1)
    image = found.statistics()["image"]
    np.testing.assert_allclose([image.mean, image.std], [pixels.mean(1), pixels.std(1)], 1e-6)
    np.testing.assert_allclose(image.quantile(0.3), np.quantile(pixels, 0.3, axis=1), atol=1)
    assert (image.mean.dtype, image.top) == (torch.float32, [])

    digits = np.frombuffer(gzip.decompress((real_data / "mnist" / "t10k-images-idx3-ubyte.gz").read_bytes())[16:], "u1")
    image = tfr.TFRecordDataset(real_data / "tfds" / "mnist" / "3.0.1", split="test").statistics(["image"])["image"]
    np.testing.assert_allclose([image.mean, image.std], [[digits.mean()], [digits.std()]], 1e-6)


@pytest.mark.parametrize("through", [lambda chain: chain, lambda chain: chain.map(dict)], ids=["columns", "samples"])
def test_a_vector_is_measured_along_its_last_axis_and_a_list_as_a_whole(tmp_path, through):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(50, 3)).astype(np.float32)
    x[4, 1] = np.nan
    tokens = [rng.integers(9, size=row % 4) for row in range(50)]
    boxes = [rng.random((row % 3 + 1, 4), np.float32) for row in range(50)]
    photos = [rng.integers(256, size=(3, 2 + row % 2, 9), dtype=np.uint8) for row in range(50)]
    samples = [dict(zip("xtbp", row, strict=True)) for row in zip(x, tokens, boxes, photos, strict=True)]
    files = tfr.write_shards(tmp_path / "a", samples, features={"p": tfr.Image(), "b": tfr.VarLen("float32", (4,))})
    found = through(tfr.TFRecordDataset(files)).statistics()
    assert_as_numpy(found["x"], x, 0, 1e-6)
    assert_as_numpy(found["t"], np.concatenate(tokens))
    assert_as_numpy(found["b"], np.concatenate(boxes), 0, 1e-6)
    assert_as_numpy(found["p"], np.concatenate([photo.reshape(3, -1) for photo in photos], axis=1), 1, 1e-6)
    assert [found[key].missing for key in "xtbp"] == [1, 13, 0, 0]


def test_padding_is_no_data(tmp_path):
    files = tfr.write_shards(tmp_path / "a", [{"t": [5] * (1 + row % 7), "n": row} for row in range(30)])
    plain, ragged = tfr.TFRecordDataset(files), tfr.TFRecordDataset(files, {"t": tfr.Ragged("int64"), "n": "int64"})
    for batches in (
        plain.batch(8, drop_last=True),
        plain.bucket("t", batch_size=4),
        plain.batch(8).map(dict),
        ragged.batch(8).map(dict),
        tfr.mix([plain.subset(0, 0.5).batch(4), plain.subset(0.5, 1).batch(4)], [9, 1]),
    ):
        assert repr(batches.statistics(["t", "n"])) == repr(plain.statistics(["t", "n"]))


def test_packed_padding_is_no_data_and_padding_that_cannot_be_told_is_refused(tmp_path):
    plain = tfr.TFRecordDataset(tfr.write_shards(tmp_path / "a", [{"t": [5] * (1 + row % 7)} for row in range(30)]))
    for rows in plain.pack(16), plain.pack({"t": 9}, split=False).batch(4), plain.pack(9).batch(4).map(dict):
        assert rows.statistics()["t"].top == plain.statistics()["t"].top
    with pytest.raises(ValueError, match="would count their padding"):
        plain.batch(8).map(lambda batch: {"t": batch["t"]}).statistics()


def test_large_numbers_keep_their_deviation(tmp_path):
    times = 1_700_000_000_000 + np.random.default_rng(0).integers(1000, size=200_000)
    assert_as_numpy(of_columns(tmp_path, time=times).statistics()["time"], times)


def test_odd_dtypes_and_values(tmp_path):
    half, huge = torch.tensor([1.5, 2.5, -1], dtype=torch.bfloat16), np.array([2**64 - 1, 2**64 - 1, 3], np.uint64)
    flags, edges = np.array([True, False, True]), np.array([-(2**63), 2**63 - 1, 2**63 - 1])
    found = of_columns(tmp_path, half=half, huge=huge, flag=flags, edges=edges, inf=np.array([1, np.inf, np.nan]))
    found = found.statistics()
    assert (found["half"].type, found["half"].mean, found["flag"].mean) == ("bfloat16", 1, 2 / 3)
    assert (found["huge"].max, found["huge"].top) == (2**64 - 1, [(2**64 - 1, 2), (3, 1)])
    assert found["edges"].top == [(2**63 - 1, 2), (-(2**63), 1)]
    assert (found["inf"].min, found["inf"].max, found["inf"].mean, found["inf"].missing) == (1, np.inf, np.inf, 1)


def test_quantiles_are_exact_up_to_a_million_values_and_fair_beyond():
    def measured(count):
        values = Accumulator(Detail())
        for part in np.array_split(np.arange(count, dtype=np.float64), 7):  # sorted, so that any bias shows
            values.add(part)
        return FeatureStatistics(values, count)

    assert measured(10**6).quantile([0.123456, 0.5]) == np.quantile(np.arange(10**6), [0.123456, 0.5]).tolist()
    np.testing.assert_allclose(measured(5 * 10**6).quantile(QUANTILES), np.array(QUANTILES) * 5e6, atol=100)


def test_memory_does_not_grow_with_the_data(monkeypatch):
    monkeypatch.setattr(gathering, "_MOST_SAMPLED", 10_000)
    monkeypatch.setattr(gathering, "MOST_DISTINCT", 2000)

    def peak(parts):
        ids, words = Accumulator(Detail()), Accumulator(Detail())
        tracemalloc.start()
        for part in range(parts):
            ids.add(np.arange(part * 70_000, (part + 1) * 70_000))
            words.add([f"{part} {word}" for word in range(20_000)])
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(24) < 1.2 * peak(8)


@pytest.mark.parametrize("as_column", [np.array, lambda values: list(map(str, values))], ids=["numbers", "words"])
def test_common_values_keep_exact_counts_among_too_many_distinct_ones(as_column):
    values = np.random.default_rng(0).integers(10, 10**9, 400_000)
    values[::100], values[1::300] = 7, 3
    gathered = Accumulator(Detail())
    gathered.add(as_column(values.tolist()))
    found = FeatureStatistics(gathered, len(values))
    assert (found.top, found.distinct) == (list(zip(as_column([7, 3]), [4000, 1334], strict=True)), None)


@examples(40)
@given(seed=st.integers(0, 99), width=st.sampled_from([(), (3,)]), kind=st.sampled_from(["int", "float", "word"]))
def test_where_chunks_end_changes_no_bit(seed, width, kind):
    rng = np.random.default_rng(seed)
    column = (
        rng.zipf(1.3, (500, *width))
        if kind != "float"
        else np.where(rng.random((500, *width)) < 0.1, np.nan, rng.normal())
    )
    column = list(map(str, column)) if kind == "word" else column * (rng.random(column.shape) if kind == "float" else 1)

    def result(cuts):
        values = Accumulator(Detail())
        for start, stop in zip([0, *cuts], [*cuts, 500], strict=True):
            values.add(column[start:stop])
        found = FeatureStatistics(values, 500)
        return found.count, found.top, [] if kind == "word" else [figure.tobytes() for figure in figures(found)]

    with pytest.MonkeyPatch.context() as patch:
        for module, name in (gathering, "_BLOCK_VALUES"), (gathering, "_MOST_SAMPLED"), (gathering, "_BLOCK_WORDS"):
            patch.setattr(module, name, 48)
        patch.setattr(gathering, "MOST_DISTINCT", 16)
        assert result([]) == result(sorted(rng.integers(500, size=9).tolist()))


def test_a_vocabulary_is_exact_ordered_and_feeds_a_lookup(tmp_path):
    ids = np.random.default_rng(0).zipf(1.05, 150_000) % 2**40
    dataset = of_columns(tmp_path, id=ids, word=list(map(str, ids)))
    for key, values in ("id", ids.tolist()), ("word", list(map(str, ids))):
        pairs = commonest(values)
        assert len(pairs) > gathering.MOST_DISTINCT
        vocabulary = dataset.vocabulary(key)
        assert vocabulary == [value for value, _ in pairs]
        assert dataset.vocabulary(key, max_size=9) == vocabulary[:9]
        assert dataset.vocabulary(key, min_count=30) == [value for value, count in pairs if count >= 30]
        (batch,) = tfr.TFRecordDataset(tmp_path / "data-*", {key: tfr.Lookup(vocabulary)}, batch_size=len(ids))
        assert [vocabulary[place] for place in batch[key].tolist()] == values


def test_whole_numbers_with_gaps_are_counted_though_they_are_floats(tmp_path):
    (tmp_path / "a.csv").write_text("zone,city,x\n7,Oslo,0.5\n,,1\n7,Bergen,2\n3,Oslo,3\n")
    dataset = tfr.CSVDataset(tmp_path / "a.csv")
    assert [type(zone) for zone in dataset.vocabulary("zone")] == [int, int]
    assert (dataset.vocabulary("zone"), dataset.vocabulary("city")) == ([7, 3], ["Oslo", "Bergen"])
    assert [found.missing for found in dataset.statistics().values()] == [1, 1, 0]
    with pytest.raises(ValueError, match='words or whole numbers, but "x"'):
        dataset.vocabulary("x")


def test_features_that_are_not_asked_for_are_not_decoded(tmp_path):
    files = tfr.write_shards(tmp_path / "a", [{"image": b"no image", "label": 3}] * 4)
    dataset = tfr.TFRecordDataset(files, {"image": tfr.Image(), "label": "int64"}, batch_size=2)
    assert dataset.statistics(["label"])["label"].top == [(3, 4)]
    assert sum(part.vocabulary("label") == [3] for part in dataset.split([1])) == 1
    with pytest.raises(tfr.DataError, match="record 0"):
        dataset.statistics()


def test_a_feature_that_one_part_lacks_is_missing_there_and_a_part_of_weight_0_is_no_data(tmp_path):
    a, b = of_columns(tmp_path / "a", x=np.arange(5)), of_columns(tmp_path / "b", y=np.arange(3))
    found = tfr.mix([a, b, a], [1, 1, 0]).statistics(["x"])["x"]
    assert (found.count, found.missing, found.mean) == (5, 3, 2)


def test_an_unknown_key_is_named_beside_those_that_there_are(tmp_path):
    dataset = of_columns(tmp_path, fare=np.arange(3))
    for chain in dataset, dataset.map(dict):
        with pytest.raises(ValueError, match=r'names "Fare".*have: "fare"'):
            chain.statistics(["Fare"])


def test_a_result_prints_as_a_table_with_text_escaped_and_pickles(tmp_path):
    found = of_columns(tmp_path, **{"a\x1b": np.arange(4), "word": ["x\ny", "x\ny", "z" * 99, ""]}).statistics()
    assert [line.split() for line in repr(pickle.loads(pickle.dumps(found))).splitlines()] == [
        ["feature", "type", "count", "missing", "min", "max", "mean", "std", "top"],
        [r"a\x1b", r"int64", r"4", r"0", r"0", r"3", r"1.5", r"1.118", r"0", r"(1),", r"1", r"(1),", r"2", r"(1)"],
        ["word", "str", "3", "1", r'"x\ny"', "(2),", f'"{"z" * 20}"...', "(1)"],
    ]
