"""Features as Python code to paste."""

from __future__ import annotations

from torch_tfrecord.errors import quote
from torch_tfrecord.features import Feature, Features


def features_code(features: Features) -> str:
    return "\n".join(["features = {", *(f"    {_entry(*item)}" for item in features.items()), "}"])


def _entry(name: str, spec: Feature) -> str:
    if private := spec.private or spec.storage.item.private:
        return f"# {quote(name)} {private}."
    return f"{quote(name)}: {spec.short_code()},"
