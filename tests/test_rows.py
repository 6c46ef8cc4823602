"""Each layout, through each container that can hold it, gives the same sample and the same batch."""

import base64
import json
import random
import zipfile

import chat_models as cm
import datasets
import lance
import pandas as pd
import pyarrow as pa
import pytest
from helpers import levels, movie, picture, reason, write_files, write_tar
from pyarrow import feather, parquet

import mediakit as mk
from mediakit.testing.server import serve

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TEMPLATE = (
    "{% for t in tools or [] %}{{ t | tojson(sort_keys=True) }}{% endfor %}{% for m in messages %}{{ m.role }}:"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endif %}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
TOKENIZER = cm.with_template(mk.byte_tokenizer, TEMPLATE)
FILES = {f"{n}.png": picture(10 * n, format="PNG") for n in (1, 2, 3)} | {"v.mp4": movie([40, 50, 60, 70])}


def turns(*texts, role="role", content="content", names=("user", "assistant")):
    return [{role: names[n % 2], content: text} for n, text in enumerate(texts)]


def sharegpt(*texts):
    return turns(*texts, role="from", content="value", names=("human", "gpt"))


def parts(part, q, a):
    return {"messages": turns([part, {"type": "text", "text": q}], [{"type": "text", "text": a}])}


def inline(name):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(FILES[name]).decode()}
    return {"type": "image", "source": source}


def calling(q, a, n):
    call = {"type": "function", "function": {"name": "f", "arguments": {f"a{n}": a}}}
    tool = {"name": "f", "parameters": {"type": "object", "properties": {f"a{n}": {"type": "string"}}}}
    chat = [*turns(q), {"role": "assistant", "content": "", "tool_calls": [call]}]
    return {"messages": chat, "tools": [tool]}, {"learned": f'f{{"a{n}": {json.dumps(a, ensure_ascii=False)}}}'}


# From a question, an answer, a picture's path and its number: the row, and what else is expected of it.
LAYOUTS = {
    "messages": lambda q, a, p, n: ({"messages": turns(q, a)}, {}),
    "llava": lambda q, a, p, n: ({"id": n, "image": p, "conversations": sharegpt(f"<image>\n{q}", a)}, {"image": [n]}),
    "trl": lambda q, a, p, n: (parts({"type": "image"}, q, a) | {"images": [p]}, {"image": [n]}),
    "some pictures": lambda q, a, p, n: ({"messages": turns(q, a), "images": [p] * (n - 1)}, {"image": [n] * (n - 1)}),
    "image_path": lambda q, a, p, n: ({"messages": turns(q, a), "image_path": p}, {"image": [n]}),
    "openai": lambda q, a, p, n: (parts({"type": "image_url", "image_url": {"url": p}}, q, a), {"image": [n]}),
    "anthropic": lambda q, a, p, n: (parts(inline(f"{n}.png"), q, a), {"image": [n]}),
    "in a turn": lambda q, a, p, n: ({"messages": [turns(q)[0] | {"images": [p]}, turns(q, a)[1]]}, {"image": [n]}),
    "system": lambda q, a, p, n: ({"conversations": sharegpt(q, a), "system": "Be brief."}, {"system": "Be brief."}),
    "both kinds": lambda q, a, p, n: (
        {"messages": turns(f"<image><video>{q}", a), "images": [p], "videos": [p.replace(f"{n}.png", "v.mp4")]},
        {"image": [n], "video": [4, 7]},
    ),
    "span": lambda q, a, p, n: (
        {"messages": turns(q, a), "video": p.replace(f"{n}.png", "v.mp4"), "video_start": 1, "video_end": 3},
        {"video": [5, 6]},
    ),
    "cauldron": lambda q, a, p, n: (
        {"images": [p], "texts": [{"user": q, "assistant": a, "source": "x"}]},
        {"image": [n]},
    ),
    "vqa": lambda q, a, p, n: ({"image": p, "question": q, "answer": a}, {"image": [n]}),
    "math": lambda q, a, p, n: ({"problem": q, "level": "Level 5", "solution": a, "answer": "7"}, {}),
    "alpaca": lambda q, a, p, n: ({"instruction": q, "input": "", "output": a}, {}),
    "completion": lambda q, a, p, n: ({"prompt": turns("Hi", "Yes", q), "completion": turns("", a)[1:]}, {}),
    "tools": lambda q, a, p, n: calling(q, a, n),
    "pair": lambda q, a, p, n: ({"image": p, "question": q, "chosen": a, "rejected": "No."}, {"image": [n]}),
    "sharegpt pair": lambda q, a, p, n: (
        {"conversations": sharegpt(q), "chosen": sharegpt(q, a)[1], "rejected": sharegpt(q, "No.")[1]},
        {},
    ),
    "whole pair": lambda q, a, p, n: (
        {"images": [p], "chosen": turns(q, a), "rejected": turns(q, "No.")},
        {"image": [n]},
    ),
    "hh pair": lambda q, a, p, n: (
        {
            s: f"\n\nHuman: Hi\n\nAssistant: Yes\n\nHuman: {q}\n\nAssistant: {t}"
            for s, t in (("chosen", a), ("rejected", "No."))
        },
        {},
    ),
}


