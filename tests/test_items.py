"""Every way of making copies or parts, against everything that must treat them alike."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import movie, noise, picture, run, write_files, write_tar

import mediakit as mk

pytestmark = pytest.mark.filterwarnings("error", "ignore::DeprecationWarning")
STORED = Path(__file__).with_name("stored")
COUNT, QUIET = 6, {"workers": 0, "progress": False}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Every sample says in its caption, as its first word, which of six items it is of."""
    files = {}
    for n in range(COUNT):
        for folder in ("pictures", "kohya/3_things"):
            files |= {f"{folder}/{n}.png": noise(32, 32, seed=n), f"{folder}/{n}.txt": f"{n} picture"}
        files |= {f"films/{n}.mp4": movie(range(n, 200, 50)), f"films/{n}.txt": f"{n} film"}
    rows = [(f"pictures/{n}.png", f"{n} view {view}") for view in range(3) for n in range(COUNT)]
    files["captions.csv"] = pd.DataFrame(rows, columns=["path", "caption"]).to_csv(index=False)
    rows = [(f"films/{n}.mp4", f"{n} at {start}", start, start + 2) for start in (0, 2) for n in range(COUNT)]
    files["spans.csv"] = pd.DataFrame(rows, columns=["path", "caption", "start", "end"]).to_csv(index=False)
    for name, about in (("chats", lambda n, m: {}), ("photo_chats", lambda n, m: {"image": f"pictures/{n}.png"})):
        chats = []
        for n, m in ((n, m) for n in range(COUNT) for m in range(1 + (name != "chats"))):
            turns = [{"role": role, "content": f"{role} {n} {m}"} for role in ["user", "assistant"] * 2]
            chats.append(json.dumps({"messages": turns, "caption": f"{n} chat {m}"} | about(n, m)))
        files[f"{name}.jsonl"] = "\n".join(chats)
    return write_files(tmp_path_factory.mktemp("items"), files)


def halves(sample):
    return [sample | {"half": half} for half in (0, 1)]


halves.version = 1


def pictures(home):
    return mk.from_folder(home / "pictures")


def embedded(home):
    rows = pd.read_csv(home / "captions.csv")
    return mk.from_table(rows.assign(image=[(home / path).read_bytes() for path in rows.pop("path")]))


def listed(home):
    return [
        {"image": home / row.path, "caption": row.caption} for row in pd.read_csv(home / "captions.csv").itertuples()
    ]


COPIES = {
    "repeat": lambda home: pictures(home).repeat(2).repeat(2),
    "balance": lambda home: pictures(home).balance(lambda sample: sample["caption"] < "4"),
    "weighted mix": lambda home: mk.mix([pictures(home).take(2), pictures(home).subset("end:4")], weights=[5, 4]),
    "one set twice": lambda home: mk.mix({"small": pictures(home), "large": pictures(home)}),
    "kohya": lambda home: mk.from_kohya(home / "kohya"),
    "children": lambda home: pictures(home).repeat(2).flat_map(halves),
    "chunks": lambda home: mk.from_folder(home / "films").flat_map(mk.Chunks(seconds=2)),
}
ROWS = {
    "captions": lambda home: mk.from_table(home / "captions.csv"),
    "embedded": embedded,
    "items": lambda home: mk.from_items(listed(home)),
    "sequence": lambda home: mk.from_sequence(Versioned(listed(home))),
    "spans": lambda home: mk.from_table(home / "spans.csv", span=("start", "end")),
    "turns": lambda home: mk.from_chats(home / "chats.jsonl", split_turns=True),
    "photo chats": lambda home: mk.from_chats(home / "photo_chats.jsonl", split_turns=True),
}
WAYS = COPIES | ROWS


class Versioned(list):
    version = 1

    def __getstate__(self):
        return {"count": len(self)}


def in_cache(ds, folder):
    encoder = mk.Encoder(lambda: lambda batch: np.zeros((len(batch["caption"]), 1)), inputs=["caption"], version=1)
    return mk.cache(ds, folder, encoders={"text": encoder}, **QUIET)


def in_shards(ds, folder):
    mk.write_shards(ds, folder, size=16, max_count=7, **QUIET)
    return mk.from_shards(folder)


def in_folder(ds, folder):
    mk.write_folder(ds, folder, **QUIET)
    return mk.from_folder(folder)


