import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st

import torch_tfrecord as tfr
from tests import wire
from tests.payloads import one_batch, plain, typed, write
from torch_tfrecord import FeatureError, Fixed, Raw, Sequence, Stack, VarLen

ABSENT, UNSET, EMPTY = {}, {"a": None}, {"a": int}


@pytest.fixture
def read(tmp_path):
    return lambda records, spec, **others: one_batch(write(tmp_path / "data", records), {"a": spec, **others})


def lists(*steps, **context):
    return context, {"a": list(steps)}


@pytest.mark.parametrize("nothing", [ABSENT, UNSET, EMPTY])
class TestNoValues:
    def test_is_an_error_without_a_default(self, read, nothing):
        message = r'data, record 1 \(byte \d+\): feature "a": expected 1 int64, found none.*default=.*has:.*"other"'
        with pytest.raises(FeatureError, match=message):
            read([{"a": [1]}, nothing | {"other": [1]}], "int64")

    def test_takes_the_default(self, read, nothing):
        assert plain(read([nothing, {"a": [1, 1, 1]}], Fixed("int64", (3,), -1))) == {"a": [[-1] * 3, [1] * 3]}

    def test_is_a_typed_empty_row(self, read, nothing):
        assert plain(read([{"a": [1, 1]}, nothing], VarLen("int64"))) == {"a": [[1, 1], [0, 0]], "a_length": [2, 0]}
        assert typed(read([nothing], VarLen("int32", (4,)))["a"]) == (torch.int32, (1, 0, 4), [[]])

    def test_takes_the_default_in_a_context(self, read, nothing):
        assert plain(read([(nothing, {"b": [[1]]})], Fixed("int64", default=7), b=Sequence("int64"))["a"]) == [7]


@pytest.mark.parametrize("stored", [[1.5], float])
@pytest.mark.parametrize("spec", ["int64", Fixed("int64", default=0), VarLen("int64"), VarLen("int64", (2,))])
def test_another_type_is_an_error_even_when_empty(read, spec, stored):
    with pytest.raises(FeatureError, match=r'"a": expected int64, found float32\. Declare it as "float32"'):
        read([{"a": stored}], spec)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("int64", r'expected 1 int64, found 3. Declare it as VarLen\("int64"\)'),
        (Fixed("int64", (2,), 0), "expected 2 int64, found 3"),
        (VarLen("int64", (2,)), "expected a multiple of 2 values"),
    ],
)
def test_another_count_is_an_error(read, spec, message):
    with pytest.raises(FeatureError, match=message):
        read([{"a": [1, 2, 3]}], spec)


@pytest.mark.parametrize(
    ("default", "expected"),
    [(7, [[7, 7], [7, 7]]), ([1, 2], [[1, 2], [1, 2]]), ([1, 2, 3, 4], [[1, 2], [3, 4]]), (torch.eye(2), np.eye(2))],
)
def test_a_default_is_broadcast_or_reshaped_and_values_fill_by_rows(read, default, expected):
    batch = read([ABSENT, {"a": [5.0, 6.0, 7.0, 8.0]}], Fixed("float32", (2, 2), default))
    assert np.array_equal(batch["a"], [expected, [[5, 6], [7, 8]]])