def as_text(rows):
    return pd.DataFrame(rows).map(lambda cell: json.dumps(cell) if isinstance(cell, list) else cell)


def containers(rows, folder):
    table = pa.Table.from_pylist(rows)
    (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "a.json").write_text(json.dumps(rows, indent=1))
    (folder / "columns.json").write_text(json.dumps(table.to_pydict()))
    (folder / "nulls.jsonl").write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))
    as_text(rows).to_csv(folder / "a.csv", index=False)
    pd.DataFrame(rows).to_csv(folder / "a.tsv", index=False, sep="\t")  # with lists as Python writes them
    parquet.write_table(table, folder / "a.parquet")
    parquet.write_table(table[:1], folder / "part-0.parquet")
    parquet.write_table(table[1:], folder / "part-1.parquet")
    feather.write_feather(table, folder / "a.arrow")
    lance.write_dataset(table, folder / "a.lance", data_storage_version="2.1")  # 2.0 has no null structs
    names = ("a.jsonl", "a.json", "columns.json", "nulls.jsonl", "a.csv", "a.tsv", "a.parquet", "part-*.parquet")
    hub = datasets.Dataset(table)
    in_memory = [table, table.to_pandas(), pd.DataFrame(rows), hub, hub.to_iterable_dataset()]
    return [folder / name for name in (*names, "a.arrow", "a.lance")] + in_memory


def sources(make, folder, url):
    rows, whole = make(""), make(f"{folder}/")
    for container in containers(rows, folder):
        for source in (mk.from_chats, mk.from_table):
            yield f"{source.__name__} {container}", source(container, root=folder)
    with zipfile.ZipFile(folder / "media.zip", "w") as archive:
        for name, data in FILES.items():
            archive.writestr(name, data)
    yield "zip", mk.from_chats(folder / "a.parquet", root=folder / "media.zip")
    yield "file://", mk.from_chats(pd.DataFrame(make(f"file://{folder}/")))
    yield "server", mk.from_chats(f"{url}/a.parquet")
    yield "stream", mk.from_chats(folder / "a.parquet", stream=True)
    yield "items", mk.from_items(whole)
    yield "items from Arrow", mk.from_items(pa.Table.from_pylist(whole).to_pylist())
    yield "sequence", mk.from_sequence(datasets.Dataset.from_list(whole))
    mk.write_shards(mk.from_chats(folder / "a.parquet"), folder / "shards", workers=0, progress=False)
    yield "shards", mk.from_shards(folder / "shards")


