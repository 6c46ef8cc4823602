import json
import random
import subprocess

import pytest
import torch
from helpers import comparable, keys, movie, picture, saved, script, write_tar

import mediakit as mk
from mediakit.data.records import Records
from mediakit.data.running.job import Record

pytestmark = pytest.mark.filterwarnings("ignore:skipped ")
MEDIA = [
    {"image": picture(0, (16, 16))},
    {"image": picture(0, (16, 32))},
    {"video": movie([0] * 2)},
    {"video": movie([0] * 3)},
]


def spoil(sample, rng):
    if rng.random() < 0.15:
        raise mk.MediaError("spoilt") if rng.random() < 0.5 else mk.Filtered("unwanted")
    return sample | {"input_ids": rng.integers(1, 9, rng.integers(1, 20))}


def scenario(folder, rng, streams):
    """A random source, batcher and pattern of failures."""
    items = mk.from_items(rng.choices(MEDIA, k=rng.randint(25, 45)))
    write_tar(folder / "a.tar", {f"{n}.jpg": MEDIA[n % 2]["image"] for n in range(17)})
    (folder / "a.jsonl").write_text('{"url": "a.jpg"}\n' * 23)
    (folder / "a.jpg").write_bytes(picture(0))
    shards, table = mk.from_shards(folder / "a.tar", stream=streams), mk.from_table(folder / "a.jsonl", stream=streams)
    ds = rng.choice([items, mk.mix([items, shards]), mk.mix([table, items], weights=[1, 2]), shards.repeat(2), table])
    batcher = rng.choice(["fixed", "buckets", "frames", "tokens", "packed"])
    steps = [mk.Bucket(resolution=32, multiple=16)] * (batcher == "buckets") + [mk.Decode(clips=slice(None))]
    steps.insert(rng.choice([0, len(steps)]), spoil)
    limits = {"frames": {"batch_frames": 7}, "tokens": {"batch_tokens": 40}, "packed": {"batch_tokens": 40}}
    options = limits.get(batcher, {"batch_size": 3}) | {"collate": mk.Collate(pad_id=0, pack=batcher == "packed")}
    options |= {"shuffle": rng.random() < 0.8, "group_window": rng.choice([5, None]), "shuffle_buffer": 6}
    return ds.map(*steps), options | rng.choice([{}, {}, {"drop_last": True}])


@pytest.mark.parametrize("seed", range(30))
def test_the_same_ranks_get_exactly_the_remaining_batches(tmp_path, seed):
    ds, options = scenario(tmp_path, rng := random.Random(seed), streams=seed % 2)
    loader, batches, states = mk.Loader(ds, workers=0, **options), [], []
    for batch in loader:
        batches.append(batch)
        states.append(saved(loader))
    for cut in rng.sample(range(len(states)), 3):
        resumed = mk.Loader(ds, workers=rng.choice([0, 1, 3]), executor="thread", **options)
        resumed.load_state_dict([states[cut]] if cut % 2 else states[cut])
        assert comparable(resumed) == comparable(batches[cut + 1 :])
        assert repr(resumed.report()).splitlines()[0] == repr(loader.report()).splitlines()[0]


@pytest.mark.parametrize("seed", range(40))
def test_other_ranks_get_the_remaining_samples(tmp_path, seed):
    ds, options = scenario(tmp_path, rng := random.Random(seed), streams=False)
    worlds, given, states = rng.choice([[2, 3], [3, 1], [1, 4], [2, 3, 1], [3, 3, 2, 2, 4]]), [], None
    for turn, ranks in enumerate(worlds, 1):
        loaders = [
            mk.Loader(ds, workers=0, rank=n, world_size=ranks, max_failure_rate=1, **options) for n in range(ranks)
        ]
        for loader in loaders:
            if states:
                loader.load_state_dict(rng.sample(states, len(states)))
            if not saved(loader)["finished"]:
                given += keys(
                    batch
                    for _, batch in zip(
                        range(99 if turn == len(worlds) else rng.randrange(3)), loader._even_if_empty(), strict=False
                    )
                )
        states = list(map(saved, loaders))
    reports = [loader.report() for loader in loaders]
    dropped = [key for report in reports for key in (*report.failures.key, *report.left_overs.key)]
    records = ds._records.drawn((options.get("seed", 0), 0))
    assert sorted(given + dropped) == sorted(map(records.key, range(len(ds))))
    assert (sum(r.read for r in reports), sum(r.delivered for r in reports)) == (len(ds), len(given))
    fresh = mk.Loader(ds, workers=0, **options)
    fresh.set_epoch(1)
    (resumed := mk.Loader(ds, workers=0, **options)).load_state_dict(states)
    assert comparable(resumed) == comparable(fresh)


