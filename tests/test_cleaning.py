"""What the dataset explorer keeps, and the file of marks. The mouse and the keys are in test_jupyter.py."""

import json
import os
import random
import shutil
import signal
import subprocess
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from exploring import content, kept, result, shown
from helpers import is_before, keys, movie, noise, picture, run, saved, script, write_files, write_tar
from lab import wait_until
from PIL import Image

import mediakit as mk
from mediakit.testing.samples import sample_folder

STORED = Path(__file__).with_name("stored")
QUIET = {"workers": 0, "progress": False}
pytestmark = pytest.mark.usefixtures("in_a_folder_of_its_own")


def with_columns(**columns):
    table = pd.DataFrame(columns)
    return mk.from_items({"caption": f"c{n}"} for n in range(len(table))).join(table)


def photos(folder="photos", count=6):
    write_files(Path(folder), {f"{n}.jpg": picture(20 * n) for n in range(count)})
    return mk.from_folder(write_files(Path(folder), {f"{n}.txt": f"c{n}" for n in range(count)}))


@pytest.mark.parametrize("seed", range(12))
def test_the_count_the_dataset_and_the_code_agree(seed):
    rng, cells = random.Random(seed), [None, None, -2, -1e-7, 0, 0.1, 1 / 3, 1, 2]
    rows = [(0, 0.5, False), *((rng.choice(cells), rng.choice(cells), rng.random() < 0.2) for _ in range(9))]
    ends = [rng.choice(half) for _ in "ab" for half in (cells[:6], [None, *cells[4:]])]
    explorer = mk.explore(with_columns(a=[row[0] for row in rows], b=[row[1] for row in rows]))
    explorer.keep("a", *ends[:2])
    explorer.keep("b", *ends[2:])
    for place, (*_, marked) in enumerate(rows):
        explorer.mark(place, marked)

    def within(value, low, high):
        return value is None or ((low is None or low <= value) and (high is None or value <= high))

    good = [str(n) for n, (a, b, out) in enumerate(rows) if within(a, *ends[:2]) and within(b, *ends[2:]) and not out]
    assert kept(explorer) == good and len(explorer.dataset) == len(good)
    assert f"{len(good)} of {len(rows)} kept" in explorer.summary.value


@pytest.mark.parametrize("dtype", ["float32", "float16", "Float64", "double[pyarrow]", "object"])
def test_a_limit_on_a_value_keeps_it_in_any_type(dtype):
    explorer = mk.explore(with_columns(a=pd.Series([0.05, 0.1, None, 0.7, 0.9], dtype=dtype)))
    explorer.keep("a", 0.1, 0.7)
    assert kept(explorer) == ["1", "2", "3"]


NAMES = ["my score", "class", "a`b", "it's", 'a"b', "a@b", "#", "größe", "1st", "a.b", "index", "$x$", "a\\"]


@pytest.mark.parametrize("name", [*NAMES, "sin", "x) or (True", "columns", "datetime", "first"])
def test_a_columns_name_stays_a_name(name):
    explorer = mk.explore(with_columns(**{name: [1, None, 3]}), marks='it\'s "odd".json')
    if is_before(pd, "3") and set(name) & set("`'\"#\\"):  # it cannot quote these
        with pytest.raises(ValueError, match="query: "):
            explorer.keep(name, 2)
        return
    explorer.keep(name, 2)
    explorer.correct(2, "'\"\n\\ \udcff")
    assert result(explorer) == [("1", "c1"), ("2", "'\"\n\\ \udcff")]


@pytest.mark.parametrize("name", ["inf", "None", "a\nb"])
def test_a_name_that_pandas_cannot_read_is_refused(name):
    explorer = mk.explore(with_columns(**{name: [1, 3]}))
    with pytest.raises(ValueError, match="query: "):
        explorer.keep(name, 2)
    assert kept(explorer) == ["0", "1"]


