"""Folders laid out as TFDS 4.9 writes them, with records as it encodes them."""

import json
import re
import zlib

import numpy as np
import pytest
import torch

import torch_tfrecord as tfr
from tests.payloads import encoded, noise, one_batch, typed, write

PIXELS, DEPTH = noise(2, 3, 3), noise(2, 3, dtype=np.uint16)
METRES = np.float32([[0.5, 1e9, -3], [0, 1, 2]])
PLANES = torch.tensor(PIXELS).permute(2, 0, 1)
TEXT, LABEL = {"text": {}}, {"classLabel": {"numClasses": "3"}}
CUSTOM = {"jsonFeature": {"json": "{}"}}


def node(kind, dtype, *shape, **more):
    return {kind: {"shape": {"dimensions": list(map(str, shape))} if shape else {}, "dtype": dtype, **more}}


def sequence(feature):
    return {"pythonClassName": "features.Sequence", "sequence": {"feature": feature, "length": "-1"}}


def members(**features):
    return {"featuresDict": {"features": features}}


def old(name, **content):
    return {"type": f"tensorflow_datasets.core.features.{name}", "content": content}


def folder(path, features, *records):
    info = {"name": "toy", "splits": [{"name": "train", "shardLengths": [str(len(records))]}]}
    (path / "dataset_info.json").write_text(json.dumps(info))
    (path / "features.json").write_text(features if isinstance(features, str) else json.dumps(features))
    write(path / "toy-train.tfrecord-00000-of-00001", records)
    return path


def tensor(values, dtype):
    return torch.tensor(values, dtype=getattr(torch, dtype))