def check(sample, q, a, expected, side):
    ids, labels = sample[f"{side}input_ids"], sample[f"{side}labels"]
    assert TOKENIZER.decode(labels[labels != -100]) == expected.get("learned", a) + "<eos>"
    text = TOKENIZER.decode(ids)
    assert q in text and "null" not in text and expected.get("system", "") in text
    images = sample.get("image", [])
    assert levels(images if isinstance(images, list) else [images]) == [10 * n for n in expected.get("image", [])]
    assert (levels(sample["video"].frames) if "video" in sample else []) == [10 * n for n in expected.get("video", [])]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_means_the_same_in_every_container(layout, tmp_path):
    rng, words = random.Random(layout), ["café", '"so"', "a,b", "[1]", "猫", "it's", "NA", "007", "two\nlines"]
    texts = [[f"{start} {' '.join(rng.sample(words, 3))}" for start in ("Why", "So")] for _ in range(3)]

    def made(prefix):
        return [LAYOUTS[layout](q, a, f"{prefix}{n}.png", n) for n, (q, a) in enumerate(texts, 1)]

    side, step = ("chosen_", mk.Preference) if "pair" in layout else ("", mk.Chat)
    steps, first = (mk.Decode(clips=[0, -1]), step(TOKENIZER)), None
    with serve(write_files(tmp_path, FILES)) as server:
        for name, ds in sources(lambda prefix: [row for row, _ in made(prefix)], tmp_path, server.url):
            if name == "shards" and layout == "span":  # its video is cut and encoded again
                continue
            samples = list(ds.map(*steps))
            for sample, (q, a), (_, expected) in zip(samples, texts, made(""), strict=True):
                check(sample, q, a, expected, side)
            batch = {n: v.tolist() for n, v in mk.Collate()(samples).items() if n.endswith(("ids", "labels", "mask"))}
            chats = [[(turn["role"], turn["content"]) for turn in sample["messages"]] for sample in ds]
            found = chats, batch
            assert found == (first := first or found), name
            assert "unread" not in set(ds.schema.role), name


def test_keys_count_a_chats_rows_from_one(tmp_path):
    rows = [{"messages": turns("Q", "A", "R", "B")}] * 3
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    ds = mk.from_chats(tmp_path / "a.parquet", split_turns=True, subset="end:2")
    assert [sample["key"] for sample in ds] == [f"a.parquet:{n}#{reply}" for n in (2, 3) for reply in (0, 1)]
    assert [sample["key"] for sample in mk.from_table(tmp_path / "a.parquet")] == ["0", "1", "2"]


def test_pictures_inside_a_hub_dataset(tmp_path):
    rows = [{"images": [{"bytes": FILES[f"{n}.png"], "path": None}], "messages": turns("Q", "A")} for n in (1, 2)]
    hub = datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
    hub.to_parquet(tmp_path / "a.parquet")
    kinds = [mk.from_chats(hub), mk.from_chats(tmp_path / "a.parquet"), mk.from_table(hub)]
    for ds in (*kinds, mk.from_items(hub), mk.from_sequence(hub)):
        assert levels([sample["image"] for sample in ds.map(mk.Decode(), mk.Chat(TOKENIZER))]) == [10, 20]


def test_a_shards_chat_keeps_its_system_prompt_and_span(tmp_path):
    meta = {"conversations": sharegpt("<video>Q", "A"), "system": "Be brief.", "video": "a.mp4", "video_start": 2}
    write_tar(tmp_path / "a.tar", [("a.json", json.dumps(meta).encode()), ("a.mp4", FILES["v.mp4"])])
    sample = mk.from_shards(tmp_path / "a.tar").map(mk.Decode(clips=[0, -1]), mk.Chat(TOKENIZER))[0]
    check(sample, "Q", "A", {"system": "Be brief.", "video": [6, 7]}, "")