STORES = {
    "as it is": lambda ds, folder: ds,
    "cache": in_cache,
    "shards": in_shards,
    "shards of shards": lambda ds, folder: in_shards(in_shards(ds, folder / "first"), folder / "second"),
    "cache of shards": lambda ds, folder: in_cache(in_shards(ds, folder / "first"), folder / "second"),
    "folder": in_folder,
}
CASES = [(way, store) for way in WAYS for store in STORES if (way, store) != ("turns", "folder")]


@pytest.fixture(scope="module")
def made(home, tmp_path_factory):
    known = {}

    def made(way, store):
        if (way, store) not in known:
            known[way, store] = STORES[store](WAYS[way](home), tmp_path_factory.mktemp("stored"))
        return known[way, store]

    return made


def items(ds):
    return Counter(int(sample["caption"].split()[0]) for sample in run(ds)[0])


@pytest.mark.parametrize(("way", "store"), CASES)
def test_split_keeps_an_item_on_one_side(made, way, store):
    whole = items(ds := made(way, store))
    assert whole.keys() == set(range(COUNT)) and whole.total() > COUNT
    for seed in range(3):
        train, held_out = map(items, ds.split(1 / 3, seed=seed))
        assert train and held_out and not train.keys() & held_out.keys()
        assert train + held_out == whole or way in ("weighted mix", "balance")


@pytest.mark.parametrize(("way", "store"), CASES)
def test_exclude_takes_all_that_was_made_of_an_item(home, made, way, store):
    source = {"chunks": "films", "spans": "films", "kohya": "kohya/3_things"}.get(way, "pictures")
    first = mk.from_chats(home / "chats.jsonl") if way == "turns" else mk.from_folder(home / source)
    assert items(made(way, store).exclude(first.take(1))).keys() == set(range(1, COUNT))
    assert (
        items(first.exclude(made(way, store).split(1 / 3)[1])).keys() == items(made(way, store).split(1 / 3)[0]).keys()
    )


@pytest.mark.parametrize("way", [way for way in WAYS if way not in ("chunks", "spans")])
def test_a_stream_loses_the_item_of_one_row(home, tmp_path, way):
    mk.write_shards(ds := WAYS[way](home), tmp_path, size=16, **QUIET)
    (first,) = items(ds.take(1))
    assert items(mk.from_shards(tmp_path, stream=True).exclude(ds.take(1))).keys() == set(range(COUNT)) - {first}


@pytest.mark.parametrize("store", ["as it is", "cache", "shards", "shards of shards", "folder"])
@pytest.mark.parametrize("way", ["spans", "chunks"])
def test_of_a_film_only_what_overlaps_is_excluded(home, made, way, store):
    start = mk.from_items([{"video": home / "films/0.mp4", "span": mk.Span(0.5, 1.5)}])
    assert items(made(way, store).exclude(start)) == dict.fromkeys(range(COUNT), 2) | {0: 1}


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("way", COPIES)
def test_a_mark_holds_for_copies_and_children(home, made, tmp_path, way, store):
    source = {"chunks": "films", "kohya": "kohya/3_things"}.get(way, "pictures")
    explorer = mk.explore(
        COPIES[way](home) if way == "kohya" else mk.from_folder(home / source), marks=tmp_path / "m.json"
    )
    explorer.mark(0)
    marks = mk.Marks(tmp_path / "m.json")
    assert items(marks.apply(made(way, store))).keys() == set(range(1, COUNT))
    explorer.correct(1, "9 corrected")
    if store.startswith("cache"):
        with pytest.raises(ValueError, match="before the cache"):
            marks.apply(made(way, store))
    else:
        assert items(marks.apply(made(way, store))).keys() == {9, *range(2, COUNT)}


@pytest.mark.parametrize("store", ["as it is", "cache", "shards"])
@pytest.mark.parametrize("way", ["repeat", "balance", "weighted mix", "one set twice", "kohya"])
def test_a_key_or_a_mark_of_one_copy_takes_them_all(made, tmp_path, way, store):
    ds = made(way, store)
    last = max(n for n in range(min(len(ds), 10)) if ds[n]["caption"].startswith("5" if way == "balance" else "0"))
    expected = set(range(COUNT)) - {int(ds[last]["caption"][0])}
    assert items(ds.exclude([ds[last]["key"]])).keys() == expected
    if way != "weighted mix":  # the explorer lists other extra copies than an epoch draws
        (explorer := mk.explore(ds, marks=tmp_path / "m.json")).mark(last)
        assert items(explorer.dataset).keys() == items(mk.Marks(tmp_path / "m.json").apply(ds)).keys() == expected


