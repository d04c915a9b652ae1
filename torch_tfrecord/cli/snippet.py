"""Features as Python code to paste."""

from __future__ import annotations

from torch_tfrecord.errors import quote
from torch_tfrecord.features import Deflated, Depth, Feature, Features, Fixed, Shaped, as_code


def features_code(features: Features) -> str:
    return "\n".join(["features = {", *(f"    {_entry(*item)}" for item in features.items()), "}"])


def _entry(name: str, spec: Feature) -> str:
    if isinstance(spec, Shaped):
        return f"# {quote(name)} has a shape of its own in each record, which only features=None restores."
    if isinstance(spec, Fixed) and spec == Fixed(spec.dtype):
        return f"{quote(name)}: {quote(spec.dtype)},"
    if any(isinstance(part, Deflated | Depth) for part in (spec, *vars(spec).values())):
        return f"# {quote(name)} has an encoding of TFDS's, which only features=None decodes."
    return f"{quote(name)}: {as_code(spec)},"
