"""Every kind of edit, against every store: what is served afterwards is what a new store would hold."""

import argparse
import importlib
import json
import os
import shutil
import sys
import threading
import time
import types
from contextlib import chdir, closing
from functools import lru_cache, partial, singledispatch
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import isolated, noise, picture, write_files
from PIL import Image

import mediakit as mk
from mediakit.io import file_signatures
from mediakit.stored.signature.reading import read_log
from mediakit.stored.signature.steps import CannotCompare, signature

pytestmark = pytest.mark.filterwarnings("ignore:skipped ")
QUIET = {"workers": 0, "progress": False}
STORED = Path(__file__).with_name("stored")
ran = []  # The keys that the costly part of a store has worked on


def flat(level):
    """Of the same size at every level."""
    return picture(level, format="BMP")


def level_of(image):
    return round(float(np.asarray(image).mean()))


def decoded(ds):
    return {s["key"]: (level_of(s["image"]), s["caption"]) for s in ds.map(mk.Decode())}


def noted(sample):
    ran.append(sample["key"])
    return sample


class Texts(mk.Store):
    def path(self, key):
        return self.folder / f"{key}.json"

    def write(self, sample):
        ran.append(sample["key"])
        self.path(sample["key"]).write_text(json.dumps([level_of(sample["image"]), sample["caption"]]))

    def remove(self, key):
        self.path(key).unlink(missing_ok=True)

    def holds(self, key):
        return self.path(key).exists()


def own_store(ds, folder, **options):
    mk.update(ds.map(mk.Decode()), Texts(folder), max_removed=1, **QUIET | options)
    return {path.stem: tuple(json.loads(path.read_text())) for path in folder.glob("*.json")}


def cache(ds, folder):
    encoders = {"level": mk.Encoder(lambda: lambda batch: batch["pixels"].float().mean((1, 2, 3)), version=1)}
    served = mk.cache(ds.map(noted, mk.Decode()), folder, encoders=encoders, normalize=None, **QUIET)
    return {s["key"]: (round(float(s["level"])), s["caption"]) for s in served}


def decoded_cache(ds, folder):
    served = mk.cache(ds.map(noted, mk.Decode()), folder, **QUIET)
    return {s["key"]: (level_of(s["image"]), s["caption"]) for s in served}


def seen(sample):
    ran.append(sample["key"])
    return {"level": level_of(sample["image"]), "words": sample["caption"]}


def measure(ds, folder):
    table = mk.measure(ds, folder, measures=[seen], **QUIET)
    return {key: (row["level"], row["words"]) for key, row in table.iterrows()}


def shards(ds, folder):
    mk.write_shards(ds.map(noted), folder, update=True, max_removed=1, max_count=2, **QUIET)
    back = mk.from_shards(folder).map(mk.Decode())
    return {s["json"]["key"]: (level_of(s["image"]), s["caption"]) for s in back}


def plain_folder(ds, folder):
    mk.write_folder(ds, folder, update=True, max_removed=1, **QUIET)
    return decoded(mk.from_folder(folder))


STORES = [own_store, cache, decoded_cache, measure, shards, plain_folder]
LEVELS = {"a.bmp": 10, "b.bmp": 20, "c.bmp": 30}


@pytest.fixture
def data(tmp_path):
    files = {name: flat(level) for name, level in LEVELS.items()} | {f"{name[0]}.txt": name[0] for name in LEVELS}
    return write_files(tmp_path / "data", files)


def held(**captions):
    return {name: (level, captions.get(name[0], name[0])) for name, level in LEVELS.items()}


def without(result, key):
    return {name: value for name, value in result.items() if name != key}


def overwrite(path, content):
    """With the size and the time that it had."""
    before = path.stat()
    time.sleep(0.02)  # a file system's clock ticks slowly
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def ending(text):
    return lambda sample: sample | {"caption": sample["caption"] + text}


EXCLAIMED = held(a="a!", b="b!", c="c!")


