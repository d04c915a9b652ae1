import datetime
import decimal
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st

import torch_tfrecord as tfr
from torch_tfrecord.writing import encoding, tables

pd = pytest.importorskip("pandas")
pa = pytest.importorskip("pyarrow")


def plain(value):
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, torch.Tensor) else value


def columns_of(folder, table, **options):
    dataset = tfr.TFRecordDataset(tfr.write_shards(folder / "data", table, **options))
    samples = list(dataset)
    return {name: [plain(sample[name]) for sample in samples] for name in dataset.features}


def in_each_form(table):
    return [table, table.to_batches(1), table.to_pandas(types_mapper=pd.ArrowDtype), [table[:1], table[1:1], table[1:]]]


def test_every_kind_of_column_comes_back_exactly_and_in_order(tmp_path):
    columns = {
        "text": pa.array(["é", "", "c"]),
        "id": pa.array([2**63 - 1, -(2**63), 123456789]),
        "wide": pa.array([0.1, 123456789.0, 1e300]),
        "single": pa.array([0.5, 0.25, -1], pa.float32()),
        "huge": pa.array([2**64 - 1, 0, 1], pa.uint64()),
        "small": pa.array([-3, 0, 3], pa.int8()),
        "flag": pa.array([True, False, True]),
        "blob": pa.array([b"\xff\0", b"", b"a"], pa.large_binary()),
        "kind": pa.array(["b", "a", "b"]).dictionary_encode(),
        "tokens": pa.array([[], [1, 2], [2**40]]),
        "scores": pa.array([[0.1], [0.2, 0.3], []]),
        "words": pa.array([["a"], [], ["b", ""]]),
        "pair": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int32(), 2)),
        "boxes": pa.array([[[1, 2]], [[3, 4], [5, 6]], [[7, 8]]]),
    }
    table = pa.table(columns)
    for form in *in_each_form(table), table.to_pandas():
        found = columns_of(tmp_path, form)
        assert (found, list(found)) == (table.to_pydict(), list(columns))
    (first, *_) = tfr.TFRecordDataset(tmp_path)
    dtypes = [first[name].dtype for name in ("wide", "single", "huge", "small", "flag", "pair")]
    assert dtypes == [torch.float64, torch.float32, torch.uint64, torch.int8, torch.bool, torch.int32]


def test_a_null_comes_back_as_no_value(tmp_path):
    columns = {"id": [None, 2**53 + 1, 0], "x": [0.1, None, 0.0], "s": ["", "a", None], "b": [None, True, False]}
    expected = {name: [[] if cell is None else [cell] for cell in column] for name, column in columns.items()}
    table = pa.table(columns | {"list": [[1], None, [2, 3]], "none": [None] * 3})
    for form in in_each_form(table):
        assert columns_of(tmp_path, form) == expected | {"list": [[1], [], [2, 3]], "none": [[]] * 3}
    masked = {"id": np.ma.array([7, 2**53 + 1, 0], mask=[True, False, False])}
    assert columns_of(tmp_path, masked, batched=True) == {"id": expected["id"]}
    nullable = {"id": "Int64", "x": "Float64", "s": "string", "b": "boolean"}
    for dtypes in nullable, dict.fromkeys(columns, object), nullable | {"s": "category"}:
        frame = pd.DataFrame({name: pd.Series(column, dtype=dtypes[name]) for name, column in columns.items()})
        assert columns_of(tmp_path, frame) == expected


@pytest.mark.parametrize("dtype", ["float64", "float32", "int64", "int16", "uint8"])
@pytest.mark.parametrize("rows", [[[1, 2], [3], None], [None, [1, 2]], [[], [[1, 2]]], [[[1, 2]], None]])
def test_a_null_or_an_empty_list_adds_no_axis(tmp_path, dtype, rows):
    kind = pa.list_(pa.from_numpy_dtype(dtype))
    column = pa.array(rows, pa.list_(kind) if [[1, 2]] in rows else kind)
    assert columns_of(tmp_path, pa.table({"a": column})) == {"a": [row or [] for row in rows]}


