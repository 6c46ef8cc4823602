"""What users wrote against a release, and stored with it, keeps working. Add to `stored`; never change it."""

import inspect
import json
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import as_when_cached, keys

import mediakit as mk
from mediakit.sources.containers.shard_index import ShardIndex

STORED = Path(__file__).with_name("stored")


def parameters(function):
    """Each as `name`, `*name` if it is keyword-only, and with its default."""
    for name, p in inspect.signature(function).parameters.items():
        if not name.startswith("_") and name != "self":
            star = {p.KEYWORD_ONLY: "*", p.VAR_POSITIONAL: "...", p.VAR_KEYWORD: "**"}.get(p.kind, "")
            yield star + name + ("" if p.default is p.empty else re.sub(r"<.*>", "...", f"={p.default!r}"))


def public_api():
    api = {}
    for module in (mk, mk.clips, mk.controls, mk.recipes):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            api[path] = list(parameters(value)) if callable(value) and value is not mk.Batch else []
            for owner in (kind for kind in getattr(value, "__mro__", ()) if kind.__module__.startswith("mediakit")):
                for member, thing in vars(owner).items():
                    if not member.startswith("_") and isinstance(thing, property | classmethod | type(parameters)):
                        api[f"{path}.{member}"] = (
                            [] if isinstance(thing, property) else list(parameters(getattr(value, member)))
                        )
    return api


def accepts_the_same_calls(then, now):
    """Old parameters keep their defaults and, if positional, their places. New ones are optional."""
    then, now = ([re.sub(r"mediakit/[\w.]+", "mediakit/VERSION", p) for p in each] for each in (then, now))
    now = [name if (name := p.partition("=")[0]) in then else p for p in now]  # a required one may get a default
    positional = [p for p in then if not p.startswith("*")]
    added = [p for p in now if p not in then]
    optional = all("=" in p or p.startswith(("**", "...")) for p in added)
    return now[: len(positional)] == positional and set(then) <= set(now) and optional


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        (["a", "b=1", "*agent='mediakit/0.2.0'", "*new=None"], True),
        (["a", "b=1", "new=2", "*agent='mediakit/0.1.0'"], True),
        (["a", "new=2", "b=1", "*agent='mediakit/0.1.0'"], False),
        (["a", "b=2", "*agent='mediakit/0.1.0'"], False),
        (["a", "b=1", "*agent='mediakit/0.1.0'", "*needed"], False),
        (["a", "b=1"], False),
        (["a=0", "b=1", "*agent='mediakit/0.1.0'"], True),
        (["a", "b", "*agent='mediakit/0.1.0'"], False),
    ],
)
def test_what_counts_as_compatible(now, expected):
    assert accepts_the_same_calls(["a", "b=1", "*agent='mediakit/0.1.0'"], now) == expected


def test_the_released_names_and_signatures_still_hold():
    api, released = public_api(), json.loads((STORED / "public_api.json").read_text())
    assert not released.keys() - api.keys()
    options = released["mediakit.Loader"]  # The changelog gives this change of a default.
    options[options.index("*uneven='stop'")] = "*uneven=None"
    assert {name: api[name] for name, then in released.items() if not accepts_the_same_calls(then, api[name])} == {}


def test_the_notes_that_the_released_pages_use():
    notes = {"crop": mk.Placement((4, 4), (2, 2)), "bucket": "wide", "frames": 8, "pad_id": 0, "own": {"a": 1}}
    assert {name: getattr(mk.Notes.of(mk.Notes.add({}, **notes)), name) for name in notes} == notes


def test_what_the_released_pages_import_is_there():
    for module, names in json.loads((STORED / "page_imports.json").read_text()).items():
        assert all(hasattr(import_module(module), name) for name in names), module


def test_the_import_is_lazy_and_the_names_are_visible_to_a_type_checker(tmp_path):
    heavy = "{'torch', 'transformers', 'pandas', 'matplotlib', 'numpy', 'ipywidgets'}"
    subprocess.run([sys.executable, "-c", f"import sys, mediakit; assert not {heavy} & set(sys.modules)"], check=True)
    source = Path(mk.__file__).read_text().partition("if TYPE_CHECKING:")[2].partition("_HOMES")[0]
    assert set(re.findall(r"import (\w+) as \1", source)) == set(mk.__all__) <= set(dir(mk))


@pytest.mark.parametrize(
    ("module", "extra", "use"),
    [
        ("ray", "ray", lambda: mk.Loader(mk.from_items([{}]), executor="ray")),
        ("decord", "decord", lambda: mk.Video(b"\0\0\0\x18ftypisom", backend="decord")),
        ("s3fs", "s3", lambda: mk.from_shards("s3://data/*.tar")),
        ("datasets", "datasets", lambda: mk.from_table("someone/photos", split="train")),
    ],
)
def test_a_missing_extra_is_named(monkeypatch, module, extra, use):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"`{extra}` extra"):
        use()


def squares():
    """Five PNG files, of the levels 0, 10, ..., 40."""
    return mk.from_items(
        {"image": path.read_bytes(), "caption": path.stem} for path in sorted(STORED.glob("squares/*.png"))
    )


def test_loader_states_of_two_ranks():
    states = json.loads((STORED / "loader_states_v1.json").read_text())
    loader = mk.Loader(
        squares().repeat(2).map(mk.Bucket(resolution=8, multiple=8), mk.Decode()), batch_size=2, shuffle=True, workers=0
    )
    loader.load_state_dict(states["states"])
    assert sorted(keys(loader) + states["delivered"]) == sorted([*"01234", *(f"{n}#1" for n in range(5))])


