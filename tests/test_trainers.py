"""A run that stops mid-epoch, with samples dropped, goes on as if it never had."""

import itertools
import json
import shutil
from pathlib import Path

import accelerate
import lightning
import pytest
import torch
import transformers as hf
from helpers import is_before

import mediakit as mk

pytestmark = pytest.mark.filterwarnings("ignore:skipped")
STORED = Path(__file__).with_name("stored")


def loader_of(decoded, **options):
    def decode(sample):
        decoded.append(n := sample["n"])
        if n % 5 == 0:
            raise mk.MediaError("broken") if n % 2 else mk.Filtered("unwanted")
        return {"input_ids": [n, 1, 2], "labels": [n, 1, 2], "caption": "Not for the model."}

    ds = mk.from_items({"n": n} for n in range(20)).map(decode)
    return mk.Loader(ds, shuffle=True, workers=0, **options or {"batch_size": 2})


def gpt2():
    torch.manual_seed(0)  # it has dropout, so its weights also show whether the generators were restored
    return hf.GPT2LMHeadModel(
        hf.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=20, bos_token_id=0, eos_token_id=0)
    )


class Trainer(mk.TrainerMixin, hf.Trainer):
    def compute_loss(self, model, inputs, **options):
        self.seen.append((self.state.global_step, inputs["input_ids"][:, 0].tolist()))
        return super().compute_loss(model, inputs, **options)


def train(folder, checkpoint=None, batches=None, **arguments):
    if checkpoint and is_before(torch, "2.6"):
        pytest.skip("Trainer reads a checkpoint only with torch 2.6 or newer")
    arguments = {"save_steps": 1, "use_cpu": True, "disable_tqdm": True, "learning_rate": 0.01} | arguments
    loader = loader_of(decoded := [], **batches or {})
    trainer = Trainer(gpt2(), hf.TrainingArguments(folder, **arguments), train_dataset=loader)
    trainer.seen = []
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return trainer.seen, decoded, trainer.model.lm_head.weight


@pytest.mark.parametrize(
    "batches, arguments, steps",
    [
        (None, {"num_train_epochs": 2}, 16),
        (None, {"max_steps": 19}, 19),
        (None, {"num_train_epochs": 2, "gradient_accumulation_steps": 3}, 6),
        (None, {"num_train_epochs": 3, "save_strategy": "epoch"}, 24),
        ({"batch_size": 2, "steps": 5}, {"num_train_epochs": 2, "gradient_accumulation_steps": 2}, 6),
        ({"batch_tokens": 12, "group_window": 1}, {"max_steps": 9}, 9),
    ],
)
def test_trainer_resumes_from_every_checkpoint(tmp_path, batches, arguments, steps):
    whole, _, weights = train(tmp_path / "whole", None, batches, **arguments)
    assert whole[-1][0] + 1 == steps
    for checkpoint in (tmp_path / "whole").glob("checkpoint-*"):
        step = int(checkpoint.name.split("-")[1])
        rest, decoded, resumed = train(tmp_path / "rest", checkpoint, batches, **arguments | {"save_strategy": "no"})
        assert rest == [entry for entry in whole if entry[0] >= step], step
        assert resumed.equal(weights), step
        if not batches:
            assert [n for n in decoded if n % 5] == [n for _, batch in rest for n in batch], step


def test_an_epoch_that_ends_inside_an_accumulation_takes_its_step(tmp_path):
    """The loader promises 10 batches and gives 8. A loader of just those 8 is the reference."""
    arguments = {"num_train_epochs": 1, "gradient_accumulation_steps": 3, "lr_scheduler_type": "constant"}
    seen, _, weights = train(tmp_path, save_strategy="no", **arguments)
    assert [step for step, _ in seen] == [0, 0, 0, 1, 1, 1, 2, 2]
    rows = mk.from_items({"input_ids": [n, 1, 2], "labels": [n, 1, 2]} for _, batch in seen for n in batch)
    arguments = hf.TrainingArguments(tmp_path, use_cpu=True, save_strategy="no", learning_rate=0.01, **arguments)
    exact = Trainer(gpt2(), arguments, train_dataset=mk.Loader(rows, batch_size=2, workers=0))
    exact.seen = []
    exact.train()
    assert exact.model.lm_head.weight.equal(weights)


def test_checkpoints_of_other_kinds(tmp_path):
    whole = train(tmp_path, max_steps=8)[0]
    state = tmp_path / "checkpoint-3/mediakit_loader.json"
    shutil.copy(STORED / "trainer_loader_v1.json", state)
    assert train(tmp_path / "rest", state.parent, max_steps=8)[0] == whole[3:]
    state.write_text(json.dumps({"version": 2}))
    with pytest.raises(ValueError, match="newer mediakit"):
        train(tmp_path / "rest", state.parent, max_steps=8)
    state.unlink()
    with pytest.raises(ValueError, match="ignore_data_skip=True"):
        train(tmp_path / "rest", state.parent, max_steps=8)
    assert train(tmp_path / "rest", state.parent, max_steps=8, ignore_data_skip=True)[0][0] == (3, whole[0][1])


