"""Each sample is scored once, with its key beside its prediction."""

from pathlib import Path

import pytest
import torch
import transformers as hf
from helpers import isolated, torchrun
from PIL import Image
from scoring import CHECKS, TOKENIZER, chats, llama, loader_of, trainer_of

import mediakit as mk

pytestmark = pytest.mark.filterwarnings("ignore:skipped")


@pytest.mark.parametrize("check", CHECKS)
def test_one_process(check):
    check()


def test_two_ranks(tmp_path):
    isolated(torchrun(2, Path(__file__).with_name("programs") / "evaluating.py"), tmp_path)
    first, second = (int((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2))
    assert first == second >= 4


def test_an_image_classifier_through_to_torch(tmp_path):
    for name in ("red", "blue"):
        (tmp_path / name).mkdir()
        Image.new("RGB", (16, 16), name).save(tmp_path / name / "a.png")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = hf.ViTForImageClassification(hf.ViTConfig(image_size=16, patch_size=8, **sizes)).eval()
    ds, collate = mk.from_folder(tmp_path, labels=True).map(mk.Decode(size=16)), mk.Collate(inputs_only=True)
    expected = model(**collate(list(ds))).loss.item()
    arguments = {"max_steps": 1, "save_strategy": "no"}
    trainer = trainer_of(model, arguments, train_dataset=ds.to_torch(), data_collator=collate)
    assert trainer.evaluate(ds.to_torch())["eval_loss"] == pytest.approx(expected)
    assert trainer.train().training_loss == pytest.approx(expected)


def test_an_encoder_and_decoder_generates_beside_its_labels():
    config = hf.T5Config(vocab_size=20, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=1, decoder_start_token_id=0)
    ds = mk.from_items({"input_ids": [2 + n] * (1 + n), "labels": [3] * (3 - n)} for n in range(3))
    trainer = trainer_of(hf.T5ForConditionalGeneration(config), {"predict_with_generate": True})
    results = trainer.predict(loader_of(ds, collate=mk.Collate(pad_id=0)), max_new_tokens=2)
    assert (results.label_ids == 3).sum(1).tolist() == [3, 2, 1] and results.predictions[:, 0].tolist() == [0, 0, 0]
    assert results.metrics["test_loss"] == pytest.approx(trainer.evaluate(loader_of(ds, batch_size=1))["eval_loss"])


def test_what_would_be_scored_wrongly_is_refused():
    generating = trainer_of(arguments={"predict_with_generate": True})
    ids = mk.from_items({"input_ids": [1] * n} for n in (1, 2))
    for trainer, data, message in [
        (generating, loader_of(chats()), "generate=True"),
        (generating, loader_of(ids, collate=mk.Collate(pad_id=0)), "on the left"),
        (generating, loader_of(chats(generate=True)), "max_new_tokens"),
        (trainer_of(), loader_of(chats(), steps=3), "steps="),
        (trainer_of(), chats(), r"pass mk\.Loader"),
        (trainer_of(), loader_of(chats(), collate=mk.Collate(pack=True, config=llama().config)), "pack=True"),
        (trainer_of(data_collator=mk.Collate()), chats().to_torch(), "broken"),
    ]:
        with pytest.raises((TypeError, ValueError, mk.MediaError), match=message):
            trainer.predict(data)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_weight_for_each_class(batch_size):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = hf.BertForSequenceClassification(hf.BertConfig(vocab_size=9, num_labels=3, **sizes)).eval()
    rows = [{"input_ids": [1 + n] * (2 + n), "labels": [1.0, 0.0, n / 4]} for n in range(4)]
    losses = [model(**{name: torch.tensor([value]) for name, value in row.items()}).loss.item() for row in rows]
    loader = loader_of(mk.from_items(rows), batch_size=batch_size, collate=mk.Collate(pad_id=0))
    assert trainer_of(model).evaluate(loader)["eval_loss"] == pytest.approx(sum(losses) / 4)


def test_an_evaluation_with_nothing_to_report_is_refused():
    with pytest.raises(ValueError, match="gave no loss"):
        trainer_of().evaluate(loader_of(chats(generate=True)))


def test_gather_refuses_after_drop_last():
    loader = loader_of(mk.from_items([{}] * 3), drop_last=True)
    with pytest.raises(ValueError, match="leave out drop_last"):
        loader.gather({key: 1 for batch in loader for key in batch["key"]})


@pytest.mark.parametrize(
    "options, expected",
    [
        (["A. red", "B. blue"], "A. red\nB. blue"),
        (["(A) red", "(B) blue"], "(A) red\n(B) blue"),
        (["A. Lincoln", "G. Washington"], "A. A. Lincoln\nB. G. Washington"),
        (["A cat", "B flat"], "A. A cat\nB. B flat"),
    ],
)
def test_choices_are_lettered_once(options, expected):
    ds = mk.from_items([{"question": "Which?", "options": options, "answer": "A"}], roles={"options": "choices"})
    assert f"Which?\n{expected}" in TOKENIZER.decode(ds.map(mk.Chat(TOKENIZER, generate=True))[0]["input_ids"])
