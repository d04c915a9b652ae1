"""Writing CSV files, and reading them back as plain lists."""

import torch

import torch_tfrecord as tfr


def save(folder, content, name="data.csv"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def columns(dataset):
    """Each feature's values, from a dataset of batches."""
    found = {}
    for batch in dataset:
        for name, values in batch.items():
            found.setdefault(name, []).extend(values.tolist() if isinstance(values, torch.Tensor) else values)
    return found


def read(files, features=None, **options):
    return columns(tfr.CSVDataset(files, features, batch_size=5000, **options))


def dtypes(files, **options):
    return {name: spec.dtype for name, spec in tfr.CSVDataset(files, **options).features.items()}