@pytest.mark.parametrize("column", ["label", "fine_label"])
def test_a_hub_datasets_class_names(tmp_path, column):
    names = ["dog", "cat", "bee"]
    hub = datasets.Dataset.from_dict({"img": [{"bytes": FILES["1.png"], "path": None}] * 2, column: [2, 0]})
    hub = hub.cast_column(column, datasets.ClassLabel(names=names)).cast_column("img", datasets.Image())
    hub.to_parquet(tmp_path / "a.parquet")
    hub.save_to_disk(tmp_path / "saved")
    for source in (hub, hub.to_iterable_dataset(), tmp_path / "a.parquet", *tmp_path.glob("saved/*.arrow")):
        (batch,) = mk.Loader((ds := mk.from_table(source)).map(mk.Decode()), batch_size=2, workers=0)
        assert ds.classes == names and batch.inputs["labels"].tolist() == [2, 0]
    assert [sample["label_name"] for sample in mk.from_table(hub, labels=True)] == ["bee", "dog"]
    assert [sample["label"] for sample in mk.from_table(hub, labels=sorted(names))] == [0, 2]


@pytest.mark.parametrize("orient", ["columns", "split", "records"])
def test_json_as_pandas_writes_it(tmp_path, orient):
    pd.DataFrame({"path": ["a.png", "b.png"], "caption": ["A", "B"]}).to_json(tmp_path / "a.json", orient=orient)
    assert [sample["caption"] for sample in mk.from_table(tmp_path / "a.json")] == ["A", "B"]


def test_one_chat_of_lists_is_no_table_of_columns(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"images": ["1.png", "2.png"], "messages": turns("Q", "A")}))
    (sample,) = mk.from_chats(tmp_path / "a.json")
    assert len(sample["image"]) == len(sample["messages"]) == 2


def test_rows_need_no_media(tmp_path):
    (tmp_path / "a.csv").write_text("text,score\nThe sky.,3\n")
    sample = mk.from_table(tmp_path / "a.csv").map(mk.Decode(), mk.Chat(mk.byte_tokenizer()))[0]
    assert mk.byte_tokenizer().decode(sample["labels"][sample["labels"] != -100]) == "The sky.<eos>"
    (batch,) = mk.Loader(mk.from_table(pa.table({"x": [1, 2]})), batch_size=2, workers=0)
    assert batch["x"].tolist() == [1, 2]
    (tmp_path / "a.csv").write_text("a.png,a cat\nb.png,a dog\n")
    with pytest.raises(ValueError, match="columns="):
        mk.from_table(tmp_path / "a.csv")


def test_a_lance_column_of_large_files(tmp_path):
    video = pa.field("video", pa.large_binary(), metadata={"lance-encoding:blob": "true"})
    table = pa.table({"video": [FILES["v.mp4"]]}, pa.schema([video]))
    ds = mk.from_table(lance.write_dataset(table, tmp_path / "a.lance", data_storage_version="2.1"))
    assert levels(ds.map(mk.Decode(clips=[0, -1]))[0]["video"].frames) == [40, 70]


def test_a_null_of_the_records_own_is_learned():
    call = {"function": {"name": "f", "arguments": {"limit": None}}}
    row = {"messages": [*turns("Q"), {"role": "assistant", "content": "", "tool_calls": [call]}]}
    labels = mk.from_items([row]).map(mk.Chat(TOKENIZER))[0]["labels"]
    assert TOKENIZER.decode(labels[labels != -100]) == 'f{"limit": null}<eos>'


@pytest.mark.parametrize(
    "prompt",
    [
        {"problem": "Q"},
        {"context": "Hi", "question": "Q"},
        {"prompt": "Q", "history": [["Hi", "Yes"]]},
        {"texts": [{"user": "Hi", "assistant": "Yes"}, {"user": "Q"}]},
    ],
)
def test_a_pair_takes_any_chats_prompt(prompt):
    def ids(row, step, name):
        return mk.from_items([row]).map(step(TOKENIZER))[0][name].tolist()

    answered = {"texts": [prompt["texts"][0], {"user": "Q", "assistant": "A"}]} if "texts" in prompt else prompt
    expected = ids(answered | {"response": "A"}, mk.Chat, "input_ids")
    assert ids(prompt | {"chosen": "A", "rejected": "B"}, mk.Preference, "chosen_input_ids") == expected