# The feature's entry in features.json, its stored values, and its sample.
SIMPLE = {
    "label": (LABEL, [-1], tensor(-1, "int64")),
    "text": (TEXT | {"description": "Words."}, ["é".encode()], "é"),
    "scalar": (node("tensor", "float64", encoding="none"), [0.5], tensor(0.5, "float64")),
    "bool": (node("tensor", "bool"), [1], tensor(True, "bool")),
    "uint64": (node("tensor", "uint64", 2), [-1, 1], tensor([2**64 - 1, 1], "uint64")),
    "strings": (node("tensor", "string", 2), [b"\xff", b""], [b"\xff", b""]),
    "matrix": (node("tensor", "int32", 2, 1), [1, 2], tensor([[1], [2]], "int32")),
    "rows": (node("tensor", "uint8", -1, 2), [1, 2], tensor([[1, 2]], "uint8")),
    "columns": (node("tensor", "int32", 2, -1), [1, 2], tensor([[1], [2]], "int32")),
    "optional": (node("tensor", "int32", optional=True), None, tensor(-(2**31), "int32")),
    "optional floats": (node("tensor", "float16", 1, optional=True), None, tensor([-65504], "float16")),
    "bytes": (node("tensor", "int16", 1, -1, encoding="bytes"), [b"\1\2"], tensor([[513]], "int16")),
    "zlib": (node("tensor", "bool", 2, encoding="zlib"), [zlib.compress(b"\0\1")], tensor([False, True], "bool")),
    "box": (node("boundingBox", "float32", 4), [0.0, 0.25, 0.5, 1.0], tensor([0, 0.25, 0.5, 1], "float32")),
    "audio": (node("audio", "int64", -1, encoding="NONE", sampleRate="8"), [1, -2], tensor([1, -2], "int64")),
    "stereo": (node("audio", "int16", -1, 2, encoding="BYTES"), [b"\1\0\2\0"], tensor([[1, 2]], "int16")),
    "lazy audio": (node("audio", "int16", -1, lazyDecode=True), [b"RIFF"], b"RIFF"),
    "image": (node("image", "uint8", -1, -1, 3), [encoded(PIXELS)], PLANES),
    "any channels": (node("image", "uint8", -1, -1, -1), [encoded(PIXELS)], PLANES),
    "mask": (node("image", "uint8", 2, 3, 1, label={}), [encoded(PIXELS[..., 0])], PLANES[:1]),
    "depth": (node("image", "uint16", 2, 3, 1), [encoded(DEPTH)], torch.tensor(DEPTH[None])),
    "float depth": (
        node("image", "float32", 2, 3, 1),
        [encoded(METRES[..., None].view(np.uint8))],
        torch.tensor(METRES[None]),
    ),
    "video": (node("video", "uint8", -1, 2, 3, 3), [encoded(PIXELS)] * 2, torch.stack([PLANES] * 2)),
    "boxes": (sequence(node("boundingBox", "float32", 4)), float, torch.empty(0, 4)),
    "words": (sequence(TEXT), [b"a", b"b"], ["a", "b"]),
    "zlib steps": (
        sequence(node("tensor", "uint8", 1, encoding="zlib")),
        [zlib.compress(b"\1"), zlib.compress(b"\2")],
        tensor([[1], [2]], "uint8"),
    ),
    "old label": (old("ClassLabel", num_classes=3), [2], tensor(2, "int64")),
    "old text": (old("Text"), [b"a"], "a"),
    "old tokens": (old("Text", use_encoder=True), [7], tensor([7], "int64")),
    "old image": (old("Image", shape=[None, None, 3], dtype="uint8"), [encoded(PIXELS)], PLANES),
    "old video": (old("Video", shape=[None, 2, 3, 3]), [encoded(PIXELS)], PLANES[None]),
    "old audio": (old("Audio", shape=[None], dtype="int64", file_format=None), [4], tensor([4], "int64")),
    "old box": (old("BBoxFeature"), [0.0] * 4, torch.zeros(4)),
    "old steps": (old("Dataset", feature=old("Tensor", shape=[], dtype="int32")), [1], tensor([1], "int32")),
    "proto as text": (
        {"type": "Scalar", "content": '{"shape": {}, "dtype": "int8"}', "proto_cls": "TensorFeature"},
        [1],
        tensor(1, "int8"),
    ),
}
LANGUAGES = {"a/language": [b"de"], "a/translation": [b"ja"]}, {"a/language": ["de"], "a/translation": ["ja"]}
SEVERAL = {
    "nested": (members(b=sequence(members(c=LABEL))), {"a/b/c": [1]}, {"a/b/c": tensor([1], "int64")}),
    "translation": ({"translation": {"languages": ["de"]}}, {"a/de": [b"ja"]}, {"a/de": "ja"}),
    "any languages": ({"translation": {"variableLanguagesPerExample": True}}, *LANGUAGES),
    "old languages": (old("TranslationVariableLanguages", languages=["de"]), *LANGUAGES),
    "ragged": (
        sequence(sequence(TEXT)),
        {"a/ragged_flat_values": [b"x", b"y"], "a/ragged_row_lengths_0": [2, 0]},
        {"a/ragged_flat_values": ["x", "y"], "a/ragged_row_lengths_0": tensor([2, 0], "int64")},
    ),
    "two unknown sizes": (
        node("tensor", "uint8", -1, -1, encoding="zlib"),
        {"a/value": [zlib.compress(b"\1\2")], "a/shape": [2, 1]},
        {"a/value": tensor([1, 2], "uint8"), "a/shape": tensor([2, 1], "int64")},
    ),
}
CASES = SEVERAL | {name: (entry, {"a": held}, {"a": sample}) for name, (entry, held, sample) in SIMPLE.items()}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("case", CASES)
def test_a_feature_comes_as_tfds_declares_it(tmp_path, case):
    entry, record, expected = CASES[case]
    features = old("FeaturesDict", a=entry) if "type" in entry else members(a=entry)
    samples = list(tfr.TFRecordDataset(folder(tmp_path, features, record, record), split="train"))
    assert typed(samples) == typed([expected] * 2)
    assert typed(tfr.collate([sample.copy() for sample in samples])) == typed(one_batch(tmp_path))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "entry", [CUSTOM, node("image", "uint16", -1, -1, 3), node("image", "uint8", -1, -1, -1, 3)], ids=str
)
def test_what_has_no_spec_comes_as_its_bytes(tmp_path, entry):
    gif = encoded(PIXELS, "GIF")
    assert one_batch(folder(tmp_path, members(a=entry, b=TEXT), {"a": [gif], "b": [b"x"]})) == {"a": [gif], "b": ["x"]}