# Each edit yields a dataset, changes something, and yields the dataset then with what it gives.
def pixels_under_the_old_time(data):
    yield mk.from_folder(data)
    overwrite(data / "a.bmp", flat(99))
    yield mk.from_folder(data), held() | {"a.bmp": (99, "a")}


def caption_file(data):
    yield mk.from_folder(data)
    overwrite(data / "b.txt", b"x")
    yield mk.from_folder(data), held(b="x")


def file_added_and_removed(data):
    yield mk.from_folder(data)
    write_files(data, {"d.bmp": flat(40), "d.txt": "d"})
    (data / "a.bmp").unlink()
    yield mk.from_folder(data), without(held(), "a.bmp") | {"d.bmp": (40, "d")}


def new_filter(data):
    yield mk.from_folder(data)
    yield mk.from_folder(data).filter(lambda sample: sample["caption"] != "b"), without(held(), "b.bmp")


def removed_filter(data):
    yield mk.from_folder(data).filter(lambda sample: sample["caption"] != "b")
    yield mk.from_folder(data), held()


def other_query(data):
    yield mk.from_folder(data).query("caption != 'a'")
    yield mk.from_folder(data).query("caption != 'c'"), without(held(), "c.bmp")


def edited_function(data):
    yield mk.from_folder(data).map(lambda sample: sample | {"caption": sample["caption"] + "?"})
    yield mk.from_folder(data).map(lambda sample: sample | {"caption": sample["caption"] + "!"}), EXCLAIMED


def removed_function(data):
    yield mk.from_folder(data).map(ending("?"))
    yield mk.from_folder(data), held()


def setting_in_an_object(data):
    settings = argparse.Namespace(end="?", version="unrelated")
    ds = mk.from_folder(data).map(lambda sample: sample | {"caption": sample["caption"] + settings.end})
    yield ds
    settings.end = "!"
    yield ds, EXCLAIMED


def version(data):
    ends = ["?"]
    step = lambda sample: sample | {"caption": sample["caption"] + ends[0]}  # noqa: E731
    step.version = 1
    yield mk.from_folder(data).map(step)
    ends[0], step.version = "!", 2
    yield mk.from_folder(data).map(step), EXCLAIMED


def option_of_a_built_in_step(data):
    yield mk.from_folder(data).map(mk.Captions(trigger="one"))
    yield mk.from_folder(data).map(mk.Captions(trigger="two")), held(a="two a", b="two b", c="two c")


class Mine(mk.Captions):
    version = 1


def file_of_a_subclass(data):
    write_files(data, {"a.cap": "a", "b.cap": "b", "c.cap": "c"})
    yield mk.from_folder(data).map(Mine(extension=".cap"))
    overwrite(data / "c.cap", b"x")
    yield mk.from_folder(data).map(Mine(extension=".cap")), held(c="x")


def with_side_note(sample):
    try:
        return sample | {"caption": Path(sample["image"]).with_suffix(".note").read_text()}
    except FileNotFoundError:
        return sample


def files_that_a_step_opens(data):
    write_files(data, {"a.note": "x"})
    yield mk.from_folder(data).map(with_side_note)
    overwrite(data / "a.note", b"y")
    write_files(data, {"b.note": "z"})
    yield mk.from_folder(data).map(with_side_note), held(a="y", b="z")


def copy_with_other_side_files(data):
    write_files(data, {"a.note": "x"})
    yield mk.from_folder(data).map(with_side_note)
    copy = write_files(shutil.copytree(data, data.with_name("copy")), {"a.note": "y"})
    yield mk.from_folder(copy).map(with_side_note), held(a="y")


def file_that_a_filter_names(data):
    def is_allowed(sample):
        mk.depends_on(ban := Path(sample["image"]).with_suffix(".ban"))
        return not ban.exists()

    (data / "a.ban").touch()
    yield mk.from_folder(data).filter(is_allowed)
    (data / "a.ban").rename(data / "b.ban")
    yield mk.from_folder(data).filter(is_allowed), without(held(), "b.bmp")


