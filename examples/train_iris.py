"""Classify irises from three CSV files of one class each, in shuffled batches of 5.

python examples/train_iris.py --data Iris-setosa.csv Iris-versicolor.csv Iris-virginica.csv
"""

import argparse
import pathlib
import tempfile

import torch
from torch import nn

import torch_tfrecord as tfr

COLUMNS = ["sepal_length", "sepal_width", "petal_length", "petal_width"]
SPECIES = ["Iris-setosa", "Iris-versicolor", "Iris-virginica"]


def stack_columns(row):
    if row["species"] not in SPECIES:
        raise tfr.DataError(f"{row['_key']}: the species is {row['species']!r}, not one of {SPECIES}.")
    return {"features": torch.stack([row[name] for name in COLUMNS]), "label": SPECIES.index(row["species"])}


def is_held_out(row):
    """Every fifth row of each file. A key is "<path>:<row number>"."""
    return int(row["_key"].rpartition(":")[2]) % 5 == 0


def is_for_training(row):
    return not is_held_out(row)


def open_rows(files, **options):
    return tfr.CSVDataset(
        files,
        record_defaults=[[0.0], [0.0], [0.0], [0.0], [""]],
        names=[*COLUMNS, "species"],
        transform=stack_columns,
        with_keys=True,
        **options,
    )


def write_synthetic_flowers(folder):
    sizes = torch.tensor([[5.0, 3.4, 1.5, 0.3], [5.9, 2.8, 4.3, 1.3], [6.6, 3.0, 5.6, 2.0]])
    for species, typical in zip(SPECIES, sizes, strict=True):
        rows = (typical * (1 + 0.08 * torch.randn(50, 4))).tolist()
        lines = [",".join([*(f"{size:.1f}" for size in row), species]) for row in rows]
        pathlib.Path(folder, f"{species}.csv").write_text("\n".join(lines))
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", nargs="+", help="CSV files, or their folder, with rows of 4 sizes and a species")
    parser.add_argument("--epochs", type=int, default=30)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.data is None:
            print("No --data, so these flowers are synthetic. The real ones are UCI's iris.data.")
        files = arguments.data or write_synthetic_flowers(scratch)
        # The buffer spans all three files. With a small one, a batch would hold a single class.
        train_set = open_rows(files, filter=is_for_training, min_after_dequeue=150, num_epochs=arguments.epochs)
        model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3))
        optimizer = torch.optim.Adam(model.parameters(), 0.005)
        for step, batch in enumerate(tfr.DataLoader(train_set, batch_size=5)):
            loss = nn.functional.cross_entropy(model(batch["features"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 100 == 0:
                print(f"step {step}: labels {batch['label'].tolist()}, loss {loss.item():.3f}")
        test = tfr.collate(list(open_rows(files, filter=is_held_out)))
        print(f"test accuracy {(model(test['features']).argmax(1) == test['label']).float().mean():.3f}")


if __name__ == "__main__":
    try:
        main()
    except tfr.DataError as error:
        raise SystemExit(f"error: {error}") from None
