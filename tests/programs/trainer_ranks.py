"""Trainers on two processes, and then on four that make two data ranks. They are forked, to import only once."""

import json
import math
import os
from functools import partial
from pathlib import Path
from unittest.mock import patch

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers as hf
import trl_runs as runs
import vlm_zoo as zoo
from transformers.distributed import DistributedConfig
from trl_runs import loader_of, trainer_of

import mediakit as mk

MIXED = "itvttit"  # In the first step one rank has text alone. In the second the other has, and more samples
HERE = Path.cwd()


class Trainer(runs.Noting, hf.Trainer):
    def __init__(self, folder, loader, model=None, **options):
        arguments = hf.TrainingArguments(folder, **runs.QUIET | {"ddp_timeout": 100} | options)
        super().__init__(model or runs.new_model(), arguments, train_dataset=loader)
        self.remove_callback(hf.PrinterCallback)
        self.seen = []


def keys(trainer):
    return [keys for _, keys in trainer.seen]


def result(trainer):
    return {"keys": keys(trainer), "weights": float(runs.weights(trainer).double().sum())}


def mixed(name):
    return loader_of(name, MIXED)


def with_a_split_model():
    """Real tensor parallelism, which accelerate would allow only on accelerators."""
    if dist.get_rank() == 0:
        hf.LlamaForCausalLM(hf.LlamaConfig(**zoo.TEXT)).save_pretrained(HERE / "llama")
    dist.barrier()
    model = hf.LlamaForCausalLM.from_pretrained(HERE / "llama", distributed_config=DistributedConfig(tp_size=2))
    with patch.object(accelerate.ParallelismConfig, "_validate_accelerator"):
        trainer = Trainer(HERE, loader_of("SFT", "tttt"), model, num_train_epochs=1)
        (batch,) = loader_of("SFT", "ttt", batch_size=3, rank=0, world_size=1)
        expected = hf.LlamaForCausalLM.from_pretrained(HERE / "llama")(**batch.inputs).loss.item()
        metrics, trainer.seen = trainer.evaluate(loader_of("SFT", "ttt")), []
        assert (metrics["eval_samples"], metrics["eval_loss"]) == (3, pytest.approx(expected, rel=1e-4))
        trainer.train()
    return keys(trainer)


def on_two():
    found = {}
    for case, options in {"Trainer": {}, "checkpointing": {"gradient_checkpointing": True}}.items():
        (trainer := Trainer(HERE, mixed("SFT"), num_train_epochs=1, **options)).train()
        found[case] = result(trainer)
    for name in ("SFT", "DPO", "GRPO"):
        options = {"num_train_epochs": 1} | ({"num_iterations": 2} if name == "GRPO" else {})

        def make(folder, name=name, options=options, **more):
            dist.barrier()  # the first rank may still be writing a checkpoint
            return trainer_of(name, folder, mixed(name), **options | more)

        found[name] = result(runs.check_resumes(make, HERE / name, [1]))

    scorer = trainer_of("GRPO", HERE, mixed("GRPO"), given={"reward_funcs": lambda level, **_: level})
    for _ in range(2):
        (batch,) = loader_of("GRPO", "ivt")
        scorer.prediction_step(scorer.model.eval(), scorer._inputs_of(batch), True)
    found["rewards"] = scorer._metrics["eval"]["reward"]

    with pytest.raises(ValueError, match=f"made as rank 0 of 1, and the trainer needs data rank {dist.get_rank()}"):
        Trainer(HERE, loader_of("SFT", "tttt", rank=0, world_size=1)).train()
    found["split model"] = with_a_split_model()
    for name in ("SFT", "DPO", "GRPO"):  # one rank has a batch more, and a longer one
        given = {"reward_funcs": lambda level, **_: list(map(float, level))} if name == "GRPO" else {}
        trainer = trainer_of(name, HERE, mixed(name), given=given)
        metrics = trainer.evaluate({str(size): loader_of(name, "itvtt", batch_size=size) for size in (2, 3)})
        assert metrics["eval_2_samples"] == 5 and math.isfinite(metrics["eval_2_loss"]), name
        what = {"SFT": "entropy", "DPO": "rewards/margins", "GRPO": "reward"}[name]
        expected = 2 if name == "GRPO" else metrics[f"eval_3_{what}"]
        assert metrics[f"eval_2_{what}"] == pytest.approx(expected, rel=1e-4), name

    # Last, since they leave DDP in the middle of an exchange.
    model = torch.nn.parallel.DistributedDataParallel(runs.new_model().train())
    with pytest.raises(RuntimeError, match="left some weights unused"):
        for batch in loader_of("SFT", "tttt"):
            model(**batch.inputs).loss.backward()
    del model
    with pytest.raises(RuntimeError, match="left some weights unused"):
        Trainer(HERE, loader_of("SFT", "tttt"), ddp_find_unused_parameters=False).train()
    return found


def on_four():
    # The trainer is told the size and its model stays whole, since a CPU has no context parallelism.
    found = {}
    for case in ("tp", "cp"):
        config = accelerate.ParallelismConfig(dp_shard_size=2, **{f"{case}_size": 2})
        mesh = config.get_device_mesh("cpu")
        with patch.object(Trainer, f"get_{case}_size", lambda _: 2):

            def make(folder, **options):
                dist.barrier()
                return Trainer(folder, loader_of("SFT", "t" * 8), num_train_epochs=1, **options)

            found[case] = keys(trainer := runs.check_resumes(make, HERE / case, [1]))
        placed = trainer.train_dataset
        assert dist.get_process_group_ranks(placed._setup.peers.group) == mesh["dp_shard"].mesh.tolist()
        assert placed.report(gather=True).delivered == 8
        assert [batch["key"] for batch in placed._twin()] == found[case]
        eight = partial(mk.Loader, mk.from_items([{}] * 8), batch_size=2, workers=0)
        for options in ({"group": mesh["dp_shard"]}, {"rank": dist.get_rank() // 2, "world_size": 2}):
            assert [batch["key"] for batch in trainer._placed(eight(**options))] == found[case]
        for options in ({"group": mesh[case]}, {"group": dist.group.WORLD}, {"world_size": 4}):
            with pytest.raises(ValueError, match="leave out rank="):
                trainer._placed(eight(**options))
        with pytest.raises(ValueError, match="ordered=False"):
            trainer._placed(eight(ordered=False))
    return found


def main(rank, size):
    torch.set_num_threads(1)
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "OMP_NUM_THREADS": 1}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    dist.init_process_group("gloo", f"file://{HERE}/store{size}", world_size=size, rank=rank)
    found = on_two() if size == 2 else on_four()
    (HERE / f"{size}-{rank}.json").write_text(json.dumps(found))
    dist.barrier(dist.new_group())


if __name__ == "__main__":
    for size in (2, 4):
        torch.multiprocessing.start_processes(main, (size,), size, start_method="fork")
