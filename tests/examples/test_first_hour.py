"""The three short recipes: a table, raw text and imbalanced images."""

import ast
import re

import numpy as np
import pytest

import torch_tfrecord as tfr
from tests.conftest import ROOT
from tests.trainers.harness import run

pytestmark = pytest.mark.slow
RECIPES = FARES, TEXT, BALANCE = [
    ROOT / "examples" / f"{name}.py" for name in ("predict_fares", "fine_tune_on_text", "balance_classes")
]


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.stem)
def test_a_recipe_needs_no_class_and_no_collate_fn(recipe):
    assert not any(isinstance(node, ast.ClassDef) for node in ast.walk(ast.parse(recipe.read_text())))
    assert "collat" not in recipe.read_text()


def error_and_deviation(output):
    return map(float, re.search(r"off by (\S+) on average. Fares deviate by (\S+)\.$", output, re.MULTILINE).groups())


def test_synthetic_fares_are_learned_on_two_ranks(tmp_path):
    output = run(tmp_path, [FARES], 2)
    error, deviation = error_and_deviation(output)
    assert error < deviation / 10 and "Warning" not in output, output


def test_real_fares_are_predicted_once_each_under_their_keys(real_data, tmp_path):
    (path,) = (real_data / "tfrecord" / "tfx-taxi").iterdir()
    error, deviation = error_and_deviation(run(tmp_path, [FARES, path], 2))
    assert error < deviation / 2

    predictions = tfr.TFRecordDataset(tmp_path / "predictions" / "fares-part*").to_pandas().set_index("key")
    trips = tfr.TFRecordDataset(path, with_keys=True).split([0.8, 0.2], by="pickup_community_area")[1].to_pandas()
    assert sorted(predictions.index) == sorted(trips["_key"])
    predictions = predictions.loc[trips["_key"]]
    np.testing.assert_allclose(abs(predictions["predicted"].values - trips["fare"].values), predictions["error"], 1e-5)


def test_text_is_learned_with_gpt2s_tokenizer_and_resumes(tmp_path):
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"GPT-2's tokenizer cannot be fetched: {error}")
    tokenizer.save_pretrained(tmp_path / "tiny")
    transformers.set_seed(0)
    config = transformers.GPT2Config(n_positions=128, n_embd=16, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "tiny")

    def losses(steps):
        command = [
            TEXT,
            ROOT / "docs" / "reference" / "epochs.md",
            ROOT / "README.md",
            "--model",
            "tiny",
            "--steps",
            steps,
        ]
        output = run(tmp_path, [*command, "--learning-rate", 0.01], 2, trainer="transformers")
        return [float(loss) for loss in re.search(r"validation loss: (\S+) before, (\S+) after", output).groups()]

    before, after_some = losses(10)
    again, after_more = losses(14)
    assert before == again > after_some > after_more
    assert [path.name for path in (tmp_path / "runs" / "text").glob("checkpoint-*")] == ["checkpoint-14"]


def test_classes_are_balanced_and_resume_exactly(tmp_path):
    def steps(*arguments):
        return re.findall(r"^epoch .*", run(tmp_path, [BALANCE, *arguments]), re.MULTILINE)

    unbroken = steps()
    assert steps("--checkpoint", "job.pt", "--stop-after", 27) + steps("--checkpoint", "job.pt") == unbroken
    counts = np.sum([ast.literal_eval(re.search(r"\[.*\]", step)[0]) for step in unbroken], axis=0)
    assert counts.sum() == 2560 and counts.min() > 780
    assert float(unbroken[-1].split()[-1]) < 0.1