def test_arrows_other_encodings_hold_nulls_too(tmp_path):
    runs = pa.RunEndEncodedArray.from_arrays([1, 2], pa.array([2**53 + 1, None]))
    table = pa.table({"runs": runs, "view": pa.array(["a", None], pa.string_view())})
    assert columns_of(tmp_path, table) == {"runs": [[2**53 + 1], []], "view": [["a"], []]}


@pytest.mark.parametrize(
    ("samples", "cause"),
    [
        (pa.table({"a": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int64()))}), "its type, map"),
        (pa.table({"a": pa.array([1], pa.time64("ns"))}), "its type, time64"),
        (pd.DataFrame({"a": [1, 2]}, pd.Index([7, 8], name="a")), "two columns have this name"),
        (pd.DataFrame({"a": pd.Series([2.5, 2**53 + 1], dtype=object)}), "would round"),
        ([{"a": np.float16(1)}, {"a": 2049}], "would round"),
        ([{"a": np.array([1, 2])}, {"a": np.ma.masked_equal([5, -999], -999)}], "masked"),
        ([{"a": x} for x in np.ma.masked_equal([5.0, -999], -999)], "masked"),
    ],
)
def test_no_value_is_changed_or_dropped_on_the_way(tmp_path, samples, cause):
    with pytest.raises(tfr.FeatureError, match=f'"a": .*{cause}'):
        tfr.write_shards(tmp_path / "data", samples)


def test_an_index_that_a_column_repeats_is_written_once(tmp_path):
    assert columns_of(tmp_path, pd.DataFrame({"id": [7, 8]}).set_index("id", drop=False)) == {"id": [7, 8]}


def test_a_category_of_whole_numbers_with_a_gap_stays_whole(tmp_path):
    frame = pd.DataFrame({"id": pd.Categorical.from_codes([0, -1], [2**53 + 1])})
    assert columns_of(tmp_path, frame) == {"id": [[2**53 + 1], []]}


def test_an_id_column_with_a_gap_is_exact_or_refused(tmp_path):
    frame = pd.DataFrame({"id": [123456789, None]})
    np.testing.assert_array_equal(columns_of(tmp_path, frame)["id"], [123456789, np.nan])
    rounded = 'feature "id": the value 123456789(.0)? does not fit in float32'
    for rows in frame.to_dict("records"), [{"id": np.nan}, {"id": 123456789}], [{"id": [1.0]}, {"id": [123456789.0]}]:
        with pytest.raises(tfr.FeatureError, match=rounded):
            tfr.write_shards(tmp_path / "rows", rows)
    with pytest.raises(tfr.FeatureError, match=rounded), tfr.TFRecordWriter(tmp_path / "one") as writer:
        writer.write({"id": np.float64(1)})
        writer.write({"id": frame["id"][0]})
    assert columns_of(tmp_path, frame[:1], features={"id": "float32"}) == {"id": [123456792]}


def test_structs_and_nested_dicts_get_joined_names(tmp_path):
    rows = [{"a": {"b": 1, "c": {"d": "x"}}, "e": 0.5}, {"a": {"b": 2, "c": {"d": "y"}}, "e": 1.5}]
    expected = {"a/b": [1, 2], "a/c/d": ["x", "y"], "e": [0.5, 1.5]}
    for form in rows, pa.Table.from_pylist(rows), pd.DataFrame(rows):
        assert columns_of(tmp_path, form) == expected
    nested = {"a": {"b": np.array([1, 2]), "c": {"d": ["x", "y"]}}, "e": [0.5, 1.5]}
    assert columns_of(tmp_path, [nested], batched=True) == expected
    with pytest.raises(tfr.FeatureError, match='"a/b": two values'):
        tfr.write_shards(tmp_path / "twice", [{"a/b": 1, "a": {"b": 2}}])


def test_a_named_index_is_a_column(tmp_path):
    frame = pd.DataFrame({"user": ["a", "b"], "x": [1, 2]})
    assert columns_of(tmp_path, frame.set_index("user")) == frame.to_dict("list")
    assert columns_of(tmp_path, frame[1:]) == {"user": ["b"], "x": [2]}


@pytest.mark.parametrize("index", [["ann", "bo"], pd.date_range("2020", periods=2), [[0, 1], ["ann", "bo"]]], ids=str)
def test_an_index_with_no_name_is_left_out_only_if_it_numbers_the_rows(tmp_path, index):
    assert columns_of(tmp_path, pd.DataFrame({"x": [1, 2]}, [7, 3])) == {"x": [1, 2]}
    with pytest.raises(tfr.FeatureError, match=r"no name .*reset_index"):
        tfr.write_shards(tmp_path / "a", pd.DataFrame({"x": [1, 2]}, index))