@pytest.mark.parametrize("name", ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"])
def test_integers_take_any_dtype_that_holds_them(read, name):
    dtype = getattr(torch, name)
    assert typed(read([{"a": [1]}, ABSENT], Fixed(dtype, default=0))["a"]) == (dtype, (2,), [1, 0])
    assert typed(read([{"a": [0]}, ABSENT], VarLen(name, pad=1))["a"]) == (dtype, (2, 1), [[0], [1]])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_floats_round_as_torch_rounds_them(read, dtype):
    values = [*np.random.default_rng(0).normal(size=200).tolist(), 1.00390625, 1.01171875, float("inf")]
    expected = torch.tensor([values, [-1] * len(values)]).to(dtype)
    assert typed(read([{"a": values}, ABSENT], Fixed(dtype, len(values), -1))["a"]) == typed(expected)
    assert typed(read([{"a": values}, ABSENT], VarLen(dtype, pad=-1))["a"]) == typed(expected)


@pytest.mark.parametrize(
    ("value", "dtype"), [(256, "uint8"), (-1, "uint8"), (-1, "uint64"), (2, "bool"), (2**31, "int32"), (1e6, "float16")]
)
def test_a_value_that_does_not_fit_names_its_record(read, value, dtype):
    one = type(value)(1)
    with pytest.raises(FeatureError, match=f"record 2 .*does not fit in {dtype}"):
        read([{"a": [one, one]}, ABSENT, {"a": [one, value]}, {"a": [one]}], VarLen(dtype))


def test_bytes_lists_are_exact_and_always_lists(read, tmp_path):
    rows = [[], [b"a\0"], [b"a\0", b"bc"]]
    batch = read([{"a": row or bytes} for row in rows], VarLen("bytes"))
    assert plain(batch) == {"a": rows, "a_length": [0, 1, 2]}
    assert [sample["a"] for sample in tfr.TFRecordDataset(tmp_path / "data", {"a": VarLen("bytes")})] == rows


def test_text_in_every_shape(read):
    records = [{"a": ["é".encode(), b"\0"]}, ABSENT]
    assert read(records, Fixed("str", (2,), "?"))["a"] == [["é", "\0"], ["?", "?"]]
    assert read(records, Fixed("bytes", (1, 2), b"\0"))["a"] == [[[b"\xc3\xa9", b"\0"]], [[b"\0", b"\0"]]]
    assert read(records, VarLen("str", (2,)))["a"] == [[["é", "\0"]], []]
    assert read([{"a": [b""]}, ABSENT], Fixed("str", default="?"))["a"] == ["", "?"]


def test_str_that_is_not_utf8_is_an_error(read):
    with pytest.raises(FeatureError, match=r'record 1 .*expected UTF-8 text.*Declare it as "bytes"'):
        read([{"a": [b"x", b"y"]}, {"a": [b"\xff"]}], VarLen("str"))


def test_max_len_keeps_the_first_items(read):
    batch = read([{"a": [1, 2, 3, 4, 5, 6]}, {"a": [7, 8]}], VarLen("int64", (2,), pad=-1, max_len=2))
    assert plain(batch) == {"a": [[[1, 2], [3, 4]], [[7, 8], [-1, -1]]], "a_length": [2, 1]}


def test_a_stored_feature_keeps_a_name_that_lengths_would_take(read):
    assert plain(read([{"a": [1], "a_length": [9]}], VarLen("int64"), a_length="int64")["a_length"]) == [9]


@pytest.mark.parametrize("default", [[8, 9], [[8, 9]]])
def test_stack_puts_scalars_side_by_side(read, default):
    batch = read([{"x": [1], "y": [2]}, {"x": [3]}], Stack(["y", "x"], "int32", default), x="int64")
    assert typed(batch["a"]) == (torch.int32, (2, 2), [[2, 1], [8, 3]])
    with pytest.raises(FeatureError, match='feature "y": expected 1 int64, found none'):
        read([{"x": [3]}], Stack(["x", "y"], "int64"))


class TestRaw:
    @pytest.mark.parametrize("byteorder", ["little", "big"])
    @pytest.mark.parametrize(
        "name", ["bool", "int8", "uint8", "int16", "uint16", "int32", "int64", "float16", "float32", "float64"]
    )
    def test_agrees_with_decode_raw(self, tf, read, name, byteorder):
        data = bytes(number % 3 == 0 if name == "bool" else number for number in range(48))
        expected = tf.io.decode_raw([data], name, little_endian=byteorder == "little").numpy().reshape(1, 2, -1)
        found = read([{"a": [data]}], Raw(name, (2, -1), byteorder=byteorder))["a"].numpy()
        assert found.dtype == expected.dtype
        assert found.tolist() == expected.tolist()

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint32, torch.uint64, torch.complex64, torch.complex128])
    def test_takes_the_other_dtypes_of_torch(self, read, dtype):
        expected = torch.arange(32, dtype=torch.uint8).view(dtype)
        assert typed(read([{"a": [bytes(range(32))]}], Raw(dtype, len(expected)))["a"][0]) == typed(expected)

    def test_a_short_record_names_the_feature(self, read):
        good = {"a": [np.arange(6, dtype="<u2").tobytes()]}
        assert typed(read([good], Raw("uint16", (2, 3)))["a"]) == (torch.uint16, (1, 2, 3), [[[0, 1, 2], [3, 4, 5]]])
        with pytest.raises(FeatureError, match=r'record 1 .*feature "a": expected 12 bytes .* found 10'):
            read([good, {"a": [bytes(10)]}], Raw("uint16", (2, 3)))
        with pytest.raises(FeatureError, match="expected a multiple of 2 bytes"):
            read([{"a": [bytes(3)]}], Raw("int16", -1))

    def test_a_scalar_is_cast(self, read):
        assert typed(read([{"a": [b"\1\2"]}], Raw("int16", to="int64"))["a"]) == (torch.int64, (1,), [513])

    @pytest.mark.parametrize("value", [0.5, 300, np.nan, -np.inf])
    def test_a_cast_that_changes_a_value_is_an_error(self, read, value):
        to = "int64" if value == -np.inf else "uint8"
        with pytest.raises(FeatureError, match=r"record 1 .*does not fit"):
            read([{"a": [bytes(4)]}, {"a": [np.float16([0, value]).tobytes()]}], Raw("float16", 2, to))

    def test_sizes_that_differ_give_a_list(self, read):
        assert plain(read([{"a": [b"\1\2"]}, {"a": [b""]}], Raw("uint8", -1))) == {"a": [[1, 2], []]}

    def test_takes_its_shape_from_the_record(self, read):
        records = [{"a": [bytes(h * w * 3)], "h": [h], "w": [w]} for h, w in [(1, 2), (4, 1)]]
        batch = read(records, Raw("uint8", ("h", "w", 3)))
        assert [image.shape for image in batch.pop("a")] == [(1, 2, 3), (4, 1, 3)]
        assert not batch
        assert read(records[:1] * 2, Raw("uint8", ("h", -1, "w")))["a"].shape == (2, 1, 3, 2)

    @pytest.mark.parametrize(("h", "w"), [(2, 2), (-2, -3), (2**62, 4), (-1, 6), (0, 6)])
    def test_sizes_that_lie_are_an_error(self, read, h, w):
        with pytest.raises(FeatureError, match=r'feature "a": expected .* found 6'):
            read([{"a": [bytes(6)], "h": [h], "w": [w]}], Raw("uint8", ("h", "w")))

    def test_absurd_sizes_of_an_empty_array_are_an_error(self, read):
        with pytest.raises(FeatureError, match='feature "a"'):
            read([{"a": [b""], "big": [2**30], "none": [0]}], Raw("int64", ("big", "big", "big", "none")))

    def test_comes_in_lists(self, read):
        batch = read([{"a": [b"\1\2", b"\3\4"]}, ABSENT], VarLen(Raw("uint8", 2), pad=9))
        assert plain(batch) == {"a": [[[1, 2], [3, 4]], [[9, 9], [9, 9]]], "a_length": [2, 0]}