def test_a_range_keeps_records_with_no_value_and_says_so():
    moving = (sample_folder() / "videos/red_circle_right.mp4").read_bytes()
    files = {"a.png": noise(32, 32), "moving.mp4": moving, "still.mp4": movie([90] * 20, 10)}
    ds = mk.from_folder(write_files(Path("raw"), files))
    facts = mk.measure(ds, "facts", measures=["motion"], **QUIET)
    explorer = mk.explore(ds.join(facts))
    explorer.keep("motion", facts.loc["moving.mp4", "motion"] / 2)
    assert kept(explorer) == ["a.png", "moving.mp4"]
    assert "no value stay" in explorer.code and "1 with no value" in explorer.ranges.html()


def test_a_range_decodes_only_its_edges():
    ran = []
    explorer = mk.explore(with_columns(a=range(1000)).map(lambda s: ran.append(s["a"]) or s), page_size=2)
    explorer.keep("a", 499.5)
    assert sorted(ran) == [0, 1, *range(497, 503)]


def test_the_edges_leave_out_what_is_dropped_anyway():
    explorer = mk.explore(with_columns(a=range(10), b=[1, 1, 1, 0, 1, 1, 0, 1, 1, 1]))
    explorer.keep("b", 1)
    explorer.mark(2)
    explorer.keep("a", high=4)
    sections = {section.title: [tile.row for tile in section.tiles] for section in explorer.edges.sections}
    assert sections == {"kept: a just below 4": [0, 1, 4], "dropped: a just above 4": [5, 7, 8]}


def test_fields_that_were_not_joined_get_ranges_too():
    explorer = mk.explore(mk.from_items({"n": n} for n in range(5)))
    explorer.chart_all.click()
    assert [card.name for card in explorer.ranges.cards] == ["n"]
    explorer.keep("n", 1, 2)
    assert kept(explorer) == ["1", "2"]


def test_a_range_holds_where_another_left_no_record_with_its_column():
    explorer = mk.explore(mk.from_items([{"a": 0, "b": 5}, {"a": 1}]))
    explorer.keep("a", 1)
    explorer.keep("b", high=2)
    assert kept(explorer) == ["1"]


def test_sorting_by_numbers_words_and_lists():
    columns = {"a": [2, None, 10, 1], "w": ["b", "a", None, "c"], "cuts": [[1, 2], [], [5], None]}
    explorer = mk.explore(with_columns(**columns))
    for name, rising, falling in (("a", "3021", "2031"), ("w", "1032", "3012"), ("cuts", "1203", "0213")):
        explorer.sort.value, explorer.descending.value = name, False
        assert shown(explorer) == list(rising)
        explorer.descending.value = True
        assert shown(explorer) == list(falling) and not explorer.alert.value


def test_a_new_column_on_a_later_page_does_not_turn_it_back():
    explorer = mk.explore(mk.from_items([{"n": 0}, {"n": 1}, {"n": 2, "late": 1}]), page_size=2)
    explorer.sort.value = "n"
    explorer.next.click()
    assert shown(explorer) == ["2"] and explorer.sort.value == "n"


def test_subsets_and_searches_follow_marks_and_corrections():
    explorer = mk.explore(with_columns(a=range(5)))
    explorer.keep("a", 1)
    explorer.mark(1)
    explorer.search.value = "c"
    explorer.correct(2, "new")
    for subset, expected in (("kept", "34"), ("dropped", "01"), ("marked", "1"), ("corrected", "")):
        explorer.show.value = subset
        assert shown(explorer) == list(expected)
    explorer.search.value = "new"
    assert shown(explorer) == ["2"]
    explorer.key.value = "4"
    assert shown(explorer) == list("01234")


def test_one_of_each_group_of_duplicates():
    Path("raw").mkdir()
    for name, shrink in (("red_circle", 2), ("red_circle", 1), ("yellow_square", 1), ("red_circle", 3)):
        Image.open(sample_folder() / f"images/{name}.jpg").reduce(shrink).save(f"raw/{name[0]}{shrink}.png")
    ds = mk.from_folder("raw")
    facts = mk.measure(ds, "facts", measures=["fingerprint"], **QUIET).assign(score=[1, 2, 3, 0])
    explorer = mk.explore(ds.join(facts), page_size=2)
    explorer.show.value, explorer.dedupe.value = "duplicates", True
    assert kept(explorer) == ["r1.png", "y1.png"] and "3 alike" in explorer.grid.value
    explorer.best.value = "score"
    assert kept(explorer) == ["r3.png", "y1.png"]
    explorer.keep("score", high=2)
    assert kept(explorer) == ["r2.png", "y1.png"]
    assert "2 of 4 kept · 1 out of range · 1 copy" in explorer.summary.value


