"""The process that runs under ThreadSanitizer: datasets with threads, which must give what they give without."""

import gzip
import importlib.util
import io
import itertools
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import PIL.Image

RECORDS = 3000


def load(library):
    """Load the library before the package is imported, which then takes it for its core."""
    spec = importlib.util.spec_from_file_location("torch_tfrecord.native._core", library)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)


def makers(tfr, folder, rng):
    """Writes a dataset for each way through the C core. Returns functions that open them with some options."""

    def example(number):
        ids, word = rng.integers(0, 10**6, rng.integers(0, 60)), f"word{number % 50}"
        return {"id": number, "x": 0.5, "ids": ids, "word": word, "pixels": rng.bytes(2100)}

    def photo(number):
        file = io.BytesIO()
        PIL.Image.fromarray(rng.integers(0, 256, (40, 56, 3), np.uint8)).save(file, "JPEG")
        return {
            "id": number,
            "image": file.getvalue(),
            "filler": bytes(40_000 * (number % 2)),
        }  # too large for a slab

    plain = tfr.write_shards(folder / "plain", map(example, range(RECORDS)), records_per_shard=1000)
    photos = tfr.write_shards(folder / "photos", map(photo, range(100)), records_per_shard=50)
    packed, table, fixed = folder / "packed", folder / "table.csv", folder / "fixed"
    packed.write_bytes(gzip.compress(Path(plain[0]).read_bytes(), 1))
    table.write_text("id,x,word\n" + "".join(f"{n},{n / 8},word{n % 50}\n" for n in range(RECORDS)))
    fixed.write_bytes(rng.bytes(RECORDS * 2100))
    cells = {"id": "int64", "x": "float32", "word": tfr.Hashed(1000)}
    pixels = {"pixels": tfr.Raw("uint8", 2100)}
    features = cells | pixels | {"ids": tfr.Ragged("int64")}
    return {
        "examples": lambda **options: tfr.TFRecordDataset(plain, features, **options),
        "uncounted": lambda **options: tfr.TFRecordDataset(plain, {"ids": tfr.VarLen("int64")}, scan=False, **options),
        "gzip": lambda **options: tfr.TFRecordDataset(packed, features, **options),
        "padded": lambda **options: tfr.TFRecordDataset(plain, {"ids": tfr.VarLen("int32"), "word": "str"}, **options),
        "columns": lambda **options: tfr.TFRecordDataset(plain, features, with_keys=True, **options),
        "mix": lambda **options: tfr.mix([tfr.TFRecordDataset(path, features, **options) for path in (*plain, packed)]),
        "crops": lambda **options: tfr.TFRecordDataset(photos, {"image": tfr.RandomResizedCrop(16)}, **options),
        "csv": lambda **options: tfr.CSVDataset(table, cells, **options),
        "fixed": lambda **options: tfr.FixedLengthDataset(fixed, pixels, **options),
    }


def batches(dataset, count):
    return [
        {name: np.asarray(value).tobytes() for name, value in batch.items()}
        for batch in itertools.islice(dataset, count)
    ]


def main(library, seed, seconds):
    load(library)
    import torch_tfrecord as tfr
    from torch_tfrecord.native import core

    assert core.__file__ == library
    rng, runs = random.Random(seed), Counter()
    with tempfile.TemporaryDirectory() as folder:
        datasets = makers(tfr, Path(folder), np.random.default_rng(int(seed)))
        deadline = time.monotonic() + float(seconds)
        while not runs or time.monotonic() < deadline:
            for name, make in datasets.items():
                # Several epochs make several chunks. Stopping among them closes a reader whose threads are at work.
                options = {"min_after_dequeue": rng.choice((0, 20, 500)), "batch_size": 64, "num_epochs": 8}
                count = rng.choice((rng.randrange(1, 100), None))
                found = batches(make(threads=rng.randint(1, 3), **options), count)
                assert found == batches(make(threads=0, **options), count), f"{name} differs with threads: {options}"
                runs[name] += 1
                options |= {"num_epochs": 2, "remainder": "pad"}
                sizes = {"global_batch_size": 64, "streams": rng.choice((2, 16))}
                loaders = (
                    tfr.DataLoader(make(threads=one, **options), None, **sizes) for one in (rng.randint(1, 3), 0)
                )
                if name != "mix":  # which is of batches
                    assert batches(next(loaders), count) == batches(next(loaders), count), f"{name} differs: {sizes}"
    print(f"{runs.total()} readings of {len(runs)} datasets, no findings")


if __name__ == "__main__":
    main(*sys.argv[1:])
