"""Turning the features.json of a TensorFlow Datasets (TFDS) folder into specs.

The file is a tree of dicts, sequences and leaves. Nested names are joined with "/", as they are in the records.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from torch_tfrecord.dtypes import FLOATS, INTEGERS
from torch_tfrecord.features import Deflated, Depth, Feature, Features, Fixed, Image, Raw, Shaped, Unsigned, VarLen
from torch_tfrecord.index.tfds import unwrap

_MODES = {-1: None, 1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}  # by the number of channels
_SIMPLE = {"classLabel": Fixed("int64"), "text": Fixed("str"), "boundingBox": Fixed("float32", (4,))}


def tfds_features(stored: Any) -> tuple[Features, list[str]]:
    """Return the specs for a parsed features.json, and the names of the features whose types have no spec."""
    features: Features = {}
    unknown: list[str] = []
    _walk(stored, "", 0, features, unknown)
    return dict(sorted(features.items())), unknown


def _walk(node: Any, name: str, depth: int, features: Features, unknown: list[str]) -> None:
    """Add the features at and below `node` to `features`, or to `unknown`. `depth` counts the sequences around it."""
    try:
        kind, body = unwrap(node)
        if kind in ("featuresDict", "translation"):
            for key, child in _children(kind, body).items():
                _walk(child, f"{name}/{key}" if name else key, depth, features, unknown)
        elif kind == "sequence":
            _walk(body["feature"], name, depth + 1, features, unknown)
        elif kind == "video":
            _walk({"image": body | {"shape": _shape(body)[1:]}}, name, depth + 1, features, unknown)
        else:
            for suffix, spec in _stored_specs(kind, body).items():
                features |= _in_sequences(name + suffix, spec, depth)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError):
        unknown.append(name)


def _children(kind: str, body: dict[str, Any]) -> Any:
    """The nodes below a dict of features, by name. A translation is stored as a dict of texts."""
    if kind == "featuresDict":
        return body.get("features", {})
    if body.get("variableLanguagesPerExample"):
        return {name: {"sequence": {"feature": {"text": {}}}} for name in ("language", "translation")}
    return {str(name): {"text": {}} for name in body["languages"]}


def _stored_specs(kind: str, body: dict[str, Any]) -> Features:
    """The specs for one leaf, by the suffix that the records add to its name. That is usually just "".

    Raises `ValueError` for a type that has no spec.
    """
    if body.get("use_encoder"):
        return {"": VarLen("int64")}  # text as token numbers
    if kind in _SIMPLE:
        return {"": _SIMPLE[kind]}
    shape = _shape(body)
    if kind == "image":
        return {"": _image(body.get("dtype", "uint8"), shape)}
    if kind not in ("tensor", "audio"):
        raise ValueError("a feature type that the dataset itself defines")
    if body.get("lazyDecode") or body.get("lazy_decode"):
        return {"": Fixed("bytes")}
    dtype, encoding = body["dtype"].replace("string", "bytes"), body.get("encoding", "none").lower()
    if encoding == "none":
        return {"": _tensor(dtype, shape, bool(body.get("optional")))}
    raw = {"bytes": Raw, "zlib": Deflated}[encoding]
    if shape.count(-1) > 1:
        return {"/value": raw(dtype, (-1,)), "/shape": Fixed("int64", (len(shape),))}
    return {"": raw(dtype, shape)}


def _shape(body: dict[str, Any]) -> tuple[int, ...]:
    """A leaf's shape, with -1 for each unknown size."""
    listed = body.get("shape") or []
    listed = listed.get("dimensions", []) if isinstance(listed, dict) else listed
    return tuple(-1 if size is None else int(size) for size in listed)


def _image(dtype: str, shape: tuple[int, ...]) -> Image:
    if len(shape) != 3:
        raise ValueError("an animation, of which Image gives only the first frame")
    size, channels = None if shape[:2] == (-1, -1) else shape[:2], shape[2]
    if dtype == "uint8":
        return Image(_MODES[channels or -1], stored_size=size)
    if dtype not in ("uint16", "float32") or channels != 1:
        raise ValueError("Pillow keeps only 8 bits of a colour")
    return Depth(dtype=dtype, stored_size=size)


def _tensor(dtype: str, shape: tuple[int, ...], optional: bool) -> Feature:
    """The spec for a tensor that is stored as a flat list of its values."""
    item = Unsigned() if dtype == "uint64" else dtype
    if shape[:1] == (-1,):
        return VarLen(item, shape[1:])
    if -1 in shape:
        return Shaped(VarLen(item), shape)
    return Fixed(item, shape, _missing_value(dtype) if optional else None)


def _missing_value(dtype: str) -> Any:
    """The value that TFDS gives for an optional tensor that is missing."""
    if dtype in FLOATS:
        return np.finfo(dtype).min
    if dtype in INTEGERS:
        return False if dtype == "bool" else np.iinfo(dtype).min
    return b""


def _in_sequences(name: str, spec: Feature, depth: int) -> Features:
    """The specs for a leaf inside `depth` sequences. From two on, TFDS stores flat values and row lengths."""
    if not depth:
        # `stored_size` gives an empty sequence of images its shape, so a single image does not need it.
        return {name: replace(spec, stored_size=None) if isinstance(spec, Image) else spec}
    flat = VarLen(spec.dtype, spec.shape) if isinstance(spec, Fixed) else VarLen(spec)
    if depth == 1:
        return {name: flat}
    lengths = {f"{name}/ragged_row_lengths_{level}": VarLen("int64") for level in range(depth - 1)}
    return {f"{name}/ragged_flat_values": flat, **lengths}
