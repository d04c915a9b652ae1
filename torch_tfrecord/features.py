"""Feature specs: one vocabulary for every format."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from torch_tfrecord.dtypes import COMPLEX, FLOATS, INTEGERS, TEXT, Array, cast, dtype_name
from torch_tfrecord.errors import quote, require_int

_set = object.__setattr__


@dataclass(frozen=True, repr=False)
class Feature:
    """The base of all specs. `repr` gives the code that builds the spec."""

    def __repr__(self) -> str:
        return as_code(self, "")


@dataclass(frozen=True, repr=False)
class Fixed(Feature):
    """The same number of values in every record: `Fixed("float32", (4,))` gives `[B, 4]`.

    `default` is broadcast to `shape`, and stands in where the feature is absent, unset or empty.
    """

    dtype: Any
    shape: Any = ()
    default: Any = None

    def __post_init__(self) -> None:
        _set(self, "dtype", dtype_name(self.dtype, INTEGERS + FLOATS + TEXT))
        _set(self, "shape", _shape(self.shape))
        _set(self, "default", _checked_default(self.default, self.dtype, self.shape))


@dataclass(frozen=True, repr=False)
class VarLen(Feature):
    """Any number of items of `shape`. A batch is padded with `pad` and gains `"<name>_length"`.

    `max_len` keeps only the first items. `dtype` may also be an `Image` or a `Raw`, for a list of them.
    """

    dtype: Any
    shape: Any = ()
    pad: Any = 0
    max_len: int | None = None

    def __post_init__(self) -> None:
        _set(self, "shape", _shape(self.shape))
        _set(self, "pad", _plain(self.pad))
        if not isinstance(self.dtype, Image | Raw):
            _set(self, "dtype", dtype_name(self.dtype, INTEGERS + FLOATS + TEXT))
        elif self.shape:
            raise ValueError("A VarLen of Image or Raw takes no shape: give it to the Image or Raw.")
        if (dtype := _item(self)[0]) not in TEXT:
            if not isinstance(self.pad, int | float):
                raise ValueError(f"pad must be one number, not {self.pad!r}.")
            _checked_default(self.pad, dtype, (), "pad")
        if self.max_len is not None:
            require_int("max_len", self.max_len, 1)


@dataclass(frozen=True, repr=False)
class Raw(Feature):
    """An array stored as its bytes: `Raw("uint8", (3, 32, 32))`.

    An entry of `shape` may be -1, or the name of a feature that holds the size. `to` casts the result.
    """

    dtype: Any
    shape: Any = ()
    to: Any = None
    byteorder: str = "little"

    def __post_init__(self) -> None:
        _set(self, "dtype", dtype_name(self.dtype, INTEGERS + FLOATS + COMPLEX))
        _set(self, "shape", _shape(self.shape, flexible=True))
        if self.to is not None:
            allowed = COMPLEX if self.dtype in COMPLEX else INTEGERS + FLOATS + COMPLEX
            _set(self, "to", dtype_name(self.to, allowed))
        if self.byteorder not in ("little", "big"):
            raise ValueError(f'byteorder must be "little" or "big", not {self.byteorder!r}.')


@dataclass(frozen=True, repr=False)
class Image(Feature):
    """A JPEG or PNG, decoded to uint8 `[C, H, W]`. `size` is `(height, width)`, or one number for both."""

    mode: str = "RGB"
    size: Any = None

    def __post_init__(self) -> None:
        _set(self, "mode", str(self.mode).upper())
        if self.mode not in ("L", "LA", "RGB", "RGBA"):
            raise ValueError(f'mode must be "L", "LA", "RGB" or "RGBA", not {self.mode!r}.')
        if self.size is not None:
            size = _shape(self.size)
            if len(size) not in (1, 2):
                raise ValueError(f"size must be (height, width), not {self.size!r}.")
            _set(self, "size", (size[0], size[-1]))


@dataclass(frozen=True, repr=False)
class Stack(Feature):
    """Scalar features or CSV columns side by side: `Stack(["x", "y"], "float32")` gives `[B, 2]`."""

    names: Any
    dtype: Any
    default: Any = None

    def __post_init__(self) -> None:
        names = () if isinstance(self.names, str) else tuple(self.names)
        if not names or not all(isinstance(name, str) for name in names):
            raise ValueError(f"Stack takes a list of feature or column names, not {self.names!r}.")
        _set(self, "names", names)
        _set(self, "dtype", dtype_name(self.dtype, INTEGERS + FLOATS))
        _set(self, "default", _checked_default(self.default, self.dtype, (len(names),)))

    def parts(self) -> list[tuple[str, Fixed]]:
        """Each name with the scalar spec that reads it."""
        defaults = np.broadcast_to(np.array(self.default, object).reshape(-1), len(self.names))
        return [(name, Fixed(self.dtype, (), one)) for name, one in zip(self.names, defaults, strict=True)]


@dataclass(frozen=True, repr=False)
class Sequence(Feature):
    """A SequenceExample's feature list, each step read as `feature`. A batch is padded over steps."""

    feature: Any

    def __post_init__(self) -> None:
        _set(self, "feature", _as_feature(self.feature))
        if not isinstance(self.feature, Fixed | VarLen | Raw | Image):
            raise ValueError(f"A Sequence holds a Fixed, VarLen, Raw or Image, not {self.feature!r}.")


