"""The Hugging Face Trainer with `Resume`: from every checkpoint, the rest of the run is that of an unbroken one."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import torch_tfrecord as tfr
from tests.support import open_numbered, write_numbered
from tests.trainers import harness

pytestmark = harness.needs("accelerate", "transformers")
RECORDS = 26
QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_strategy": "no"}


@pytest.fixture
def files(tmp_path):
    return write_numbered(tmp_path, [10, 16])


class Model(torch.nn.Module):
    """Its weight depends on the order of the records, and on the global generator. Each step improves its loss."""

    def __init__(self):
        super().__init__()
        self.weight, self.batches = torch.nn.Parameter(torch.ones(())), []

    def forward(self, id, return_loss=True):
        if not self.training:
            return {"loss": (id - self.weight).mean(), "logits": id}
        self.batches.append(id.tolist())
        return {"loss": ((id + 99) * (1 + torch.rand(())) - self.weight).square().mean()}


def run(folder, data, start=None, evaluated=None, callbacks=(), resume=True, kind=None, **options):
    """Trains. The result has each step's `events`, and each checkpoint with the number of events before it."""
    import transformers

    from torch_tfrecord.transformers import Resume

    model, events, saved = Model(), [], {}

    class Spy(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            events.append((state.global_step, state.epoch, model.batches))
            model.batches = []

        def on_save(self, args, state, control, **_):
            saved[f"{args.output_dir}/checkpoint-{state.global_step}"] = len(events)

    options = QUIET | {"num_train_epochs": 2, "save_steps": 1, "learning_rate": 0.1, "max_grad_norm": 0} | options
    arguments = transformers.TrainingArguments(str(folder / ("resumed" if start else "out")), **options)
    trainer = (kind or transformers.Trainer)(
        model,
        arguments,
        train_dataset=data,
        eval_dataset=evaluated,
        callbacks=[*([Resume()] if resume else []), Spy(), *callbacks],
    )
    trainer.train(resume_from_checkpoint=start)
    records = [number for *_, batches in events for batch in batches for number in batch]
    return SimpleNamespace(events=events, saved=saved, records=records, weight=model.weight.item(), trainer=trainer)


def loader(files, batch_size=4, workers=0, **options):
    return tfr.DataLoader(open_numbered(files, min_after_dequeue=5, **options), batch_size, num_workers=workers)


def is_kept(sample):
    return sample["id"] % 5 > 0


BEST = {"save_strategy": "best", "metric_for_best_model": "loss"}
CASES = {
    "steps": (loader, {}),
    "epoch": (loader, {"save_strategy": "epoch", "eval_strategy": "epoch", "num_train_epochs": 2.5}),
    "best by steps": (loader, BEST | {"eval_strategy": "steps", "eval_steps": 3}),
    "best by epoch": (loader, BEST | {"eval_strategy": "epoch", "max_steps": 17}),
    "accumulation": (loader, {"gradient_accumulation_steps": 3}),
    "accumulation to max_steps": (loader, {"gradient_accumulation_steps": 3, "max_steps": 8}),
    "no length": (lambda files: loader(files, filter=is_kept), {"gradient_accumulation_steps": 2, "max_steps": 7}),
    "endless": (lambda files: loader(files, num_epochs=None), {"max_steps": 9, "save_steps": 4}),
    "workers": (lambda files: loader(files, workers=2), {"save_steps": 5}),
    "callbacks restored": (loader, {"save_steps": 5, "restore_callback_states_from_checkpoint": True}),
    "a dataset": (lambda files: loader(files).dataset, {"save_steps": 3, "per_device_train_batch_size": 5}),
}


@pytest.mark.parametrize("case", CASES)
def test_every_checkpoint_goes_on_as_the_unbroken_run(tmp_path, files, case):
    make, options = CASES[case]
    whole = run(tmp_path, make(files), evaluated=loader(files), **options)
    assert len(whole.saved) > 1
    for path, before in whole.saved.items():
        resumed = run(tmp_path, make(files), path, loader(files), **options)
        assert (resumed.events, resumed.weight) == (whole.events[before:], whole.weight), path


@pytest.mark.parametrize("options", [{}, {"max_steps": 6}])
def test_the_epochs_are_those_of_a_plain_loop(tmp_path, files, options):
    plain, expected = loader(files), []
    for epoch in range(2):
        plain.set_epoch(epoch)
        batches = [batch["id"].tolist() for batch in plain]
        expected += [(epoch + min(at + 3, 7) / 7, batches[at : at + 3]) for at in range(0, 7, 3)]
    events = run(tmp_path, loader(files), gradient_accumulation_steps=3, save_strategy="no", **options).events
    assert [event[1:] for event in events] == expected


def test_epochs_that_skipping_makes_short_are_counted(tmp_path):
    harness.write_damaged(tmp_path / "data", range(10, 40))

    def make():
        return loader(f"{tmp_path}/data/part-*", 20, on_error="skip")

    with pytest.warns(UserWarning, match="Skipped"):
        whole = run(tmp_path, make(), num_train_epochs=3, save_steps=4)
        assert sorted(whole.records) == sorted([*range(10), *range(40, 100)] * 3)
        for path, before in whole.saved.items():
            assert run(tmp_path, make(), path, num_train_epochs=3).events == whole.events[before:]


def test_a_checkpoint_on_a_signal_has_no_batch_that_its_weights_have_not_seen(tmp_path, files):
    import transformers

    class Signal(transformers.TrainerCallback):
        """Asks for the checkpoint when a step's batches have been fetched."""

        def on_substep_end(self, args, state, control, **_):
            if state.global_step == 2:
                trainers[0].jit_manager.is_checkpoint_requested = True

    class Trainer(transformers.Trainer):
        def train(self, **options):
            trainers.extend(one for one in self.callback_handler.callbacks if hasattr(one, "jit_manager"))
            return super().train(**options)

    trainers, options = [], {"gradient_accumulation_steps": 2, "save_strategy": "no"}
    run(tmp_path, loader(files), callbacks=[Signal()], kind=Trainer, enable_jit_checkpoint=True, **options)
    resumed = run(tmp_path, loader(files), f"{tmp_path}/out/checkpoint-2", **options)
    assert resumed.events == run(tmp_path, loader(files), **options).events[2:]


def test_another_batch_size_finishes_the_epoch_or_is_refused(tmp_path, files):
    first = run(tmp_path, loader(files), max_steps=3, save_strategy="epoch")
    (path,) = first.saved
    longer = run(tmp_path, loader(files, 9), path, max_steps=8)
    assert sorted(first.records + longer.records[:14]) == sorted(longer.records[14:]) == list(range(RECORDS))
    same_product = run(tmp_path, loader(files, 2), path, gradient_accumulation_steps=2, save_strategy="no")
    assert sorted(first.records + same_product.records) == sorted(list(range(RECORDS)) * 2)
    with pytest.raises(ValueError, match=r"had 7 steps.*has 3 now.*max_steps"):
        run(tmp_path, loader(files, 9), path)


def test_a_checkpoint_from_before_the_callback_was_added(tmp_path, files):
    import transformers

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return loader(files)

    class KeepPlace(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, train_dataloader, **_):
            if state.global_step > 3:
                state.stateful_callbacks["loader"] = train_dataloader.state_dict(all_ranks=True)

    whole = run(tmp_path, None, callbacks=[KeepPlace()], resume=False, kind=Trainer, save_steps=3)
    bare, kept, *_ = whole.saved
    assert run(tmp_path, None, kept, kind=Trainer, save_strategy="no").events == whole.events[6:]
    with pytest.raises(ValueError, match=r"saved without Resume.*ignore_data_skip=True"):
        run(tmp_path, loader(files), bare)
    assert run(tmp_path, loader(files), bare, ignore_data_skip=True, max_steps=10).records == whole.records[:RECORDS]


def test_what_cannot_be_exact_is_refused_before_training(tmp_path, files):
    import transformers

    from torch_tfrecord.transformers import Resume

    with pytest.raises(TypeError, match=r"needs a tfr\.DataLoader"):
        run(tmp_path, [{"id": 1}])
    with pytest.raises(ValueError, match="split among 2 ranks, but the Trainer has 1"):
        run(tmp_path, loader(files, rank=0, world_size=2))
    with pytest.raises(ValueError, match="batch_eval_metrics"):
        run(tmp_path, loader(files), evaluated=loader(files), eval_strategy="epoch", batch_eval_metrics=True)
    assert not list(tmp_path.glob("out/*"))
    arguments = transformers.TrainingArguments(str(tmp_path), **QUIET)
    late = transformers.Trainer(Model(), arguments, train_dataset=open_numbered(files))
    late.add_callback(Resume())
    with pytest.raises(TypeError, match="to the constructor"):
        late.train()


def evaluate(folder, evaluated):
    """The mean of the records' numbers, and all of them, as the Trainer finds them."""
    import transformers

    from torch_tfrecord.transformers import Resume

    class Labelled(Model):
        def forward(self, id, labels=None):
            return {"loss": id.double().mean(), "logits": id}

    def metrics(results):
        return {"numbers": sorted(results.predictions.tolist())}

    arguments = transformers.TrainingArguments(str(folder), label_names=["id"], **QUIET)
    trainer = transformers.Trainer(Labelled(), arguments, compute_metrics=metrics, callbacks=[Resume()])
    found = trainer.evaluate(evaluated)
    return pytest.approx(found["eval_loss"]), found["eval_numbers"]


def test_each_sample_counts_once_in_the_metrics(tmp_path, files):
    assert evaluate(tmp_path, loader(files, 11)) == (12.5, list(range(RECORDS)))


def test_a_language_model_with_random_masks_resumes_to_the_same_weights(tmp_path):
    import transformers

    from torch_tfrecord.transformers import Resume

    files = tfr.write_shards(tmp_path / "text", ({"input_ids": list(range(1, 3 + n % 9))} for n in range(40)))

    def masked(samples):
        tokens = tfr.collate(samples)["input_ids"]
        return {"input_ids": tokens * (torch.rand(tokens.shape) > 0.3), "labels": tokens}

    def weights(start):
        transformers.set_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=12, **sizes))
        options = QUIET | {"num_train_epochs": 2, "save_steps": 2, "gradient_accumulation_steps": 2}
        arguments = transformers.TrainingArguments(str(tmp_path), **options)
        dataset = tfr.TFRecordDataset(files, min_after_dequeue=9)
        transformers.Trainer(model, arguments, masked, dataset, callbacks=[Resume()]).train(start)
        return torch.nn.utils.parameters_to_vector(model.parameters())

    assert torch.equal(weights(None), weights(f"{tmp_path}/checkpoint-2"))