@pytest.mark.parametrize("store", ["as it is", "cache", "shards"])
@pytest.mark.parametrize("way", ROWS)
def test_a_key_or_a_mark_leaves_the_items_other_rows(made, tmp_path, way, store):
    ds = made(way, store)
    mk.explore(ds, marks=tmp_path / "m.json").mark(0)
    assert len(ds.exclude([ds[0]["key"]])) == len(mk.Marks(tmp_path / "m.json").apply(ds)) == len(ds) - 1


def test_marks_reach_a_stream_of_repeats(home, tmp_path):
    mk.write_shards(pictures(home).repeat(2), tmp_path / "shards", **QUIET)
    mk.explore(pictures(home), marks=tmp_path / "m.json").mark(0)
    stream = mk.from_shards(tmp_path / "shards", stream=True).repeat(2)
    expected = dict.fromkeys(range(1, COUNT), 4)
    assert items(mk.Marks(tmp_path / "m.json").apply(stream)) == items(stream.exclude(["0.png"])) == expected


def test_a_correction_stays_in_its_own_table(home, tmp_path):
    tables = [pd.DataFrame({"path": ["0.png"], "caption": [text]}) for text in ("a dgo", "ein Hund")]
    ds = mk.mix([mk.from_table(table, root=home / "pictures") for table in tables]).repeat(2)
    mk.explore(ds, marks=tmp_path / "m.json").correct(0, "a dog")
    assert [sample["caption"] for sample in mk.Marks(tmp_path / "m.json").apply(ds)] == ["a dog", "ein Hund"] * 2


@pytest.mark.parametrize("way", ["repeat", "balance", "weighted mix", "kohya", "turns"])
@pytest.mark.parametrize("store", ["as it is", "shards"])
def test_dedupe_leaves_repeats_and_turns(made, way, store):
    ds = made(way, store)
    assert len(ds.dedupe(by="caption")) == len(ds)


@pytest.mark.parametrize("store", ["cache", "shards"])
@pytest.mark.parametrize("way", ["spans", "chunks"])
def test_stored_clips_of_a_film_are_spread(made, way, store):
    loader = mk.Loader(made(way, store), batch_size=COUNT, spread=True, shuffle=True, workers=0, collate=list)
    assert [len({sample["caption"][0] for sample in batch}) for batch in loader] == [COUNT, COUNT]


def shade(sample):
    return int(sample["control"][0, 0, 0])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("way", ["table", "mix", "paths", "two calls"])
def test_files_of_one_name_get_their_own_controls(tmp_path, way, workers):
    levels = [10, 20, 30]
    write_files(tmp_path, {f"{level}/0001.png": picture(level, format="PNG") for level in levels})
    folders = [mk.from_folder(tmp_path / str(level)) for level in levels]
    ds = {
        "table": mk.from_table(pd.DataFrame({"path": [f"{level}/0001.png" for level in levels]}), root=tmp_path),
        "paths": mk.from_items(tmp_path / f"{level}/0001.png" for level in levels),
    }.get(way, mk.mix(folders))
    for part in folders if way == "two calls" else [ds.repeat(2)]:
        mk.controls.generate(part, tmp_path / "out", lambda image: image, version=1, progress=False, workers=workers)
    mk.controls.generate(ds, tmp_path / "out", lambda _: pytest.fail("it was made again"), version=1, progress=False)
    assert list(map(shade, ds.map(mk.Companions("control", tmp_path / "out"), mk.Decode()))) == levels


def test_a_control_of_another_file_is_refused(tmp_path):
    write_files(tmp_path, {f"{level}/a.png": picture(level, format="PNG") for level in (10, 20)})
    mk.controls.generate(mk.from_folder(tmp_path / "10"), tmp_path / "out", lambda x: x, version=1, progress=False)
    moved = shutil.move(tmp_path / "10", tmp_path / "moved")
    steps = mk.Companions("control", tmp_path / "out"), mk.Decode()
    assert shade(mk.from_folder(moved).map(*steps)[0]) == 10
    with pytest.raises(mk.MediaError, match="generated from another file"):
        mk.from_folder(tmp_path / "20").map(*steps)[0]