@pytest.mark.parametrize("first_steps, later_steps", [(6, 6), (3, 3)])
def test_trainer_starts_a_new_phase(tmp_path, first_steps, later_steps):
    def run(weights, batch_size, steps, max_steps, allows):
        halves = {"a": range(10), "b": range(10, 20)}
        sets = {
            name: mk.from_items({"input_ids": [n, 1], "labels": [n, 1]} for n in own) for name, own in halves.items()
        }
        loader = mk.Loader(mk.mix(sets, weights=weights), batch_size=batch_size, shuffle=True, steps=steps, workers=0)
        arguments = hf.TrainingArguments(tmp_path, max_steps=max_steps, save_steps=3, use_cpu=True, disable_tqdm=True)
        trainer = Trainer(gpt2(), arguments, train_dataset=loader)
        trainer.seen, trainer.allow_data_changes = [], allows
        trainer.train(resume_from_checkpoint=max_steps > 3)
        return [n for _, batch in trainer.seen for n in batch]

    pytest.importorskip("torch", minversion="2.6")
    first = run([1, 1], 2, first_steps, 3, False)
    with pytest.raises(ValueError, match="allow_changes"):
        run([0, 1], 1, later_steps, 6, False)
    later = run([0, 1], 1, later_steps, 6, True)
    assert (len(first), len(later), len({*first, *later})) == (6, 3, 9) and min(later) >= 10


@pytest.mark.parametrize("before, after", [(1, 2), (1, 3), (3, 1), (2, 3)])
@pytest.mark.parametrize("batches", [{"batch_size": 1}, {"batch_tokens": 3, "group_window": 1}])
def test_the_accumulation_may_change_at_a_resume(tmp_path, batches, before, after):
    first = train(tmp_path, None, batches, max_steps=5, gradient_accumulation_steps=before, save_steps=5)[0]
    options = {"max_steps": 7, "gradient_accumulation_steps": after, "save_strategy": "no"}
    rest = train(tmp_path, tmp_path / "checkpoint-5", batches, **options)[0]
    assert [step for step, _ in rest] == [5] * after + [6] * after
    loader = loader_of([], **batches)
    expected = [batch["input_ids"][:, 0].tolist() for _ in range(2) for batch in loader]
    assert [batch for _, batch in first + rest] == expected[: 5 * before + 2 * after]


def test_the_mixin_must_come_first():
    with pytest.raises(TypeError, match="before Trainer"):
        type("Backwards", (hf.Trainer, mk.TrainerMixin), {})


def first_batches(count):
    loader = loader_of([])
    batches = (batch["input_ids"][:, 0].tolist() for _ in itertools.count() for batch in loader)
    return list(itertools.islice(batches, count))


@pytest.mark.parametrize("stop", [3, 8, 11])
def test_accelerate(tmp_path, stop):
    seen = []
    for steps, checkpoint in ((stop, None), (20 - stop, tmp_path)):
        accelerator, loader = accelerate.Accelerator(cpu=True), loader_of(decoded := [])
        model = accelerator.prepare(gpt2())
        accelerator.register_for_checkpointing(loader)
        if checkpoint:
            accelerator.load_state(checkpoint)
        for batch in itertools.islice((batch for _ in itertools.count() for batch in loader), steps):
            accelerator.backward(model(**batch.inputs).loss)
            seen.append(batch["input_ids"][:, 0].tolist())
        accelerator.save_state(tmp_path)
    assert seen == first_batches(20) and [n for n in decoded if n % 5] == [n for batch in seen[stop:] for n in batch]


@pytest.mark.parametrize("stop, length", [(3, 8), (8, 8), (11, 8), (3, None), (11, None)])
def test_lightning(tmp_path, stop, length):
    seen, decoded = [], []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = gpt2()

        def training_step(self, batch):
            seen.append(batch["input_ids"][:, 0].tolist())
            return self.model(**batch.inputs).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

        def train_dataloader(self):
            return loader_of(decoded, batch_size=2, steps=length)

    def fit(steps, checkpoint=None):
        seen.clear()
        decoded.clear()
        saving = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path, "last", every_n_train_steps=stop, enable_version_counter=False
        )
        options = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "callbacks": [saving]}
        lightning.Trainer(max_steps=steps, **options).fit(Model(), ckpt_path=checkpoint)
        return list(seen)

    whole = fit(20)
    assert len(whole) == 20 and fit(stop) + fit(20, tmp_path / "last.ckpt") == whole
    assert [n for n in decoded if n % 5] == [n for batch in whole[stop:] for n in batch]