class TestSequence:
    def test_absent_and_empty_lists_have_no_steps(self, read):
        batch = read([lists([1, 2], [3, 4]), lists(), ABSENT], Sequence(Fixed("int64", 2)))
        assert plain(batch) == {"a": [[[1, 2], [3, 4]], [[0, 0]] * 2, [[0, 0]] * 2], "a_length": [2, 0, 0]}

    @pytest.mark.parametrize("step", [None, int])
    def test_an_empty_step_needs_a_default(self, read, step):
        records = [lists([1], [2]), lists([3], step)]
        assert plain(read(records, Sequence(Fixed("int64", default=-1)))["a"]) == [[1, 2], [3, -1]]
        with pytest.raises(FeatureError, match=r"record 1 .*expected 1 int64, found none"):
            read(records, Sequence("int64"))

    def test_steps_of_varying_width_are_padded_both_ways(self, read):
        assert plain(read([lists([1, 2], None), lists([3])], Sequence(VarLen("int64", pad=-1)))) == {
            "a": [[[1, 2], [-1, -1]], [[3, -1], [-1, -1]]],
            "a_length": [2, 1],
            "a_step_length": [[2, 0], [1, 0]],
        }

    def test_of_text_and_raw(self, read):
        records = [lists([b"ab"], [b"cd"], n=[2]), lists([b"ef"], n=[2])]
        assert read(records, Sequence("str"))["a"] == [["ab", "cd"], ["ef"]]
        assert read(records, Sequence(VarLen("bytes")))["a"] == [[[b"ab"], [b"cd"]], [[b"ef"]]]
        assert plain(read(records, Sequence(Raw("uint8", "n")))["a"]) == [[[97, 98], [99, 100]], [[101, 102], [0, 0]]]

    def test_a_step_of_another_type_is_an_error(self, read):
        with pytest.raises(FeatureError, match="expected int64, found bytes"):
            read([lists([1], [b"x"])], Sequence("int64"))

    @pytest.mark.parametrize(
        ("record", "spec", "fix"),
        [
            (lists([1]), VarLen("int64"), "Wrap it in Sequence"),
            (lists([1]), "int64", 'which need Sequence, are: "a"'),
            ({"a": [1]}, Sequence("int64"), "Leave out the Sequence"),
        ],
    )
    def test_a_feature_in_the_other_section_is_not_read_as_empty(self, read, record, spec, fix):
        with pytest.raises(FeatureError, match=fix):
            read([record], spec)

    def test_that_holds_where_the_first_records_lack_it(self, tmp_path):
        path = write(tmp_path / "data", [ABSENT] * 5 + [lists([1])])
        with pytest.raises(FeatureError, match=r"record 5 .*Wrap it in Sequence"):
            list(tfr.TFRecordDataset(path, {"a": VarLen("int64")}, batch_size=2))

    def test_a_name_in_both_sections_is_read_from_the_declared_one(self, read):
        assert plain(read([lists([1], a=int)], VarLen("int64"))["a"]) == [[]]
        assert plain(read([lists([1], a=[2])], Sequence("int64"))["a"]) == [[1]]


