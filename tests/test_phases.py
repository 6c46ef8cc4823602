"""A run whose settings change part of the way through: each set goes on from where it stood."""

import json
import random
import re
import sys
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
from helpers import isolated, keys, picture, saved, write_tar

import mediakit as mk

pytestmark = pytest.mark.filterwarnings("ignore:skipped ")
STORED = Path(__file__).with_name("stored")


def listed(count):
    return mk.from_items({"key": f"r{n}"} for n in range(count))


def streamed(count):
    return mk.from_stream(lambda part: ({"key": f"r{n}"} for n in range(part, count, 3)), parts=range(3))


def make(sets, weights=None, **options):
    return mk.Loader(mk.mix(sets, weights=weights), **{"workers": 0, "batch_size": 2, "shuffle_buffer": 4} | options)


def changed(loader, state):
    loader.load_state_dict(state, allow_changes=True)
    return loader


def run(loader, batches):
    return keys(islice(loader, batches))


def of(name, given):
    return [key for key in given if key.startswith(f"{name}/")]


def original(key):
    return re.sub(r"#+\d+", "", key)


def thirds(sample, rng):
    """The children share a draw, which shows whether the record was split alike each time."""
    draw = int(rng.integers(2**31))
    return [sample | {"draw": draw} for _ in range(3)]


thirds.global_rng = False


class Shape(mk.Step):
    global_rng = False

    def __init__(self, size, buckets):
        self.size, self.buckets = size, buckets

    def __call__(self, sample, rng):
        if rng.random() < 0.05:
            raise mk.MediaError("spoilt")
        ids = [self.size] * int(rng.integers(1, 9))
        sample = sample | {"input_ids": ids, "labels": ids, "draw": sample.get("draw", -1)}
        return mk.Notes.add(sample, bucket=str(rng.choice(3, p=[0.6, 0.35, 0.05]))) if self.buckets else sample


def random_set(rng, streams):
    """A set, and the keys of its samples."""
    count = rng.randint(7, 16)
    kind = rng.choice(["listed", "listed", "nested", *["streamed"] * (3 * streams)])
    ds, names = (streamed if kind == "streamed" else listed)(count), [f"r{n}" for n in range(count)]
    if kind == "nested":  # it has extra copies of its own
        ds, names = mk.mix([ds, listed(3)], weights=[1, 1]), [*(f"0/{name}" for name in names), "1/r0", "1/r1", "1/r2"]
    if rng.random() < 0.4:
        return ds.flat_map(thirds), [f"{name}@{n}" for name in names for n in range(3)]
    return ds, names


def random_batching(rng):
    kind = rng.choice(["fixed", "buckets", "tokens", "packed"])
    limit = {"batch_tokens": rng.randint(10, 30)} if kind in ("tokens", "packed") else {"batch_size": rng.randint(1, 4)}
    options = limit | {"collate": mk.Collate(pad_id=0, pack=kind == "packed"), "group_window": rng.choice([3, 12])}
    return Shape(rng.randint(1, 99), kind == "buckets"), options


def summary(batches):
    return [(batch["key"], batch["input_ids"].tolist(), batch["draw"].tolist()) for batch in batches]


