"""What the explorer shows is what the batches get: clips, corrected captions, moved rows and saved ranges."""

import json
import random
import subprocess
from pathlib import Path

import exploring
import pandas as pd
import pytest
from exploring import tiles
from helpers import movie, picture, run, script, write_files, write_tar

import mediakit as mk

STORED = Path(__file__).with_name("stored")
QUIET = {"workers": 0, "progress": False}
pytestmark = pytest.mark.usefixtures("in_a_folder_of_its_own")


def content(ds):
    return dict(exploring.content(ds))


def result(explorer):
    return dict(exploring.result(explorer))


def shown_as_kept(explorer):
    return [tile.record.key for tile in explorer.grid.tiles if not explorer.grid.state[str(tile.row)]["out"]]


def films(cuts):
    """Films of 8 s, with the cuts that are given."""
    files = {f"{n}.mp4": movie(range(n, 160, 10), 2) for n in range(len(cuts))}
    ds = mk.from_folder(write_files(Path("films"), files | {f"{n}.txt": f"film {n}" for n in range(len(cuts))}))
    facts = mk.measure(ds, None, **QUIET)
    return ds.join(facts.assign(cuts=cuts, score=range(len(cuts)))[["duration", "caption_length", "cuts", "score"]])


@pytest.mark.parametrize("seed", range(10))
def test_the_tiles_shown_as_kept_are_the_samples_of_the_code(seed):
    rng = random.Random(seed)
    cuts = [sorted(rng.sample([0.5, 2.0, 3.0, 5.5], rng.randrange(4))) for _ in range(3)]
    ds = films(cuts)
    ds = [ds, ds.repeat(2), mk.mix([ds, ds.take(1)])][seed % 3].flat_map(mk.Shots(min_seconds=1))
    ds = ds.query("duration < 7") if seed % 4 == 3 else ds
    explorer = mk.explore(ds.map(mk.Captions(trigger="ohwx")), page_size=40)
    assert shown_as_kept(explorer) == list(content(ds))
    for _ in range(5):
        place = rng.randrange(len(explorer.grid.tiles))
        rng.choice(
            [
                lambda: explorer.keep("duration", rng.choice([None, 1.5, 2.5]), rng.choice([None, 3, 6])),
                lambda: explorer.keep("score", rng.randrange(2)),
                lambda: explorer.keep("caption_length", rng.choice([None, 7])),
                lambda place=place: explorer.mark(place, rng.random() < 0.8),
                lambda place=place: explorer.correct(place, f"corrected {place}"),
            ]
        )()
        assert shown_as_kept(explorer) == list(result(explorer))
        assert f"{len(shown_as_kept(explorer))} of {len(tiles(explorer))} kept" in explorer.summary.value
    assert result(mk.explore(explorer.choice.explored)) == result(explorer)


def test_each_clip_is_ranged_marked_captioned_and_opened():
    explorer = mk.explore(clips := films([[0.5, 4.0], []]).flat_map(mk.Shots(min_seconds=1)))
    assert tiles(explorer) == ["0.mp4@0", "0.mp4@1", "0.mp4@2", "1.mp4@0"]
    assert "3 of 4 kept · 1 dropped by a step" in explorer.summary.value
    explorer.correct(2, "the second half")
    explorer.keep("duration", high=5)
    assert result(explorer) == {"0.mp4@1": "film 0", "0.mp4@2": "the second half"}
    explorer.mark(1)
    assert content(run(explorer.dataset, workers=1)[0]) == {"0.mp4@2": "the second half"}
    explorer.open(2)
    assert "Span(4, 8)" in explorer.detail.value and "Span(0.5, 4)" not in explorer.detail.value

    marks, expected = mk.Marks("mediakit_marks.json"), ["the second half", "film 1"]
    mk.write_shards(clips, "shards", **QUIET)
    assert list(content(marks.apply(mk.from_shards("shards"))).values()) == expected
    assert list(content(marks.apply(clips.repeat(2))).values()) == expected * 2


