"""A user's step can do what a built-in one does, and cannot go wrong in silence."""

import json
import os
import random
import threading
import time
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import comparable, keys, movie, picture, run, run_script, saved, write_files
from torchvision.transforms import v2

import mediakit as mk
from mediakit.testing.server import serve

pytestmark = pytest.mark.filterwarnings("ignore:skipped")
QUIET = {"workers": 0, "progress": False}


def photos():
    return mk.from_items({"image": picture(9 * n, [(192, 192), (128, 256)][n % 2]), "n": n} for n in range(8))


def shapes(loader):
    return sorted(tuple(batch["image"].shape) for batch in loader)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "between", [lambda s: {"image": s["image"]}, lambda s: mk.Notes.add({"image": s["image"]}, own={"mine": 1})]
)
def test_a_new_dict_between_bucket_and_decode_keeps_the_plan(workers, between):
    ds = photos().map(mk.Bucket(resolution=96, multiple=32), between, mk.Decode(), lambda s: {"image": s["image"]})
    assert shapes(mk.Loader(ds, batch_size=4, workers=workers)) == [(4, 3, 64, 128), (4, 3, 96, 96)]


def test_typed_notes_outlive_a_new_dict_and_a_worker():
    @dataclass(frozen=True)
    class Width:
        pixels: int = 0

    @dataclass(frozen=True)
    class Height:
        pixels: int = 0

    def sizes(samples):
        return [(notes.get(Width).pixels, notes.get(Height).pixels) for notes in map(mk.Notes.of, samples)]

    ds = mk.from_items([{"n": 3}, {"n": 4}]).map(
        lambda s: mk.Notes.add(s, Width(1), Height(2)), lambda s: mk.Notes.add({}, Width(s["n"]))
    )
    assert list(mk.Loader(ds, batch_size=2, workers=1, collate=sizes)) == [[(3, 2), (4, 2)]]


def test_a_new_dict_keeps_the_pad_id():
    tokenizer, reply = mk.byte_tokenizer(), {"role": "assistant", "content": "!"}
    chats = mk.from_items({"messages": [{"role": "user", "content": "?" * n}, reply]} for n in (1, 5))
    ds = chats.map(mk.Chat(tokenizer), lambda sample: {"input_ids": sample["input_ids"]})
    (batch,) = mk.Loader(ds, batch_size=2, workers=0)
    assert batch["input_ids"][0, -4:].tolist() == [tokenizer.pad_token_id] * 4
    assert "User: ?" in mk.show(ds[0])._repr_html_()


def test_a_bucket_inside_a_function_is_refused_before_it_mixes():
    bucket = mk.Bucket(resolution=96, multiple=32)
    ds = photos().map(lambda sample: bucket(sample), mk.Decode())
    with pytest.raises(ValueError, match=r"'2' is in the bucket 'image 96x96.*mk.Bucket to map\(\) itself"):
        list(mk.Loader(ds, batch_size=4, workers=0))
    assert set(shapes(mk.Loader(ds, workers=0))) == {(1, 3, 64, 128), (1, 3, 96, 96)}


@pytest.mark.parametrize("name", ["_download", "_before_download", "_plan", "_draws", "download", "plan"])
def test_the_name_of_a_method_means_nothing(tmp_path, name):
    def made(version):
        members = {"version": version, "__call__": lambda self, sample: sample | {"caption": "x" * self.version}}
        step = type("Mine", (), members | {name: lambda *_: pytest.fail("it was called")})()
        encoder = mk.Encoder(
            lambda: lambda batch: torch.tensor([len(batch["caption"][0])]), inputs=["caption"], version=1
        )
        ds = photos().take(1).map(step, mk.Bucket(), mk.Decode())
        assert keys(mk.Loader(ds, workers=0)) == ["0"]
        return int(mk.cache(ds, tmp_path, encoders={"length": encoder}, **QUIET)[0]["length"])

    assert [made(1), made(2)] == [1, 2]


def noisy(sample):
    flipped = v2.RandomHorizontalFlip()(torch.arange(2.0).view(1, 1, 2))
    return {"draws": torch.tensor([random.random(), np.random.randn(), torch.rand(()), flipped[0, 0, 0]])}


def generators():
    return random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist()


