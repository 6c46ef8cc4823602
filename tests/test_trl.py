"""TRL's trainers train from a loader as they do from their own data, and resume exactly."""

import json
import sys
from collections import Counter
from pathlib import Path

import pytest

torch = pytest.importorskip("torch", minversion="2.6")  # TRL's own floor is higher than ours

import datasets  # noqa: E402
import transformers  # noqa: E402
import trl  # noqa: E402
import trl_runs as runs  # noqa: E402
from helpers import isolated  # noqa: E402
from trl_runs import loader_of, trainer_of, weights  # noqa: E402

import mediakit as mk  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:skipped")
MIXED = "ivtxvitti"


def tower(model):
    return model.model.visual.patch_embed.proj.weight


@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_images_videos_and_text_train_and_resume(tmp_path, name):
    def make(folder, **options):
        loader = loader_of(name, MIXED, shuffle=True)
        return trainer_of(name, folder, loader, max_steps=4, gradient_accumulation_steps=2, **options)

    whole = runs.check_resumes(make, tmp_path, [1, 2])
    assert sorted(key for _, keys in whole.seen[:4] for key in keys) == list("01245678")
    assert not tower(whole.model).equal(tower(runs.new_model()))


def test_grpo_resumes_inside_and_between_generations(tmp_path):
    """A generation lasts four calls, and a step takes three. The second batch is short, and the third is missing."""
    options = {"per_device_train_batch_size": 2, "steps_per_generation": 2, "num_iterations": 2}

    def make(folder, **more):
        loader = loader_of("GRPO", "vixtx", shuffle=True)
        return trainer_of("GRPO", folder, loader, max_steps=5, gradient_accumulation_steps=3, **options | more)

    whole = runs.check_resumes(make, tmp_path, [1, 2, 3, 4])
    assert [(step, len(keys)) for step, keys in whole.seen] == [(0, 2), (1, 1), (3, 2), (4, 1)]
    assert not tower(whole.model).equal(tower(runs.new_model()))
    with pytest.raises(ValueError, match="middle of a generation"):
        make(tmp_path, num_iterations=1).train(str(tmp_path / "whole/checkpoint-1"))
    (changed := make(tmp_path, num_iterations=1)).train(str(tmp_path / "whole/checkpoint-3"))
    assert changed.seen[0] == whole.seen[2]


def test_the_best_checkpoint_is_loaded_although_its_weights_have_older_names(tmp_path):
    trainer = trainer_of("SFT", tmp_path, loader_of("SFT", "tt"))
    (best := runs.other_model()).model.visual.patch_embed.proj.weight.data += 1
    best.save_pretrained(tmp_path)
    trainer.state.best_model_checkpoint = str(tmp_path)
    trainer._load_best_model()
    assert tower(trainer.model).equal(tower(best)) and trainer.model.lm_head.weight.equal(best.lm_head.weight)
    trainer.model.model.visual.added = torch.nn.Linear(1, 1)
    with pytest.raises(ValueError, match="lacks 2 weights"):
        trainer._load_best_model()


def as_trl_takes(name, kinds):
    rows = [runs.record(kind, n, name == "DPO") for n, kind in enumerate(kinds)]
    rows = [{"prompt": row["messages"][:-1]} for row in rows] if name == "GRPO" else rows
    rows = [row | {"image": runs.picture(n)} if kinds[n] == "i" else row for n, row in enumerate(rows)]
    return datasets.Dataset.from_list(rows)


class Reseeding(transformers.TrainerCallback):
    """torch's DataLoader draws from the generator that completions are sampled with."""

    def on_step_begin(self, args, state, control, **_):
        torch.manual_seed(state.global_step)