def test_a_clips_mark_never_lands_on_another_clip():
    ds = films([[4.0]])
    mk.explore(ds.flat_map(mk.Shots()), marks="m.json").mark(1)
    shorter = ds.flat_map(mk.Shots(max_seconds=2))
    mk.write_shards(shorter, "shards", **QUIET)
    for other, count, why in ((shorter, 4, "changed"), (mk.from_shards("shards"), 4, "flat_map"), (ds, 1, "flat_map")):
        with pytest.warns(UserWarning, match=f"not applied.*{why}"):
            assert len(content(mk.Marks("m.json").apply(other))) == count


def test_clips_follow_what_was_said_of_their_files():
    files = mk.explore(ds := films([[4.0], [4.0]]))
    files.mark(0)
    files.correct(1, "all of it")
    explorer = mk.explore(ds.flat_map(mk.Shots()))
    assert shown_as_kept(explorer) == ["1.mp4@0", "1.mp4@1"] and explorer.grid.tiles[3].stored == "all of it"
    explorer.correct(3, "its end")
    assert result(explorer) == {"1.mp4@0": "all of it", "1.mp4@1": "its end"}
    with pytest.raises(ValueError, match=r"all of '0\.mp4' is marked"):
        explorer.mark(0, False)


def test_clips_that_are_drawn_anew_cannot_be_marked():
    ds = films([[]]).flat_map(lambda sample, rng: [sample | {"span": mk.Span(rng.random(), 2)}])
    with pytest.raises(ValueError, match="another clip in each epoch"):
        mk.explore(ds).mark(0)


def test_the_clips_of_a_stream():
    write_tar(Path("a.tar"), [(f"{n}.txt", f"{n}a {n}b {n}c") for n in range(2)])
    ds = mk.from_shards("a.tar", stream=True).flat_map(lambda s: [{"caption": word} for word in s["caption"].split()])
    explorer = mk.explore(ds, page_size=4)
    explorer.mark(1)
    explorer.next.click()
    assert tiles(explorer) == ["a.tar/1@1", "a.tar/1@2"]
    explorer.correct(1, "new")
    assert list(result(explorer).values()) == ["0a", "0c", "1a", "1b", "new"]


def captioned(way):
    files = {"a.jpg": picture(0), "a.txt": "from txt", "a.caption": "stored", "map.json": '{"a.jpg": "stored"}'}
    ds, table = mk.from_folder(write_files(Path("p"), files)), pd.DataFrame({"caption": ["stored"]}, ["a.jpg"])
    return {
        "extension": lambda: ds.map(mk.Captions(extension=".caption", trigger="ohwx")),
        "json_map": lambda: ds.map(mk.Decode(), mk.Captions(json_map="p/map.json", trigger="ohwx")),
        "join": lambda: ds.join(table).map(mk.Captions(trigger="ohwx")),
        "clips": lambda: (
            ds.flat_map(lambda sample: [sample]).join(table.set_axis(["a.jpg@0"])).map(mk.Captions(trigger="ohwx"))
        ),
    }[way]()


@pytest.mark.parametrize("way", ["extension", "json_map", "join", "clips"])
def test_a_correction_reaches_the_batches_wherever_the_caption_is_from(way):
    explorer = mk.explore(captioned(way))
    (tile,) = explorer.grid.tiles
    assert (tile.stored, tile.caption) == ("stored", "ohwx stored")
    for text, expected in (("new", "ohwx new"), ("", "ohwx"), (None, "ohwx stored")):
        explorer.correct(0, text)
        assert list(result(explorer).values()) == [expected]


def test_a_correction_outranks_a_later_join_and_gets_into_a_cache():
    ds = mk.from_folder(write_files(Path("p"), {"a.jpg": picture(0), "a.caption": "stored"}))
    mk.explore(ds, marks="m.json").correct(0, "new")
    marked = mk.Marks("m.json").apply(ds)
    assert content(marked.join(pd.DataFrame({"caption": ["joined"]}, ["a.jpg"]))) == {"a.jpg": "new"}
    kept = mk.cache(marked.map(mk.Captions(extension=".caption"), mk.Decode()), "kept", **QUIET)
    assert content(kept) == {"a.jpg": "new"}


def test_a_correction_that_a_step_would_replace_is_refused():
    def from_alt(sample):
        return sample | {"caption": sample["alt"]}

    def now_and_then(sample, rng):
        return from_alt(sample) if rng.random() < 0.5 else sample | {"caption": sample["caption"].upper()}

    ds = mk.from_items([{"caption": "old", "alt": "other"}] * 6)
    with pytest.raises(ValueError, match="the step from_alt replaces the caption"):
        mk.explore(ds.map(from_alt)).correct(0, "new")
    explorer = mk.explore(ds.map(now_and_then))
    for place in range(3):
        explorer.correct(place, "new")
    assert "3 corrected" in explorer.summary.value


