"""TFDS's features.json. Whatever it holds gives specs that work, or names that are passed over."""

import json

from tests.fuzz.documents import check_specs, disturb
from torch_tfrecord.index.tfds import tfds_features


def _node(rng, depth):
    shape = {"dimensions": rng.choices(("-1", "1", "3"), k=rng.randrange(4))}
    array = {"shape": shape, "dtype": rng.choice(("uint8", "uint16", "float32", "string", "bool"))}
    match rng.randrange(7) if depth < 3 else 3:
        case 0:
            return {"featuresDict": {"features": {name: _node(rng, depth + 1) for name in "ab"}}}
        case 1:
            return {"sequence": {"feature": _node(rng, depth + 1), "length": "-1"}}
        case 2:
            return {"type": "features.Tensor", "content": {"shape": [None, 2], "dtype": "int32"}}
        case 3:
            return {"tensor": array | {"encoding": rng.choice(("none", "bytes", "zlib")), "optional": depth == 1}}
        case 4:
            return {"translation": {"languages": ["de", "en"], "variableLanguagesPerExample": depth == 1}}
        case _:
            return {rng.choice(("image", "video", "audio", "text", "classLabel", "boundingBox")): array}


def generate(rng):
    return (json.dumps(disturb(rng, {"featuresDict": {"features": {"x": _node(rng, 1)}}})),)


def check(native, text):
    features, others = tfds_features(json.loads(text))
    assert all(isinstance(name, str) for name in (*features, *others))
    check_specs(features)
    return not others
