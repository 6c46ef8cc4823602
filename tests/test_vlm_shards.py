import json

import pytest
import torch
from helpers import comparable, levels, movie, picture, reasons, run, write_tar
from transformers import AutoProcessor, AutoTokenizer

import mediakit as mk

pytestmark = pytest.mark.filterwarnings("ignore:skipped ")
BYTES = mk.byte_tokenizer()
TURNS = {"user": "Why?", "assistant": "Because."}


@pytest.fixture(scope="module")
def smol():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def rows(tmp_path, members, *arguments, **options):
    """Each sample's row of its batch, by key, and the report."""
    loader = mk.recipes.vlm_shards(write_tar(tmp_path / "a.tar", members), *arguments, **{"workers": 0} | options)
    found = {
        key[6:]: {name: batch[name][n] for name in batch} for batch in loader for n, key in enumerate(batch["key"])
    }
    return found, {key[6:]: word for key, word in reasons(loader.report()).items()}


def text(row, mask="attention_mask", side="", tokenizer=BYTES):
    return tokenizer.decode(row[f"{side}input_ids"][row[side + mask] == 1])


def test_pixels(tmp_path):
    members = {"image.png": picture(100, (300, 500), "PNG"), "movie.mp4": movie(range(0, 200, 10), fps=4)}
    members |= {f"frames.{n}.jpg": picture(3 * n, (20 + n, 30)) for n in range(70)}
    members |= {f"{key}.json": TURNS for key in ("image", "movie", "frames", "words")}
    got, _ = rows(tmp_path, members, BYTES)
    assert {key: int(row["num_frames"]) for key, row in got.items()} == {
        "image": 1,
        "movie": 5,
        "frames": 64,
        "words": 0,
    }
    assert all(
        row["video"].shape[1:] == (3, 224, 224) and row["frame_mask"].sum() == row["num_frames"] for row in got.values()
    )
    expected = (100 / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    torch.testing.assert_close(got["image"]["video"][0], expected[:, None, None].expand(3, 224, 224))

    got, _ = rows(tmp_path, members, BYTES, normalize=None, size=8, replicate_image_frames=3)
    assert levels(got["movie"]["video"][:5]) == [0, 40, 80, 120, 160] and levels(got["image"]["video"]) == [100] * 3
    assert levels(got["frames"]["video"], 3) == list(range(0, 192, 3))
    got, dropped = rows(tmp_path, members, BYTES, normalize=None, size=8, max_frames=6, min_frames=6, keep="whole")
    assert dropped == {"image": "min_frames", "movie": "min_frames"} and "words" in got
    assert got["frames"]["frame_indices"].tolist() == [0, 14, 28, 41, 55, 69]


def test_stored_tokens_need_no_tokenizer(tmp_path):
    stored = {
        "a": {"token_ids": [5, 6, 7], "loss_mask": [0, 1, 1], **TURNS},
        "b": {"token_ids": [0, 9], "loss_mask": [True, False]},
        "short": {"token_ids": [5, 6], "loss_mask": [1]},
        "nomask": {"token_ids": [5, 6]},
        "words": {"token_ids": ["a"], "loss_mask": [1]},
        "ragged": {"token_ids": [1, [2]], "loss_mask": [1, 1]},
        "negative": {"token_ids": [-1], "loss_mask": [1]},
    }
    members = {f"{key}.json": value for key, value in (stored | {"text": TURNS}).items()}
    for stage in (1, 2):
        got, dropped = rows(tmp_path, members, stage=stage)
        assert dropped == dict.fromkeys(list(stored)[2:], "token_mismatch") | {"text": "no_tokens"}
        fields = [got["b"][name].tolist() for name in ("input_ids", "attention_mask", "loss_mask", "labels")]
        assert fields == [[0, 9, 0], [1, 1, 0], [1, 0, 0], [0, -100, -100]] and got["a"]["labels"].tolist() == [
            -100,
            6,
            7,
        ]
    got, _ = rows(tmp_path, members, BYTES)
    assert got["a"]["input_ids"][:4].tolist() == [5, 6, 7, BYTES.pad_token_id] and "Because" in text(got["text"])
    assert rows(tmp_path, members, max_length=2)[1]["a"] == "too_long"
    assert rows(tmp_path, members, max_length=2, too_long="truncate")[0]["a"]["input_ids"].tolist() == [5, 6]


def test_where_the_text_comes_from(tmp_path):
    said = [{"from": "human", "value": "<image>\nWho?"}, {"from": "gpt", "value": "Me."}]
    metas = {
        "turns": TURNS | {"caption": "no"},
        "caption": {"caption": "A cat.", "source": "pets"},
        "txt": {"user": " ", "source": "other"},
        "marker": {"user": "<image>\n", "assistant": 4, "system": "Add."},
        "llava": {"conversations": said},
        "none": {"assistant": ""},
    }
    members = {
        f"{key}.{end}": value for key, meta in metas.items() for end, value in (("jpg", picture(0)), ("json", meta))
    }
    members |= {
        "txt.txt": "A dog.",
        "caption.txt": "no",
        "html.json": {"user": "What is <video>?", "assistant": "A tag."},
    }
    got, dropped = rows(tmp_path, members, BYTES, prompts={"pets": "Which pet?"}, system="Be kind.", size=8)
    expected = {
        "turns": ("Be kind.", "Why?", "Because."),
        "caption": ("Be kind.", "Which pet?", "A cat."),
        "txt": ("Be kind.", "Describe this.", "A dog."),
        "marker": ("Add.", "Describe this.", "4"),
        "llava": ("Be kind.", "Who?", "Me."),
        "html": ("Be kind.", "What is <video>?", "A tag."),
    }
    assert dropped == {"none": "no_text"}
    for key, parts in expected.items():
        assert text(got[key]) == "<bos>System: {}\nUser: {}\nAssistant: {}<eos>\n".format(*parts)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_stages_with_a_real_template(tmp_path, smol, stage):
    members = {"seen.jpg": picture(0), "seen.json": TURNS, "words.json": TURNS | {"user": "Why, though?"}}
    for row in rows(tmp_path, members, smol, stage=stage, size=8)[0].values():
        chat = [{"role": role, "content": row[role]} for role in ("user", "assistant")]
        assert row["input_ids"][row["attention_mask"] == 1].tolist() == smol.apply_chat_template(chat)["input_ids"]
        whole = smol.apply_chat_template(chat, tokenize=False)
        assert text(row, "loss_mask", tokenizer=smol) == (whole if stage == 1 else "Because.<|im_end|>")
        assert row["labels"].equal(row["input_ids"].where(row["loss_mask"] == 1, -100))


def turn(role, content):
    return {"role": role, "content": content}


EARLIER = [turn("user", "Hi"), turn("assistant", "Hello."), turn("user", "Why?")]
GOOD, BAD = turn("assistant", "Because."), turn("assistant", "No idea at all.")
PAIRS = {
    "flat": {"user": "Why?", "chosen_assistant": "Because.", "rejected_assistant": "No idea at all."},
    "trl": {"prompt": "Why?", "chosen": "Because.", "rejected": "No idea at all."},
    "turns": {"prompt": EARLIER, "chosen": [GOOD], "rejected": [BAD]},
    "implicit": {"chosen": [*EARLIER, GOOD], "rejected": [*EARLIER, BAD]},
    "feedback": {
        "prompt": "Why?",
        "messages": [*EARLIER, GOOD],
        "chosen": [*EARLIER, GOOD],
        "rejected": [*EARLIER, BAD],
    },
    "sharegpt": {
        "conversations": [{"from": "human", "value": "Why?"}],
        "chosen": {"from": "gpt", "value": "Because."},
        "rejected": {"from": "gpt", "value": "No idea at all."},
    },
}


@pytest.mark.parametrize("shape", PAIRS)
def test_pairs_from_shards_and_chat_files(tmp_path, smol, shape):
    prompt = [turn("system", "Be kind."), *(EARLIER if "Hello." in str(PAIRS[shape]) else EARLIER[-1:])]
    got, _ = rows(tmp_path, {"a.mp4": movie([10, 20]), "a.json": PAIRS[shape]}, smol, system="Be kind.", size=8)
    (tmp_path / "a.jsonl").write_text(json.dumps(PAIRS[shape]))
    (from_file,) = mk.from_chats(tmp_path / "a.jsonl", system="Be kind.", split_turns=True).map(mk.Preference(smol))
    assert got["a"]["num_frames"] == 2 and "input_ids" not in got["a"]
    for row in (got["a"], from_file):
        for side, answer in (("chosen_", GOOD), ("rejected_", BAD)):
            assert row[f"{side}input_ids"].tolist() == smol.apply_chat_template([*prompt, answer])["input_ids"]
            assert text(row, "loss_mask", side, smol) == answer["content"] + "<|im_end|>"


def test_pairs_are_padded_separately_and_count_twice_in_a_budget(tmp_path):
    def pair(good, bad):
        return {"chosen_token_ids": [1] * good, "chosen_loss_mask": [1] * good} | {
            "rejected_token_ids": [2] * bad,
            "rejected_loss_mask": [0] * (bad - 1) + [1],
        }

    path = write_tar(tmp_path / "a.tar", {"a.json": pair(2, 5), "b.json": pair(3, 4)})
    (batch,) = mk.recipes.vlm_shards(path, workers=0, shuffle=False, batch_tokens=16)
    assert batch["chosen_attention_mask"].tolist() == [[1, 1, 0], [1, 1, 1]]
    assert batch["rejected_loss_mask"].tolist() == [[0, 0, 0, 0, 1], [0, 0, 0, 1, 0]]
    assert len(list(mk.recipes.vlm_shards(path, workers=0, batch_tokens=15))) == 2


def test_bad_pairs_are_named_failures():
    records = [
        PAIRS["trl"],
        {"prompt": "Why?", "chosen": "Because."},
        {"chosen": "Because.", "rejected": "No."},
        {"chosen": [turn("user", "A"), GOOD], "rejected": [turn("user", "B"), BAD]},
        {"prompt": "Why?", "chosen": "", "rejected": "No."},
    ]
    assert reasons(run(mk.from_items(records).map(mk.Preference(BYTES)))[1]) == dict.fromkeys("1234", "bad_chat")


def test_a_pair_shares_one_pass_of_the_processor(tmp_path):
    processor = AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    (tmp_path / "a.jpg").write_bytes(picture(90, (40, 40)))
    (tmp_path / "a.jsonl").write_text(json.dumps(PAIRS["trl"] | {"prompt": "<image>Why?", "images": ["a.jpg"]}))
    ds = mk.from_chats(tmp_path / "a.jsonl").map(mk.Decode())
    batch = mk.Collate()(list(ds.map(mk.Preference(processor))))
    for side, answer in (("chosen", GOOD), ("rejected", BAD)):
        ask = turn("user", [{"type": "image", "image": str(tmp_path / "a.jpg")}, {"type": "text", "text": "Why?"}])
        chat = [ask, turn("assistant", [{"type": "text", "text": answer["content"]}])]
        theirs = processor.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt")
        assert batch[f"{side}_input_ids"].equal(theirs["input_ids"]) and batch["pixel_values"].equal(
            theirs["pixel_values"]
        )


def test_workers_change_nothing(tmp_path):
    members = {}
    for n in range(12):
        members |= {f"{n}.mp4": movie(range(n + 1))} if n % 3 else {f"{n}.jpg": picture(n)} if n % 2 else {}
        members[f"{n}.json"] = TURNS
    path = write_tar(tmp_path / "a.tar", members)
    alone, parallel = (
        comparable(mk.recipes.vlm_shards(path, BYTES, size=4, batch_frames=24, workers=n)) for n in (0, 2)
    )
    assert alone == parallel and sum(len(batch["key"]) for batch in alone) == 12