def file_that_is_read_once(data):
    @lru_cache
    def end():
        return (data.parent / "end").read_text()

    ds = mk.from_folder(data).map(lambda sample: sample | {"caption": sample["caption"] + end()})
    write_files(data.parent, {"end": "?"})
    yield ds
    overwrite(data.parent / "end", b"!")
    end.cache_clear()  # as in a new process
    yield ds, EXCLAIMED


def in_another_project(find):
    def edit(data):
        ds = mk.from_folder(data).map(lambda sample: sample | {"caption": sample["caption"] + find("end").read_text()})
        with chdir(write_files(data.parent / "first", {"end": "?"})):
            yield ds
        with chdir(write_files(data.parent / "second", {"end": "!"})):
            yield ds, EXCLAIMED

    return edit


EDITS = [
    file_that_is_read_once,
    pytest.param(in_another_project(Path), id="relative path"),
    pytest.param(in_another_project(lambda name: Path.cwd() / name), id="path from the working folder"),
    pixels_under_the_old_time,
    caption_file,
    file_added_and_removed,
    new_filter,
    removed_filter,
    other_query,
    edited_function,
    removed_function,
    setting_in_an_object,
    version,
    option_of_a_built_in_step,
    file_of_a_subclass,
    files_that_a_step_opens,
    copy_with_other_side_files,
    file_that_a_filter_names,
]


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_reaches_the_store_and_then_nothing_is_left_to_do(data, tmp_path, edit, store):
    stages, folder = edit(data), tmp_path / "store"
    with closing(stages):
        before = store(next(stages), folder)
        ds, expected = next(stages)
        assert store(ds, folder) == expected != before
        ran.clear()
        assert store(ds, folder) == expected and not ran


@pytest.mark.parametrize("store", STORES)
def test_a_touched_file_is_not_worked_on_and_an_untouched_one_is_not_read(data, tmp_path, store, monkeypatch):
    store(mk.from_folder(data), folder := tmp_path / "store")
    ran.clear()
    os.utime(data / "a.bmp", (1, 1))
    assert store(mk.from_folder(data), folder) == held() and not ran
    monkeypatch.setattr(file_signatures, "_sha256", lambda *_: pytest.fail("it was read"))
    monkeypatch.setattr("mediakit.decode.stamps._checksum", lambda *_: pytest.fail("it was read"))
    assert store(mk.from_folder(data), folder) == held()


@lru_cache
def remembered_text(path):
    return path.read_text()


@pytest.mark.parametrize("store", [own_store, decoded_cache, shards])
def test_a_file_that_is_read_once_counts_after_every_edit(data, tmp_path, store):
    path = tmp_path / "words.txt"
    ds = mk.from_folder(data).map(lambda sample: sample | {"caption": remembered_text(path)})
    for text in ("a", "bb", "ccc", "dddd"):
        path.write_text(text)
        assert {caption for _, caption in store(ds, tmp_path / "store").values()} == {text}


@pytest.mark.parametrize("store", [own_store, measure, shards])
def test_a_new_selection_leaves_the_other_samples_alone(data, tmp_path, store):
    store(mk.from_folder(data).filter(lambda sample: sample["caption"] != "a"), folder := tmp_path / "store")
    ran.clear()
    store(mk.from_folder(data).filter(lambda sample: sample["caption"] != "c"), folder)
    assert ran == ["a.bmp"]


@pytest.mark.parametrize("store", STORES)
def test_one_byte_of_a_large_file_counts(tmp_path, store):
    content = bytearray(noise(1024, 1024, format="BMP"))
    path = write_files(tmp_path / "data", {"a.bmp": bytes(content), "a.txt": "a"}) / "a.bmp"
    store(mk.from_folder(path.parent), folder := tmp_path / "store")
    content[100_000] ^= 255  # between two of the blocks by which a file's identity is told
    overwrite(path, content)
    ran.clear()
    store(mk.from_folder(path.parent), folder)
    assert (folder / "a.bmp").read_bytes() == content if store is plain_folder else ran == ["a.bmp"]