@pytest.mark.parametrize("stream", [False, True])
def test_a_correction_comes_before_the_steps_and_reaches_workers(stream):
    members = [(f"{n}.{end}", value) for n in range(4) for end, value in (("jpg", picture(n)), ("txt", f"c{n}"))]
    before = write_tar(Path("a.tar"), members).read_bytes()
    ds = mk.from_shards("a.tar", stream=stream).map(mk.Decode(), mk.Captions(trigger="ohwx"))
    explorer = mk.explore(ds)
    explorer.mark(0)
    explorer.correct(2, "new")
    expected = [("a.tar/1", "ohwx c1"), ("a.tar/2", "ohwx new"), ("a.tar/3", "ohwx c3")]
    assert result(explorer) == expected == content(run(explorer.dataset, workers=1)[0])
    assert Path("a.tar").read_bytes() == before

    loader, later = (mk.Loader(explorer.dataset, workers=0) for _ in range(2))
    next(batches := iter(loader))
    later.load_state_dict(saved(loader))
    assert keys(later) == keys(batches) == ["a.tar/2", "a.tar/3"]


def test_a_dataset_that_was_taken_does_not_change_with_later_marks():
    explorer = mk.explore(photos().repeat())
    explorer.mark(0)
    taken = explorer.dataset
    explorer.mark(1)
    assert [sample["key"] for sample in islice(taken, 2)] == ["1.jpg", "2.jpg"]


def test_marks_can_be_taken_back_and_looking_writes_nothing():
    explorer = mk.explore(photos(count=3))
    explorer.open(0)
    assert kept(explorer) == ["0.jpg", "1.jpg", "2.jpg"] and os.listdir() == ["photos"]
    explorer.correct(1, "")
    explorer.mark(2)
    explorer.mark_page.click()
    assert kept(explorer) == []
    explorer.undo.click()
    assert result(explorer) == [("0.jpg", "c0"), ("1.jpg", "")]
    explorer.mark(2, False)
    explorer.correct(1, None)
    assert result(explorer)[1] == ("1.jpg", "c1") and mk.Marks("mediakit_marks.json").table.empty


def test_keys_of_any_text():
    names = ["猫.jpg", "\udcff.jpg", "\udcfe.jpg", 'a"\n', "007"]
    explorer = mk.explore(ds := mk.from_items({"key": name, "caption": "old"} for name in names), marks="m.json")
    for place in range(4):
        explorer.correct(place, f"new {place}")
    explorer.mark(4)
    assert result(explorer) == [(names[n], f"new {n}") for n in range(4)] == result(mk.explore(ds, marks="m.json"))
    assert sorted(mk.Marks("m.json").table.index) == sorted(names)


def test_two_explorers_share_a_file():
    one, other = (mk.explore(photos(count=3), marks="m.json") for _ in range(2))
    one.mark(0)
    other.correct(0, "new")
    other.mark(1)
    assert kept(one) == kept(other) == ["2.jpg"]
    assert mk.Marks("m.json").table.loc["0.jpg"].tolist() == [True, "new"]


def test_a_mark_follows_its_picture_and_never_lands_on_another():
    explorer = mk.explore(photos(count=3), marks="m.json")
    explorer.mark(0)
    explorer.mark(1)
    moved = write_files(shutil.copytree("photos", Path("moved"), copy_function=shutil.copy), {"1.jpg": picture(255)})
    with pytest.warns(UserWarning, match="1 of the 2 marks in m.json are not applied, such as '1.jpg'"):
        assert content(mk.Marks("m.json").apply(mk.from_folder(moved))) == [("1.jpg", "c1"), ("2.jpg", "c2")]
    other = mk.explore(mk.from_folder(moved), marks="m.json")
    assert "not applied" in other.summary.value
    other.mark(2)
    assert len(mk.Marks("m.json").table) == 3