def test_a_list_of_captions_stays_a_list():
    explorer = mk.explore(mk.from_items([{"caption": ["A dgo.", "Two\nlines."]}]))
    explorer.correct(0, ["A dog.", "Two\nlines."])
    assert result(explorer) == {"0": ["A dog.", "Two\nlines."]}
    with pytest.raises(TypeError, match="give a list"):
        explorer.correct(0, "A dog.")


def table_of(rows):
    write_files(Path("p"), {f"{n}.jpg": picture(30 * n) for n in range(4)})
    pd.DataFrame(rows, columns=["image", "caption"]).to_csv("p/table.csv", index=False)
    return mk.from_table("p/table.csv")


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.filterwarnings("ignore:.*not applied")
def test_a_tables_marks_follow_their_rows(seed):
    rng, rows = random.Random(seed), [(f"{n // 3}.jpg", f"c{n}") for n in range(10)]  # three captions to a picture
    marked, corrected = set(rng.sample(range(10), 3)), rng.randrange(10)
    explorer = mk.explore(table_of(rows))
    explorer.correct(corrected, "new")
    for place in marked:
        explorer.mark(place)
    for _ in range(2):
        left = [n for n in range(10) if rng.random() < 0.8]
        left = rng.sample(left, len(left)) if seed % 2 else left
        expected = ["new" if n == corrected else f"c{n}" for n in left if n not in marked]
        explorer = mk.explore(ds := table_of([rows[n] for n in left]))
        assert list(result(explorer).values()) == expected
        twice = mk.Marks("mediakit_marks.json").apply(ds.repeat(2))
        assert list(content(twice).values()) == expected * 2
        explorer.mark(0, left[0] not in marked)
        marked ^= {left[0]}
        assert shown_as_kept(explorer) == [str(place) for place, n in enumerate(left) if n not in marked]


def test_marks_that_are_applied_twice_leave_a_rows_twin():
    mk.explore(ds := table_of([("0.jpg", "same")] * 2), marks="m.json").mark(0)
    with pytest.warns(UserWarning, match="not applied"):
        assert list(content(mk.Marks("m.json").apply(mk.Marks("m.json").apply(ds)))) == ["1"]


def test_a_mark_stays_on_its_row_where_only_a_label_differs():
    def labelled(labels, **more):
        write_files(Path("p"), {"0.jpg": picture(0)})
        pd.DataFrame({"image": "0.jpg", "label": labels, **more}).to_csv("p/table.csv", index=False)
        return mk.from_table("p/table.csv", labels=True)

    mk.explore(labelled(["cat", "dog"]), marks="m.json").mark(1)
    assert [s["label_name"] for s in mk.Marks("m.json").apply(labelled(["dog", "ant", "cat"], n=1))] == ["ant", "cat"]
    with pytest.warns(UserWarning, match="not applied"):
        assert len(mk.Marks("m.json").apply(labelled(["ant", "cat"]))) == 2


def test_a_correction_leaves_another_caption_of_the_same_picture():
    sets = [mk.from_folder(write_files(Path(text), {"1.jpg": picture(0), "1.txt": text})) for text in ("dgo", "chein")]
    explorer = mk.explore(mk.mix(sets))
    explorer.correct(0, "dog")
    assert list(result(explorer).values()) == ["dog", "chein"]
    explorer.correct(1, "chien")
    assert list(result(explorer).values()) == ["dog", "chien"]


def test_a_files_fingerprint_does_not_make_its_clips_copies():
    table = pd.DataFrame({"print": ["a", "a", "b"], "merit": [1, 2, 0]})
    ds = mk.from_items({"n": n} for n in range(3)).join(table).flat_map(lambda sample: [sample] * 2)
    for own in (ds, ds.join(pd.Series({"1@0": 1}, name="other"), partial=True)):
        assert list(content(own.dedupe(by="print", keep="merit"))) == ["1@0", "1@1", "2@0", "2@1"]