def test_a_join_knows_a_large_file_by_all_of_it(tmp_path):
    content = bytearray(noise(1024, 1024, format="BMP"))
    data = write_files(tmp_path / "data", {"a.bmp": bytes(content)})
    table = mk.measure(mk.from_folder(data), None, **QUIET)
    copy = shutil.copytree(data, tmp_path / "copy")
    assert mk.from_folder(copy).join(table)[0]["height"] == 1024
    content[100_000] ^= 255
    overwrite(data / "a.bmp", content)
    with pytest.raises(ValueError, match="not the file that was measured"):
        mk.from_folder(data).join(table)


def test_a_measure_follows_its_settings_and_its_files(data, tmp_path):
    settings, bonus = argparse.Namespace(least=15), write_files(tmp_path, {"bonus": "0"}) / "bonus"

    def bright(sample):
        ran.append(sample["key"])
        return level_of(sample["image"]) + int(bonus.read_text()) > settings.least

    def count():
        ran.clear()
        return mk.measure(mk.from_folder(data), tmp_path / "out", measures=[bright], **QUIET)["bright"].sum(), len(ran)

    assert [count(), count()] == [(2, 3), (2, 0)]
    settings.least = 25
    assert count() == (1, 3)
    overwrite(bonus, b"9")
    assert [count(), count()] == [(2, 3), (2, 0)]


def test_controls_follow_their_pictures_their_maker_and_its_files(data, tmp_path):
    settings, extra = argparse.Namespace(add=1), write_files(tmp_path, {"extra": "0"}) / "extra"

    def maker(image):
        ran.append(image)
        return np.asarray(image) + settings.add + int(extra.read_text())

    def made():
        ran.clear()
        mk.controls.generate(mk.from_folder(data), tmp_path / "out", maker, **QUIET)
        return level_of(Image.open(tmp_path / "out/a.bmp.png")), len(ran)

    assert [made(), made()] == [(11, 3), (11, 0)]
    overwrite(data / "a.bmp", flat(50))
    assert made() == (51, 1)
    settings.add = 2
    assert made() == (52, 3)
    overwrite(extra, b"5")
    assert [made(), made()] == [(57, 3), (57, 0)]


def locking(state):
    def step(sample):
        with state.lock:
            return sample | {"caption": sample["caption"] + state.end}

    return step


@pytest.mark.parametrize("store", [own_store, cache])
def test_a_step_that_cannot_be_compared_is_refused(data, tmp_path, store):
    step = locking(argparse.Namespace(lock=threading.Lock(), end="!"))
    with pytest.raises(ValueError, match=r"cannot tell when step changes.*a lock.*version"):
        store(mk.from_folder(data).map(step), tmp_path / "store")
    step.version = 1
    assert store(mk.from_folder(data).map(step), tmp_path / "store") == EXCLAIMED


def test_shards_of_such_a_step_are_compared_by_what_it_makes(data, tmp_path):
    ds = mk.from_folder(data).map(locking(state := argparse.Namespace(lock=threading.Lock(), end="?")))
    for _ in range(2):
        assert mk.write_shards(ds, tmp_path / "out", **QUIET).delivered == 3
    state.end = "!"
    with pytest.raises(ValueError, match=r"3 changed.*update=True"):
        mk.write_shards(ds, tmp_path / "out", **QUIET)


def test_a_mended_step_resumes_and_replaces_only_what_it_makes_otherwise(data, tmp_path):
    options = {"max_count": 1, **QUIET}
    with pytest.raises(KeyError):
        broken = mk.from_folder(data).map(lambda s: s | {"caption": {"a": "a", "b": "b"}[s["caption"]]})
        mk.write_shards(broken, out := tmp_path / "out", **options)
    first = (out / "shard-000000.tar").stat().st_ino
    assert mk.write_shards(mk.from_folder(data).map(lambda s: s), out, **options).delivered == 3
    edited = mk.from_folder(data).map(lambda s: s | {"caption": s["caption"].replace("b", "x")})
    assert "1 changed" in mk.write_shards(edited, out, update=True, **options).notices[0]
    assert sorted(s["caption"] for s in mk.from_shards(out)) == ["a", "c", "x"]
    assert (out / "shard-000000.tar").stat().st_ino == first


