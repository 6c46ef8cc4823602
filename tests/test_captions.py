import json
from collections import Counter

import pytest
from helpers import picture, reason, write_files

import mediakit as mk


def captions(folder, **options):
    return {sample["key"]: sample["caption"] for sample in mk.from_folder(folder).map(mk.Captions(**options))}


def many(text, count=300, fields=(), **options):
    return list(mk.from_items([{"caption": text, **dict(fields)}] * count).map(mk.Captions(**options)))


def test_where_captions_come_from(tmp_path):
    files = dict.fromkeys(["a.jpg", "b.v2.jpg", "c.jpg", "sub/d.jpg", "sub/deep/e.jpg"], picture(0))
    write_files(tmp_path, files | {"a.txt": "A\r\n", "a.cap": "café".encode("utf-16"), "b.v2.TXT": "B", "c.txt": " \n"})
    assert list(captions(tmp_path, default="none").values()) == ["A", "B", "none", "none", "none"]
    write_files(tmp_path, {"default.txt": "top", "sub/deep/default.txt": "deep", "sub/default.cap": "own"})
    assert list(captions(tmp_path, default="none").values()) == ["A", "B", "top", "top", "deep"]
    assert list(captions(tmp_path, extension="cap").values()) == ["café", "top", "top", "own", "deep"]
    assert captions(tmp_path / "sub")["d.jpg"] == ""

    entries = {
        str(tmp_path / "a.jpg"): {"caption": "long", "caption_short": "short"},
        "sub\\d.jpg": "D",
        "e": "E",
        "c.jpg": "",
    }
    (tmp_path / "map.json").write_text(json.dumps(entries), encoding="utf-8-sig")
    samples = mk.from_folder(tmp_path).map(mk.Captions(json_map=tmp_path / "map.json", trigger="x"))
    assert [(s["caption"], s["caption_short"]) for s in samples] == [("x long", "x short")] + [
        (f"x {c}",) * 2 for c in ("B", "top", "D", "E")
    ]
    write_files(
        tmp_path, {"a.json": '{"caption": "J", "caption_short": "j"}', "b.v2.json": '{"caption": [1]}', "c.json": "{"}
    )
    ds = mk.from_folder(tmp_path).map(mk.Captions(extension=".json"))
    assert (ds[0]["caption_short"], reason(ds.__getitem__, 1), reason(ds.__getitem__, 2)) == (
        "j",
        "bad_caption",
        "bad_json",
    )
    with pytest.raises(FileNotFoundError):
        mk.Captions(json_map=tmp_path / "none.json")


@pytest.mark.parametrize("text", ["1,000 cats,two dogs ,  x", "line one\nline two", "[trigger] a,,b,", "a\\1 $x"])
def test_an_untouched_caption_is_unchanged(text):
    for options in (
        {},
        {"shuffle_tags": True, "tag_dropout": 1, "keep_tokens": 9},
        {"replacements": {"zebra": "horse"}},
    ):
        assert many(text, 1, **options)[0]["caption"] == text


@pytest.mark.parametrize(
    ("text", "expected", "regular"),
    [
        ("a [trigger] and [name]", "a cat and cat", "a cat and cat"),
        ("a category", "cat a category", "a category"),
        ("the cat, asleep", "the cat, asleep", "the cat, asleep"),
        ("bobcat_cat", "cat bobcat_cat", "bobcat_cat"),
        ("a feline", "a cat", "a cat"),
        ("", "cat", ""),
    ],
)
def test_the_trigger(text, expected, regular):
    for is_reg, result in ((False, expected), (True, regular)):
        assert (
            many(text, 1, {"is_reg": is_reg}, trigger="cat", replacements={"feline": "[name]"})[0]["caption"] == result
        )


def test_dropout_keeps_the_trigger():
    counts = Counter((s["caption"], s["caption_dropped"]) for s in many("a hat", 2000, trigger="x", dropout=0.25))
    assert counts.keys() == {("x a hat", False), ("x", True)} and 430 < counts["x", True] < 570
    assert many("a hat", 1, {"is_reg": True}, trigger="x", dropout=1)[0]["caption"] == ""


def test_tags():
    tags = ["one", "two", "1,000 birds", "4k", "2020", "16k"]
    text = "one, two,1,000 birds, 4k,2020,16k"
    shuffled = [s["caption"].split(", ") for s in many(text, shuffle_tags=True, keep_tokens=2) if s["caption"] != text]
    assert (
        all(got[:2] == tags[:2] and sorted(got) == sorted(tags) for got in shuffled)
        and len(set(map(tuple, shuffled))) == 23
    )
    thinned = [s["caption"].split(", ") for s in many(", ".join(tags), tag_dropout=0.25, keep_tokens=1)]
    assert all(got == [tag for tag in tags if tag in got] and got[0] == "one" for got in thinned)
    assert sum(map(len, thinned)) / 300 == pytest.approx(1 + 5 * 0.75, abs=0.2)
    assert {s["caption"] for s in many("a, x", trigger="x", tag_dropout=1)} == {"x"}
    extras = {s["caption"] for s in many("a", random_triggers=["p", "q"], max_random_triggers=2)}
    assert extras == {"a", "a, p", "a, q", "a, p, q", "a, q, p"}


def test_variants_follow_the_final_caption():
    options = {"trigger": "c++", "class_word": r"\dog", "self_reference": True}
    for sample in many("a, [trigger], c++x, b", 20, {"video": b""}, shuffle_tags=True, **options):
        tags = sample["caption"].split(", ")
        for name, word in (("caption_class", r"\dog"), ("caption_self", "<Video 1>")):
            assert sample[name].split(", ") == [word if tag == "c++" else tag for tag in tags]
    assert many("a hat", 1, self_reference=True)[0]["caption_self"] == "<Picture 1> a hat"
    for bad in ({"class_word": "dog"}, {"dropout": 2}, {"keep_tokens": -1}):
        with pytest.raises(ValueError):
            mk.Captions(**bad)
