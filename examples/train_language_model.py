"""Pretrain a tiny transformer on two corpora, packed and mixed by tokens, and fine-tune it on answers to prompts.

python examples/train_language_model.py --data corpus --vocabulary 50257 --steps 10000
torchrun --nproc-per-node 2 examples/train_language_model.py --checkpoints runs/language

The folder holds web-* and code-*, with token ids in "tokens", and chat-*, with token ids in "prompt" and "answer".
Each step has the same 24 rows on 1, 2, 3 or 6 ranks, so a job that is resumed on another number has the same losses.
"""

import job
import numpy as np
import torch
from torch import nn

import torch_tfrecord as tfr

LENGTH, WIDTH, HEADS = 64, 64, 4
ROWS, BATCH_SIZE = 24, 4  # the rows of a step over all ranks, and how many of them a rank takes at a time
IGNORED = -100  # the label that cross_entropy leaves out


def pretraining_loader(folder, steps):
    """Packed rows all have one length, so the weights are shares of tokens, however long the documents are.

    Corpora that are mixed by weight never run out, so an epoch is a number of steps. Each epoch starts at another
    place in them.
    """
    features = {"tokens": tfr.VarLen("int64")}
    web = tfr.TFRecordDataset(f"{folder}/web-*", features, min_after_dequeue=1000).pack(LENGTH)
    code = tfr.TFRecordDataset(f"{folder}/code-*", features, min_after_dequeue=1000).pack(LENGTH)
    mixed = tfr.mix([web, code], [0.7, 0.3]).with_epoch_size(steps * ROWS)
    return tfr.DataLoader(mixed, batch_size=BATCH_SIZE, global_batch_size=ROWS)


def with_labels(chat):
    """Only the answer is learned."""
    labels = torch.cat([torch.full_like(chat["prompt"], IGNORED), chat["answer"]])
    return {"tokens": torch.cat([chat["prompt"], chat["answer"]]), "labels": labels}


def fine_tuning_loader(folder):
    """A row holds several whole chats, so it has little padding.

    An epoch has every chat. Its streams make different numbers of rows, and those that have run out repeat some.
    """
    features = {name: tfr.VarLen("int64", max_len=LENGTH // 2) for name in ("prompt", "answer")}
    chats = tfr.TFRecordDataset(f"{folder}/chat-*", features, min_after_dequeue=1000).map(with_labels)
    rows = chats.pack(LENGTH, split=False, pad={"tokens": 0, "labels": IGNORED})
    return tfr.DataLoader(rows, batch_size=BATCH_SIZE, global_batch_size=ROWS)


class Transformer(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.words, self.places = nn.Embedding(vocabulary, WIDTH), nn.Embedding(LENGTH, WIDTH)
        options = {"dropout": 0, "batch_first": True, "norm_first": True}
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, **options) for _ in range(2))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary))

    def forward(self, tokens, positions, segment_ids):
        """A token sees itself and the earlier tokens of its own document."""
        seen = (segment_ids[:, :, None] == segment_ids[:, None, :]).tril()
        hidden = self.words(tokens) + self.places(positions)
        for layer in self.layers:
            hidden = layer(hidden, src_mask=~seen.repeat_interleave(HEADS, 0))
        return self.head(hidden)


def next_token_loss(model, batch):
    """Padding and the first token of each document count as 0.

    The mean is over all places. One over the other tokens alone would weigh a token by the batch that it is in.
    """
    logits = model(batch["tokens"], batch["positions"], batch["segment_ids"])
    is_left_out = (batch["segment_ids"] == 0) | (batch["positions"] == 0)
    labels = batch.get("labels", batch["tokens"]).masked_fill(is_left_out, IGNORED)
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="none").mean()


def write_synthetic_corpora(folder, vocabulary):
    """Short documents that count up, long ones that count in threes, and answers that count down from a prompt."""
    rng = np.random.default_rng(0)

    def counting(stride, longest):
        return (rng.integers(vocabulary) + stride * np.arange(rng.integers(4, longest))) % vocabulary

    def chat():
        prompt = counting(1, 8)
        return {"prompt": prompt, "answer": (prompt[-1] - np.arange(1, rng.integers(4, 30))) % vocabulary}

    tfr.write_shards(folder / "web", [{"tokens": counting(1, 40)} for _ in range(2000)], num_shards=4)
    tfr.write_shards(folder / "code", [{"tokens": counting(3, 300)} for _ in range(200)], num_shards=2)
    tfr.write_shards(folder / "chat", [chat() for _ in range(2000)], num_shards=2)
    return folder


def main(arguments, scratch):
    folder = arguments.data or write_synthetic_corpora(scratch, arguments.vocabulary)
    model = Transformer(arguments.vocabulary)
    job.train("pretraining", model, next_token_loss, pretraining_loader(folder, arguments.steps), arguments)
    job.train("fine-tuning", model, next_token_loss, fine_tuning_loader(folder), arguments)


if __name__ == "__main__":
    flags = job.parser(__doc__, epochs=2)
    flags.add_argument("--data", help="the folder or URL of the shards; it is only read")
    flags.add_argument("--vocabulary", type=int, default=64, help="one more than the highest token id")
    flags.add_argument("--steps", type=int, default=30, help="in an epoch of pretraining")
    job.run(main, flags)