def test_the_numbers_of_a_custom_feature_come_only_when_they_are_asked_for(tmp_path):
    folder(tmp_path, members(a=CUSTOM, b=TEXT), {"a": [-1], "b": [b"x"]})
    with pytest.raises(tfr.FeatureError, match=r'"a" has a TFDS type.*features=\["b", "a"\]'):
        tfr.TFRecordDataset(tmp_path)
    assert typed(one_batch(tmp_path, ["b", "a"])) == {"a": (torch.int64, (1,), [-1]), "b": ["x"]}
    assert one_batch(tmp_path, ["b"]) == {"b": ["x"]}


@pytest.mark.parametrize("entry", [TEXT, sequence(TEXT), sequence(sequence(TEXT))], ids=["one", "list", "ragged"])
def test_text_that_is_not_utf8_names_the_features_that_read_it(tmp_path, entry):
    name = "a/ragged_flat_values" if entry == sequence(sequence(TEXT)) else "a"
    dataset = tfr.TFRecordDataset(folder(tmp_path, members(a=entry, b=TEXT), {name: [b"caf\xe9"], "b": [b"x"]}))
    with pytest.raises(tfr.FeatureError, match=r'record 0 .*expected UTF-8.*"bytes"') as caught:
        list(dataset)
    fix = eval(re.search(r"features=(\{.*\})", str(caught.value))[1])
    (sample,) = tfr.TFRecordDataset(tmp_path, fix)
    assert sample[name] == (b"caf\xe9" if entry == TEXT else [b"caf\xe9"]) and sample["b"] == "x"


def test_folders_whose_metadata_differ_in_words_keep_their_specs(tmp_path):
    image = node("image", "uint8", -1, -1, 3)
    for name in "ab":
        (tmp_path / name).mkdir()
        folder(tmp_path / name, members(a=image | {"description": name}), {"a": [encoded(PIXELS)]})
    assert torch.equal(one_batch(str(tmp_path / "*" / "toy-*"))["a"], torch.stack([PLANES] * 2))


def test_declared_features_need_no_features_json(tmp_path):
    assert one_batch(folder(tmp_path, "{", {"a": [b"x"]}), {"a": tfr.VarLen("str")})["a"] == [["x"]]


def test_a_misspelt_nested_name_is_refused(tmp_path):
    entry = members(objects=sequence(members(label=LABEL)), words=sequence(sequence(TEXT)))
    folder(tmp_path, entry, {"id": [1]})  # no record has either
    for name in "objects/lable", "objects.label", "object/label":
        with pytest.raises(tfr.FeatureError, match='but the data has "objects/label"'):
            tfr.TFRecordDataset(tmp_path, {name: tfr.VarLen("int64")})
    with pytest.raises(tfr.FeatureError, match='but the data has "words/ragged_flat_values"'):
        tfr.TFRecordDataset(tmp_path, {"words": tfr.VarLen("str")})


def test_given_features_win(tmp_path):
    assert one_batch(folder(tmp_path, members(a=TEXT), {"a": [b"x"]}), {"a": "bytes"}) == {"a": [b"x"]}


@pytest.mark.parametrize("stream", [b"junk", zlib.compress(b"\1")[:-1], zlib.compress(b"\1") + b"\0"])
def test_a_damaged_zlib_tensor_is_corrupt(tmp_path, stream):
    with pytest.raises(tfr.CorruptRecordError, match=r'record 0 .*"a": the zlib stream'):
        one_batch(folder(tmp_path, members(a=node("tensor", "uint8", encoding="zlib")), {"a": [stream]}))


@pytest.mark.parametrize("text", ["{", '{"sequence": {"feature": ' * 10**5], ids=["cut", "endless"])
def test_a_damaged_features_json_is_named(tmp_path, text):
    with pytest.raises(tfr.DataError, match=r"features\.json: it is not valid JSON"):
        tfr.TFRecordDataset(folder(tmp_path, text, {"a": [1]}))