def test_a_malformed_payload_is_corrupt_and_can_be_skipped_alone(tmp_path):
    path = write(tmp_path / "data", [{"a": [0]}, {"a": [1]}, wire.example({"a": [2]})[:-1], {"a": [3]}])
    with pytest.raises(tfr.CorruptRecordError, match=r"record 2 .*not an Example.*parse=False"):
        one_batch(path, {"a": "int64"})
    with pytest.warns(UserWarning):
        assert plain(one_batch(path, {"a": "int64"}, on_error="skip")) == {"a": [0, 1, 3]}


def test_a_dataset_with_every_spec_pickles(tmp_path):
    path = write(tmp_path / "data", [({"x": [1], "r": [b"\1"]}, {"s": [[2]]})])
    dataset = tfr.TFRecordDataset(path, {"k": Stack(["x"], "int8"), "r": Raw("uint8", "x"), "s": Sequence("int64")})
    assert plain(list(pickle.loads(pickle.dumps(dataset)))) == [{"k": [1], "r": [1], "s": [2]}]


VALUES = {
    "int64": st.integers(-(2**63), 2**63 - 1),
    "float32": st.floats(width=32, allow_nan=False),
    "bytes": st.binary(max_size=200),
}


def their_feature(tf, dtype, values):
    return tf.train.Feature(**{f"{dtype.removesuffix('32')}_list": {"value": values}})


@settings(max_examples=60)
@given(st.data(), st.sampled_from(list(VALUES)), st.sampled_from([(), (1,), (3,), (2, 2)]))
def test_examples_agree_with_parse_example(tf, tmp_path_factory, data, dtype, shape):
    size, values, default = int(np.prod(shape)), VALUES[dtype], data.draw(VALUES[dtype])
    exact = st.lists(values, min_size=size, max_size=size)
    optional = {"default": exact, "ragged": st.lists(values, max_size=20), "other": exact}
    rows = data.draw(st.lists(st.fixed_dictionaries({"fixed": exact}, optional=optional), min_size=1, max_size=4))
    features = ({name: their_feature(tf, dtype, held) for name, held in row.items()} for row in rows)
    payloads = [tf.train.Example(features={"feature": feature}).SerializeToString() for feature in features]
    kind = dtype.replace("bytes", "string")
    theirs = tf.io.parse_example(
        payloads,
        {
            "fixed": tf.io.FixedLenFeature(shape, kind),
            "default": tf.io.FixedLenFeature(shape, kind, tf.constant([default] * size, kind, shape)),
            "ragged": tf.io.RaggedFeature(kind),
        },
    )
    specs = {"fixed": Fixed(dtype, shape), "default": Fixed(dtype, shape, default), "ragged": VarLen(dtype)}
    ragged = theirs.pop("ragged")
    expected = {name: tensor.numpy().tolist() for name, tensor in theirs.items()}
    expected["ragged"] = ragged.to_list() if dtype == "bytes" else ragged.to_tensor().numpy().tolist()
    expected["ragged_length"] = ragged.row_lengths().numpy().tolist()
    assert plain(one_batch(write(tmp_path_factory.mktemp("case") / "data", payloads), specs)) == expected


@settings(max_examples=30)
@given(st.data(), st.sampled_from(["int64", "float32"]))
def test_sequences_agree_with_parse_sequence_example(tf, tmp_path_factory, data, dtype):
    steps = {"even": st.lists(VALUES[dtype], min_size=2, max_size=2), "uneven": st.lists(VALUES[dtype], max_size=3)}
    row = st.fixed_dictionaries({}, optional={name: st.lists(step, max_size=3) for name, step in steps.items()})
    payloads = []
    for held in data.draw(st.lists(row, min_size=1, max_size=4)):
        stored = {name: {"feature": [their_feature(tf, dtype, step) for step in held[name]]} for name in held}
        payloads.append(tf.train.SequenceExample(feature_lists={"feature_list": stored}).SerializeToString())
    specs = {"even": tf.io.FixedLenSequenceFeature([2], dtype, True), "uneven": tf.io.RaggedFeature(dtype)}
    _, theirs, lengths = tf.io.parse_sequence_example(payloads, None, specs)
    path = write(tmp_path_factory.mktemp("case") / "data", payloads)
    assert plain(one_batch(path, {"even": Sequence(Fixed(dtype, 2)), "uneven": Sequence(VarLen(dtype))})) == {
        "even": theirs["even"].numpy().tolist(),
        "even_length": lengths["even"].numpy().tolist(),
        "uneven": theirs["uneven"].to_tensor().numpy().tolist(),
        "uneven_length": theirs["uneven"].row_lengths().numpy().tolist(),
        "uneven_step_length": theirs["uneven"].row_lengths(2).to_tensor().numpy().tolist(),
    }