def is_early(sample):
    """The first rank has most of them."""
    return sample["id"] < 16


def run_on_two_ranks():
    here, files = Path.cwd(), "part-*"
    best = BEST | {"eval_strategy": "steps", "eval_steps": 2, "max_steps": 9, "gradient_accumulation_steps": 2}
    for name, make, options in (
        ("plain", lambda: loader(files, 3), {"save_steps": 3}),
        ("epoch", lambda: loader(files, 3, on_error="skip"), {"save_strategy": "epoch"}),
        ("filter", lambda: loader(files, 2, filter=is_early, shuffle_files=False), best),
    ):
        whole = run(here / name, make(), evaluated=loader(files), **options)
        torch.distributed.barrier()
        Path(f"{name}-{torch.distributed.get_rank()}.json").write_text(json.dumps(whole.records))
        assert len(whole.saved) > 1
        for path, before in whole.saved.items():
            resumed = run(here / name, make(), path, loader(files), **options)
            assert (resumed.events, resumed.weight) == (whole.events[before:], whole.weight), path

    odd = open_numbered(files, remainder="mask").subset(0, 25 / 26)
    for evaluated in odd, tfr.DataLoader(odd, 4), tfr.DataLoader(odd, 5):
        assert evaluate(here, evaluated) == (12, list(range(25)))
    assert evaluate(here, tfr.DataLoader(odd.filter(is_early), 3)) == (7.5, list(range(16)))
    with pytest.raises(ValueError, match='remainder="mask"'):
        run(here, loader(files), evaluated=loader(files, filter=is_early), eval_strategy="epoch")
    with pytest.raises(ValueError, match="split among 1 ranks, but the Trainer has 2"):
        run(here, loader(files, rank=0, world_size=1))
    with pytest.raises(ValueError, match='remainder="keep"'):
        run(here, loader(files, remainder="keep"))
    harness.leave_group()