def test_split_can_be_told_otherwise(home):
    one_film = mk.from_table(home / "spans.csv", span=("start", "end")).query("caption.str.startswith('0')")
    with pytest.raises(ValueError, match="group='key'"):
        one_film.split(0.5)
    assert [len({sample["caption"] for sample in side}) for side in one_film.repeat(3).split(0.5, group="key")] == [
        1,
        1,
    ]


def test_chats_that_share_one_of_their_pictures_stay_together():
    ds = mk.from_items({"image": [f"{n}.png", f"{n + 1}.png"], "n": n} for n in (0, 1, 2, 10, 11, 20))
    for seed in range(5):
        sides = [{sample["n"] // 10 for sample in side} for side in ds.split(0.4, seed=seed)]
        assert not sides[0] & sides[1]


def test_links_are_one_item_however_they_are_signed():
    signed = mk.from_items({"url": f"https://example.org/{n // 2}.jpg?sig={n}"} for n in range(6))
    asked = mk.from_items({"url": f"https://example.org/get?id={n}"} for n in range(6))
    assert (len(signed.exclude(signed.take(1))), len(asked.exclude(asked.take(1)))) == (4, 5)


def test_a_moved_copy_and_a_link_are_the_same_item(home, tmp_path):
    shutil.copy(home / "pictures/2.png", tmp_path)
    (tmp_path / "other name.png").symlink_to(home / "pictures/3.png")
    assert items(pictures(home).exclude(mk.from_folder(tmp_path))).keys() == {0, 1, 4, 5}


def test_other_tools_shards_go_by_their_urls_and_bytes(home, tmp_path):
    members = {}
    for n in range(8):
        about = {"url": f"https://example.org/watch?v={n // 2}"} if n < 4 else {}
        members |= {
            f"{n}.png": noise(32, 32, seed=n if n < 4 else n // 2),
            f"{n}.json": about | {"caption": str(n // 2)},
        }
    ds = mk.from_shards(write_tar(tmp_path / "0.tar", members))
    assert all(set(items(side).values()) == {2} for seed in range(4) for side in ds.split(0.5, seed=seed))
    assert items(ds.exclude(pictures(home).query("key == '2.png'"))) == {0: 2, 1: 1, 3: 2}


def test_shards_of_the_last_release_match_or_are_refused():
    first = mk.from_folder(STORED / "release_2/data/pictures").take(1)
    assert len(mk.from_shards(STORED / "release_2/shards").exclude(first)) == 5
    with pytest.raises(ValueError, match="cannot tell whether"):
        mk.from_shards(STORED / "release_2/resized").exclude(first)
    for side in mk.from_shards(STORED / "release_2/spans").split(0.5):
        assert len({sample["url"] for sample in side}) == 1


def test_a_key_is_only_a_label():
    ds = mk.from_items({"key": key} for key in ("ann", "ann@1", "ann#1", "bob"))
    assert [sample["key"] for sample in ds.exclude(["ann"])] == ["ann@1", "ann#1", "bob"]
    assert list(map(len, ds.split(0.5))) == [2, 2]


def test_keys_of_which_none_is_here_are_refused():
    ds = mk.mix([mk.from_items([{"key": "a.png"}])])
    with pytest.raises(ValueError, match=r"such as 'a\.png', and this dataset has keys such as '0/a\.png'"):
        ds.exclude(["a.png"])
    assert len(ds.exclude(["a.png"], partial=True)) == 1


BIG = 2**60 + 1


def test_columns_keep_their_types_and_values_through_a_join():
    table = pd.DataFrame(
        {"id": [BIG, BIG + 1], "count": [3, 4], "good": [True, False], "score": [0.5, 1.5]}, ["0", "1"]
    )
    ds = mk.from_items([{}] * 3).join(table, partial=True)
    rows = [[sample[name] for name in ("id", "count", "good")] for sample in ds]
    assert rows == [[BIG, 3, True], [BIG + 1, 4, False], [None] * 3] and list(map(type, rows[0])) == [int, int, bool]
    mixed = mk.mix([ds, mk.from_items([{"id": BIG + 2}])])
    for whole in (ds, ds.repeat(1), mixed, ds.join(table[:1], partial=True), ds.repeat().take(3)):
        assert [sample["id"] for sample in whole.query(f"id == {BIG}")] == [BIG]
        assert [sample["id"] for sample in whole.query("good")] == [BIG]
    assert [sample["id"] for sample in mixed.query(f"id > {BIG + 1}")] == [BIG + 2]
    assert [sample["key"] for sample in ds.query("count != 3")] == ["1", "2"]


def test_a_tables_own_ids_are_exact_too(tmp_path):
    pd.DataFrame({"url": ["a", "b", "c"], "id": pd.array([BIG, None, BIG + 1])}).to_parquet(tmp_path / "t.parquet")
    assert len(mk.from_table(tmp_path / "t.parquet").query(f"id == {BIG}")) == 1


def test_a_repeat_takes_its_originals_row_and_a_record_with_none_is_refused():
    table, ds = pd.Series([5, 6], ["0", "1"], name="score"), mk.from_items([{}] * 2)
    for copies in (ds.repeat(2), ds.repeat().take(4)):
        assert [sample["score"] for sample in copies.join(table)] == [5, 6, 5, 6]
    with pytest.raises(ValueError, match="1 records have no row, such as '1'"):
        ds.join(table[:1])


def photos(folder, count=8):
    files = {f"{n}.png": noise(24, 24, seed=n) for n in range(count)}
    return mk.from_folder(write_files(folder, files | {f"{n}.txt": f"photo {n}" for n in range(count)}))


@pytest.mark.parametrize(("write", "read"), [(mk.write_shards, mk.from_shards), (mk.write_folder, mk.from_folder)])
def test_a_stored_copy_stays_on_its_originals_side(tmp_path, write, read):
    write((ds := photos(tmp_path / "in")).map(mk.Decode(size=8)), tmp_path / "out", workers=0, progress=False)
    train, held_out = mk.mix([ds, read(tmp_path / "out")]).split(0.25)
    assert sorted(Counter(sample["caption"] for sample in held_out).values()) == [2, 2]
    assert len({sample["caption"] for sample in train}) == 6


def test_dedupe_keeps_each_caption_of_the_picture_that_stays(tmp_path):
    photos(tmp_path, 2)
    shutil.copy(tmp_path / "0.png", tmp_path / "copy.png")
    rows = [("0.png", "a"), ("0.png", "b"), ("0.png", "b"), ("1.png", "c"), ("1.png", "d"), ("copy.png", "e")]
    ds = mk.from_table(pd.DataFrame(rows, columns=["path", "caption"]), root=tmp_path)
    kept = ds.join(mk.measure(ds, None, measures=["fingerprint"], workers=0, progress=False)).dedupe(keep="first")
    assert [sample["caption"] for sample in kept] == ["a", "b", "c", "d"]
    assert len(ds.dedupe(by="url")) == 3


def test_a_query_may_both_name_a_file_and_sign_it():
    urls = [f"https://example.org/get?id={n % 4}&X-Amz-Date={n}&X-Amz-Signature={n}" for n in range(12)]
    _, held_out = mk.from_table(pd.DataFrame({"url": urls, "picture": [n % 4 for n in range(12)]})).split(0.25)
    assert list(Counter(sample["picture"] for sample in held_out).values()) == [3]


def test_marks_reach_shards_that_were_written_before_them(tmp_path):
    mk.write_shards(ds := photos(tmp_path / "in", 3), tmp_path / "out", workers=0, progress=False)
    corrected = ds.exclude(["0.png"]).join(pd.Series({"1.png": "mended"}, name="caption"), partial=True)
    mk.write_shards(corrected, tmp_path / "out", update=True, workers=0, progress=False)
    assert sorted(sample["caption"] for sample in mk.from_shards(tmp_path / "out")) == ["mended", "photo 2"]


def test_marks_of_a_table_reach_its_written_folder(tmp_path):
    photos(tmp_path / "in", 3)
    ds = mk.from_table(
        pd.DataFrame({"path": ["2.png", "1.png", "0.png"], "caption": list("abc")}), root=tmp_path / "in"
    )
    mk.explore(ds, marks=tmp_path / "m.json").mark(0)
    written = in_folder(ds, tmp_path / "out")
    assert [sample["caption"] for sample in mk.Marks(tmp_path / "m.json").apply(written)] == ["b", "c"]


def test_a_mark_of_one_written_clip_leaves_the_others(made, tmp_path):
    mk.explore(clips := made("chunks", "folder"), marks=tmp_path / "m.json").mark(0)
    kept = [sample["key"] for sample in mk.Marks(tmp_path / "m.json").apply(clips)]
    assert kept == [sample["key"] for sample in clips][1:]
