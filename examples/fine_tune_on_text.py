"""Raw text to a fine-tuned language model: a tokenizer, packed rows and the Hugging Face Trainer.

    python examples/fine_tune_on_text.py "docs/**/*.md" [--model NAME]

Each line of the files is a document. It needs transformers and accelerate, and also runs under torchrun. Run it again
with the same --out to go on from the last checkpoint.
"""

import argparse
import os

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import torch_tfrecord as tfr
from torch_tfrecord.transformers import Resume


def main(files, name, out, steps, learning_rate):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)

    def tokenize(sample):
        return {"input_ids": tokenizer(sample["line"] + tokenizer.eos_token)["input_ids"]}

    def batches(lines):
        """`causal_lm` keeps the documents of a row apart. Without it, each would attend to those before it."""
        rows = lines.filter(lambda sample: sample["line"].strip()).map(tokenize).pack(128)
        return tfr.DataLoader(rows.batch(4).map(tfr.causal_lm), batch_size=None)

    train, _ = tfr.TextLineDataset(files, min_after_dequeue=10_000).split([0.95, 0.05])
    _, validation = tfr.TextLineDataset(files, remainder="mask").split([0.95, 0.05])
    options = {"max_steps": steps, "learning_rate": learning_rate, "save_steps": 10, "save_total_limit": 1}
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(
            out, use_cpu=not torch.cuda.is_available(), prediction_loss_only=True, **options
        ),
        train_dataset=batches(train),
        eval_dataset=batches(validation),
        callbacks=[Resume()],
    )
    os.makedirs(out, exist_ok=True)  # the Trainer does that on rank 0 alone
    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=get_last_checkpoint(out))
    print(f"validation loss: {before:.3f} before, {trainer.evaluate()['eval_loss']:.3f} after")


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.add_argument("files", nargs="+", metavar="FILES")
    flags.add_argument("--model", default="distilbert/distilgpt2", metavar="NAME", help="on the hub, or a folder")
    flags.add_argument("--out", default="runs/text", metavar="FOLDER")
    flags.add_argument("--steps", type=int, default=20)
    flags.add_argument("--learning-rate", type=float, default=5e-5)
    arguments = flags.parse_args()
    main(arguments.files, arguments.model, arguments.out, arguments.steps, arguments.learning_rate)