def test_global_draws_follow_the_seed_and_disturb_nothing():
    ds = mk.from_items([{}] * 12).map(noisy)
    np.random.randn()  # leaves half of a pair in the generator
    before, expected = generators(), comparable(mk.Loader(ds, batch_size=3, workers=0))
    assert [sample["draws"].tolist() for sample in ds] == [row for batch in expected for row in batch["draws"]]
    assert generators() == before
    torch.manual_seed(99)
    with mk.Loader(ds, batch_size=3, workers=2) as loader:
        assert comparable(loader) == expected != comparable(loader)
    assert comparable(mk.Loader(ds, batch_size=3, workers=0, seed=1)) != expected
    draws = [value for batch in expected for row in batch["draws"] for value in row[:3]]
    assert len(set(draws)) == len(draws)

    before = generators()
    with pytest.warns(UserWarning, match="noisy draws from a global random generator"):
        assert comparable(mk.Loader(ds, batch_size=3, workers=2, executor="thread")) == expected
    assert generators() == before


def test_global_draws_in_a_sampler_a_filter_a_subclass_and_before_a_download(tmp_path):
    class Jitter(mk.Decode):
        def __call__(self, sample, rng=None):
            return super().__call__(sample, rng) | {"jitter": random.random()}

    (tmp_path / "a.mp4").write_bytes(movie(range(0, 200, 10)))
    with serve(tmp_path) as server:
        links = mk.from_items([{"video": f"{server.url}/a.mp4"}] * 20).filter(lambda s: random.random() < 0.7)
        links = links.map(mk.Fetch(allow_private=True))
        for decode in (mk.Decode(clips=lambda timeline, rng: [random.randrange(20)]), Jitter(clips=[0])):
            runs = [comparable(mk.Loader(links.map(decode), batch_size=4, workers=workers)) for workers in (0, 0, 1)]
            assert runs[0] == runs[1] == runs[2] and 5 < len(keys(runs[0])) < 20


def test_a_step_that_imports_torch_itself_is_seeded_too(tmp_path):
    code = """
        import mediakit as mk

        def step(sample):
            import torch
            return {"draw": torch.rand(()).item()}

        ds = mk.from_items([{}] * 3).map(step)
        assert len({str([b["draw"].item() for b in mk.Loader(ds, workers=n)]) for n in (0, 1)}) == 1
    """
    run_script(tmp_path, code)


def test_torchs_loader_gets_the_same_draws_once_it_has_an_epoch():
    ds = mk.from_items([{}] * 2).map(noisy)
    wrapped = ds.to_torch()
    assert not wrapped[0]["draws"].equal(wrapped[0]["draws"])  # or every epoch would be alike
    wrapped.set_epoch(0)
    assert wrapped[1]["draws"].equal(ds[1]["draws"])


@pytest.mark.parametrize("streamed", [False, True])
def test_a_sets_own_steps_see_its_own_keys(streamed):
    def label(sample):
        return sample | {"label": sample["key"].split("/")[0]}

    def later(sample, origin):
        return sample | {"seen": sample["key"], "source": origin.source_key}

    cats, dogs = (mk.from_items({"key": f"{kind}/{n}"} for n in range(size)) for kind, size in (("cat", 1), ("dog", 3)))
    cats = cats.repeat().take(1) if streamed else cats
    inner = mk.mix({"a": cats.map(label), "b": dogs.map(label)}, weights=[1, 1])
    samples, _ = run(mk.mix({"outer": inner.map(lambda s: s | {"inner": s["key"]})}).map(later))
    assert len(samples) >= 6  # so the cat comes as copies too
    for sample in samples:
        _, name, kind, number = sample["key"].split("/")
        assert (sample["label"], sample["inner"], sample["seen"]) == (kind, f"{name}/{kind}/{number}", sample["key"])
        assert sample["source"] == f"{kind}/{number[0]}"


def test_a_parameter_origin_with_a_default_stays_the_users():
    assert mk.from_items([{}]).map(lambda sample, origin=(0, 0): {"at": origin})[0]["at"] == (0, 0)