@pytest.mark.parametrize("seed", range(24))
def test_nothing_is_repeated_or_skipped_through_any_phases(seed):
    rng = random.Random(seed)
    streams = seed % 2
    sets = {name: random_set(rng, streams) for name in "abcd"}
    fixed = {"shuffle": rng.random() < 0.8, "shuffle_buffer": 4, "lanes": rng.choice([None, None, 2]), "seed": seed}
    fixed |= {"workers": 0, "uneven": "keep", "max_failure_rate": 1}
    names, weights, ranks, states = ["a", "b"], None, rng.choice([1, 2]), None
    given, failed, draws, phases = [], set(), {}, rng.randint(2, 5)
    for phase in range(phases):
        is_last = phase == phases - 1
        if not phase or is_last or rng.random() < 0.75:
            names = rng.sample(names := list("abcd"[: len(names) + (rng.random() < 0.4)]), len(names))
            weights = [rng.choice([1, 2, 5] if is_last or not n else [0, 1, 3]) for n in range(len(names))]
            weights = None if rng.random() < 0.2 else weights
        had_random_access = not states or states[0]["settings"]["records"] is not None
        if had_random_access or fixed["lanes"]:
            ranks = rng.choice([1, 2] if fixed["lanes"] else [1, 2, 3])
        shape, options = random_batching(rng)
        ds = mk.mix({name: sets[name][0] for name in names}, weights=weights).map(shape)
        # A phase ends with its steps, or is left before that.
        count, uses_its_steps = rng.choice([1, 2, 5, 12]) * 2, rng.random() < 0.3
        steps = None if is_last else 1000

        def start(rank, state, steps, ds=ds, options=options, ranks=ranks):
            loader = mk.Loader(ds, rank=rank, world_size=ranks, steps=steps, **options, **fixed)
            return loader if state is None else changed(loader, state)

        if uses_its_steps and steps:
            steps = saved(start(0, states, steps))["batches"] + count
        loaders, stops, cuts = [start(rank, states, steps) for rank in range(ranks)], [], []
        for loader in loaders:
            batches, between = [], []
            for batch in loader if is_last or uses_its_steps else islice(loader, count):
                batches.append(batch)
                between.append(saved(loader) if len(batches) == 1 else None)
            stops.append(saved(loader))
            cuts.append((batches, between[:1]))
            failed |= set(loader.report().failures.key)
        for rank, (batches, first) in enumerate(cuts):
            for key, draw in ((k, d) for batch in batches for k, d in zip(batch["key"], batch["draw"], strict=True)):
                assert draws.setdefault(key.partition("@")[0], int(draw)) == draw
                assert weights is None or weights[names.index(key[0])]
                given.append(key)
            assert all(batch["input_ids"].max() == shape.size for batch in batches)
            if first:  # an ordinary resume inside the phase
                resumed = start(rank, first[0], steps)
                assert summary([resumed.replay(json.loads(json.dumps(batches[-1].ticket)))]) == summary(batches[-1:])
                assert summary(islice(resumed, len(batches) - 1)) == summary(batches[1:])
                if not (is_last or uses_its_steps):
                    stops[rank] = saved(resumed) if len(batches) > 1 else stops[rank]
        states = stops
    settled = [*given, *failed]
    assert len(set(settled)) == len(settled)
    assert set(map(original, settled)) == {f"{name}/{key}" for name in names for key in sets[name][1]}
    assert set(Counter(key.partition("@")[0] for key in settled if "@" in key).values()) <= {3}


@pytest.mark.parametrize("source", [listed, streamed])
@pytest.mark.parametrize("shuffle", [False, True])
def test_each_set_keeps_its_order_and_gets_its_new_share(source, shuffle):
    sets, options = {"a": source(120), "b": source(120)}, {"shuffle": shuffle, "steps": 1000}
    unchanged = run(make(sets, [1, 1], **options), 110)
    given = run(loader := make(sets, [1, 1], **options), 10)
    paused = run(loader := changed(make(sets, [1, 0], batch_size=3, **options), saved(loader)), 5)
    last = run(changed(make(sets, [1, 3], batch_size=8, **options), saved(loader)), 8)
    assert (len(of("a", paused)), len(of("a", last)), len(of("b", last))) == (15, 16, 48)
    for name in sets:
        own = of(name, given + paused + last)
        assert own == of(name, unchanged)[: len(own)]


