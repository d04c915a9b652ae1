"""TFDS folders of numbered records, whose metadata TFDS itself can load."""

import json

import pytest

from tests.support import encode, example

TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_PACKAGE = "tensorflow_datasets.core.features"
_ID = {"pythonClassName": f"{_PACKAGE}.tensor_feature.Tensor", "tensor": {"dtype": "int64", "shape": {}}}
_FEATURES = {"pythonClassName": f"{_PACKAGE}.features_dict.FeaturesDict", "featuresDict": {"features": {"id": _ID}}}


def write_array_record(path, payloads, options="group_size:1"):
    module = pytest.importorskip("array_record.python.array_record_module", reason="array-record is not installed")
    writer = module.ArrayRecordWriter(str(path), options)
    for payload in payloads:
        writer.write(payload)
    writer.close()
    return path


def write_folder(folder, splits, template=TEMPLATE, formats=("tfrecord",)):
    """`splits` gives each split's shard lengths. Records are numbered from 0 through all splits."""
    first = 0
    for split, lengths in splits.items():
        for shard, length in enumerate(lengths):
            for format in formats:
                place = f"{shard:05}-of-{len(lengths):05}"
                path = folder / template.format(DATASET="numbers", SPLIT=split, FILEFORMAT=format, SHARD_X_OF_Y=place)
                path.parent.mkdir(parents=True, exist_ok=True)
                if format == "array_record":
                    write_array_record(path, map(example, range(first, first + length)))
                else:
                    path.write_bytes(encode("tfrecord", range(first, first + length)))
            first += length
    listed = [{"name": name, "filepathTemplate": template, "shardLengths": own} for name, own in splits.items()]
    info = {"name": "numbers", "version": "1.0.0", "fileFormat": formats[0], "splits": listed}
    (folder / "dataset_info.json").write_text(json.dumps(info | {"alternativeFileFormats": formats[1:]}))
    (folder / "features.json").write_text(json.dumps(_FEATURES))
    return folder