@dataclass(frozen=True, repr=False)
class Shaped(Feature):
    """Arrays whose shapes differ beyond the first axis, as `write_shards` and TFDS store them.

    `flat` reads the values. They take the shape in the record's `"<name>/shape"`, or else `shape`.
    """

    flat: VarLen | Raw
    shape: Any

    def __post_init__(self) -> None:
        _set(self, "shape", tuple(map(operator.index, self.shape)))
        if not isinstance(self.flat, VarLen | Raw):
            raise ValueError(f"flat must be a VarLen or a Raw, not {self.flat!r}.")


@dataclass(frozen=True, repr=False)
class Deflated(Raw):
    """A TFDS tensor with `encoding="zlib"`."""


@dataclass(frozen=True, repr=False)
class Depth(Image):
    """A TFDS image of one channel of uint16, or of float32 that is stored as the four bytes of an RGBA pixel."""

    mode: str = "L"
    dtype: str = "uint16"


class Pad(NamedTuple):
    """How a batch pads a feature's one or two variable axes."""

    value: Any
    axes: int
    dtype: str
    shape: tuple[int, ...] | None  # of an item, unless that is text or depends on the record


Features: TypeAlias = dict[str, Feature]
_CLASSES = {cls.__name__: cls for cls in (Fixed, VarLen, Raw, Image, Stack, Sequence, Shaped)}


def as_features(features: Mapping[str, Any]) -> Features:
    """Check a user's mapping and expand its short forms."""
    if not isinstance(features, Mapping) or not features:
        raise ValueError(f'features must be a dict such as {{"label": "int64"}}, not {features!r}.')
    result = {}
    for name, spec in features.items():
        if not isinstance(name, str):
            raise ValueError(f"A feature's name must be a str, not {name!r}.")
        try:
            result[name] = _as_feature(spec)
        except ValueError as error:
            raise ValueError(f"feature {quote(name)}: {error}") from None
    return result


def as_code(spec: Feature, prefix: str = "tfr.") -> str:
    """The code that builds the spec, with `prefix` before each class."""
    arguments: list[str] = []
    positional = True
    for field in dataclasses.fields(spec):
        value = getattr(spec, field.name)
        spelled = as_code(value, prefix) if isinstance(value, Feature) else _spell(value)
        if field.default is not dataclasses.MISSING and value == field.default:
            positional = False
        elif field.default is dataclasses.MISSING or (positional and field.name == "shape"):
            arguments.append(spelled)
        else:
            arguments.append(f"{field.name}={spelled}")
    return f"{prefix}{type(spec).__name__}({', '.join(arguments)})"


def default_values(default: Any, dtype: str, shape: tuple[int, ...]) -> Array:
    """A default as a flat array. Bytes and str come as an array of objects."""
    values = np.array(default, dtype=object if dtype in TEXT else None)
    if dtype in TEXT:
        encoded = [item.encode() if isinstance(item, str) else item for item in values.flat]
        if not all(isinstance(item, bytes) for item in encoded):
            raise ValueError("it is not text")
        values = np.array([item.decode() for item in encoded] if dtype == "str" else encoded, object).reshape(
            values.shape
        )
    elif values.dtype.kind in "biuf":
        values = cast(values, dtype)
    else:
        raise ValueError("it is not a number")
    return (values if values.size == math.prod(shape) else np.broadcast_to(values, shape)).reshape(-1)


