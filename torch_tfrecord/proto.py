"""The protocol buffers that TFRecord files hold, `Example`, `SequenceExample` and their parts, without TensorFlow.

They have TensorFlow's fields, but are not its classes: exchange serialized bytes with it. They live in a descriptor
pool of their own, so they load before or after TensorFlow's. You need them only to build or inspect a record by hand.

Examples:
    >>> example = tfr.proto.Example()
    >>> example.features.feature["label"].int64_list.value.append(3)
    >>> tfr.proto.Example.FromString(example.SerializeToString()) == example
    True
"""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

__all__ = [
    "BytesList",
    "Example",
    "Feature",
    "FeatureList",
    "FeatureLists",
    "Features",
    "FloatList",
    "Int64List",
    "SequenceExample",
]

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {
    "bytes": _Field.TYPE_BYTES,
    "double": _Field.TYPE_DOUBLE,
    "float": _Field.TYPE_FLOAT,
    "int64": _Field.TYPE_INT64,
    "string": _Field.TYPE_STRING,
    "uint64": _Field.TYPE_UINT64,
}

# Each message's fields and their types. Fields are numbered from 1 in the order given, and "*" marks a repeated one.
# "Outer.Entry" is the entry of a map in the message just before it.
_MESSAGES = {
    "BytesList": {"value": "*bytes"},
    "FloatList": {"value": "*float"},
    "Int64List": {"value": "*int64"},
    "Feature": {"bytes_list": "BytesList", "float_list": "FloatList", "int64_list": "Int64List"},
    "Features": {"feature": "*Features.FeatureEntry"},
    "Features.FeatureEntry": {"key": "string", "value": "Feature"},
    "FeatureList": {"feature": "*Feature"},
    "FeatureLists": {"feature_list": "*FeatureLists.FeatureListEntry"},
    "FeatureLists.FeatureListEntry": {"key": "string", "value": "FeatureList"},
    "Example": {"features": "Features"},
    "SequenceExample": {"context": "Features", "feature_lists": "FeatureLists"},
    # For the reference decoder: the same bytes, with the maps as plain lists and the values unparsed. A real map would
    # drop an entry that has an unknown field, and would refuse a record over a feature that nobody asked for.
    "_Entry": {"key": "bytes", "value": "*bytes"},
    "_Entries": {"entry": "*_Entry"},
    "_Outline": {"context": "_Entries"},
    "_SequenceOutline": {"context": "_Entries", "lists": "_Entries"},
    # TensorFlow's TensorProto, which `Serialized` reads and writes.
    "_Size": {"size": "int64"},
    "_Shape": {"unused": "int64", "dim": "*_Size"},
    "_Tensor": {"dtype": "int64", "shape": "_Shape", "version": "int64", "content": "bytes", "floats": "*float"}
    | {"doubles": "*double", "ints": "*int64", "strings": "*bytes", "float_pairs": "*float", "longs": "*int64"}
    | {"bools": "*int64", "double_pairs": "*double", "halves": "*int64", "resources": "*bytes", "variants": "*bytes"}
    | {"unsigned_ints": "*uint64", "unsigned_longs": "*uint64"},
}


def _build_pool() -> Any:
    """Describe `_MESSAGES` to protobuf, as code that was generated from a .proto file would."""
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", package="tensorflow", syntax="proto3")
    for name, fields in _MESSAGES.items():
        if "." in name:
            message = file.message_type[-1].nested_type.add(name=name.partition(".")[2])
            message.options.map_entry = True
        else:
            message = file.message_type.add(name=name)
        for number, (field_name, field_type) in enumerate(fields.items(), 1):
            kind = field_type.lstrip("*")
            field = message.field.add(name=field_name, number=number)
            field.label = _Field.LABEL_REPEATED if field_type.startswith("*") else _Field.LABEL_OPTIONAL
            field.type = _SCALARS.get(kind, _Field.TYPE_MESSAGE)
            if kind not in _SCALARS:
                field.type_name = f".tensorflow.{kind}"
            if name == "Feature":
                field.oneof_index = 0
        if name == "Feature":
            message.oneof_decl.add(name="kind")
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return pool


_POOL = _build_pool()


def _message_class(name: str, doc: str | None = None) -> Any:
    cls = message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"tensorflow.{name}"))
    cls.__module__ = __name__  # pickle finds a class by its module and name
    cls.__doc__ = doc
    return cls


BytesList = _message_class("BytesList", "A list of bytes in `value`: `BytesList(value=[b'cat'])`.")
FloatList = _message_class("FloatList", "A list of float32 in `value`: `FloatList(value=[0.5])`.")
Int64List = _message_class("Int64List", "A list of int64 in `value`: `Int64List(value=[3])`.")
Feature = _message_class("Feature", "The values of a feature, in one of `bytes_list`, `float_list` and `int64_list`.")
Features = _message_class("Features", "Named features: `feature` maps each name to a `Feature`.")
FeatureList = _message_class("FeatureList", "A sequence: `feature` lists a `Feature` for each step.")
FeatureLists = _message_class("FeatureLists", "Named sequences: `feature_list` maps each name to a `FeatureList`.")
Example = _message_class("Example", "A record whose `features` is a `Features`.")
SequenceExample = _message_class("SequenceExample", "A record of `Features` in `context`, and of `feature_lists`.")
_Entry = _message_class("_Entry")
_Outline = _message_class("_Outline")
_SequenceOutline = _message_class("_SequenceOutline")
_Size = _message_class("_Size")
_Shape = _message_class("_Shape")
_Tensor = _message_class("_Tensor")