@pytest.mark.parametrize("endless", [False, True])
def test_other_ranks_with_steps(endless):
    ds, given = mk.from_items([{}] * 7), []
    ds, options = ds.repeat() if endless else ds, {"steps": 30, "shuffle": True, "workers": 0}
    old = [mk.Loader(ds, rank=rank, world_size=2, **options) for rank in range(2)]
    for loader in old:
        given += keys(batch for _, batch in zip(range(9), loader, strict=False))
    for rank in range(3):
        (loader := mk.Loader(ds, rank=rank, world_size=3, **options)).load_state_dict(list(map(saved, old)))
        given += keys(loader)
    laps = {f"{n}{f'#{lap}' * bool(lap)}" for n in range(7) for lap in range(6)}
    assert len(set(given)) == len(given) == 2 * 9 + 3 * 21 and laps <= set(given)


def test_what_cannot_resume_says_why(tmp_path):
    write_tar(tmp_path / "a.tar", {f"{n}.txt": "x" for n in range(9)})
    stream = mk.from_shards(tmp_path, stream=True).map(mk.Decode(size=8))
    loaders = [mk.Loader(stream, workers=0, rank=rank, world_size=2) for rank in range(2)]
    alone = mk.Loader(stream, workers=0)
    alone.load_state_dict(list(map(saved, loaders)))
    next(iter(loaders[0]))
    first, second = map(saved, loaders)
    for states, words in (
        ([first, second], "with a stream"),
        ([first, first], "one state from each rank"),
        ([], "this has none"),
        ([first, second | {"epoch": 1}], "not saved together"),
        (first, "world_size was 2 and is 1.*pass a list"),
        ([1], "not a list of the states"),
    ):
        with pytest.raises(ValueError, match=words):
            alone.load_state_dict(states)
    with pytest.raises(ValueError, match=r"Decode\.size was 8 and is 16"):
        mk.Loader(mk.from_shards(tmp_path, stream=True).map(mk.Decode(size=16))).load_state_dict(saved(alone))
    list(loaders[1]), list(zip(range(99), iter(loaders[0]), strict=False)), list(loaders[1])
    alone.load_state_dict(list(map(saved, loaders)))
    assert len(keys(alone)) == 9 and alone.report().epoch == 2


def test_resuming_reads_no_settled_record():
    class Counted(Records):
        touched = 0

        def __len__(self):
            return 3000

        def key(self, index):
            return str(index)

        def record(self, index):
            Counted.touched += 1
            return Record.of({"key": str(index), "image": MEDIA[index == 0]["image"]})  # the first waits alone

    ds = mk.Dataset(Counted()).map(mk.Bucket(resolution=32, multiple=16))
    loader = mk.Loader(ds, batch_size=100, workers=0)
    list(zip(range(25), loader, strict=False))
    loader.load_state_dict(saved(loader))
    Counted.touched = 0
    assert next(iter(loader))["key"][0] == "2501" and Counted.touched == 101


TRAINING = """
    import json, os, random, sys, time, warnings
    from pathlib import Path
    sys.path += [sys.argv[1], f"{sys.argv[1]}/corpus"]
    import mediakit as mk
    from test_resume import scenario

    warnings.simplefilter("ignore")
    folder = Path(sys.argv[2])
    ds, options = scenario(folder, random.Random(3), streams=True)
    loader = mk.Loader(ds, workers=1, **options)
    for step, batch in enumerate(loader):
        (folder / "draft").write_text(json.dumps({"step": step, "loader": loader.state_dict()}))
        os.replace(folder / "draft", folder / "checkpoint")
        print(flush=True)
        time.sleep(600 if step == 4 else 0.002)
"""


def test_after_a_kill(tmp_path, request):
    with subprocess.Popen(
        [*script(tmp_path, TRAINING), request.path.parent, tmp_path], stdout=subprocess.PIPE
    ) as process:
        assert [process.stdout.readline() for _ in range(3)] == [b"\n"] * 3
        process.kill()
    checkpoint = json.loads((tmp_path / "checkpoint").read_text())
    ds, options = scenario(tmp_path, random.Random(3), streams=True)
    (resumed := mk.Loader(ds, workers=0, **options)).load_state_dict(checkpoint["loader"])
    assert comparable(resumed) == comparable(mk.Loader(ds, workers=0, **options))[checkpoint["step"] + 1 :] != []


@pytest.mark.parametrize("recipe", [False, True])
def test_a_state_in_a_checkpoint_opens_with_plain_torch_load(tmp_path, recipe):
    ds = mk.from_items([{"image": picture(n), "label": 0} for n in range(4)])

    def loader():
        if recipe:
            return mk.recipes.image_classes(ds, size=8, batch_size=2, workers=0)
        return mk.Loader(ds.map(mk.RandomResizedCrop(8), mk.Decode()), batch_size=2, workers=0)

    batches = iter(first := loader())
    ticket = next(batches).ticket
    torch.save({"loader": first.state_dict(), "ticket": ticket}, tmp_path / "checkpoint.pt")
    (second := loader()).load_state_dict(torch.load(tmp_path / "checkpoint.pt", weights_only=True)["loader"])
    assert [batch["key"] for batch in second] == [batch["key"] for batch in batches]
