"""The guides' recipes, on files that others wrote."""

import torch

import torch_tfrecord as tfr
from tests.test_docs import DOCS, code_of


def test_detection_gives_every_box_of_a_roboflow_export(real_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipes = {}
    exec(code_of(DOCS / "guides" / "images.md"), recipes)
    path = real_data / "tfrecord" / "roboflow-chess" / "pieces.tfrecord"
    sides = [f"image/object/bbox/{side}" for side in ("xmin", "ymin", "xmax", "ymax")]
    expected = []
    for payload in tfr.read_records(path):
        stored = tfr.proto.Example.FromString(payload).features.feature
        corners = zip(*(stored[side].float_list.value for side in sides), strict=True)
        boxes = torch.tensor(list(corners)).reshape(-1, 4) * 416
        expected.append((boxes.tolist(), list(stored["image/object/class/label"].int64_list.value)))

    batches = list(recipes["detection_loader"](path))

    targets = [target for batch in batches for target in recipes["targets_of"](batch)]
    assert sorted((target["boxes"].tolist(), target["labels"].tolist()) for target in targets) == sorted(expected)
    assert [target["boxes"].shape for target in targets].count((0, 4)) == 1
    assert [batch["image/encoded"].shape for batch in batches] == [(n, 3, 416, 416) for n in (8, 8, 8, 5)]