def test_a_period_is_not_taken_for_the_number_that_arrow_holds(tmp_path):
    frame = pd.DataFrame({"x": pd.period_range("2020-01", periods=2, freq="M")})
    table = pa.Table.from_pandas(frame)
    periods = table["x"].chunk(0)
    nested = pa.ListArray.from_arrays([0, 2], periods), pa.StructArray.from_arrays([periods], ["month"])
    forms = [*in_each_form(table), pa.Table.from_pandas(frame.astype("category")), {"x": periods}]
    for form in *forms, *(pa.table({"x": column}) for column in nested):
        with pytest.raises(tfr.FeatureError, match=r'"x(/month)?": its type, Period, .*Convert it to text'):
            tfr.write_shards(tmp_path / "a", form, batched=True)
    frame.to_parquet(tmp_path / "in")  # a process that has made no Period in Arrow reads it as int64
    code = "import pyarrow.parquet as q, torch_tfrecord as t; t.write_shards('a', q.ParquetFile('in').iter_batches())"
    assert (
        "its type, Period"
        in subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True).stderr
    )


@pytest.mark.parametrize(
    ("kind", "item", "spec"),
    [
        (pa.int32(), 7, tfr.VarLen("int32")),
        (pa.float32(), 0.5, tfr.VarLen("float32")),
        (pa.float64(), 1700000000.1, tfr.VarLen(tfr.Raw("float64"))),
        (pa.string(), "é", tfr.VarLen("str")),
        (pa.list_(pa.int64()), [1, 2], tfr.VarLen("int64", (2,))),
    ],
    ids=str,
)
def test_uneven_nested_lists_become_feature_lists(tmp_path, monkeypatch, kind, item, spec):
    monkeypatch.setattr(tables, "_PART_ROWS", 2)  # so the first part is even
    rows = [[], [[item] * 2] * 2, [[item], [], [item] * 3], [[]], [[item]]]
    table = pa.table({"id": range(5), "x": pa.array(rows, pa.list_(pa.list_(kind))), "last": [True] * 5})
    for form in *in_each_form(table), table.to_pandas():
        found = columns_of(tmp_path, form)
        assert (found, list(found)) == (table.to_pydict(), table.column_names)
        assert tfr.TFRecordDataset(tmp_path).features["x"] == tfr.Sequence(spec)
    assert (
        columns_of(tmp_path, pd.DataFrame({"x": rows}))
        == columns_of(tmp_path, {"x": rows}, batched=True)
        == {"x": rows}
    )
    assert columns_of(tmp_path, iter([table[:1], table[2:]]))["x"] == [rows[0], *rows[2:]]
    with pytest.raises(tfr.FeatureError, match=r'"x": .*after row 1') as caught:
        tfr.write_shards(tmp_path / "iterator", iter([table]))
    assert f"features= as {tfr.Sequence(spec)!r}" in str(caught.value)


@pytest.mark.parametrize(
    "rows", [[[["a"]], [["b", "c"]]], [[[1], [2, 3]], [[0.1]]], [None, [[1], [2, 3]], None]], ids=str
)
def test_nested_lists_of_text_of_python_numbers_and_with_nulls(tmp_path, rows):
    for form in pa.table({"x": rows}), pd.DataFrame({"x": rows}):
        assert columns_of(tmp_path, form) == {"x": [row or [] for row in rows]}


def test_tensorflow_reads_uneven_lists_and_lists_of_structs(tf, tmp_path):
    table = pa.table({"visits": [[[1, 2], [3]]], "events": [[{"item": 1}, {"item": 3}]]})
    (payload,) = tfr.read_records(tfr.write_shards(tmp_path / "a", table))
    ragged = tf.io.RaggedFeature(tf.int64)
    context, lists = tf.io.parse_single_sequence_example(payload, {"events/item": ragged}, {"visits": ragged})
    assert (context["events/item"].numpy().tolist(), lists["visits"].to_list()) == ([1, 3], [[1, 2], [3]])


