"""Protobuf parses almost any message as an Example that holds nothing. None may come out as defaults."""

import pytest
from google.protobuf import descriptor_pb2, struct_pb2, timestamp_pb2, wrappers_pb2

import torch_tfrecord as tfr
from tests import wire
from tests.native.test_wire_format import KEPT, LIKE_PROTOBUF, UNKNOWN
from tests.payloads import one_batch, plain, write
from tests.wire import field
from torch_tfrecord import Fixed, Ragged, Sequence, Stack, VarLen

EXAMPLE = wire.example({"a": [1]})
OPTIONAL = [Fixed("int64", default=0), VarLen("int64"), Ragged("int64"), Sequence("int64"), Stack(["a"], "int64", 0)]
OTHERS = {
    "examples with a context": field(1, EXAMPLE) * 2 + field(2, EXAMPLE),
    "a context alone": field(2, EXAMPLE),
    "empty examples": field(1, wire.example({})),
    "a wrapped SequenceExample": field(1, wire.example({"a": [1]}, {"a": [[1]]})),
    "tracks": field(2, b"\x08\x01\x10\x01") + field(5, b"abc"),
    "a logged request": field(1, field(1, field(1, field(1, b"model")), field(2, field(1, field(1, EXAMPLE))))),
    "an empty name and a number": field(1) + UNKNOWN,
    "bare Features": wire.entry(b"h1", wire.feature([1])),
    "a string": wrappers_pb2.StringValue(value="hi").SerializeToString(),
    "a Struct": struct_pb2.Struct(fields={"hi": struct_pb2.Value(number_value=1)}).SerializeToString(),
    "a Timestamp": timestamp_pb2.Timestamp(seconds=1).SerializeToString(),
    "descriptors": descriptor_pb2.FileDescriptorSet(file=[{"name": "hi", "package": "p"}]).SerializeToString(),
}
EXAMPLES = {
    **{name: payload for name, (payload, _) in LIKE_PROTOBUF.items()},
    **KEPT,
    "no features": wire.example({}),
    "only unset features": wire.example({"a": None, "猫": None}),
    "only empty lists": wire.example({"a": int}, {"b": []}) + UNKNOWN,
    "only feature lists": wire.example({}, {"b": [[1.5]]}) + UNKNOWN,
    "a name with a tab": wire.example({"a\tb": [1]}),
    "the empty name": wire.example({"": [1]}),
}


@pytest.mark.parametrize("case", OTHERS)
def test_another_message_is_an_error_for_every_optional_spec(tmp_path, case):
    path = write(tmp_path / "data", [{}, OTHERS[case]])
    for spec in OPTIONAL:
        with pytest.raises(tfr.DataError, match=r"record 1 .*not an Example.*parse=False"):
            one_batch(path, {"a": spec})


@pytest.mark.parametrize("case", OTHERS)
def test_among_examples_it_is_skipped_alone_and_adds_no_feature(tmp_path, case):
    path = write(tmp_path / "data", [{"a": [1]}, OTHERS[case], {"a": [2]}])
    for features in ({"a": Fixed("int64", default=0)}, ["a"], None):
        with pytest.warns(UserWarning, match="not an Example"):
            assert plain(one_batch(path, features, on_error="skip")) == {"a": [1, 2]}


@pytest.mark.parametrize("name", ["elwc", "scenario_like"])
@pytest.mark.parametrize("spec", [*OPTIONAL, Fixed("int64"), None], ids=repr)
def test_files_of_other_messages(real_data, name, spec):
    with pytest.raises(tfr.DataError, match="not an Example"):
        one_batch(real_data / "cases" / "records" / f"{name}.tfrecord", spec and {"relevance": spec})


@pytest.mark.parametrize("case", EXAMPLES)
def test_an_example_that_lacks_the_feature_gets_the_default(tmp_path, case):
    path = write(tmp_path / "data", [EXAMPLES[case]])
    assert plain(one_batch(path, {"absent": Fixed("int64", default=7)})) == {"absent": [7]}