def padding(features: Features) -> dict[str, Pad | None]:
    def pad(spec: Feature) -> Pad | None:
        inner: Any = spec.feature if isinstance(spec, Sequence) else spec
        axes = isinstance(spec, Sequence) + isinstance(inner, VarLen)
        return Pad(getattr(inner, "pad", 0), axes, *_item(inner)) if axes else None

    return {name: pad(spec) for name, spec in features.items() if not isinstance(spec, Fixed | Stack)}


def shape_varies(spec: Raw) -> bool:
    return any(isinstance(size, str) or size < 0 for size in spec.shape)


def _item(spec: Fixed | VarLen | Raw | Image) -> tuple[str, tuple[int, ...] | None]:
    """The dtype and shape of one decoded item."""
    if isinstance(spec, Image):
        return getattr(spec, "dtype", "uint8"), spec.size and (len(spec.mode), *spec.size)
    if isinstance(spec, Raw):
        return spec.to or spec.dtype, None if shape_varies(spec) else spec.shape
    if isinstance(spec.dtype, Raw | Image):
        return _item(spec.dtype)
    return spec.dtype, None if spec.dtype in TEXT else spec.shape


def to_json(spec: Feature) -> dict[str, Any]:
    if isinstance(spec, Deflated | Depth):
        raise ValueError(f"{spec!r} only reads TFDS's files. To write the feature, declare it as Raw.")
    values = vars(spec)
    fields = {one.name: values[one.name] for one in dataclasses.fields(spec) if values[one.name] != one.default}
    return {"type": type(spec).__name__} | {key: _field_to_json(value) for key, value in fields.items()}


def from_json(stored: Mapping[str, Any]) -> Feature:
    fields = {key: _field_from_json(value) for key, value in stored.items() if key != "type"}
    spec: Feature = _CLASSES[stored["type"]](**fields)
    return spec


def _field_to_json(value: Any) -> Any:
    if isinstance(value, Feature):
        return to_json(value)
    if isinstance(value, tuple):
        return [_field_to_json(item) for item in value]
    if isinstance(value, bytes):
        return {"hex": value.hex()}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    return value


def _field_from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_field_from_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "type" in value:
        return from_json(value)
    return bytes.fromhex(value["hex"]) if "hex" in value else float(value["float"])


def _as_feature(spec: Any) -> Feature:
    if isinstance(spec, type) and issubclass(spec, Feature):
        raise ValueError(f"{spec.__name__} is a class. Call it: {spec.__name__}(...).")
    if type(spec).__name__ in ("FixedLenFeature", "VarLenFeature", "FixedLenSequenceFeature"):
        raise ValueError("TensorFlow's specs are not taken. Use tfr.Fixed(dtype, shape), tfr.VarLen or tfr.Sequence.")
    return spec if isinstance(spec, Feature) else Fixed(spec)


def _shape(shape: Any, flexible: bool = False) -> tuple[Any, ...]:
    sizes = list(shape) if isinstance(shape, Iterable) and not isinstance(shape, str) else [shape]
    for axis, size in enumerate(sizes):
        if hasattr(size, "__index__") and (size > 0 or (flexible and size == -1)):
            sizes[axis] = operator.index(size)
        elif not (flexible and isinstance(size, str)):
            rule = "-1 or a feature's name" if flexible else "use VarLen where a length varies"
            raise ValueError(f"shape {shape!r} must hold positive sizes ({rule}).")
    if sizes.count(-1) > 1:
        raise ValueError(f"shape {shape!r} has more than one -1.")
    return tuple(sizes)


def _plain(value: Any) -> Any:
    """Arrays, tensors and lists as nested tuples, so that specs compare and hash."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value


def _checked_default(default: Any, dtype: str, shape: tuple[int, ...], argument: str = "default") -> Any:
    default = _plain(default)
    if default is not None:
        try:
            default_values(default, dtype, shape)
        except ValueError as error:
            raise ValueError(f"{argument}={default!r} does not suit {dtype} of shape {shape}: {error}.") from None
    return default


def _spell(value: Any) -> str:
    if isinstance(value, str):
        return quote(value)
    if isinstance(value, tuple):
        return f"({', '.join(map(_spell, value))}{',' * (len(value) == 1)})"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return repr(value)
