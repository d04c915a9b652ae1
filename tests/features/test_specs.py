"""Declaring specs: their short forms, their checks, their repr and their JSON, and adding a new one."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import torch_tfrecord as tfr
from tests.payloads import one_batch, plain, write
from torch_tfrecord import Fixed, Hashed, Image, Lookup, Ragged, Raw, Sequence, Serialized, Stack, VarLen
from torch_tfrecord.cli.common import features_code
from torch_tfrecord.features import Deflated, Depth, as_features, from_json, to_json
from torch_tfrecord.features.base import Element

SPECS = [
    Fixed("float32", (2, 2), np.eye(2)),
    Fixed("float64", default=-np.inf),
    Fixed("bytes", default=b"\xff"),
    Fixed("str", default='"\x1b\\'),
    VarLen("int32", pad=-100, max_len=5),
    VarLen(Image("l", 4)),
    Raw("uint16", (-1, "width"), "int32", "big"),
    Stack(["x"], "float32", [1]),
    Sequence(VarLen("str", (2,))),
    Sequence(Hashed(10), max_len=3),
    Ragged(Lookup(["a", b"\xff"], -1), (2,), 5),
    VarLen(Stack(["x", "y"], Hashed(3), "")),
    Serialized("bfloat16", (None, 3)),
    Serialized("str", ()),
]


@pytest.mark.parametrize("spec", SPECS, ids=repr)
def test_a_spec_survives_its_repr_and_json(spec):
    assert eval(repr(spec), {name: getattr(tfr, name) for name in tfr.__all__}) == spec
    assert {from_json(json.loads(json.dumps(to_json(spec), allow_nan=False)))} == {spec}


@pytest.mark.parametrize("dtype", ["int64", "long", int, np.int64, np.dtype("int64"), torch.int64])
def test_a_dtype_is_short_for_fixed(dtype):
    assert as_features({"a": dtype}) == {"a": Fixed("int64")}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: as_features({}), "must be a dict"),
        (lambda: as_features(["a"]), "must be a dict"),
        (lambda: as_features({"a": "string"}), 'feature "a".*bytes, str'),
        (lambda: as_features({"a": Image}), "Call it"),
        (lambda: Fixed("int64", (0,)), "use VarLen"),
        (lambda: Fixed("int64", (None,)), "use VarLen"),
        (lambda: Fixed("int64", (-1,)), "use VarLen"),
        (lambda: Fixed("int64", default=1.5), "does not fit"),
        (lambda: Fixed("int64", default="1"), "not a number"),
        (lambda: Fixed("str", default=1), "not text"),
        (lambda: Fixed("int64", (2,), [1, 2, 3]), "does not suit"),
        (lambda: VarLen("uint8", pad=-1), "pad=-1"),
        (lambda: VarLen(Image(), pad=-1), "pad=-1"),
        (lambda: VarLen("int64", pad=None), "one number"),
        (lambda: VarLen("int64", max_len=0), "max_len"),
        (lambda: VarLen(Image(), (2,)), "takes no shape"),
        (lambda: Raw("uint8", (-1, -1)), "more than one -1"),
        (lambda: Raw("uint8", byteorder="<"), "byteorder"),
        (lambda: Raw("complex64", to="float32"), "complex128"),
        (lambda: Image("CMYK"), "mode must be"),
        (lambda: Image(size=(3, 8, 8)), "height, width"),
        (lambda: Stack("xy", "float32"), "a list of"),
        (lambda: Sequence(Sequence("int64")), "holds a Fixed"),
        (lambda: Sequence(Ragged("int64")), "holds a Fixed"),
        (lambda: Sequence(VarLen(Stack(["x"], "int64"))), "holds a Fixed"),
        (lambda: Sequence("int64", max_len=0), "max_len"),
        (lambda: Ragged(Stack(["x"], "int64"), (2,)), "takes no shape"),
        (lambda: Fixed(Image()), "not a dtype"),
        (lambda: Hashed(0), "buckets"),
        (lambda: Hashed(2**63), "int64"),
        (lambda: Lookup("words.txt"), "a list of"),
        (lambda: Lookup({"a": 1, "b": 0}), "a list of"),
        (lambda: Lookup({"a", "b"}), "a list of"),
        (lambda: Lookup([1, "a"]), "a list of"),
        (lambda: Lookup(["a", b"a"]), "twice"),
        (lambda: Fixed(Lookup(["a"]), default="b"), "not in the vocabulary"),
        (lambda: Serialized("float32", (0,)), "positive"),
    ],
)
def test_a_wrong_spec_is_refused_where_it_is_written(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_printed_features_can_be_pasted():
    public, scope = {repr(spec): spec for spec in SPECS}, {"tfr": tfr}
    exec(features_code(public | {"a": Deflated("uint8"), "b": VarLen(Depth())}), scope)
    assert scope["features"] == public


@dataclass(frozen=True, repr=False)
class ByteCount(Element):
    """A spec with only what the docstring of `torch_tfrecord.features` asks for."""

    encoding = "count"
    writable = False
    element_dtype = "int64"
    element_shape = ()

    def decode_elements(self, values):
        return values.flat[:, 1].copy()


def test_a_new_spec_works_alone_and_inside_others(tmp_path):
    records = [({"a": [b"x"], "b": [b"xy", b"xyz"]}, {"c": [[b"wxyz"]]}), ({"a": [b""], "b": [b"x"]}, {"c": []})]
    features = {"a": ByteCount(), "b": VarLen(ByteCount()), "c": Sequence(ByteCount())}
    batch = plain(one_batch(write(tmp_path / "data", records), features))
    assert [batch[name] for name in features] == [[1, 0], [[2, 3], [1, 0]], [[4], [0]]]
