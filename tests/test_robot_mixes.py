"""Mixes of robots that differ: padding, masks, statistics, and what is refused."""

import json

import numpy as np
import pytest
import torch

import mediakit as mk
from mediakit.testing.robots import write_episodes

QUIET = {"workers": 0, "progress": False}
WINDOWS = {"action": [0, 1], "top": [-1, 0]}
SMALL = np.arange(8, dtype=np.float32).reshape(4, 2)
LARGE = 100 + np.arange(18, dtype=np.float32).reshape(6, 3)


def grey(count, level, size=(16, 16)):
    return np.full((count, *size, 3), level, np.uint8)


def written(folder, fps=10, joints=None, **fields):
    write_episodes(folder, [fields | {"task": "<b>reach</b>"}], fps)
    info = json.loads((folder / "meta/info.json").read_text())
    info["features"].get("action", {})["names"] = joints
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    home = tmp_path_factory.mktemp("robots")
    more = {"wrist": grey(6, 150), "force": LARGE[:, :2], "reward": LARGE[:, 0]}
    return (
        written(home / "small", 10, ["x", "y"], action=SMALL, top=grey(4, 50)),
        written(home / "large", 20, {"motors": ["x", "y", "z"]}, action=LARGE, front=grey(6, 100, (16, 32)), **more),
    )


@pytest.fixture
def pair(roots):
    windows = WINDOWS | {"wrist": [0, 1], "force": [0, 1]}
    large = mk.from_lerobot(roots[1], windows=windows, names={"front": "top"}, fps=10)
    return mk.from_lerobot(roots[0], windows=WINDOWS), large


