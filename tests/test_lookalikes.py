"""Pictures of one layout are no copies, and an update does not empty a folder."""

import io
import random
from pathlib import Path

import pandas as pd
import pytest
from helpers import picture, write_files
from PIL import Image, ImageDraw, ImageEnhance, ImageFont, ImageOps

import mediakit as mk
from mediakit.cli.commands import main

STORED = Path(__file__).with_name("stored")
QUIET = {"workers": 0, "progress": False}
WORDS = "the of and river house green small under paper table sound window market winter".split()  # noqa: SIM905


def page(rng):
    draw = ImageDraw.Draw(image := Image.new("RGB", (420, 594), "white"))
    for top in range(90, 540, 17):
        draw.text((40, top), " ".join(rng.choices(WORDS, k=20))[:52], "black", ImageFont.load_default(13))
    return image


def slide(rng):
    """Only the title differs, and not even its length."""
    draw = ImageDraw.Draw(image := Image.new("RGB", (640, 360), "white"))
    draw.rectangle((0, 0, 640, 70), "navy")
    draw.ellipse((380, 120, 580, 320), "orange")
    draw.text((40, 20), " ".join(rng.sample(WORDS, 9))[:26], "white", ImageFont.load_default(26))
    return image


def chart(rng):
    draw = ImageDraw.Draw(image := Image.new("RGB", (480, 360), "white"))
    draw.rectangle((40, 30, 450, 320), outline="black", width=3)
    draw.line([(x, rng.randrange(150, 210)) for x in range(50, 450, 30)], "blue", 2)
    return image


def product(rng):
    draw = ImageDraw.Draw(image := Image.new("RGB", (400, 400), "white"))
    draw.rounded_rectangle((130, 40, 270, 370), 40, "darkgreen")
    draw.multiline_text((150, 170), "\n".join(rng.sample(WORDS, 3)), "white", ImageFont.load_default(22))
    return image


def jpeg(image, quality=90):
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return file.getvalue()


def measured(files):
    ds = mk.from_items({"key": name, "image": data} for name, data in files.items())
    return ds, mk.measure(ds, None, measures="fingerprint", **QUIET)


def lookalikes(draw, count):
    """Different originals, and a rough copy of every other one."""
    originals, files = [draw(random.Random(n)) for n in range(count)], {}
    for n, image in enumerate(originals):
        files[str(n)] = jpeg(image)
        if n % 2:
            darker = ImageEnhance.Brightness(ImageOps.mirror(image) if n % 4 == 1 else image).enhance(0.85)
            files[f"{n} copy"] = jpeg(ImageOps.scale(darker, 0.66), 50)
    return files


@pytest.mark.parametrize("draw", [page, slide, chart, product])
def test_only_the_copies_are_dropped(draw):
    ds, facts = measured(lookalikes(draw, 12))
    assert [sample["key"] for sample in ds.join(facts).dedupe()] == list(map(str, range(12)))
    train, test = facts.loc[list(map(str, range(8)))], facts.drop(list(map(str, range(8))))
    assert mk.duplicates(test, against=train).to_dict() == {f"{n} copy": str(n) for n in (1, 3, 5, 7)}


def heading(n, band):
    draw = ImageDraw.Draw(image := Image.new("RGB", (1280, 720), "white"))
    draw.rectangle((0, 0, 1280, 130), band)
    draw.text((50, 35), WORDS[n], "white", ImageFont.load_default(52))
    return image


def table(n, ink):
    draw, rng = ImageDraw.Draw(image := Image.new("RGB", (800, 600), "white")), random.Random(n)
    for top in range(60, 540, 40):
        draw.line((40, top, 760, top), ink)
        for left in range(60, 760, 140):
            draw.text((left, top + 10), str(rng.randrange(1000, 9999)), ink, ImageFont.load_default(20))
    return image


@pytest.mark.parametrize("colour", ["black", "navy"])
@pytest.mark.parametrize("draw", [heading, table])
def test_one_word_on_a_dark_band_or_a_tables_numbers_keep_pictures_apart(draw, colour):
    _, facts = measured({str(n): jpeg(draw(n, colour)) for n in range(10)})
    assert mk.duplicates(facts).nunique() == 10


def test_stored_fingerprints():
    """Both tables are of `lookalikes(page, 4)`."""
    old, new = (pd.read_parquet(STORED / f"fingerprints_v{n}.parquet") for n in (1, 2))
    assert mk.duplicates(new).tolist() == [0, 1, 1, 2, 3, 3]
    for tables in ({"facts": old}, {"facts": new, "against": old}):
        with pytest.raises(ValueError, match=r"run mk\.measure again"):
            mk.duplicates(**tables)
    assert mk.duplicates(old[:1]).tolist() == [0]  # nothing is in doubt


def notes(count, **fields):
    return mk.from_items({"key": str(n), "caption": "a cat", "n": n} | fields for n in range(count))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_update_that_removes_most_needs_the_users_word(tmp_path):
    mk.write_shards(notes(10), tmp_path, max_count=3, **QUIET)
    before, update = contents(tmp_path), {"max_count": 3, "update": True, **QUIET}
    for query, gone in (("n < 0", 10), ("n < 4", 6)):
        with pytest.raises(ValueError, match=f"remove {gone} of the 10 .* max_removed=1"):
            mk.write_shards(notes(10).query(query), tmp_path, **update)
    assert contents(tmp_path) == before
    assert mk.write_shards(notes(10).query("n < 5"), tmp_path, **update).delivered == 5
    assert mk.write_shards(notes(1), tmp_path, max_removed=1, **update).delivered == len(mk.from_shards(tmp_path)) == 1


def test_samples_that_have_all_changed_are_replaced_only_if_they_can_be_made(tmp_path):
    mk.write_shards(notes(10, image=picture(0)), tmp_path, **QUIET)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"remove 10 of the 10 .* now fail"):
        mk.write_shards(notes(10, image=b"<html>"), tmp_path, update=True, **QUIET)
    assert contents(tmp_path) == before
    mk.write_shards(notes(10, image=picture(99)), tmp_path, update=True, **QUIET)
    assert [sample["image"] for sample in mk.from_shards(tmp_path)] == [picture(99)] * 10


@pytest.mark.filterwarnings("ignore:skipped |write_folder")
def test_a_written_folder_loses_only_what_has_left_and_only_when_told(tmp_path, capsys):
    raw, out = write_files(tmp_path / "raw", {f"{n}.jpg": picture(n) for n in range(4)}), tmp_path / "out"
    prepare = ["prepare", str(raw), str(out), "--files", "--workers", "0"]

    def held():
        assert sorted(Path(sample["image"]).name for sample in mk.from_table(out)) == sorted(
            p.name for p in out.glob("*.jpg")
        )
        return "".join(sorted(path.stem for path in out.glob("*.jpg")))

    assert main(prepare) == 0
    (raw / "0.jpg").unlink()
    (raw / "3.jpg").write_bytes(b"broken")
    assert main(prepare) == 2 and "pass --update" in capsys.readouterr().err and held() == "0123"
    assert main([*prepare, "--update"]) == 0 and held() == "123"
    for name in ("2.jpg", "3.jpg"):
        (raw / name).unlink()
    assert main([*prepare, "--update"]) == 2 and "pass --max-removed 1" in capsys.readouterr().err and held() == "123"
    assert main([*prepare, "--update", "--max-removed", "1"]) == 0 and held() == "1"