@pytest.mark.parametrize("ranks", [1, 3])
def test_records_that_came_least_often_come_first(ranks):
    sets, options = {"small": listed(10), "large": listed(47)}, {"shuffle": True, "steps": 1000, "batch_size": 1}
    old = [make(sets, [1, 2], rank=rank, world_size=ranks, **options) for rank in range(ranks)]
    counts = Counter(original(key) for loader in old for key in of("small", run(loader, 30 // ranks)))
    assert len(counts) < 10 and max(counts.values()) > 1
    for key in run(changed(make(sets, [1, 0], **options), list(map(saved, old))), 60):
        assert counts[original(key)] == min(counts[f"small/r{n}"] for n in range(10))
        counts[original(key)] += 1


@pytest.mark.parametrize("source", [listed, streamed])
def test_a_dataset_becomes_one_set_of_a_mix(source):
    given = run(old := mk.Loader(source(9), batch_size=2, shuffle=True, shuffle_buffer=4, workers=0), 2)
    loader = changed(make({"new": source(5), "old": source(9)}, shuffle=True), saved(old))
    with pytest.raises(TypeError, match="needs steps="):
        len(loader)
    everything = [*(f"new/r{n}" for n in range(5)), *(f"old/r{n}" for n in range(9))]
    assert sorted([f"old/{key}" for key in given] + keys(loader)) == everything
    assert sorted(keys(loader)) == everything and loader.report().epoch == 1


@pytest.mark.parametrize("limit", [{"steps": 3}, {"max_samples": 6}])
def test_after_the_last_step_the_sets_go_on_in_the_next_epoch(limit):
    given = keys(old := make({"a": listed(20)}, shuffle=True, **limit))
    loader = changed(make({"a": listed(20)}, shuffle=True, batch_size=1, **limit), saved(old))
    loader.set_epoch(1)
    later = keys(loader)
    assert given + later == keys(make({"a": listed(20)}, shuffle=True))[: 6 + len(later)]
    assert (loader.report().epoch, loader.report().delivered) == (1, limit.get("steps", 6))
    again = changed(make({"a": listed(20)}, shuffle=True, **limit), saved(old))
    assert keys(again) == keys(old)  # with no change, it is an ordinary resume


def test_after_a_whole_epoch_anything_may_change():
    keys(old := make({"a": listed(4)}))
    assert keys(loader := changed(make({"b": listed(3)}), saved(old))) == ["b/r0", "b/r1", "b/r2"]
    assert loader.report().epoch == 1


def test_ranks_in_different_laps_of_a_stream_share_out_the_later_ones():
    options = {"shuffle": True, "steps": 1000, "batch_size": 1, "world_size": 2}
    sets = {"a": streamed(12), "b": streamed(6)}
    old = [make(sets, [1, 0], rank=rank, **options) for rank in range(2)]
    given = run(old[0], 9) + run(old[1], 4)  # of 6 in each lap
    with pytest.raises(ValueError, match="depends on all ranks"):
        changed(make(sets, [2, 1], rank=0, **options), saved(old[0]))
    for rank, count in enumerate([15, 20]):
        later = run(changed(make(sets, [2, 1], rank=rank, **options), list(map(saved, old))), 40)
        given += of("a", later)[:count] + of("b", later)[:3]
    assert Counter(map(original, given)) == {f"a/r{n}": 4 for n in range(12)} | {f"b/r{n}": 1 for n in range(6)}


def test_a_change_while_the_last_children_are_shared_out():
    sets = {"a": listed(3).flat_map(lambda sample: [sample] * (20 if sample["key"] == "r0" else 1))}
    given = run(old := make(sets, lanes=2, batch_size=1), 8)
    assert all(lane["dealt"] for lane in saved(old)["lanes"].values())
    given += keys(changed(make(sets | {"b": listed(2)}, lanes=2, uneven="keep"), saved(old)))
    assert sorted(given) == sorted([*(f"a/r0@{n}" for n in range(20)), "a/r1@0", "a/r2@0", "b/r0", "b/r1"])


def test_a_paused_sets_begun_record_outlasts_the_sharing_out_of_children():
    sets = {name: listed(3).flat_map(lambda s: [s] * (20 if s["key"] == "r0" else 1)) for name in "ab"}
    given = run(loader := make(sets, [1, 0], lanes=2, batch_size=1), 2)
    given += run(loader := changed(make(sets, [0, 1], lanes=2, batch_size=1), saved(loader)), 8)
    assert all(lane["dealt"] for lane in saved(loader)["lanes"].values())
    given += keys(changed(make(sets, lanes=2, uneven="keep"), saved(loader)))
    assert sorted(given) == sorted(keys(make(sets)))


def test_pictures_from_shards_at_another_size_with_workers(tmp_path):
    for shard in range(3):
        write_tar(tmp_path / f"{shard}.tar", {f"{n}.jpg": picture(0, (16, 16 << (n % 3 == 0))) for n in range(6)})
    sets = {"streamed": mk.from_shards(tmp_path, stream=True), "indexed": mk.from_shards(tmp_path)}

    def loader(weights, resolution):
        ds = mk.mix(sets, weights=weights).map(mk.Bucket(resolution=resolution, multiple=4), mk.Decode())
        return mk.Loader(ds, batch_size=4, shuffle=True, shuffle_buffer=5, workers=2, executor="thread")

    given = run(old := loader([1, 2], 16), 3)
    assert old.report().pending
    batches = list(new := changed(loader([1, 1], 8), saved(old)))
    assert all(batch["image"][0, 0].numel() <= 64 for batch in batches)
    firsts = sorted(key for key in given + keys(batches) if "#" not in key)
    assert firsts == sorted(f"{name}/{shard}.tar/{n}" for name in sets for shard in range(3) for n in range(6))
    assert new.report().read == new.report().delivered == len(given + keys(batches))


def test_what_cannot_be_carried_over_is_refused():
    sets, options = {"a": listed(9), "b": listed(9).flat_map(thirds)}, {"shuffle": True, "steps": 50, "batch_size": 1}
    run(old := make(sets, [0, 1], **options), 4)
    with pytest.raises(ValueError, match=r"mix\.weights was \[0\.0, 1\.0\] and is \[1\.0, 1\.0\].*allow_changes=True"):
        make(sets, [1, 1], **options).load_state_dict(saved(old))
    for loader, words in (
        (make(sets, [1, 1], **options, seed=1), "seed was 0 and is 1"),
        (make(sets, [1, 1], **options | {"shuffle": False}), "shuffle was True"),
        (make(sets, [1, 1], **options, lanes=2), "lanes was None"),
        (make({"b": sets["b"]}, **options), "'a' is no longer in the mix. Keep it, with a weight of 0"),
        (make(sets | {"a": listed(8)}, [1, 1], **options), "'a' has other records"),
        (make(sets | {"b": listed(9).flat_map(lambda s: [s])}, [1, 1], **options), "the step that makes them"),
        (make(sets, [1, 1], **options | {"steps": 4}), "steps=4 counts from the start of the epoch"),
        (make(sets, [1, 1], **options, rank=0, world_size=2), "pass a list"),
        (mk.Loader(mk.mix(sets).take(9), **options), "it is from a mix"),
    ):
        with pytest.raises(ValueError, match=words):
            changed(loader, saved(old))
    run(old := make(sets, [1, 1], **options, rank=0, world_size=2), 1)
    with pytest.raises(ValueError, match="Pass the list of all their states"):
        changed(make(sets, [1, 2], **options, rank=0, world_size=2), saved(old))
    run(old := mk.Loader(sets["b"], workers=0, **options), 1)
    with pytest.raises(ValueError, match="as a mix of one set"):
        changed(make({"b": sets["b"]}, **options), saved(old))
    with pytest.raises(ValueError, match="could be the set 'a' or 'b'"):
        changed(make(sets, **options), saved(old))
    run(old := make({"a": streamed(9)}, **options), 1)
    with pytest.raises(ValueError, match="shuffle_buffer was"):
        changed(make({"a": streamed(9)}, **options, shuffle_buffer=5), saved(old))
    with pytest.raises(ValueError, match="with a stream"):
        changed(make({"a": streamed(9)}, **options | {"batch_size": 2}, rank=0, world_size=2), [saved(old)])
    for weights in ([0, 0], [1, -1]):
        with pytest.raises(ValueError, match="above 0"):
            mk.mix(sets, weights=weights)


def test_contents_are_compared_set_by_set():
    def sets(text):
        return {"a": mk.from_stream(lambda: ({"key": str(n), "text": text} for n in range(6)))}

    run(old := make(sets("old")), 1)
    assert keys(changed(make({"b": listed(1)} | sets("old")), saved(old))) == ["b/r0", "a/2", "a/3", "a/4", "a/5"]
    with pytest.raises(ValueError, match="the contents are not"):
        changed(loader := make({"b": listed(1)} | sets("new")), saved(old))
    loader.load_state_dict(saved(old), allow_changes=True, check_contents=False)
    assert keys(loader) == ["b/r0", "a/2", "a/3", "a/4", "a/5"]


@pytest.mark.parametrize("source", [listed, streamed])
def test_a_ticket_of_another_phase_is_refused(source):
    sets = {"a": source(9), "b": source(9)}
    before = next(iter(old := make(sets, [1, 1]))).ticket
    after = next(iter(new := changed(make(sets, [1, 2]), saved(old))))
    with pytest.raises(ValueError, match="this ticket is from a loader"):
        new.replay(before)
    with pytest.raises(ValueError, match="has not been in"):
        make(sets, [1, 2]).replay(after.ticket)
    assert changed(make(sets, [1, 2]), saved(old)).replay(after.ticket)["key"] == after["key"]


@pytest.mark.parametrize("pack", [False, True])
def test_the_report_gives_each_sets_shares(pack):
    short = mk.from_items([{"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}] * 8)
    long = mk.from_items([{"input_ids": [1] * 6, "labels": [1] * 6}] * 8)
    sets, options = {"short": short, "long": long, "idle": short}, {"collate": mk.Collate(pad_id=0, pack=pack)}
    run(old := make(sets, [1, 0, 0], **options), 2)
    run(loader := changed(make(sets, [1, 1, 0], **options), saved(old)), 2)
    tokens = 10 if pack else 12
    assert loader.report().sets.to_dict("list") == {
        "samples": [6, 2, 0],
        "sample_share": [0.75, 0.25, 0],
        "learned_tokens": [6, tokens, 0],
        "token_share": [6 / (6 + tokens), tokens / (6 + tokens), 0],
    }
    assert "samples by set: short 75.0%, long 25.0%, idle 0.0%" in repr(loader.report())
    assert "learned tokens by set" in loader.report()._repr_html_()
    assert mk.Loader(short).report().sets.empty


def stored_run(source, weights):
    sets = {"a": source(9).flat_map(thirds), "b": listed(12)}
    return make(sets, weights, shuffle=True, steps=20, lanes=2)


@pytest.mark.parametrize("source", [listed, streamed])
def test_a_stored_phase_goes_on_as_it_did(source):
    stored = json.loads((STORED / "loader_states_v4.json").read_text())[source.__name__]
    (loader := stored_run(source, [1, 2])).load_state_dict(stored["state"])
    assert keys(loader) == stored["rest"]
    assert loader.replay(stored["ticket"])["key"] == stored["rest"][-2:]


def test_an_older_state_takes_other_limits_and_no_other_mixture():
    from test_compatibility import split_squares, squares

    stored = json.loads((STORED / "loader_states_v1.json").read_text())
    ds = squares().repeat(2).map(mk.Decode(size=4))
    loader = changed(mk.Loader(ds, batch_size=3, shuffle=True, workers=0), stored["states"])
    assert sorted(keys(loader) + stored["delivered"]) == sorted([*"01234", *(f"{n}#1" for n in range(5))])
    with pytest.raises(ValueError, match="too old to say which sets"):
        changed(make({"a": ds}, shuffle=True), stored["states"])
    stored = json.loads((STORED / "loader_states_v2.json").read_text())
    loader = mk.Loader(split_squares().repeat(2), shuffle=True, lanes=2, uneven="keep", workers=0)
    given = keys(changed(loader, stored["states"])) + stored["delivered"]
    assert sorted(given) == sorted(f"{n}{copy}@{half}" for n in range(5) for copy in ("", "#1") for half in (0, 1))


def test_two_real_ranks_with_their_own_states(tmp_path):
    isolated([sys.executable, Path(__file__).with_name("programs") / "phases.py"], tmp_path)
    ranks = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2)]
    assert sorted(key for rank in ranks for key in rank["keys"]) == sorted(f"{s}/{n}" for s in "abc" for n in range(20))
    assert ranks[0]["samples"] == ranks[1]["samples"] == {"a": 20, "b": 20, "c": 20}