def halves(sample):
    return [sample | {"half": half} for half in (0, 1)]


halves.version = 1


def split_squares():
    return squares().map(mk.Decode()).flat_map(halves)


def in_lanes(**options):
    return mk.Loader(
        split_squares().repeat(2), batch_size=3, shuffle=True, lanes=2, uneven="keep", workers=0, **options
    )


def test_states_with_lanes_and_children_and_their_tickets():
    stored, loader = json.loads((STORED / "loader_states_v2.json").read_text()), in_lanes()
    loader.load_state_dict(stored["states"])
    everything = [f"{n}{copy}@{half}" for n in range(5) for copy in ("", "#1") for half in (0, 1)]
    assert sorted(keys(loader) + stored["delivered"]) == sorted(everything)
    assert keys(map(loader.replay, json.loads((STORED / "tickets_v1.json").read_text()))) == stored["delivered"]


def test_a_cache_of_children_is_served_as_it_is(tmp_path, monkeypatch):
    as_when_cached(monkeypatch, "0.2.0")
    encoders = {"latents": mk.Encoder(lambda: pytest.fail("it was loaded"), version=1)}
    folder = shutil.copytree(STORED / "cache_v1_children", tmp_path / "cache")
    served = mk.cache(split_squares().take(2), folder, encoders=encoders, workers=0, progress=False)
    found = [(s["key"], s["half"], round(float(s["latents"] + 1) * 127.5)) for s in served]
    assert found == [(f"{n}@{half}", half, 10 * n) for n in range(2) for half in (0, 1)]


def with_live_captions(folder, load):
    tagged = squares().take(2).map(mk.Decode(), mk.Captions(trigger="ohwx", dropout=0.5))
    encoders = {"latents": mk.Encoder(load, version=1, unconditional="noise", pool=2)}
    return mk.cache(tagged, folder, encoders=encoders, workers=0, progress=False)


def test_a_cache_with_live_captions_and_a_pool(tmp_path):
    folder = shutil.copytree(STORED / "cache_v1_captions", tmp_path / "cache")
    loader = mk.Loader(with_live_captions(folder, lambda: pytest.fail("it was loaded")), collate=list, workers=0)
    served = [sample for _ in range(12) for (sample,) in loader]
    assert [round(float(s["latents"] + 1) * 127.5) for s in served] == [0, 10] * 12
    assert len({s["caption"] for s in served[::2]}) == len({float(s["latents_unconditional"]) for s in served}) == 2


def test_a_shard_folder_that_was_cut_short_is_finished(tmp_path):
    folder = shutil.copytree(STORED / "shards_v1", tmp_path / "out")
    manifest = pd.read_parquet(folder / "manifest.parquet")
    assert manifest[["key", "shard", "caption"]].values.tolist() == [
        [str(n), f"shard-00000{n // 3}.tar", str(n)] for n in range(5)
    ]
    for name in ("manifest.parquet", "shard-000001.tar", ".mediakit/000001.jsonl"):
        (folder / name).unlink()
    ran = []
    mk.write_shards(squares().map(lambda s: ran.append(s["key"]) or s), folder, max_count=3, workers=0, progress=False)
    assert ran == ["3", "4"] and [s["image"] for s in mk.from_shards(folder)] == [s["image"] for s in squares()]


def test_shards_of_spans():
    ds = mk.from_shards(STORED / "shards_v1_spans").map(mk.Decode(clips=slice(None)))
    levels = [(s["video"].frames.float().mean((1, 2, 3)) / 10).round().mul(10).tolist() for s in ds]
    assert levels == [[50, 60, 70, 80, 90], [120, 130, 140]]
    assert ds[1]["source_span"] == {"start": 2.4, "end": 3}


def test_a_shard_index_is_used_as_it_is(tmp_path):
    tar = str(STORED / "shards_v1/shard-000000.tar")
    ShardIndex(tar, tmp_path)
    (index,) = tmp_path.iterdir()
    index.write_bytes(stored := (STORED / "shard_index_v1").read_bytes())
    before = index.stat().st_ino
    samples = list(mk.from_shards(tar, index_folder=tmp_path))
    assert [s["image"] for s in samples] == [s["image"] for s in squares().take(3)]
    assert (index.stat().st_ino, index.read_bytes()) == (before, stored)


@pytest.mark.parametrize("version", [mk.__version__, "a later one"])
def test_a_cache_needs_no_model(tmp_path, monkeypatch, version):
    monkeypatch.setattr("mediakit.stored.cache.cache.__version__", version)
    encoders = {"latents": mk.Encoder(lambda: pytest.fail("it was loaded"), version=1)}
    folder = shutil.copytree(STORED / "cache_v1", tmp_path / "cache")
    served = mk.cache(squares().map(mk.Decode()), folder, encoders=encoders, workers=0, progress=False)
    torch.testing.assert_close(
        torch.stack([sample["latents"] for sample in served]), torch.arange(0, 50, 10) / 127.5 - 1
    )


def test_a_generated_control_is_not_made_again(tmp_path):
    folder, ds = (
        shutil.copytree(STORED / "controls_v1", tmp_path / "controls"),
        mk.from_folder(STORED / "squares").take(1),
    )
    assert (
        mk.controls.generate(ds, folder, lambda image: pytest.fail("it was made"), version=1, progress=False).delivered
        == 1
    )
    assert ds.map(mk.Companions("control", folder), mk.Decode())[0]["control"].min() == 255