def test_shards_of_0_2_take_a_new_filter_and_a_new_function(tmp_path):
    out = shutil.copytree(STORED / "release_2/shards", tmp_path / "out")
    ds = mk.from_folder(STORED / "release_2/data/pictures")
    assert not mk.write_shards(ds.map(lambda s: s), out, max_count=2, **QUIET).notices
    out = shutil.copytree(STORED / "release_2/shards", tmp_path / "again")
    ds = ds.filter(lambda s: s["key"] != "0.png").map(lambda s: s | {"caption": s["caption"].replace("5", "five")})
    assert "2 changed" in mk.write_shards(ds, out, max_count=2, update=True, **QUIET).notices[0]
    assert [s["caption"][8:] for s in mk.from_shards(out)] == [*"1234", "five"]


def test_finished_stores_open_read_only(data, tmp_path):
    (tmp_path / "open.py").write_text(
        "import subprocess, sys\n"
        "from test_stored_results import *\n"
        "ds = mk.from_folder(sys.argv[1]).map(ending('!'))\n"
        "def every_store():\n"
        "    assert all(store(ds, Path('stores', store.__name__).absolute()) == EXCLAIMED for store in STORES)\n"
        "    assert mk.controls.generate(ds, 'stores/controls', np.asarray, version=1, **QUIET).delivered == 3\n"
        "every_store()\n"
        "subprocess.run('mount --bind stores stores && mount -o remount,bind,ro stores', shell=True, check=True)\n"
        "assert not os.access('stores', os.W_OK)\n"
        "ran.clear()\n"
        "every_store()\n"
        "os.utime(f'{sys.argv[1]}/a.bmp')\n"
        "every_store()\n"
        "assert not ran\n"
    )
    isolated([sys.executable, "open.py", data], tmp_path, spaces="-nm")
    assert (tmp_path / "stores/shards/manifest.parquet").exists()


class Killed(BaseException):
    pass


class Dying(Texts):
    version = 1

    def write(self, sample):
        super().write(sample)
        if sample["key"] == self._last:
            raise Killed


def test_an_own_store_loses_nothing_to_a_kill_or_a_deleted_result(data, tmp_path):
    store, ds = Dying(tmp_path / "store"), mk.from_folder(data).map(mk.Decode())
    store._last = "b.bmp"
    with pytest.raises(Killed):
        mk.update(ds, store, **QUIET)
    ran.clear()
    assert mk.update(ds.exclude(["b.bmp"]), store, **QUIET).delivered == 2 and ran == ["c.bmp"]
    assert not store.holds("b.bmp")
    store.remove("a.bmp")
    mk.update(ds.exclude(["b.bmp"]), store, **QUIET)
    assert ran == ["c.bmp", "a.bmp"]
    with pytest.raises(ValueError, match="would remove 2 of the 2"):
        mk.update(ds.filter(lambda sample: False), store, **QUIET)


def test_an_own_store_keeps_a_current_result_through_a_failure_that_may_pass(data, tmp_path):
    def flaky(sample):
        if sample["key"] in down:
            raise mk.MediaError("the server is busy", reason="http_503", retryable=True)
        return sample

    flaky.version, down = 1, set()
    ds = mk.from_folder(data).map(flaky).filter(lambda sample: True)
    before = own_store(ds, tmp_path / "store")
    down |= {"a.bmp", "b.bmp"}
    write_files(data, {"b.bmp": flat(99)})
    with pytest.warns(UserWarning, match="2 samples failed"):
        assert own_store(ds, tmp_path / "store") == {key: before[key] for key in ("a.bmp", "c.bmp")}
    (data / "c.bmp").unlink()
    down.clear()
    ran.clear()
    with pytest.warns(UserWarning, match="1 samples failed"):
        assert own_store(ds, tmp_path / "store") == {"a.bmp": before["a.bmp"], "b.bmp": (99, before["b.bmp"][1])}
    assert ran == ["b.bmp"]


