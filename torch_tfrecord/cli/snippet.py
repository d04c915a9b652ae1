"""Features as Python code to paste."""

from __future__ import annotations

import re

from torch_tfrecord.errors import quote
from torch_tfrecord.features import Feature, Features, Fixed, Shaped

# Strings come first, so that nothing inside one is taken for a class.
_STRING_OR_CLASS = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|\b([A-Z]\w+\()""")


def features_code(features: Features) -> str:
    return "\n".join(["features = {", *(f"    {_entry(*item)}" for item in features.items()), "}"])


def _entry(name: str, spec: Feature) -> str:
    if isinstance(spec, Shaped):
        return f"# {quote(name)} has a shape of its own in each record, which only features=None restores."
    if isinstance(spec, Fixed) and spec == Fixed(spec.dtype):
        return f"{quote(name)}: {quote(spec.dtype)},"
    code = _STRING_OR_CLASS.sub(lambda match: f"tfr.{match[1]}" if match[1] else match[0], repr(spec))
    return f"{quote(name)}: {code},"
