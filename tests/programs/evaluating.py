"""Two ranks evaluate with the Trainer, with Lightning and in a plain loop."""

import warnings
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
from accelerate.utils import gather_object
from scoring import CHECKS, TOKENIZER, chats, loader_of, trainer_of

import mediakit as mk

warnings.simplefilter("ignore")
for check in CHECKS:
    check()
assert dist.get_world_size() == 2

# Evaluation between steps leaves the training loader, which is the same object, where it was.
loader = loader_of(chats(), shuffle=True)
arguments = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 1, "save_strategy": "no"}
(trainer := trainer_of(arguments=arguments, train_dataset=loader, eval_dataset=loader)).train()
assert [entry["eval_samples"] for entry in trainer.state.log_history if "eval_loss" in entry] == [11, 11]
assert (loader.state_dict()["epoch"], loader.state_dict()["batches"]) == (0, 2)

numbers = mk.from_items({"input_ids": [n], "labels": [n]} for n in range(8)).flat_map(lambda sample: [sample])
options = {"train_dataset": numbers.to_torch(), "data_collator": mk.Collate(inputs_only=True)}
batches = trainer_of(arguments={"max_steps": 2, "per_device_train_batch_size": 2}, **options).get_train_dataloader()
assert sorted(gather_object([int(n) for batch in batches for n in batch["input_ids"]])) == list(range(8))

stopping = loader_of(mk.from_items([{}] * 41), batch_size=1)
with pytest.raises(ValueError, match="pass uneven='keep'"):
    stopping.gather({key: 1 for batch in stopping for key in batch["key"]})
with pytest.raises(ValueError, match="two ranks have a result"):
    loader_of(chats()).gather({"accuracy": 1})
hidden = mk.Chat(TOKENIZER, generate=True)
with pytest.raises(mk.MediaError, match="prompts were left over"):
    list(loader_of(mk.from_items([{"question": "Why?", "answer": "So."}] * 41).map(lambda s: hidden(s)), batch_size=1))


def bug(sample):
    return sample | {"x": 1 / (int(sample["key"]) - 7)}


with pytest.raises(ZeroDivisionError) if dist.get_rank() else pytest.raises(RuntimeError, match="rank 1"):
    trainer_of().evaluate(loader_of(chats().map(bug)))


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), []

    def training_step(self, batch):
        self.seen.append(batch["key"])
        return self.layer(batch["x"]).square().mean()

    def validation_step(self, batch):
        self.log("mean", batch["x"].mean(), batch_size=len(batch["key"]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-4)


NUMBERS = mk.from_items({"x": torch.tensor([float(n)])} for n in range(14))


def some_fail(sample):
    if sample["key"] in ("1", "3", "5"):
        raise mk.MediaError("broken")
    return sample


def fit(checkpoint=None):
    ds = NUMBERS.map(some_fail)
    saving = lightning.pytorch.callbacks.ModelCheckpoint("saved", "{step}", save_top_k=-1, every_n_train_steps=1)
    options = {"logger": False, "enable_progress_bar": False, "callbacks": [saving]}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=2, **options)
    data = mk.LightningData(lambda: loader_of(ds, shuffle=True), lambda: loader_of(ds))
    trainer.fit(model := Model(), data, ckpt_path=checkpoint)
    assert float(trainer.callback_metrics["mean"]) == pytest.approx((sum(range(14)) - 9) / 11)
    return model.seen


whole = fit()
for step in range(1, len(whole)):
    assert fit(f"saved/step={step}.ckpt") == whole[step:], step
for ds in (NUMBERS.take(1), NUMBERS.take(6).map(some_fail)):  # the second rank has nothing to validate
    with pytest.raises(ValueError, match="no sample to score"):
        trainer = lightning.Trainer(accelerator="cpu", devices=2, logger=False, enable_progress_bar=False)
        trainer.validate(Model(), mk.LightningData(val=loader_of(ds, max_failure_rate=1)))
Path(f"rank{dist.get_rank()}.json").write_text(str(len(whole)))
dist.barrier()
dist.destroy_process_group()  # a group that is still alive can abort the interpreter as it exits