@pytest.mark.parametrize("gap", [[], None])
def test_a_list_of_structs_gives_a_list_for_each_field(tmp_path, monkeypatch, gap):
    monkeypatch.setattr(tables, "_PART_ROWS", 1)
    events = [{"item": n, "price": n + 0.1, "shop": {"town": f"t{n}"}, "tags": [n] * n} for n in (1, 2, 3)]
    rows = [events[:2], gap, events[2:]]
    expected = {
        "events/item": [[1, 2], [], [3]],
        "events/price": [[1.1, 2.1], [], [3.1]],
        "events/shop/town": [["t1", "t2"], [], ["t3"]],
        "events/tags": [[[1], [2, 2]], [], [[3, 3, 3]]],
    }
    table = pa.table({"events": rows})
    for form in *in_each_form(table), table.to_pandas(), pd.DataFrame({"events": rows}):
        assert columns_of(tmp_path, form) == expected
    assert list(columns_of(tmp_path, pd.DataFrame({"events": rows[1:]}))) == list(expected)


def test_structs_in_other_lists_and_with_a_gap(tmp_path):
    pairs = pa.array([[{"a": 1}, {"a": 2}], None, [{"a": 3}, {"a": 4}]], pa.list_(pa.struct({"a": pa.int64()}), 2))
    table = pa.table({"pairs": pairs, "deep": [[], [[{"a": 1}], [{"a": 2}, {"a": 3}]], [[{"a": 4}]]]})
    assert columns_of(tmp_path, table[1:]) == {"pairs/a": [[], [3, 4]], "deep/a": [[[1], [2, 3]], [[4]]]}
    for make in pa.table, pd.DataFrame:
        with pytest.raises(tfr.FeatureError, match='"x/b": a list holds a null'):
            tfr.write_shards(tmp_path / "a", make({"x": [[{"a": 1, "b": 2}, {"a": 3}]]}))


@pytest.mark.parametrize(("value", "fix"), [([[1], [2, 3]], r"Sequence\(VarLen"), ([{"a": 1}], "list for each field")])
def test_in_a_sample_such_lists_are_refused_with_their_fix(tmp_path, value, fix):
    with pytest.raises(tfr.FeatureError, match=fix):
        tfr.write_shards(tmp_path / "a", [{"x": value}])


def test_arrows_tensors_keep_their_shape(tmp_path):
    images = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    table = pa.table({"image": pa.FixedShapeTensorArray.from_numpy_ndarray(images)})
    assert columns_of(tmp_path, table) == {"image": images.tolist()}


def test_parquet_streams_and_tensorflow_reads_the_rows(tf, tmp_path, monkeypatch):
    parquet = pytest.importorskip("pyarrow.parquet")
    monkeypatch.setattr(tables, "_PART_ROWS", 70)
    monkeypatch.setattr(encoding, "_ROWS_BYTES", 1000)
    ids = np.arange(500)
    table = pa.table({"id": ids, "x": ids.astype(np.float32) / 4, "name": [f"n{number}" for number in ids]})
    parquet.write_table(table, tmp_path / "in.parquet", row_group_size=130)
    paths = tfr.write_shards(
        tmp_path / "a", parquet.ParquetFile(tmp_path / "in.parquet").iter_batches(99), num_shards=3
    )
    specs = {"id": tf.int64, "x": tf.float32, "name": tf.string}
    specs = {name: tf.io.FixedLenFeature([], dtype) for name, dtype in specs.items()}
    found = tf.io.parse_example(next(iter(tf.data.TFRecordDataset(paths).batch(1000))), specs)
    expected = table.to_pydict() | {"name": [b"n%d" % number for number in ids]}
    assert {name: values.numpy().tolist() for name, values in found.items()} == expected


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (lambda: pd.DataFrame({"x": pd.to_datetime(["2020-01-01"])}), "datetime64"),
        (lambda: pd.DataFrame({"x": pd.to_datetime(["2020-01-01"], utc=True)}), "Timestamp"),
        (lambda: pa.table({"x": [datetime.date(2020, 1, 1)]}), "its type, date32"),
        (lambda: pa.table({"x": [decimal.Decimal("0.1")]}), "Decimal"),
        (lambda: pa.table({"x": [[1, None]]}), "a list holds a null"),
        (lambda: pa.table({"x": [[[1], [None]]]}), "a list holds a null"),
        (lambda: pa.table({"x": [[[[1], [2, 3]]]]}), "Deeper ones must be padded or flattened"),
        (lambda: pa.table({"x": [[[[1]], [[2, 3], [4, 5]]]]}), "one dtype and shape"),
        (lambda: pa.table({"x": [[{"a": 1}, None]]}), "a list holds a null"),
        (lambda: [pa.table({"x": [[[n], [n, n]]]}) for n in (np.float32(1), 0.1)], "one dtype and shape"),
        (lambda: [pa.table({"x": [[1], []]}), pa.table({"x": [None]})], "both nulls and empty lists"),
        (lambda: pd.DataFrame({"x": [1, "a"]}), "str, after int64"),
        (lambda: pd.DataFrame({"x": [2**70]}), "cannot be stored"),
        (lambda: pd.DataFrame([[1, 2]], columns=["x", "x"]), "two columns"),
        (lambda: [pd.DataFrame({"x": [1]}), pd.DataFrame({"x": [1, None]})], "float64, after int64"),
        (lambda: [{"y": [1], "x": [1, 2]}], "2 rows"),
        (lambda: [{"x": "ab"}], "one str"),
        (lambda: [{"x": np.float32(1)}], "one float32"),
    ],
)
def test_what_cannot_be_kept_is_refused_by_name(tmp_path, table, cause):
    with pytest.raises(tfr.FeatureError, match=f'"x": .*{cause}'):
        tfr.write_shards(tmp_path / "a", table(), batched=True)
    assert os.listdir(tmp_path) == []


