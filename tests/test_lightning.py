"""From every kind of checkpoint, a Lightning run goes on as if it had never stopped."""

import json
import logging
import pickle
from functools import partial
from pathlib import Path

import lightning
import pytest
import torch

import mediakit as mk

pytestmark = pytest.mark.filterwarnings("ignore")
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
STORED = Path(__file__).with_name("stored")
NUMBERS = mk.from_items({"n": n} for n in range(10))


def some_fail(sample):
    if sample["n"] % 3 == 0:
        raise mk.MediaError("broken")
    return sample


def loader_of(kind):
    """Each gives three batches an epoch."""
    ds = NUMBERS.take(6) if kind == "exact" else NUMBERS.map(some_fail)
    ds = ds.flat_map(lambda sample: [sample]) if kind == "no length" else ds
    return mk.Loader(ds, batch_size=2, shuffle=True, workers=0, steps=3 if kind == "steps" else None)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen, self.validated = torch.nn.Parameter(torch.ones(())), [], []

    def training_step(self, batch):
        self.seen.append(batch["n"].tolist())
        return (self.weight * batch["n"] - 3).square().mean()

    def validation_step(self, batch, index, dataloader_idx=0):
        self.validated.append((self.current_epoch, dataloader_idx, batch["n"].tolist()))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class SaveEverywhere(lightning.Callback):
    def __init__(self, folder):
        self.folder, self.saved = folder, {}

    def save(self, trainer, model, where):
        self.saved[path := self.folder / f"{where} {len(model.seen)}.ckpt"] = len(model.seen)
        trainer.save_checkpoint(path)

    def on_train_batch_end(self, trainer, model, *_):
        self.save(trainer, model, "batch")

    def on_validation_end(self, trainer, model):
        self.save(trainer, model, "validation")

    def on_train_epoch_end(self, trainer, model):
        self.save(trainer, model, "epoch")


def fit(data, checkpoint=None, callbacks=(), **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    trainer = lightning.Trainer(
        accelerator="cpu", enable_checkpointing=False, callbacks=list(callbacks), **quiet | options
    )
    trainer.fit(model := Model(), data, ckpt_path=checkpoint)
    return model


def data_of(kind, **options):
    return mk.LightningData(lambda: loader_of(kind), mk.Loader(NUMBERS.take(3), batch_size=2, workers=0), **options)


def epochs_of(kind, count):
    loader = loader_of(kind)
    return [batch["n"].tolist() for _ in range(count) for batch in loader]


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 9}, {"max_epochs": 3, "max_steps": 99}], ids=str)
@pytest.mark.parametrize("kind", ["exact", "short", "no length", "steps"])
def test_every_checkpoint_resumes_exactly(tmp_path, kind, limit):
    whole = fit(data_of(kind), callbacks=[saving := SaveEverywhere(tmp_path)], **limit)
    assert whole.seen == epochs_of(kind, 3) and len(saving.saved) == 15
    assert whole.validated == [(epoch, 0, rows) for epoch in range(3) for rows in ([0, 1], [2])]
    for path, done in list(saving.saved.items())[:10]:
        rest = fit(data_of(kind), path, **limit)
        assert rest.seen == whole.seen[done:] and rest.weight == whole.weight, path.name
        assert rest.validated[-2:] == whole.validated[-2:], path.name


@pytest.mark.parametrize("kind", ["short", "no length"])
@pytest.mark.parametrize("first", ["epoch 3", "batch 3", "batch 2"])
def test_a_resumed_run_resumes_again(tmp_path, kind, first):
    fit(data_of(kind), callbacks=[SaveEverywhere(tmp_path)], max_steps=4)
    (again := tmp_path / "again").mkdir()
    expected = epochs_of(kind, 3)[int(first[-1]) :]
    second = fit(data_of(kind), tmp_path / f"{first}.ckpt", [saving := SaveEverywhere(again)], max_steps=9)
    for path, done in list(saving.saved.items())[:7]:
        assert fit(data_of(kind), path, max_steps=9).seen == expected[done:] == second.seen[done:], path.name


def test_a_short_epoch_takes_its_last_step_and_its_scheduler_step():
    """The reference is a list of the same batches, whose length is true."""

    class Listed(lightning.LightningDataModule):
        def train_dataloader(self):
            return torch.utils.data.DataLoader([{"n": torch.tensor(next(rows))} for _ in range(3)], None)

    rows, options = iter(epochs_of("short", 2)), {"max_epochs": 2, "accumulate_grad_batches": 2, "limit_val_batches": 0}
    expected = fit(Listed(), reload_dataloaders_every_n_epochs=1, **options)
    assert fit(data_of("short"), **options).weight == expected.weight != 1
    assert fit(data_of("short"), reload_dataloaders_every_n_epochs=1, **options).weight == expected.weight


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 9}], ids=str)
@pytest.mark.parametrize("kind", ["short", "no length"])
def test_a_run_that_stopped_inside_an_epoch_finishes_it(tmp_path, kind, limit):
    whole = fit(data_of(kind), **limit)
    fit(data_of(kind), callbacks=[SaveEverywhere(tmp_path)], max_steps=4).trainer.save_checkpoint(tmp_path / "end.ckpt")
    for name in ("epoch 4", "end"):
        rest = fit(data_of(kind), tmp_path / f"{name}.ckpt", **limit)
        assert (rest.seen, rest.weight, rest.validated) == (whole.seen[4:], whole.weight, whole.validated[2:]), name