def test_a_file_that_is_broken_can_be_marked():
    write_files(Path("raw"), {"a.jpg": b"junk", "b.jpg": picture(0), "c.mp4": b""})
    ds = mk.from_folder("raw").map(mk.Decode())
    explorer = mk.explore(ds)
    explorer.mark(0)
    explorer.mark(2)
    assert kept(explorer) == ["b.jpg"] == kept(mk.explore(ds))


def test_the_stored_marks_still_apply():
    marks = mk.Marks(STORED / "marks_v1.json")
    ds = mk.from_folder(STORED / "squares")
    assert content(marks.apply(ds)) == [("0.png", ""), ("2.png", "Grau, 灰色."), ("4.png", "")]
    assert marks.table["drop"].to_dict() == {"1.png": True, "2.png": False, "3.png": True}


GOOD = {"format": "mediakit marks", "version": 1}


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (json.dumps(GOOD)[:-3], "is damaged"),
        ("[1]", "no file of marks"),
        (json.dumps(GOOD | {"version": 5}), "version 5; upgrade"),
        (json.dumps(GOOD), "no list of marks"),
        (json.dumps(GOOD | {"marks": [{"key": "a", "stamp": "", "drop": "yes"}]}), "mark 1 is"),
        (json.dumps(GOOD | {"marks": [{"key": "a", "stamp": "", "dorp": True}]}), "mark 1 is"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_and_left_alone(stored, message):
    explorer = mk.explore(ds := photos(count=1), marks="m.json")
    Path("m.json").write_text(stored)
    for use in (lambda: mk.explore(ds, marks="m.json"), lambda: mk.Marks("m.json").apply(ds), lambda: explorer.mark(0)):
        with pytest.raises(ValueError, match=message):
            use()
    assert Path("m.json").read_text() == stored


def test_mistakes_are_named():
    explorer = mk.explore(ds := with_columns(a=[1], w=["x"]))
    for use, kind, message in (
        (lambda: mk.Marks("misspelt.json").apply(ds), FileNotFoundError, "misspelt.json"),
        (lambda: mk.Marks("captions.csv"), ValueError, "a .json file"),
        (lambda: mk.explore(mk.Loader(ds), marks="m.json"), TypeError, "goes with a Dataset"),
        (lambda: mk.explore(pd.DataFrame()), TypeError, "ds.join"),
        (lambda: explorer.keep("b", 1), ValueError, "no record has a column 'b'"),
        (lambda: explorer.keep("w", 1), ValueError, "holds no numbers; these do: 'a'"),
        (lambda: explorer.keep("a", "1"), ValueError, "a number or None"),
        (lambda: explorer.correct(0, ["x"]), TypeError, "a caption is text"),
        (lambda: explorer.mark(1), IndexError, "the page has 1 "),
        (lambda: mk.explore(ds.repeat()).keep("a", 1), TypeError, "a stream"),
    ):
        with pytest.raises(kind, match=message):
            use()


def test_an_empty_set_opens():
    assert "no records" in mk.explore(with_columns(a=[1]).take(0)).status.value


def test_a_killed_writer_leaves_a_whole_file(tmp_path):
    code = """
        import mediakit as mk
        explorer = mk.explore(mk.from_items([{}]), marks="m.json")
        for n in range(10**9):
            explorer.correct(0, f"{n % 10}" * 300_000)
    """
    captions = set()

    def read():
        assert writer.poll() is None
        captions.update(mk.Marks("m.json").table["caption"])
        return len(captions) > 4

    with subprocess.Popen(script(tmp_path, code)) as writer:
        try:
            wait_until(read)
        finally:
            writer.send_signal(signal.SIGKILL)
    captions.add(mk.Marks("m.json").apply(mk.from_items([{}]))[0]["caption"])
    assert captions <= {str(n) * 300_000 for n in np.arange(10)}