def test_declared_specs_serve_columns_and_a_misfit_names_its_row(tmp_path):
    frame = pd.DataFrame({"x": [0.5, 1.5, 2.5], "n": [1, 2, 300], "gap": pd.array([1, None, 3])})
    features = {"x": "float32", "n": "int16", "gap": tfr.Fixed("int64", default=-1)}
    assert columns_of(tmp_path, frame, features=features) == frame.fillna(-1).to_dict("list")
    with pytest.raises(tfr.FeatureError, match=r'sample 5, feature "n": .*300 does not fit in uint8'):
        tfr.write_shards(tmp_path / "a", [frame[:1], frame[:2], frame], features={"n": "uint8"})
    with pytest.raises(tfr.FeatureError, match=r'"x": .*Raw'):
        tfr.write_shards(tmp_path / "a", frame, features={"x": "float64"})


@settings(max_examples=25)
@given(
    dtype=st.sampled_from(["bool", "uint8", ">i4", "int64", "uint64", "float16", "float32", "float64", "complex64"]),
    shape=st.sampled_from([(), (1,), (40,), (2, 3)]),
    cut=st.integers(0, 6),
)
def test_columns_give_the_files_that_their_rows_give(tmp_path, dtype, shape, cut):
    columns = {"x": (np.random.default_rng(cut).random((6, *shape)) * 200).astype(dtype), "n": np.arange(12)[::2]}
    rows = [{name: column[row] for name, column in columns.items()} for row in range(6)]
    batches = [{name: column[part] for name, column in columns.items()} for part in (slice(cut), slice(cut, 6))]
    by_row = tfr.write_shards(tmp_path / "rows", rows)
    by_column = tfr.write_shards(tmp_path / "columns", batches, batched=True)
    parsed = [list(map(tfr.proto.Example.FromString, tfr.read_records(paths))) for paths in (by_row, by_column)]
    assert parsed[0] == parsed[1]
    assert tfr.TFRecordDataset(by_row).features == tfr.TFRecordDataset(by_column).features


def test_a_batch_may_hold_tensors_and_a_column_that_others_lack(tmp_path):
    half = torch.tensor([1.5], dtype=torch.bfloat16)
    batches = [{"x": torch.ones(2, 2, requires_grad=True)}, {"x": torch.zeros(1, 2), "late": half}]
    expected = {"x": [[1, 1], [1, 1], [0, 0]], "late": [[], [], [1.5]]}
    assert columns_of(tmp_path, batches, batched=True) == expected
    with pytest.raises(TypeError, match="batched=True"):
        tfr.write_shards(tmp_path / "a", batches[0])