@dataclass
class Stretch(mk.Step):
    """Makes `n` frames, and knows that beforehand."""

    level: int = 1
    calls = None
    version = 1

    def plan(self, sample):
        return mk.Notes.add(sample, frames=sample["n"])

    def __call__(self, sample):
        self.calls is None or self.calls.append(sample["key"])
        return sample | {"image": [torch.full((3, 2, 2), self.level, dtype=torch.uint8)] * sample["n"]}


def test_a_users_step_is_planned_before_it_runs():
    (step := Stretch()).calls = []
    ds = mk.from_items({"n": n} for n in [1, 4, 1, 4, 1, 1] * 5).map(step)
    loader = mk.Loader(ds, batch_frames=8, collate=list, workers=0)
    assert [sample["n"] for sample in next(iter(loader))] == [1] * 8 and len(step.calls) == 8


def test_a_users_step_is_in_the_state_the_ticket_and_the_cache(tmp_path):
    class Plain(mk.Step):
        version = 1

        def __init__(self, level):
            self.level = level

        def __call__(self, sample):
            return sample | {"level": self.level}

    ds = mk.from_items([{"n": 1}])
    for kind in (Stretch, Plain):
        first, second = (mk.Loader(ds.map(kind(level)), workers=0) for level in (1, 2))
        with pytest.raises(ValueError, match=r"\.level was 1 and is 2"):
            second.load_state_dict(saved(first))
        with pytest.raises(ValueError, match="options of its steps"):
            second.replay(next(iter(first)).ticket)
    assert [mk.cache(ds.map(Plain(n)), tmp_path, encoders={}, **QUIET)[0]["level"] for n in (1, 2)] == [1, 2]


def test_a_step_with_a_large_table_or_a_settings_name_leaves_the_state_small_and_whole():
    class Labels(mk.Step):
        def __init__(self, table):
            self.table = table

        def __call__(self, sample):
            return sample

    def seed(sample):
        return [sample]

    def loader(last=0, **options):
        table = dict.fromkeys(range(10_000), "cat") | {"last": last}
        return mk.Loader(mk.from_items([{}]).map(Labels(table)).flat_map(seed), **options)

    loader().load_state_dict(state := saved(loader()))
    assert len(json.dumps(state)) < 1100  # the table alone has 100 kB
    for other, words in ((loader(last=1), r"Labels\.table was"), (loader(seed=1), "seed was 0 and is 1")):
        with pytest.raises(ValueError, match=words):
            other.load_state_dict(state)


def test_a_subclass_of_a_built_in_step_is_compared_as_the_users_own():
    class Mine(mk.Fetch):
        lock = threading.Lock()

    with pytest.raises(ValueError, match="cannot tell when Mine changes"):
        mk.cache(photos().map(Mine()), None, encoders={}, **QUIET)


def test_a_step_keeps_its_draws_under_a_new_name():
    def roll(sample, rng):
        return {"draw": rng.random()}

    class Renamed(mk.Step):
        step_name = "roll"

        def __call__(self, sample, rng):
            return {"draw": rng.random()}

    assert photos().map(roll)[3] == photos().map(Renamed())[3]


def test_each_step_runs_where_it_says(tmp_path):
    class Local(mk.Step):
        where, global_rng = "loader", False

        def __init__(self):
            self._lock = threading.Lock()  # which cannot be sent to a worker

        def __call__(self, sample):
            return sample | {"local": os.getpid()}

    class Sized(mk.Step):
        where = "network"

        def connect(self):
            return mk.Fetch(allow_private=True).connect()

        async def download(self, sample, client):
            return sample | {"size": len(await client.get(sample["url"])), "thread": threading.current_thread().name}

        def __call__(self, sample):
            pytest.fail("the loader blocked on it")

    class Logged(mk.Fetch):
        def __call__(self, sample):
            return super().__call__(sample) | {"logged": True}

    with serve(write_files(tmp_path, {"a.jpg": picture(0)})) as server:
        ds = mk.from_items([{"url": f"{server.url}/a.jpg"}] * 3)
        steps = Sized(), lambda s: s | {"worker": os.getpid()}, Local(), Logged(allow_private=True)
        samples, _ = run(ds.map(*steps), workers=1)
    assert len(samples) == 3
    for sample in samples:
        assert sample["local"] == os.getpid() != sample["worker"] and sample["logged"]
        assert (sample["size"], sample["thread"]) == (len(picture(0)), "mediakit-fetch")
    with pytest.raises(ValueError, match=r"Odd\.where must be one of"):
        mk.Loader(ds.map(type("Odd", (mk.Step,), {"where": "gpu", "__call__": dict})()))


