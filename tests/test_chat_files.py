"""Chat files, subsets, mixtures and token budgets."""

import base64
import gc
import gzip
import json
import random
import shutil
import tempfile
import tracemalloc
from itertools import pairwise

import chat_models as cm
import pytest
from chat_models import learned, turns
from helpers import barcodes, comparable, keys, reason

import mediakit as mk

pytestmark = pytest.mark.filterwarnings("ignore:skipped")
IMAGE, VIDEO = {"type": "image"}, {"type": "video"}


def text(words):
    return {"type": "text", "text": words}


def llava(*texts, **fields):
    return {"conversations": [{"from": ("human", "gpt")[n % 2], "value": t} for n, t in enumerate(texts)], **fields}


def write(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def one(tmp_path, record, **options):
    return mk.from_chats(write(tmp_path / "a.jsonl", [record]), **{"root": "/media", **options})[0]


@pytest.mark.parametrize(
    "record",
    [
        llava("<image>\nWho?", "A cat.", image="cat.jpg"),
        llava("Who?", "A cat.", images=["cat.jpg"], video=None),
        {"messages": turns("<image>Who?", "A cat."), "images": ["/media/cat.jpg"]},
        {"messages": turns([{"type": "image_url", "image_url": {"url": "cat.jpg"}}, text("Who?")], "A cat.")},
        {
            "messages": turns([IMAGE | {"text": None, "index": 0}, text("Who?") | {"index": None}], "A cat."),
            "images": ["cat.jpg"],
        },
        {"messages": turns([IMAGE | {"image": "cat.jpg"}, text("Who?")], "A cat."), "image": "cat.jpg"},
        {"prompt": "Who?", "completion": "A cat.", "image": "cat.jpg"},
        {"prompt": turns([IMAGE, text("Who?")]), "completion": turns("", "A cat.")[1:], "images": ["cat.jpg"]},
    ],
)
def test_every_shape_gives_the_same_sample(tmp_path, record):
    expected = {"key": "a.jsonl:1", "messages": turns([IMAGE, text("Who?")], "A cat."), "image": "/media/cat.jpg"}
    assert one(tmp_path, record) == expected


def test_roles_and_tools(tmp_path):
    said = [
        ("human", "Add."),
        ("function_call", '{"name": "add", "arguments": "{\\"a\\": 1}"}'),
        ("observation", "2"),
        ("gpt", "Two."),
    ]
    sample = one(
        tmp_path, {"conversations": [{"from": who, "value": v} for who, v in said], "tools": '[{"name": "add"}]'}
    )
    assert [message["role"] for message in sample["messages"]] == ["user", "assistant", "tool", "assistant"]
    tokenizer = cm.with_template(cm.smollm, cm.CHATML)
    encoded = mk.Chat(tokenizer)(sample)
    assert learned(encoded, tokenizer) == ['CALL add {"a": 1}<|im_end|>', "Two.<|im_end|>"]
    assert '[{"name": "add"}]' in tokenizer.decode(encoded["input_ids"])


def test_which_system_turn_goes_first(tmp_path):
    own = {"messages": turns("Q", "A", system="own")}
    for record, expected in (
        (own | {"system": "field"}, "own"),
        (llava("Q", "A", system_message="field"), "field"),
        (llava("Q", "A", system=""), "default"),
    ):
        assert one(tmp_path, record, system="default")["messages"] == turns("Q", "A", system=expected)
    assert one(tmp_path, llava("Q", "A"))["messages"] == turns("Q", "A")


def test_modalities_and_slots(tmp_path):
    sample = one(tmp_path, llava("<image>\nQ", "A <video>", video="a.mp4"))
    assert (sample["video"], sample["messages"]) == ("/media/a.mp4", turns([VIDEO, text("Q")], "A <video>"))
    assert one(tmp_path, llava("Q", "A", image="frames"), modality="video")["video"] == "/media/frames"
    sample = one(tmp_path, llava("Q", "A", image=["a.jpg", "b.jpg"], type="multi-image"), modality="video")
    assert (sample["image"], sample["messages"][0]["content"]) == (
        ["/media/a.jpg", "/media/b.jpg"],
        [IMAGE, IMAGE, text("Q")],
    )
    sample = one(tmp_path, llava("What is <image>?", "A tag.", image="a.jpg", type="text"), modality="image")
    assert "image" not in sample and "What is <image>?" in repr(mk.show(mk.Chat(mk.byte_tokenizer())(sample)))
    for record in (
        llava("<image><image>", "A", image="a.jpg"),
        llava("<image>", "A", image=["a.jpg", "b.jpg"]),
        llava("<video>", "A", image="a.jpg", video="a.mp4"),
        llava("Q", "A", type="video"),
    ):
        assert reason(one, tmp_path, record) == "media_count"


def test_real_media_of_each_kind(files, tmp_path):
    (tmp_path / "frames").mkdir()
    for number in range(4):
        shutil.copy(files / "exif_6.jpg", tmp_path / "frames" / f"{number}.jpg")
    url = "data:image/png;base64," + base64.b64encode((files / "alpha.png").read_bytes()).decode()
    records = [
        llava("Q", "A", video="frames"),
        llava("Q", "A", video=str(files / "h264.mkv")),
        llava("Q", "A", image=[url, "frames/0.jpg"]),
    ]
    frames, video, images = mk.from_chats(write(tmp_path / "a.jsonl", records), source_fps=2).map(
        mk.Decode(clips=mk.clips.at_fps(1))
    )
    assert frames["video"].indices.tolist() == [0, 2] and barcodes(video["video"].frames) == [0, 25, 50]
    assert [barcodes(image[None]) for image in images["image"]] == [[77], [77]]


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("layout", ["\n", "\r\n", "\r", "\n \n", "array", "indented"])
def test_files_as_people_save_them(tmp_path, layout, encoding, zipped):
    records = [llava("café “ok”", "NA"), llava("two\nlines", "007")]
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    content = {"array": f"[{','.join(lines)}]", "indented": json.dumps(records, indent=1, ensure_ascii=False)}.get(
        layout
    ) or layout.join(lines)
    (path := tmp_path / "chats").write_bytes((gzip.compress if zipped else bytes)(content.encode(encoding)))
    assert [sample["messages"] for sample in mk.from_chats(path)] == [
        turns("café “ok”", "NA"),
        turns("two\nlines", "007"),
    ]


@pytest.mark.parametrize("split_turns", [False, True])
@pytest.mark.parametrize("first", ['{"broken', "[1, 2]", "[oops"])
def test_a_bad_line_fails_alone(tmp_path, split_turns, first):
    good = json.dumps(llava("Q", "A"))
    lines = [first, good, "", '{"title": "x"}', '{"messages": [{"role": "robot", "content": "x"}]}', good, good[:-9]]
    (path := tmp_path / "a.jsonl").write_text("\n".join(lines))
    loader = mk.Loader(mk.from_chats(path, split_turns=split_turns), workers=0)
    assert [key.split("#")[0] for key in keys(loader)] == ["a.jsonl:2", "a.jsonl:6"]
    failures = loader.report().failures
    assert failures.source.tolist() == [f"{path}, line {n}" for n in (1, 4, 5, 7)]
    assert failures.reason.tolist()[1:] == ["bad_chat", "bad_chat", "bad_json"]


def test_odd_records_are_data_errors_never_bugs(tmp_path):
    rng, odd = (
        random.Random(0),
        [
            None,
            3,
            1.5,
            True,
            "",
            "x",
            "<image>",
            [],
            [None],
            [[]],
            ["x"],
            {},
            {"type": []},
            [{"type": "text"}],
            [{"type": "image", "image": 3}],
        ],
    )

    def spoil(value):
        if rng.random() < 0.08:
            return rng.choice(odd)
        if isinstance(value, dict):
            return {name: spoil(item) for name, item in value.items()}
        return list(map(spoil, value)) if isinstance(value, list) else value

    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    shapes = [
        llava("<image>Q", "A", image="a.jpg", system="S", type="image"),
        {"messages": [*turns([IMAGE, text("Q")]), call], "images": ["a"], "tools": [{"name": "f"}]},
        {"prompt": turns("Q"), "completion": "A", "label": True, "chat_template_kwargs": {"a": 1}},
        {"instruction": "Q", "input": "", "output": "A", "history": [["R", "B"]], "audios": ["a.wav"]},
        {
            "messages": [*turns("Q"), {"role": "tool_call", "content": {"name": "f"}, "loss": True}],
            "rejected_response": "B",
        },
        {"messages": turns([{"type": "text", "value": "Q"}], [{"type": "tool_call", "value": '{"name": "f"}'}])},
        {"conversation": [{"human": "<video>", "assistant": "A"}], "videos": [["a.jpg"]], "video_start": 0},
    ]
    path = write(tmp_path / "a.jsonl", [spoil(rng.choice(shapes)) for _ in range(3000)])
    for split_turns in (False, True):
        loader = mk.Loader(
            mk.from_chats(path, split_turns=split_turns).map(mk.Chat(mk.byte_tokenizer())),
            workers=0,
            collate=list,
            max_failure_rate=1,
        )
        assert len(list(loader)) > 100 and loader.report().failed > 100


def test_whole_file_errors(tmp_path):
    for content, expected in (
        (b"", "empty"),
        (b"[]", "empty"),
        (b'[\n{"a": 1},\n{"a"', "bad_json"),
        (gzip.compress(b"{}\n" * 99)[:-9], "corrupt"),
    ):
        (tmp_path / "a.json").write_bytes(content)
        assert reason(mk.from_chats, tmp_path / "a.json") == expected
    with pytest.raises(FileNotFoundError):
        mk.from_chats(tmp_path / "gone.json")
    ds = mk.from_chats(write(tmp_path / "a.jsonl", [llava("Q", "A")]))
    write(tmp_path / "a.jsonl", [llava("Another", "A")])
    assert reason(ds.__getitem__, 0) == "changed"


def test_a_million_lines_are_not_held_as_objects(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(
        f"{json.dumps(llava('Q', 'A'))}\n" * 999_999 + json.dumps(llava("Q", "last"))
    )
    mk.from_chats(write(tmp_path / "warm.jsonl", [{}]))
    tracemalloc.start()
    ds = mk.from_chats(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 * len(ds) and (len(ds), ds[-1]["messages"]) == (10**6, turns("Q", "last"))


def test_the_temporary_copy_serves_workers_and_then_goes(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (path := tmp_path / "a.json").write_text(json.dumps([llava("Q", "A")] * 2))
    assert keys(mk.Loader(mk.from_chats(path), workers=1)) == ["a.json:1", "a.json:2"]
    gc.collect()
    assert list(tmp_path.iterdir()) == [path]


def test_split_turns_learns_each_reply_once_with_its_reasoning(tmp_path):
    record = llava(
        "<image>Q", "<think>a</think>A", "<image>R", "<think>b</think>B", "unanswered", image=["a.jpg", "b.jpg"]
    )
    first, second = mk.from_chats(write(tmp_path / "a.jsonl", [record]), root="/m", split_turns=True)
    assert (first["image"], second["image"]) == ("/m/a.jpg", ["/m/a.jpg", "/m/b.jpg"])
    tokenizer = cm.with_template(mk.byte_tokenizer, cm.REASONING)
    found = [learned(mk.Chat(tokenizer)(sample), tokenizer) for sample in (first, second)]
    assert found == [["<think>a</think>A<|im_end|>"], ["<think>b</think>B<|im_end|>"]]


def test_a_prompts_own_replies_are_not_supervised(tmp_path):
    sample = one(tmp_path, {"prompt": turns("Q", "example", "R"), "completion": turns("", "B")[1:]})
    assert learned(mk.Chat(cm.smollm())(sample), cm.smollm()) == ["B<|im_end|>"]


def numbers(count):
    return mk.from_items({"n": n} for n in range(count))


def test_subsets():
    def chosen(rule, count=10, **options):
        return [sample["n"] for sample in numbers(count).subset(rule, **options)]

    assert chosen("all") == chosen("first:99") == chosen("random:100%") == list(range(10))
    assert (chosen("first:2"), chosen("end:2"), chosen("end:0"), chosen("first:11%"), chosen("end:0.5%")) == (
        [0, 1],
        [8, 9],
        [],
        [0, 1],
        [9],
    )
    assert len(chosen("first:7%", 100)) == 7
    assert chosen("random:9", 99) == chosen("random:9", 99) != chosen("random:9", 99, seed=1)
    assert len(set(chosen("random:9", 99))) == 9
    for rule in ("first", "first:-1", "first:1.5", "last:2", "random:101%", "first:2:3", "", None, 3):
        with pytest.raises(ValueError, match="subset"):
            numbers(3).subset(rule)


def test_mix_keeps_each_sets_steps_and_shares():
    def draw(sample, rng):
        return sample | {"draw": rng.random()}

    small, large = numbers(3).map(draw), numbers(30).filter(lambda sample: sample["n"] != 5)
    mixed = mk.mix({"small": small, "large": large}, weights=[0.25, 0.75])
    samples = list(mixed)
    assert len(mixed) == 40 and len({sample["key"] for sample in samples}) == 39
    assert len({sample["draw"] for sample in samples if "draw" in sample}) == 10
    assert [sum("draw" in s for s in mixed.take(n)) for n in (4, 20, 40)] == [1, 5, 10]
    nested = mk.mix([numbers(1), mixed.subset("end:4")]).map(lambda sample: sample | {"outer": True})
    (batch,) = mk.Loader(nested, batch_size=9, workers=1)
    assert batch["key"] == ["0/0", "1/large/27", "1/small/0#3", "1/large/28", "1/large/29"]
    assert batch["outer"].all() and sum(draw is not None for draw in batch["draw"]) == 1
    for weights in ([1], [0, 0], [1, -1], [1, float("nan")]):
        with pytest.raises(ValueError, match="weight"):
            mk.mix([small, large], weights=weights)


@pytest.mark.parametrize("grouped", [False, True])
def test_a_mixture_file(tmp_path, grouped):
    write(tmp_path / "v.jsonl", [llava("Q", "A", video=f"{n}") for n in range(10)])
    write(tmp_path / "t.jsonl", [llava("Q", "A")] * 2)
    video = "- {json_path: v.jsonl, path: clips, name: v, modality: video, sampling_strategy: 'end:15%',"
    video += " source_fps: 3, _comment: x}\n"
    words = "- {json_path: t.jsonl, name: v, modality: text, sampling_strategy: all}\n"
    (path := tmp_path / "m.yaml").write_bytes(
        (f"video:\n{video}empty:\ntext:\n{words}" if grouped else video + words).encode("utf-16")
    )
    found = [(s["key"], s.get("video"), s.get("fps")) for s in mk.from_mixture(path, root="/data")]
    assert found == [
        ("v/v.jsonl:9", "/data/clips/8", 3),
        ("v/v.jsonl:10", "/data/clips/9", 3),
        ("v-1/t.jsonl:1", None, None),
        ("v-1/t.jsonl:2", None, None),
    ]
    assert mk.recipes.vlm_chats(path, mk.byte_tokenizer(), workers=0).state_dict()["settings"]["records"] == 4
    for content, message in (
        ("a: [", "not valid YAML"),
        ("- {name: x}", "json_path"),
        (words.replace("all", "half"), "set v: a subset"),
    ):
        path.write_text(content)
        with pytest.raises(ValueError, match=message):
            mk.from_mixture(path)


def test_a_passing_read_error_is_retried_with_the_same_draws():
    tries = []

    def flaky(sample, rng):
        tries.append((sample["n"], rng.random()))
        if sample["n"] or len(tries) < 3:
            raise mk.MediaError("the disk hiccuped", reason="io", retryable=sample["n"] < 2)
        return sample

    loader = mk.Loader(numbers(3).map(flaky), workers=0)
    assert keys(loader) == ["0"] and loader.report().failures.retryable.tolist() == [True, False]
    assert [n for n, _ in tries] == [0, 0, 0, 1, 1, 1, 2] and len(set(tries)) == 3


def test_each_failure_gets_its_own_replacement():
    dataset = numbers(400).filter(lambda sample: sample["n"] >= 10).to_torch(on_error="replace")
    replacements = [dataset[n]["n"] for n in range(10)]
    assert (
        min(replacements) >= 10 and len(set(replacements)) > 8 and replacements == [dataset[n]["n"] for n in range(10)]
    )


@pytest.mark.parametrize("seed", range(30))
def test_token_budgets_hold_and_resume(seed):
    rng = random.Random(seed)
    lengths = [rng.choice([rng.randint(1, 12), rng.randint(1, 70)]) for _ in range(60)]
    ds = mk.from_items({"input_ids": [1] * length} for length in lengths)
    multiple, pack, size = rng.choice([1, 8]), rng.random() < 0.5, rng.choice([None, 3])
    options = {
        "batch_tokens": 60,
        "batch_size": size,
        "collate": mk.Collate(pad_id=0, pad_to_multiple_of=multiple, pack=pack),
        "shuffle": True,
        "group_window": rng.choice([1, None]),
    }
    loader, batches, states = mk.Loader(ds, workers=0, **options), [], []
    for batch in loader:
        assert batch["input_ids"].numel() <= 60 and len(batch["key"]) <= (size or 60)
        batches.append(batch)
        states.append(json.loads(json.dumps(loader.state_dict())))
    fitting = [n for n, length in enumerate(lengths) if length <= 60 // multiple * multiple]
    assert sorted(map(int, keys(batches))) == fitting
    assert loader.report().failures.reason.tolist() == ["over_budget"] * (60 - len(fitting))
    for batch, following in pairwise(batches if options["group_window"] else []):  # no batch closed early
        more = options["collate"]([ds[int(key)] for key in [*batch["key"], following["key"][0]]])
        assert len(batch["key"]) == size or more["input_ids"].numel() > 60
    cut, resumed = rng.randrange(len(states)), mk.Loader(ds, workers=2, executor="thread", device="cpu", **options)
    resumed.load_state_dict(states[cut])
    assert comparable(resumed) == comparable(batches[cut + 1 :]) and resumed.report().delivered == len(fitting)
    with pytest.raises(TypeError):
        len(loader)