def test_two_ranks_resume_and_evaluate_exactly(tmp_path, files):
    harness.run_ranks(tmp_path, run_on_two_ranks, trainer="transformers")
    first, second = (json.loads((tmp_path / f"plain-{rank}.json").read_text()) for rank in range(2))
    assert sorted(first + second) == sorted(list(range(RECORDS)) * 2)


def test_the_package_does_not_import_transformers():
    code = "import sys, torch_tfrecord as t; t.DataLoader; assert not {'transformers', 'accelerate'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_tokenizers_lists_get_the_datasets_pads_and_can_be_looked_at_first(tmp_path, files):
    import transformers

    from torch_tfrecord.transformers import Resume

    def tokenize(sample):
        ids = [int(sample["id"]) + 1] * (1 + int(sample["id"]) % 3)
        return {"input_ids": ids, "labels": ids, "text": "unused"}

    dataset = open_numbered(files, pad={"input_ids": 30, "labels": -100}).map(tokenize)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=31, n_embd=4, n_layer=1, n_head=1))
    options = {"max_steps": 2, "per_device_train_batch_size": 2, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(str(tmp_path / "out"), **QUIET, **options)
    trainer = transformers.Trainer(model, arguments, tfr.collate, dataset, dataset, callbacks=[Resume()])
    batch = next(iter(trainer.get_train_dataloader()))
    assert (batch["input_ids"].tolist(), batch["labels"].tolist()) == ([[1, 30], [2, 2]], [[1, -100], [2, 2]])
    assert trainer.train().global_step == 2
    assert trainer.predict(dataset).label_ids[:, 0].tolist() == list(range(1, RECORDS + 1))
    assert (
        trainer.evaluate(dataset.batch(4).map(lambda batch: {key: batch[key] for key in ("input_ids", "labels")}))[
            "eval_loss"
        ]
        > 0
    )