class Rows:
    def __init__(self, log):
        self.log = log

    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        with open(self.log, "a") as file:
            file.write(f"{index}\n")
        if index == 2:
            raise mk.MediaError("the row is damaged", reason="bad_row")
        return {"n": index, "draw": torch.rand(()).item()}


def test_a_sequence_is_read_lazily_in_the_workers(tmp_path):
    ds = mk.from_sequence(Rows(log := tmp_path / "log"), key=lambda index: f"row{index}").take(6)
    assert len(ds) == 6 and not log.exists()
    loader = mk.Loader(ds.exclude(["row4"]), batch_size=2, workers=1)
    batches = list(loader)
    assert keys(batches) == ["row0", "row1", "row3", "row5"] and log.read_text().split() == list("01235")
    assert loader.report().failures[["key", "stage", "reason"]].values.tolist() == [["row2", "Rows", "bad_row"]]
    assert comparable([loader.replay(json.loads(json.dumps(batches[1].ticket)))]) == comparable(batches[1:])
    with pytest.raises(ValueError, match="cannot tell when Rows changes"):
        mk.cache(ds, None, encoders={}, **QUIET)


def test_a_sequence_of_paths_and_one_of_the_wrong_kind(tmp_path):
    write_files(tmp_path, {"a.jpg": picture(70)})
    assert mk.from_sequence([tmp_path / "a.jpg"]).map(mk.Decode())[0]["image"].unique().tolist() == [70]
    with pytest.raises(TypeError, match="a dict or a path, not tuple"):
        mk.from_sequence([(1, 2)])[0]
    with pytest.raises(TypeError, match="a length and an index, not a generator"):
        mk.from_sequence(n for n in range(3))


class Split:
    version = 1

    def __init__(self, name):
        self.name = name

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return {"caption": f"{self.name} {index}"}


def test_sequences_are_told_apart(tmp_path):
    train, test, changed = Split("train"), Split("test"), Split("train")
    served = [mk.cache(mk.from_sequence(each), tmp_path / "cache", encoders={}, **QUIET) for each in (train, test)]
    assert [ds[1]["caption"] for ds in served] == ["train 1", "test 1"]
    changed.version = 2
    with pytest.raises(ValueError, match="keys was"):
        mk.Loader(mk.from_sequence(changed)).load_state_dict(saved(mk.Loader(mk.from_sequence(train))))
    with pytest.raises(ValueError, match="'same' is used 2 times"):
        mk.from_sequence(train, key=lambda index: "same")


def test_the_writer_refuses_a_function_of_another_version(tmp_path):
    def step(sample):
        return sample

    step.version, ds = 1, mk.from_items([{"caption": "a"}]).map(step)
    assert mk.write_shards(ds, tmp_path, **QUIET).delivered == mk.write_shards(ds, tmp_path, **QUIET).delivered == 1
    step.version = 2
    with pytest.raises(ValueError, match="step was 1 and is 2"):
        mk.write_shards(ds, tmp_path, **QUIET)


def test_a_cache_keeps_the_frames_that_steps_plan():
    videos = mk.from_items({"video": movie([0] * n), "n": n} for n in [1, 4] * 6).map(mk.Decode(clips=slice(None)))
    for ds in (videos, mk.from_items({"n": n} for n in [1, 4] * 6).map(Stretch())):
        loader = mk.Loader(mk.cache(ds, None, encoders={}, **QUIET), batch_frames=8, workers=0)
        assert sorted(batch["n"].tolist() for batch in loader) == [[1] * 6] + [[4, 4]] * 3


def test_a_late_global_draw_in_a_thread_is_refused():
    def late(sample):
        time.sleep(0.01)
        return sample | {"draw": random.random() if int(sample["key"]) > 60 else 0}

    with pytest.raises(ValueError, match="late draws from a global random generator"):
        list(mk.Loader(mk.from_items([{}] * 100).map(late), workers=1, executor="thread"))
