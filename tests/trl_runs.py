"""A tiny Qwen2.5-VL, records of every kind, and TRL's trainers with the mixin."""

import io
from functools import cache

import huggingface_hub
import numpy as np
import torch
import transformers as hf
import trl
import vlm_zoo as zoo
from helpers import movie
from PIL import Image

import mediakit as mk

huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # or TRL reports each trainer that is made
PROCESSOR = zoo.processor("Qwen2.5-VL")
QUIET = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "save_strategy": "no", "learning_rate": 0.01}
GROUPS = {"num_generations": 2, "max_completion_length": 4, "per_device_train_batch_size": 4}


def new_model():
    return zoo.new_model("Qwen2.5-VL")


def other_model():
    model = new_model()
    model.lm_head.weight.data *= 0.5
    return model


def picture(n):
    return Image.fromarray(np.random.default_rng(n).integers(0, 255, (56, 56 + 28 * (n % 2), 3), np.uint8))


@cache
def media(kind, n):
    if kind == "v":
        return {"video": movie([(n * 70 + frame * 30) % 255 for frame in range(8)], 2, (56, 56))}
    picture(n).save(file := io.BytesIO(), "PNG")
    return {"i": {"image": file.getvalue()}, "x": {"image": b"broken"}, "t": {}}[kind]


def turn(role, text):
    return [{"role": role, "content": text}]


def record(kind, n, pair):
    """`kind` is i for an image, v for a video, t for text alone, or x for a broken image."""
    asked, answer = turn("system", "Hi") + turn("user", f"What is {n}{'?' * (n % 3)}"), turn("assistant", "A" * (n + 1))
    turns = {"prompt": asked, "chosen": answer, "rejected": turn("assistant", "No.")} if pair else {}
    return (turns or {"messages": asked + answer}) | media(kind, n) | {"level": n}


def loader_of(name, kinds, before=(), chat=None, **options):
    step = {"SFT": mk.Chat, "DPO": mk.Preference, "GRPO": mk.Chat}[name]
    step = step(PROCESSOR, video_as="video", generate=name == "GRPO", **chat or {})
    ds = mk.from_items([record(kind, n, name == "DPO") for n, kind in enumerate(kinds)])
    ds = ds.map(*before, mk.Decode(clips=mk.clips.segments(4, pick="random")), step)
    return mk.Loader(ds, **{"batch_size": 2, "workers": 0} | options)


class Noting(mk.TrainerMixin):
    def _inputs_of(self, batch):
        self.seen.append((self.state.global_step, batch["key"]))
        return super()._inputs_of(batch)


CLASSES = {name: type(name, (Noting, getattr(trl, f"{name}Trainer")), {}) for name in ("SFT", "DPO", "GRPO")}


def token_sum(completion_ids, **columns):
    return [sum(ids) / 100 for ids in completion_ids]


def trainer_of(name, folder, data, kind=None, given=None, **options):
    """With `kind`, a trainer of that class. `given` are arguments of the constructor, and `options` of its config."""
    config = getattr(trl, f"{name}Config")(str(folder), **QUIET | (GROUPS if name == "GRPO" else {}) | options)
    given = {"model": new_model(), "processing_class": PROCESSOR} | (given or {})
    if name == "DPO":
        given["ref_model"] = other_model()
    if name == "GRPO":
        given.setdefault("reward_funcs", token_sum)
    trainer = (kind or CLASSES[name])(args=config, train_dataset=data, **given)
    trainer.remove_callback(hf.PrinterCallback)
    trainer.seen = []
    return trainer


def weights(trainer):
    return torch.cat([weight.detach().flatten() for weight in trainer.model.parameters()])


def check_resumes(make, folder, steps):
    """A run from `make(folder, **options)`, and one resumed after each of `steps`, train alike."""
    whole = make(folder / "whole", save_strategy="steps", save_steps=1)
    whole.train()
    for step in steps:
        rest = make(folder / "rest")
        rest.train(str(folder / f"whole/checkpoint-{step}"))
        assert rest.seen == [entry for entry in whole.seen if entry[0] >= step], step
        assert weights(rest).equal(weights(whole)), step
    return whole