def test_an_own_store_refuses_to_remove_most_results_when_their_files_are_away(data, tmp_path):
    ds = mk.from_folder(data)
    before = own_store(ds, tmp_path / "store")
    data.rename(tmp_path / "away")
    with pytest.raises(ValueError, match="would remove 3 of the 3"):
        mk.update(ds.map(mk.Decode()), Texts(tmp_path / "store"), **QUIET)
    assert {path.stem for path in (tmp_path / "store").glob("*.json")} == before.keys()


def test_an_own_store_takes_children_failures_and_ranks(data, tmp_path):
    def parts(sample):
        return [sample | {"caption": letter} for letter in sample["caption"]]

    write_files(data, {"a.txt": "xyz"})
    ds = mk.from_folder(data).flat_map(parts)
    assert len(own_store(ds, tmp_path / "store", rank=1, world_size=2)) == 5
    write_files(data, {"a.txt": "q", "c.bmp": b"junk"})
    ran.clear()
    with pytest.warns(UserWarning, match="1 samples failed"):
        found = own_store(mk.from_folder(data).flat_map(parts), tmp_path / "store", workers=1)
    assert found == {"a.bmp@0": (10, "q"), "b.bmp@0": (20, "b")} and ran == ["a.bmp@0"]


def test_version_1_of_an_own_stores_notes(tmp_path):
    folder = shutil.copytree(STORED / "own_store_v1", tmp_path / "store")
    ds = mk.from_folder(STORED / "squares").map(mk.Decode()).take(4)
    report = mk.update(ds, Recorded(folder), **QUIET)
    assert report.delivered == 4 and [path.name for path in folder.glob("*.png*")] == ["4.png removed"]


class Recorded(mk.Store):
    version = 1

    def write(self, sample):
        (self.folder / sample["key"]).touch()

    def remove(self, key):
        (self.folder / f"{key} removed").touch()


def test_the_files_read_of_version_1_still_count(tmp_path):
    """The one sample's step looked for `/no/such/mediakit/file`."""
    out = shutil.copytree(STORED / "shards_read_v1", tmp_path / "out")
    (read,) = read_log(out / ".mediakit/read").values()
    assert read.notes == [["file", "/no/such/mediakit/file", None, None]] and read.renewed(read.place)
    assert not mk.write_shards(mk.from_items([{"caption": "a"}]), out, **QUIET).notices


@pytest.mark.parametrize("store", [own_store, shards])
def test_a_filter_that_remembers_sees_each_sample_once(data, tmp_path, store):
    def first_of_each_caption(but):
        seen = set()
        return lambda s: s["caption"] != but and s["caption"] not in seen and not seen.add(s["caption"])

    store(mk.from_folder(data).filter(first_of_each_caption("b")), tmp_path / "store")
    assert store(mk.from_folder(data).filter(first_of_each_caption("none")), tmp_path / "store") == held()


def test_a_blocklist_replaces_no_other_sample(data, tmp_path):
    blocked = write_files(tmp_path, {"blocked": ""}) / "blocked"
    ds = mk.from_folder(data).filter(lambda sample: sample["key"] not in blocked.read_text())
    mk.write_shards(ds, tmp_path / "out", **QUIET)
    blocked.write_text("b.bmp")
    for _ in range(2):  # a refusal leaves no trace
        with pytest.raises(ValueError, match=r"1 changed \(such as 'b.bmp'\)"):
            mk.write_shards(ds, tmp_path / "out", **QUIET)


def test_a_file_that_a_store_opens_counts(data, tmp_path):
    class Filled(Texts):
        def write(self, sample):
            self.path(sample["key"]).write_text(template.read_text())

    for text in ("old", "new"):
        template = write_files(tmp_path, {"template": text}) / "template"
        mk.update(mk.from_folder(data), Filled(tmp_path / "store"), **QUIET)
        assert {path.read_text() for path in tmp_path.glob("store/*.json")} == {text}


HELPER = """
END = "?"
def with_end(sample):
    return sample | {"caption": sample["caption"] + END}
"""