DECODE = mk.Decode(size=8)
WAYS = {
    "decoded after": lambda a, b, _: mk.mix([a, b]).map(DECODE),
    "decoded before": lambda a, b, _: mk.mix([a.map(DECODE), b.map(DECODE)]),
    "cropped before": lambda a, b, _: mk.mix([own.map(mk.RandomResizedCrop(8)) for own in (a, b)]).map(mk.Decode()),
    "cached after": lambda a, b, home: mk.cache(mk.mix([a, b]).map(DECODE), home, **QUIET),
    "cached before": lambda a, b, home: mk.mix([mk.cache(a.map(DECODE), home, **QUIET), b.map(DECODE)]),
    "nested": lambda a, b, _: mk.mix([a.take(2), mk.mix([a.subset("end:2"), b])]).map(DECODE),
    "streams": lambda a, b, _: mk.mix([a.repeat().take(4), b]).map(DECODE),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_batch_has_the_same_fields_and_shapes(pair, way, tmp_path):
    ds = WAYS[way](*pair, tmp_path)
    batches = list(mk.Loader(ds, batch_size=2, workers=int(way == "decoded before"), normalize=(0, 1)))
    forms = [{n: (v.shape, v.dtype) if torch.is_tensor(v) else list for n, v in own.items()} for own in batches]
    assert len(batches) == 5 and all(form == forms[0] for form in forms)
    small, large = batches[0], batches[2]
    assert small["action"][0].tolist() == [[0, 1, 0], [2, 3, 0]] and small["action_mask"][0].tolist() == [1, 1, 0]
    assert large["action"][0].tolist() == LARGE[[0, 2]].tolist() and large["action_mask"].all()
    assert small["wrist"].shape == (2, 2, 3, 8, 8) and small["wrist_is_pad"].all() and "top_present" not in small
    for name in ("wrist", "wrist_present", "force", "force_mask", "reward", "reward_present"):
        assert not small[name].any() and large[name].all(), name
    assert 255 * large["wrist"].mean() == pytest.approx(150, abs=2)


def test_a_cache_of_a_mix_sees_that_the_padding_has_changed(pair, tmp_path):
    small, large = (ds.map(DECODE) for ds in pair)
    assert mk.cache(mk.mix([small, large]), tmp_path, **QUIET)[0]["action"].shape == (2, 3)
    wider = large.map(lambda sample: sample | {"action": sample["action"].repeat(1, 2)})
    assert mk.cache(mk.mix([small, wider]), tmp_path, **QUIET)[0]["action"].shape == (2, 6)


def test_statistics_are_blind_to_the_padding(roots, monkeypatch):
    both = mk.mix([mk.from_lerobot(roots[0]), mk.from_lerobot(roots[1], names={"front": "top"})]).map(DECODE)
    made = mk.statistics(both.map(lambda sample: sample), ["action", "force", "reward", "wrist"], **QUIET)
    assert 255 * made["wrist"]["min"].min() == pytest.approx(150, abs=2)
    monkeypatch.setattr("mediakit.stored.statistics.Passes", None)  # no sample may be made
    columns = [np.append(SMALL[:, 0], LARGE[:, 0]), np.append(SMALL[:, 1], LARGE[:, 1]), LARGE[:, 2]]
    for figures in (made, mk.statistics(both, ["action", "force", "reward"])):
        assert figures["action"]["q10"] == pytest.approx([np.quantile(own, 0.1) for own in columns])
        assert figures["force"]["min"].tolist() == [100, 101] and figures["reward"]["mean"] == 107.5


def test_normalising_leaves_the_padding_at_0(pair):
    both = mk.mix(pair).map(DECODE)
    normalize = mk.Normalize(mk.statistics(both, ["action", "force", "reward"]), "min_max")
    (raw,) = mk.Loader(both, batch_size=10, workers=0)
    for ds, after in ((both.map(normalize), []), (both, [normalize])):
        (batch,) = mk.Loader(ds, batch_size=10, workers=0, after=after)
        assert batch["action"][[0, 9], 0].tolist() == [[-1, -1, 0], [1, 1, 1]] and not batch["force"][:4].any()
        assert batch["reward"].tolist() == pytest.approx([0, 0, 0, 0, -1, -0.6, -0.2, 0.2, 0.6, 1])
        assert all(normalize.undo(batch)[name].allclose(raw[name], atol=1e-4) for name in ("action", "reward"))
    each = mk.mix([ds.map(mk.Normalize(mk.statistics(ds, "action"), "min_max")) for ds in pair])
    assert [each[n]["action"][0].tolist() for n in (0, 3, 4)] == [[-1, -1, 0], [1, 1, 0], [-1, -1, -1]]


def test_a_robot_is_padded_when_its_inner_mix_starts_with_other_data(pair):
    inner = mk.mix([mk.from_items([{"a": 1}] * 3), pair[0]])
    actions = [sample["action"] for sample in mk.mix([inner, pair[1]]) if "action" in sample]
    assert len(actions) == len(SMALL) + len(LARGE)
    assert {tuple(action.shape) for action in actions} == {(2, 3)}


def test_sets_that_agree_and_other_data_gain_no_step(pair):
    for ds in (mk.mix([pair[0], pair[0].take(2)]), mk.mix([pair[0], mk.from_items([{"a": 1}])])):
        assert "pad_fields" not in [step.step_name for step in ds.steps]


@pytest.mark.parametrize(
    ("fields", "options", "text"),
    [
        ({"fps": 20}, {}, r"different rates \(10 in 'a', 20 in 'b'\).*fps="),
        ({}, {"windows": {"action": [0, 2], "top": [-1, 0]}}, r"'action' is the window \[0, 1\] in 'a'.*windows="),
        ({}, {"windows": {"action": [0, 1]}}, "'top' is the window .* and one frame in 'b'"),
        ({}, {"names": {"top": "side"}}, r"no camera in common: 'a' has \['top'\] and 'b' has \['side'\].*names="),
        ({}, {"names": {"action": "actions"}}, "no 'action' in common: 'b' has .*actions.*names="),
        ({"action": SMALL.astype(int)}, {}, r"'action' is float32 \[2\] in 'a' and int64 \[2\] in 'b'"),
        ({"action": SMALL[:, 0]}, {}, r"float32 \[2\] in 'a' and float32 \[\] in 'b'"),
        ({"joints": ["y", "x"]}, {}, "joints of 'action' are in different orders.*joints="),
        ({"joints": {"x": 1, "y": 0}}, {}, "different orders"),
        ({"joints": ["y", "x"]}, {"joints": {"action": ["z"]}}, "the set has y, x"),
    ],
)
def test_what_does_not_fit_is_refused(pair, tmp_path, fields, options, text):
    root = written(tmp_path, **{"action": SMALL, "top": grey(4, 0)} | fields)
    with pytest.raises(ValueError, match=text):
        mk.mix({"a": pair[0], "b": mk.from_lerobot(root, **{"windows": WINDOWS} | options)})


def test_cameras_must_come_to_one_size(pair):
    with pytest.raises(ValueError, match="differ in the size of 'top'; give Decode a size="):
        mk.mix(pair).map(mk.Decode())[0]
    with pytest.raises(ValueError, match="give each Decode the same size="):
        mk.mix([ds.map(mk.Decode()) for ds in pair])
    with pytest.raises(ValueError, match="'top' is decoded in '0' and not decoded in '1'"):
        mk.mix([pair[0].map(DECODE), pair[1]])


def test_joints_can_be_put_in_one_order(pair, tmp_path):
    root = written(tmp_path, joints=["y", "x"], action=SMALL, top=grey(4, 0))
    (root / "meta/stats.json").write_text(json.dumps({"action": {"min": [0, 1], "count": [4]}}))
    turned = mk.from_lerobot(root, windows=WINDOWS, joints={"action": ["x", "y"]})
    assert mk.mix([pair[0], turned])[4]["action"].tolist() == [[1, 0], [3, 2]]
    for stored in (False, True):
        assert mk.statistics(turned, "action", stored=stored)["action"]["min"].tolist() == [1, 0]
