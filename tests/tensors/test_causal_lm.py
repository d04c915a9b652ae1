"""`causal_lm`: packed rows have the loss and the logits of their documents taken apart."""

import numpy as np
import pytest
import torch

import torch_tfrecord as tfr

LENGTHS = [5, 1, 9, 2, 1, 1, 14, 7, 3, 11]


def documents(folder, **options):
    rng = np.random.default_rng(0)
    lists = [rng.integers(64, size=length) for length in LENGTHS]
    samples = ({"input_ids": ids, "labels": np.where(np.arange(len(ids)) % 4 == 2, -100, ids)} for ids in lists)
    return tfr.TFRecordDataset(tfr.write_shards(folder / "docs", samples), **options)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [["input_ids"], ["input_ids", "labels"]])
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["GPT2", "Llama"])
def test_loss_and_logits_are_those_of_the_documents_taken_apart(tmp_path, name, attention, split, keys):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = getattr(transformers, f"{name}Config")(vocab_size=64, initializer_range=0.3, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    (batch,) = documents(tmp_path).pack(16, keys, split=split, pad=dict.fromkeys(keys, -1)).batch(9)

    packed, total, count = model(**tfr.causal_lm(batch)), 0, 0
    for row, segments in enumerate(batch["segment_ids"]):
        for segment in range(1, segments.max() + 1):
            ids, labels = (batch[key][row, segments == segment] for key in ("input_ids", keys[-1]))
            logits = model(input_ids=ids[None]).logits[0]
            torch.testing.assert_close(packed.logits[row, segments == segment], logits, atol=1e-4, rtol=1e-4)
            total += torch.nn.functional.cross_entropy(logits[:-1], labels[1:], reduction="sum")
            count += (labels[1:] != -100).sum()
    torch.testing.assert_close(packed.loss, total / count)
    unmended = model(input_ids=batch["input_ids"].clamp(0)).logits
    assert not torch.allclose(unmended[batch["segment_ids"] > 0], packed.logits[batch["segment_ids"] > 0], atol=0.01)


def test_the_batch_is_left_as_it_was_and_repeats_have_no_labels(tmp_path):
    (batch,) = documents(tmp_path, remainder="mask").pack(16, ["input_ids"]).batch(9)
    batch["_valid"][1] = False
    before = {key: value.clone() for key, value in batch.items()}
    inputs = tfr.causal_lm(batch)
    assert (inputs["labels"] != -100).any(dim=1).tolist() == inputs["_valid"].tolist() == [True, False, True, True]
    assert all(torch.equal(batch[key], before[key]) for key in before)


def test_what_is_no_packed_batch_is_refused(tmp_path):
    dataset = documents(tmp_path)
    with pytest.raises(ValueError, match=r"that pack.. adds"):
        tfr.causal_lm(dataset.batch(2).take(1)[0])
    with pytest.raises(ValueError, match="Call it after batching"):
        list(dataset.pack(16).map(tfr.causal_lm))
    with pytest.raises(ValueError, match=r'has: "labels".* Pass key='):
        tfr.causal_lm(dataset.pack(16, ["labels"]).batch(2).take(1)[0])