def test_a_selection_of_measured_columns_is_checked_like_the_whole():
    facts = mk.measure(table_of([("0.jpg", "a"), ("3.jpg", "b")]), None, measures=["brightness"], **QUIET)
    facts[["brightness"]].to_parquet("part.parquet")
    for part in (facts[["brightness"]].round(2), facts["brightness"]):
        with pytest.raises(ValueError, match="of other data"):
            table_of([("3.jpg", "b"), ("0.jpg", "a")]).join(part)
    part.attrs.clear()
    assert len(table_of([("3.jpg", "b"), ("0.jpg", "a")]).join(part)) == 2


def test_any_clip_has_its_own_length():
    explorer = mk.explore(films([[]]).flat_map(mk.Chunks(seconds=3, tail="keep")))
    explorer.keep("duration", low=2.5)
    assert list(result(explorer)) == ["0.mp4@0", "0.mp4@1"]
    cues = films([[]]).flat_map(lambda sample: [sample | {"span": mk.Span(5), "caption": "hi"}])
    assert [(sample["duration"], sample["caption_length"]) for sample in cues] == [(3, 2)]


def test_corrections_that_would_miss_a_trigger_or_a_cache_are_refused():
    with pytest.raises(ValueError, match="Captions comes before flat_map"):
        mk.explore(films([[]]).map(mk.Captions(trigger="ohwx")).flat_map(mk.Shots())).correct(0, "new")
    with pytest.raises(ValueError, match="before the cache"):
        mk.explore(mk.cache(mk.from_items([{"image": picture(0)}]).map(mk.Decode()), None, **QUIET)).correct(0, "new")


def test_ranges_are_saved_and_two_explorers_keep_each_others():
    ds = mk.from_items([{}] * 6).join(pd.DataFrame({"a": range(6), "b": range(6)}))
    one, other = mk.explore(ds), mk.explore(ds)
    one.keep("a", 2)
    other.keep("b", high=4)
    other.mark(3)
    assert list(result(mk.explore(ds))) == ["2", "4"]
    unrelated = mk.explore(mk.from_items([{"a": 1}, {"a": 0}]))
    assert len(unrelated.dataset) == 2
    unrelated.keep("a", 1)
    one.keep("a")
    assert list(result(mk.explore(ds))) == ["0", "1", "2", "4"]


def test_two_processes_that_mark_at_once_lose_nothing(tmp_path):
    code = """
        import os, sys, time
        import mediakit as mk
        explorer = mk.explore(mk.from_items({"n": n} for n in range(60)), marks="m.json", page_size=60)
        open(sys.argv[1], "w").close()
        while not (os.path.exists("0") and os.path.exists("1")):
            time.sleep(0.01)
        for place in range(int(sys.argv[1]), 60, 2):
            explorer.choice.fitted.change({place: explorer.grid.tiles[place].record}, drop=True)
    """
    command = script(tmp_path, code)
    writers = [subprocess.Popen([*command, first]) for first in "01"]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert len(json.loads(Path("m.json").read_text())["marks"]) == 60


@pytest.mark.parametrize("span", [None, mk.Span(0, 3)])
def test_a_video_that_fades_in_has_a_lit_tile(span):
    (tile,) = mk.explore(mk.from_items([{"video": movie([0, 40, *[200] * 18], 4), "span": span}])).grid.tiles
    assert tile.face.inside.image.getpixel((5, 5))[0] == pytest.approx(200, abs=3)


def test_a_chat_shows_as_its_turns():
    question = [{"type": "image"}, {"type": "text", "text": "What is it?"}]
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": "Grey."}]
    explorer = mk.explore(mk.from_items([{"messages": turns, "image": picture(90)}]))
    explorer.open(0)
    assert "What is it?\nassistant: Grey." in explorer.detail.value and "role" not in explorer.detail.value


def words():
    rows = [{"caption": ["a", "b"], "n": n} for n in range(3)]
    return mk.from_items(rows).flat_map(lambda sample: [sample, sample])


def test_version_4_of_marks():
    Path("m.json").write_bytes((STORED / "marks_v4.json").read_bytes())
    assert result(mk.explore(words(), marks="m.json")) == {"1@1": ["a", "b"], "2@0": ["a", "c"], "2@1": ["a", "b"]}
