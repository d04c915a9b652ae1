"""TFDS's features.json as our specs. Nested names are joined with "/", as they are in the records."""

from __future__ import annotations

import json
from typing import Any

from torch_tfrecord.features import Feature, Features, Fixed, Image, Raw, VarLen

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def tfds_features(stored: Any) -> tuple[Features, list[str]]:
    """The specs, and the names of features whose type has no counterpart here."""
    features: Features = {}
    others: list[str] = []
    _walk(stored, "", 0, features, others)
    return dict(sorted(features.items())), others


def _walk(node: Any, name: str, depth: int, features: Features, others: list[str]) -> None:
    """`depth` counts the sequences around the node."""
    try:
        kind, body = _unwrap(node)
        if kind in ("featuresDict", "translation"):
            for key, child in _children(kind, body).items():
                _walk(child, f"{name}/{key}" if name else key, depth, features, others)
        elif kind == "sequence":
            _walk(body["feature"], name, depth + 1, features, others)
        elif depth < 2:
            features |= _leaf(kind, body, name, depth)
        else:
            features |= _leaf(kind, body, f"{name}/ragged_flat_values", 1)
            features |= {f"{name}/ragged_row_lengths_{i}": VarLen("int64") for i in range(depth - 1)}
    except (KeyError, TypeError, ValueError, AttributeError):
        others.append(name)


def _unwrap(node: dict[str, Any]) -> tuple[str, Any]:
    """Today's files name the kind by a key. Older ones give a class and its `content`."""
    if "content" not in node:
        (kind,) = node.keys() - {"pythonClassName", "description", "valueRange"}
        return kind, node[kind]
    name, body = node["type"].rpartition(".")[2], node["content"]
    body = json.loads(body) if isinstance(body, str) else body
    if name == "FeaturesDict" and "proto_cls" not in node:
        body = {"features": body}
    aliases = {"Dataset": "sequence", "Scalar": "tensor", "BBoxFeature": "boundingBox"}
    return aliases.get(name, name[0].lower() + name[1:]), body


def _children(kind: str, body: dict[str, Any]) -> dict[str, Any]:
    if kind == "featuresDict":
        return dict(body.get("features", {}))
    if body.get("variableLanguagesPerExample"):
        return {name: {"sequence": {"feature": {"text": {}}}} for name in ("language", "translation")}
    return {name: {"text": {}} for name in body["languages"]}


def _leaf(kind: str, body: dict[str, Any], name: str, depth: int) -> Features:
    listed = body.get("shape") or []
    listed = listed.get("dimensions", []) if isinstance(listed, dict) else listed
    shape = tuple(-1 if size is None else int(size) for size in listed)
    dtype = body.get("dtype", "int64").replace("string", "bytes")
    spec: Feature
    if kind == "image" and dtype == "uint8":
        spec = Image(_MODES[shape[-1]])
    elif kind == "tensor" and body.get("encoding", "none").lower() == "bytes":
        spec = Raw(dtype, shape)
    elif kind == "tensor" and body.get("encoding", "none").lower() == "none" and dtype != "uint64":
        spec = VarLen(dtype, shape[1:]) if shape[:1] == (-1,) and not depth else Fixed(dtype, shape)
    else:
        spec = {"classLabel": Fixed("int64"), "text": Fixed("str"), "boundingBox": Fixed("float32", (4,))}[kind]
    if depth:
        spec = VarLen(spec.dtype, spec.shape) if isinstance(spec, Fixed) else VarLen(spec)
    return {name: spec}