@pytest.mark.parametrize("store", ["update", "shards"])
def test_workers_run_the_callers_code_and_values(data, tmp_path, monkeypatch, store):
    monkeypatch.syspath_prepend(write_files(tmp_path, {f"helper_of_{store}.py": HELPER}))
    helper = importlib.import_module(f"helper_of_{store}")
    helper.END = "!"
    Path(helper.__file__).write_text(HELPER.replace("+ END", "+ 'an edit that is not loaded'"))
    ds = mk.from_folder(data).map(helper.with_end)
    if store == "update":
        assert own_store(ds, tmp_path / "out", workers=1) == EXCLAIMED
    else:
        mk.write_shards(ds, tmp_path / "out", workers=1, progress=False)
        assert [sample["caption"] for sample in mk.from_shards(tmp_path / "out")] == ["a!", "b!", "c!"]


def using(value):
    return lambda sample: value


def module_with(**names):
    module = types.ModuleType("my_settings")
    vars(module).update(names)
    return module


def with_module(module):
    return lambda sample: module.clean(sample)


def linear(weight):
    model = torch.nn.Linear(64, 64, bias=False)
    torch.nn.init.constant_(model.weight, weight)
    return model


def with_method(text):
    class Cleaner:
        def __call__(self, sample):
            return self.end

        @property
        def end(self):
            return text

    return Cleaner()


def through_getattr(module):
    return lambda sample: getattr(module, "size", 0)


def with_attribute(value):
    step = using(0)
    step.value = value
    return step


def dispatching(value):
    function = singledispatch(using(0))
    function.register(str, using(value))
    return function


def querying(least):
    return types.FunctionType((lambda table: table.query("n > @least")).__code__, {"least": least, "__name__": "mine"})


class Private(mk.Step):
    def __init__(self, least):
        self._least = least


@pytest.mark.parametrize(
    "make",
    [
        lambda n: using({"nested": [argparse.Namespace(n=n)]}),
        lambda n: using(np.arange(5000) * n),
        lambda n: using(pd.Series([1, 2], index=["a", str(n)])),
        lambda n: using(pd.DataFrame({"a": ["x", str(n)]})),
        lambda n: using(bytes([n])),
        lambda n: using({"a": n}.get),
        lambda n: using(linear(n)),
        lambda n: torch.no_grad()(using(n)),
        lambda n: partial(max, n),
        lambda n: lambda sample, n=n: n,
        lambda n: with_module(module_with(clean=using(n))),
        lambda n: with_method(n),
        lambda n: with_method(n).__call__,
        lambda n: mk.Decode(clips=using(n)),
        lambda n: through_getattr(module_with(size=n)),
        with_attribute,
        dispatching,
        querying,
        Private,
    ],
)
def test_a_signature_follows_what_the_code_uses(make):
    assert signature(make(1)) == signature(make(1)) != signature(make(2))


def test_a_signature_follows_the_environment_and_no_log(monkeypatch):
    def step(sample):
        ran.append(sample)
        return os.environ.get("MY_STYLE"), sys.maxsize

    before = signature(step)
    ran.append("more")
    monkeypatch.setenv("UNRELATED", "1")
    assert signature(step) == before
    monkeypatch.setenv("MY_STYLE", "sketch")
    assert signature(step) != before
    with pytest.raises(CannotCompare, match="generator"):
        signature(using(n for n in range(3)))
    with pytest.raises(CannotCompare, match="import_module"):
        signature(lambda sample: importlib.import_module("rules").clean(sample))


def test_a_signature_takes_only_the_attributes_that_are_read():
    def with_options(options):
        return lambda sample: options.suffix

    first, second, third = (argparse.Namespace(suffix=s, rate=r) for s, r in (("a", 1), ("a", 2), ("b", 1)))
    assert signature(with_options(first)) == signature(with_options(second)) != signature(with_options(third))


def test_a_signature_makes_a_function_forget_what_it_has_read():
    (remembering := lru_cache(using(1)))(0)
    signature(lambda sample: remembering(sample))
    assert remembering.cache_info().currsize == 0