def test_a_pairs_answer_may_be_several_replies():
    answer = [*turns("", "Wait.")[1:], {"role": "tool", "content": "7"}, *turns("", "Seven.")[1:]]
    row = {"prompt": turns("Hi", "Yes", "Q"), "chosen": answer, "rejected": turns("", "No.")[1:]}
    pair = mk.from_items([row]).map(mk.Preference(TOKENIZER))[0]
    learned = [TOKENIZER.decode(pair[f"{s}_input_ids"][pair[f"{s}_loss_mask"] == 1]) for s in ("chosen", "rejected")]
    assert learned == ["Wait.<eos>Seven.<eos>", "No.<eos>"]


def test_items_are_read_for_a_writer_and_after_a_join(tmp_path):
    ds = mk.from_items([{"conversations": sharegpt("Q", "A"), "images": [FILES["1.png"]]}])
    mk.write_shards(ds.map(lambda sample: sample | {"images": None}), tmp_path, workers=0, progress=False)
    for made in (ds.join(pd.Series({"0": 3}, name="n")), mk.from_shards(tmp_path), mk.from_items(ds)):
        check(made.map(mk.Decode(), mk.Chat(TOKENIZER))[0], "Q", "A", {"image": [1]}, "")


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_a_flat_companion_must_be_of_one_file(tmp_path, name):
    paths = ["blue/1.png", "blue/2.png", "red/1.png"]
    write_files(tmp_path, dict.fromkeys([*paths, "controls/1.png", "controls/2.png"], FILES["1.png"]))
    pd.DataFrame({"path": paths}).to_csv(tmp_path / "a.csv", index=False)
    pd.DataFrame({"path": paths}).to_parquet(tmp_path / "a.parquet")
    ds = mk.from_table(tmp_path / name).map(mk.Companions("control", tmp_path / "controls"))
    assert [reason(ds.__getitem__, n) for n in range(3)] == ["bad_companion", None, "bad_companion"]


def test_a_url_inside_a_cell_is_not_trusted(tmp_path):
    with serve(write_files(tmp_path, FILES)) as server:
        rows = pd.DataFrame({"image": ["1.png"], "mask": [{"bytes": None, "path": f"{server.url}/2.png"}]})
        ds = mk.from_table(rows, root=tmp_path).map(mk.Companions("control", column="mask"), mk.Decode())
        assert reason(list, ds) and not server.sent


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="an older datasets has no such feature")
def test_values_that_datasets_keeps_as_json(tmp_path):
    chat = turns([{"type": "image", "image": "1.png"}, {"type": "text", "text": "Q"}], 'Say "A"')
    features = datasets.Features(
        {"messages": datasets.List({"role": datasets.Value("string"), "content": datasets.Json()})}
    )
    hub = datasets.Dataset.from_list([{"messages": chat}], features=features)
    hub.to_parquet(write_files(tmp_path, FILES) / "a.parquet")
    for source in (hub, hub.to_iterable_dataset(), hub.data.table, tmp_path / "a.parquet"):
        (sample,) = mk.from_chats(source, root=tmp_path).map(mk.Decode(), mk.Chat(TOKENIZER))
        check(sample, "Q<eos>", 'Say "A"', {"image": [1]}, "")


def test_whole_numbers_come_through_pandas():
    calls = [{"function": {"name": "f", "arguments": arguments}} for arguments in ({"id": 12}, {"x": 0.5})]
    rows = [{"messages": [*turns("Q"), {"role": "assistant", "content": "", "tool_calls": [call]}]} for call in calls]
    sample = mk.from_chats(pa.Table.from_pylist(rows).to_pandas()).map(mk.Chat(TOKENIZER))[0]
    check(sample, "Q", "", {"learned": 'f{"id": 12}'}, "")


def test_a_second_picture_goes_into_shards(tmp_path):
    cells = {name: [{"bytes": FILES[file], "path": None}] for name, file in (("image", "1.png"), ("mask", "2.png"))}
    mk.write_shards(mk.from_table(pa.table(cells)), tmp_path, workers=0, progress=False)
    assert mk.from_shards(tmp_path)[0]["mask"] == FILES["2.png"]
