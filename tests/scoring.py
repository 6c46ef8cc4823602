"""Evaluations whose results must be the same on any number of ranks. The model on one sample at a time is the judge."""

import tempfile

import numpy as np
import pytest
import torch
import transformers as hf

import mediakit as mk

TOKENIZER = mk.byte_tokenizer()
ROWS = [{"question": "Why" + " so" * (n * 7 % 5) + f" {n}?", "answer": "No." * (1 + n % 4)} for n in range(12)]
GOOD = [str(n) for n in range(12) if n != 4]


class Trainer(mk.TrainerMixin, hf.Seq2SeqTrainer):
    pass


def one_fails(sample):
    if sample["key"].partition("@")[0] == "4":
        raise mk.MediaError("broken")
    return sample


def chats(**options):
    return mk.from_items(ROWS).map(one_fails, mk.Chat(TOKENIZER, **options))


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"pad_token_id": TOKENIZER.pad_token_id, "eos_token_id": TOKENIZER.eos_token_id, "bos_token_id": None}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=len(TOKENIZER), initializer_range=0.7, **sizes, **ids)).eval()


def trainer_of(model=None, arguments=None, **options):
    quiet = {"use_cpu": True, "disable_tqdm": True, "per_device_eval_batch_size": 4}
    settings = hf.Seq2SeqTrainingArguments(tempfile.mkdtemp(), **quiet | (arguments or {}))
    return Trainer(model or llama(), settings, **options)


def loader_of(ds, **options):
    return mk.Loader(ds, **{"batch_size": 2, "workers": 0} | options)


@torch.no_grad()
def true_loss(keys=GOOD):
    model, losses = llama(), []
    for sample in (chats()[int(key)] for key in keys):
        logits, labels = model(sample["input_ids"][None]).logits[0, :-1], sample["labels"][1:]
        losses.append(torch.nn.functional.cross_entropy(logits, labels, reduction="none")[labels != -100])
    return pytest.approx(float(torch.cat(losses).mean()), rel=1e-5)


def true_replies():
    model, prompts = llama(), (chats(generate=True)[int(key)]["input_ids"] for key in GOOD)
    return [model.generate(ids[None], max_new_tokens=3, do_sample=False)[0, len(ids) :].tolist() for ids in prompts]


def replies_in(predictions):
    return [[n for n in row if n != TOKENIZER.pad_token_id] for row in predictions.tolist()]


def check_losses():
    stream = chats().flat_map(lambda sample: [sample])
    loaders = {
        "plain": loader_of(chats()),
        "dropping": loader_of(chats(), batch_size=4, drop_last=True, shuffle=True),
        "filled": loader_of(chats(), batch_size=4, fill_batches=True),
        "tokens": loader_of(chats(), batch_size=None, batch_tokens=150),
        "packed": loader_of(chats(), batch_size=3, collate=mk.Collate(pack=True, config=llama().config)),
        "inputs": loader_of(chats(), collate=mk.Collate(inputs_only=True)),
        "stream": loader_of(stream),
        "torch": chats().to_torch(on_error="replace"),
        "torch_stream": stream.to_torch(on_error="replace"),
    }
    metrics = trainer_of(eval_dataset=loaders, data_collator=mk.Collate(inputs_only=True)).evaluate()
    for name in loaders:
        assert [metrics[f"eval_{name}_{what}"] for what in ("loss", "samples", "failed")] == [true_loss(), 11, 1], name
    assert trainer_of().evaluate(loader_of(chats().take(1)))["eval_loss"] == true_loss(["0"])


def check_generation():
    def note(results):
        seen.append((results.keys, results.references, replies_in(results.predictions)))
        return {"count": len(results.keys)}

    seen, prompts, expected = [], chats(generate=True), true_replies()
    assert len(set(map(tuple, expected))) > 3
    options = {"compute_metrics": note, "data_collator": mk.Collate(inputs_only=True)}
    trainer = trainer_of(arguments={"predict_with_generate": True}, **options)
    loaders = {"chats": loader_of(chats()), "prompts": loader_of(prompts, shuffle=True)}
    metrics = trainer.evaluate(loaders, max_new_tokens=3)
    assert (metrics["eval_chats_loss"], metrics["eval_prompts_count"]) == (true_loss(), 11)
    assert seen == [(GOOD, [ROWS[int(key)]["answer"] for key in GOOD], expected)]
    for data in (loader_of(prompts, collate=mk.Collate(inputs_only=True)), prompts.to_torch(on_error="replace")):
        predictions, labels, metrics = results = trainer.predict(data, max_new_tokens=3)
        assert (results.keys, replies_in(predictions), labels, metrics["test_failed"]) == (GOOD, expected, None, 1)
        assert results.report.failures["key"].tolist() == ["4"]


def check_classes():
    torch.manual_seed(0)
    pixels, labels = torch.rand(7, 3, 16, 16), torch.arange(7) % 2
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = hf.ViTForImageClassification(hf.ViTConfig(image_size=16, patch_size=8, **sizes)).eval()
    expected = model(pixels, labels=labels)
    ds = mk.from_items({"n": n} for n in range(7))
    ds = ds.map(lambda sample: {"pixel_values": pixels[sample["n"]], "labels": int(labels[sample["n"]])})
    collated = loader_of(ds, collate=hf.default_data_collator)
    for data in (collated, ds.to_torch()):
        results = trainer_of(model).predict(data)
        assert np.allclose(results.predictions, expected.logits.detach(), atol=1e-6)
        assert results.label_ids.tolist() == labels.tolist() and results.keys == list(map(str, range(7)))
        assert results.metrics["test_loss"] == pytest.approx(expected.loss.item())

    def by_step(results, compute_result):
        seen.extend(zip(results.keys, results.label_ids.tolist(), results.inputs.sum((1, 2, 3)).tolist(), strict=True))
        return {"count": len(seen)} if compute_result else {}

    seen, arguments = [], {"batch_eval_metrics": True, "include_for_metrics": ["inputs"]}
    assert trainer_of(model, arguments, compute_metrics=by_step).evaluate(collated)["eval_count"] == 7
    assert sorted(seen) == [(str(n), n % 2, pytest.approx(float(pixels[n].sum()))) for n in range(7)]


def check_next_tokens():
    torch.manual_seed(0)
    model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=len(TOKENIZER))).eval()
    prompts = chats(generate=True)
    expected = torch.stack([model(prompts[int(key)]["input_ids"][None]).logits[0, -1] for key in GOOD]).detach()
    assert np.allclose(trainer_of(model).predict(loader_of(prompts)).predictions[:, -1], expected, atol=1e-5)


def check_a_plain_loop():
    loader, lengths = loader_of(chats(generate=True)), {}
    for batch in loader:
        lengths.update(zip(batch["key"], batch["attention_mask"].sum(1), strict=True))
    expected = [(key, len(chats(generate=True)[int(key)]["input_ids"])) for key in GOOD]
    assert list(loader.gather(lengths).items()) == expected


CHECKS = check_losses, check_generation, check_classes, check_next_tokens, check_a_plain_loop