@pytest.mark.parametrize(
    "name, kinds", [("SFT", "tttt"), ("DPO", "tttt"), ("DPO", "iiii"), ("GRPO", "tttt"), ("GRPO", "iiii")]
)
def test_losses_and_gradients_are_trls_own(tmp_path, monkeypatch, name, kinds):
    monkeypatch.setattr(runs.PROCESSOR.tokenizer, "padding_side", "left")  # TRL's own GRPO is right only so
    options = {"max_steps": 2, "logging_steps": 1, "optim": "sgd", "pad_to_multiple_of": 8}
    options["given"] = {"callbacks": [Reseeding]}
    if name == "GRPO":
        options |= {"shuffle_dataset": False, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        options |= {
            "generation_kwargs": {"suppress_tokens": runs.PROCESSOR.tokenizer.encode("<|image_pad|><|video_pad|>")}
        }
    else:
        options |= {"train_sampling_strategy": "sequential", "per_device_train_batch_size": 2}
    theirs = trainer_of(name, tmp_path, as_trl_takes(name, kinds), getattr(trl, f"{name}Trainer"), **options)
    theirs.train()
    loader = loader_of(name, kinds, chat={"train_on": "all"} if name == "SFT" else None)
    options.pop("train_sampling_strategy", None)
    ours = trainer_of(name, tmp_path, loader, **options)
    ours.train()
    for own, other in zip(ours.state.log_history[:2], theirs.state.log_history[:2], strict=True):
        assert own["grad_norm"] > 0
        for metric in ("loss", "grad_norm", "entropy", "num_tokens"):
            assert own[metric] == pytest.approx(other[metric], rel=1e-5), metric


def test_a_packed_row_has_the_loss_of_padded_ones(tmp_path):
    packed = mk.Collate(pack=True, config=runs.new_model().config)
    loaders = [loader_of("SFT", "ivt", batch_size=3, collate=collate) for collate in (None, packed)]
    padded, packed = (trainer_of("SFT", tmp_path, loader, max_steps=1).train().training_loss for loader in loaders)
    assert packed == pytest.approx(padded, rel=1e-5)


def test_dpo_scores_each_side_with_its_own_video(tmp_path):
    trainer = trainer_of("DPO", tmp_path, loader := loader_of("DPO", "vivt", batch_size=4))
    (batch,) = loader
    together = torch.stack(trainer.compute_ref_log_probs(trainer.ref_model, trainer._inputs_of(batch)))
    singles = [trainer._inputs_of(single) for single in loader_of("DPO", "vivt", batch_size=1)]
    alone = torch.stack([torch.cat(trainer.compute_ref_log_probs(trainer.ref_model, one)) for one in singles], 1)
    assert "pixel_values_videos" in singles[0] and together.allclose(alone, atol=1e-3)


def test_a_group_is_decoded_once_and_scored_as_it_was_generated(tmp_path):
    decoded, rewarded, generated, compared = Counter(), [], [], []

    def counted(sample):
        decoded[sample["key"]] += 1
        return sample

    def reward(prompts, completions, key, level, reference, **columns):
        rewarded.append((key, level, reference, [turns[-1]["role"] for turns in prompts]))
        assert not {"input_ids", "pixel_values", "video_grid_thw"} & columns.keys()
        return [float(len(completion[0]["content"])) for completion in completions]

    class Checking(runs.CLASSES["GRPO"]):
        def _generate_and_score_completions(self, inputs):
            scored = super()._generate_and_score_completions(inputs)
            chances = torch.stack(generated[-1][1].logits, 1).log_softmax(-1)
            chances = chances.gather(2, scored["completion_ids"][..., None])[..., 0] * scored["completion_mask"]
            for name in ("old_per_token_logps", "ref_per_token_logps"):
                assert scored[name].allclose(chances, atol=1e-4)
            return scored

        def compute_loss(self, model, inputs, **options):
            hook = model.register_forward_hook(lambda _, __, output: compared.append(output.log_probs[:, -4:]))
            loss = super().compute_loss(model, inputs, **options)
            hook.remove()
            assert compared[-1].allclose(inputs["old_per_token_logps"], atol=1e-4)
            return loss

    runs.new_model().save_pretrained(tmp_path / "model")
    loader = loader_of("GRPO", "vivt", [counted], batch_size=4)
    options = {"per_device_train_batch_size": 2, "steps_per_generation": 4, "beta": 0.1, "learning_rate": 0}
    given = {"model": str(tmp_path / "model"), "reward_funcs": reward}
    trainer = trainer_of("GRPO", tmp_path, loader, Checking, given, num_train_epochs=1, **options)
    generate = trainer.model.generate

    def noted(generation_config, **inputs):
        generation_config.update(output_logits=True, return_dict_in_generate=True)
        generated.append((inputs, generate(generation_config=generation_config, **inputs)))
        assert {runs.PROCESSOR.image_token_id, runs.PROCESSOR.video_token_id} == set(generation_config.suppress_tokens)
        return generated[-1][1].sequences

    trainer.model.generate = noted
    assert trainer.train().global_step == len(compared) == 4 and decoded == dict.fromkeys("0123", 1)
    levels = [0, 0, 1, 1, 2, 2, 3, 3]
    assert rewarded == [(list("00112233"), levels, ["A" * (n + 1) for n in levels], ["user"] * 8)]
    assert {type(level) for level in rewarded[0][1]} == {int}
    first, _, third, _ = (
        batch.get("pixel_values_videos") for batch in loader_of("GRPO", "vivt", [counted], batch_size=1)
    )
    assert generated[0][0]["pixel_values_videos"].equal(torch.cat([first, first, third, third]))


def test_plain_prompts_reach_the_reward_as_strings(tmp_path):
    def reward(prompts, completions, **columns):
        seen.append((prompts, {type(completion) for completion in completions}))
        return [0.0] * len(prompts)

    step, seen = mk.Chat(runs.PROCESSOR.tokenizer, plain=True, generate=True), []
    loader = mk.Loader(
        mk.from_items({"messages": runs.turn("user", f"{n} +")} for n in (1, 2)).map(step), batch_size=2, workers=0
    )
    given = {"processing_class": step.processor, "reward_funcs": reward}
    trainer_of("GRPO", tmp_path, loader, given=given, max_steps=1).train()
    assert seen == [(["1 +", "1 +", "2 +", "2 +"], {str})]


@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO"])
def test_evaluation_from_loaders(tmp_path, name):
    held_out = {"together": loader_of(name, "ivxt"), "alone": loader_of(name, "ivxt", batch_size=1)}
    trainer = trainer_of(name, tmp_path, loader_of(name, "tt"), given={"eval_dataset": held_out}, eval_strategy="epoch")
    with pytest.warns(UserWarning, match="skipped"):
        metrics = trainer.evaluate()
    assert (metrics["eval_together_samples"], metrics["eval_together_failed"]) == (3, 1)
    for what in {"SFT": ["loss", "entropy"], "DPO": ["loss", "rewards/margins"], "GRPO": []}[name]:
        assert metrics[f"eval_together_{what}"] == pytest.approx(metrics[f"eval_alone_{what}"], rel=1e-4), what
    with pytest.raises(TypeError, match="or neither is"):
        trainer.evaluate(as_trl_takes(name, "tt"))


def test_without_a_loader_the_trainer_is_trls(tmp_path, monkeypatch):
    monkeypatch.setattr(trl, "__version__", "1.21.0")
    kinds = type("Trainer", (mk.TrainerMixin, trl.GRPOTrainer), {}), trl.GRPOTrainer
    results = []
    for kind in kinds:
        (trainer := trainer_of("GRPO", tmp_path, as_trl_takes("GRPO", "tttt"), kind, num_train_epochs=1)).train()
        assert trainer.state.global_step == 2
        results.append(weights(trainer))
    assert results[0].equal(results[1])


@pytest.mark.parametrize(
    "name, options",
    [
        ("SFT", {"packing": True}),
        ("SFT", {"max_length": 512}),
        ("SFT", {"completion_only_loss": False}),
        ("SFT", {"shuffle_dataset": True}),
        ("SFT", {"per_device_train_batch_size": 4}),
        ("SFT", {"given": {"formatting_func": str}}),
        ("DPO", {"precompute_ref_log_probs": True}),
        ("DPO", {"given": {"data_collator": list}}),
        ("GRPO", {"use_vllm": True}),
        ("GRPO", {"chat_template_kwargs": {"enable_thinking": False}}),
        ("GRPO", {"given": {"tools": [len]}}),
        ("GRPO", {"num_generations": 4}),
    ],
)
def test_an_option_that_would_be_ignored_is_refused_by_name(tmp_path, name, options):
    (option,) = options.get("given", options)
    with pytest.raises(ValueError, match=f"{option}="):
        trainer_of(name, tmp_path, loader_of(name, "tt"), **options)


def test_other_refusals(tmp_path, monkeypatch):
    for name, other, step in [
        ("SFT", "GRPO", "labels"),
        ("DPO", "SFT", "Preference"),
        ("GRPO", "SFT", "generate=True"),
    ]:
        with pytest.raises(ValueError, match=step):
            trainer_of(name, tmp_path, loader_of(other, "tt")).train()
    blind = mk.from_items([runs.record("i", 0, True)]).map(mk.Decode(), mk.Preference(mk.byte_tokenizer()))
    with pytest.raises(ValueError, match="never see the batch's 'image'"):
        trainer_of("DPO", tmp_path, mk.Loader(blind, workers=0)).train()
    with pytest.raises(TypeError, match="no mediakit Dataset"):
        trainer_of("DPO", tmp_path, blind)
    options = {"sync_ref_model": True, "max_steps": 1, "save_strategy": "steps"}
    trainer_of("DPO", tmp_path, loader_of("DPO", "tt"), **options).train()
    with pytest.raises(ValueError, match="sync_ref_model=True"):
        trainer_of("DPO", tmp_path, loader_of("DPO", "tt"), **options).train(True)
    with pytest.raises(TypeError, match="KTOTrainer does not"):
        type("Trainer", (mk.TrainerMixin, trl.KTOTrainer), {})("model", train_dataset=loader_of("SFT", "tt"))
    monkeypatch.setattr(trl, "__version__", "1.21.0")
    with pytest.raises(ValueError, match=r"this is TRL 1\.21\.0"):
        trainer_of("SFT", tmp_path, loader_of("SFT", "tt"))


def test_several_processes(tmp_path):
    isolated([sys.executable, Path(__file__).with_name("programs") / "trainer_ranks.py"], tmp_path)
    first, second = (json.loads((tmp_path / f"2-{rank}.json").read_text()) for rank in range(2))
    for case in ("Trainer", "checkpointing", "SFT", "DPO", "GRPO"):
        assert first[case]["weights"] == second[case]["weights"], case
        assert (first[case]["keys"], second[case]["keys"]) == ([["0", "2"], ["4", "6"]], [["1", "3"], ["5"]]), case
    assert first["rewards"] == second["rewards"] == [1, 1]  # the mean of levels 0, 1 and 2, and of no stand-in
    assert first["split model"] == second["split model"] == [["0", "1"], ["2", "3"]]
    ranks = [json.loads((tmp_path / f"4-{rank}.json").read_text()) for rank in range(4)]
    for case in ("tp", "cp"):
        assert [rank[case] for rank in ranks] == [[["0", "2"], ["4", "6"]]] * 2 + [[["1", "3"], ["5", "7"]]] * 2