@pytest.mark.parametrize("name", ["batch 2", "batch 3", "validation 3", "epoch 3"])
def test_a_new_phase_goes_on_with_each_set(tmp_path, name):
    def data(weights, **options):
        sets = {"a": mk.from_items({"n": n} for n in range(20)), "b": mk.from_items({"n": n} for n in range(20, 40))}
        loader = mk.Loader(mk.mix(sets, weights=weights), batch_size=2, shuffle=True, steps=3, workers=0)
        return mk.LightningData(loader, mk.Loader(NUMBERS, workers=0), **options)

    done = int(name[-1])
    first = fit(data([1, 1]), callbacks=[SaveEverywhere(tmp_path)], max_epochs=1).seen[:done]
    with pytest.raises(ValueError, match="allow_changes"):
        fit(data([0, 1]), tmp_path / f"{name}.ckpt", max_epochs=2)
    rest = fit(data([0, 1], allow_changes=True), tmp_path / f"{name}.ckpt", max_epochs=done - 1).seen
    later = [n for rows in rest for n in rows]
    assert len(rest) == 3 * (done - 1) - done and min(later) >= 20
    assert len({*later, *(n for rows in first for n in rows)}) == 2 * (done + len(rest))


@pytest.mark.parametrize("kind", ["exact", "short", "no length"])
@pytest.mark.parametrize("is_function", [True, False])
def test_reloading_and_fitting_again_go_on_with_the_data(tmp_path, kind, is_function):
    def data():
        return mk.LightningData(partial(loader_of, kind) if is_function else loader_of(kind))

    expected, options = epochs_of(kind, 3), {"reload_dataloaders_every_n_epochs": 1, "limit_val_batches": 0}
    assert fit(data(), None, [SaveEverywhere(tmp_path)], max_epochs=3, **options).seen == expected
    for name, done in (("epoch 3", 3), ("batch 4", 4)):
        assert fit(data(), tmp_path / f"{name}.ckpt", max_epochs=3, **options).seen == expected[done:]
    for stop in (3, 4):
        model = fit(same := data(), max_steps=stop, limit_val_batches=0)
        model.trainer.fit_loop.epoch_loop.max_steps = 9
        model.trainer.fit(model, same)
        assert model.seen == expected, stop


def test_limited_epochs_resume_too(tmp_path):
    options = {"max_epochs": 3, "limit_train_batches": 2}
    whole = fit(data_of("exact"), callbacks=[saving := SaveEverywhere(tmp_path)], **options)
    assert whole.seen == [rows for number, rows in enumerate(epochs_of("exact", 3)) if number % 3 < 2]
    for path, done in list(saving.saved.items())[:4]:
        assert fit(data_of("exact"), path, **options).seen == whole.seen[done:], path.name


def test_validation_has_every_sample_of_each_loader():
    first, second = (mk.Loader(NUMBERS.take(n), batch_size=2, drop_last=True, workers=0) for n in (3, 1))
    model = fit(mk.LightningData(loader_of("exact"), {"a": first, "b": lambda: second}), max_epochs=1)
    assert model.validated == [(0, 0, [0, 1]), (0, 0, [2]), (0, 1, [0])]


def test_it_can_be_sent_to_a_spawned_process():
    data = pickle.loads(pickle.dumps(mk.LightningData(partial(loader_of, "exact"))))
    assert fit(data, max_epochs=1, limit_val_batches=0).seen == epochs_of("exact", 1)


def test_the_stored_state_of_version_1(tmp_path):
    fit(data_of("short"), callbacks=[SaveEverywhere(tmp_path)], max_epochs=2)
    checkpoint = torch.load(path := tmp_path / "batch 4.ckpt")
    torch.save(checkpoint | {"LightningData": json.loads((STORED / "lightning_data_v1.json").read_text())}, path)
    assert fit(data_of("short"), path, max_epochs=2).seen == epochs_of("short", 2)[4:]
    torch.save(checkpoint | {"LightningData": {"version": 2}}, path)
    with pytest.raises(ValueError, match="upgrade mediakit"):
        fit(data_of("short"), path, max_epochs=2)


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 9}], ids=str)
@pytest.mark.parametrize("kind", ["exact", "steps"])
def test_a_plain_loader_resumes_too(tmp_path, kind, limit):
    whole = fit(loader_of(kind), callbacks=[saving := SaveEverywhere(tmp_path)], limit_val_batches=0, **limit)
    assert whole.seen == epochs_of(kind, 3)
    for path, done in list(saving.saved.items())[:8]:
        assert fit(loader_of(kind), path, limit_val_batches=0, **limit).seen == whole.seen[done:], path.name


def test_what_cannot_resume_exactly_is_refused(tmp_path):
    options = {"max_epochs": 2, "limit_val_batches": 0}
    assert len(fit(loader_of("no length"), None, [SaveEverywhere(tmp_path)], **options).seen) == 6
    for name in ("batch 1", "epoch 3"):
        with pytest.raises(RuntimeError, match=r"use mk\.LightningData"):
            fit(loader_of("no length"), tmp_path / f"{name}.ckpt", **options)
    with pytest.raises(ValueError, match="middle of an epoch"):
        fit(data_of("no length"), tmp_path / "batch 1.ckpt", **options)
    assert fit(data_of("no length"), tmp_path / "epoch 3.ckpt", **options).seen == epochs_of("no length", 2)[3:]
    with pytest.raises(TypeError, match=r"takes an mk\.Loader"):
        fit(mk.LightningData(NUMBERS), **options)
    with pytest.raises(ValueError, match="rank 0 of 2"):
        fit(mk.LightningData(mk.Loader(NUMBERS, rank=0, world_size=2)), **options)
