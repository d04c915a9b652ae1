"""`Example`, `SequenceExample` and their parts, without TensorFlow.

The classes live in a private descriptor pool, so they load before or after TensorFlow's. They are not
TensorFlow's classes: exchange bytes with it.

>>> example = Example()
>>> example.features.feature["label"].int64_list.value.append(3)
>>> Example.FromString(example.SerializeToString()) == example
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

# Fields are numbered in the order given. "*" marks a repeated field.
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
    # The same bytes with the maps as plain lists and the values unparsed. A real map would drop an entry
    # that has an unknown field, and would refuse a record over a feature that nobody asked for.
    "_Entry": {"key": "bytes", "value": "*bytes"},
    "_Entries": {"entry": "*_Entry"},
    "_Outline": {"context": "_Entries"},
    "_SequenceOutline": {"context": "_Entries", "lists": "_Entries"},
    # TensorFlow's TensorProto.
    "_Size": {"size": "int64"},
    "_Shape": {"unused": "int64", "dim": "*_Size"},
    "_Tensor": {"dtype": "int64", "shape": "_Shape", "version": "int64", "content": "bytes", "floats": "*float"}
    | {"doubles": "*double", "ints": "*int64", "strings": "*bytes", "float_pairs": "*float", "longs": "*int64"}
    | {"bools": "*int64", "double_pairs": "*double", "halves": "*int64", "resources": "*bytes", "variants": "*bytes"}
    | {"unsigned_ints": "*uint64", "unsigned_longs": "*uint64"},
}


def _build_pool() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", package="tensorflow", syntax="proto3")
    for name, fields in _MESSAGES.items():
        if "." in name:
            message = file.message_type[-1].nested_type.add(name=name.partition(".")[2])
            message.options.map_entry = True
        else:
            message = file.message_type.add(name=name)
        for number, (field_name, spelled) in enumerate(fields.items(), 1):
            kind = spelled.lstrip("*")
            field = message.field.add(name=field_name, number=number)
            field.label = _Field.LABEL_REPEATED if spelled != kind else _Field.LABEL_OPTIONAL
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


def _message(name: str) -> Any:
    cls = message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"tensorflow.{name}"))
    cls.__module__ = __name__  # pickle finds a class by its module and name
    return cls


BytesList = _message("BytesList")
FloatList = _message("FloatList")
Int64List = _message("Int64List")
Feature = _message("Feature")
Features = _message("Features")
FeatureList = _message("FeatureList")
FeatureLists = _message("FeatureLists")
Example = _message("Example")
SequenceExample = _message("SequenceExample")
_Entry = _message("_Entry")
_Outline = _message("_Outline")
_SequenceOutline = _message("_SequenceOutline")
_Size = _message("_Size")
_Shape = _message("_Shape")
_Tensor = _message("_Tensor")
