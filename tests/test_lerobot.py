"""LeRobot sets: each value by construction, and the faults of real sets."""

import io
import json
import os
import shutil
import subprocess
import sys
from hashlib import sha1

import av
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from aiohttp import web
from PIL import Image
from pyarrow import parquet
from torchvision.transforms import v2

import mediakit as mk
from mediakit.testing.robots import write_episodes
from mediakit.testing.server import serve_with

QUIET = {"workers": 0, "progress": False}
LENGTHS, TOP, WRIST = (5, 9, 4, 7), "observation.images.top", "observation.images.wrist"
STARTS = np.cumsum([0, *LENGTHS])
EPISODES = "meta/episodes/chunk-000/file-000.parquet"


def numbered(number):
    """Each frame shows its index in the set: as a grey level, or as 250 less that."""
    index = np.arange(STARTS[number], STARTS[number + 1])
    greys = np.broadcast_to((10 * index)[:, None, None, None], (len(index), 32, 48, 3)).astype(np.uint8)
    action = np.stack([index, -index, 0 * index + 7], 1).astype(np.float32)
    return {
        "action": action,
        "next.done": index == index[-1],
        TOP: greys,
        WRIST: 250 - greys,
        "task": f"task {number % 2}",
    }


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    episodes = [numbered(number) for number in range(4)]
    return {
        version: write_episodes(tmp_path_factory.mktemp("robot"), episodes, 30, version) for version in ("v2.1", "v3.0")
    }


@pytest.fixture
def v3(made, tmp_path):
    return shutil.copytree(made["v3.0"], tmp_path / "v3")


@pytest.fixture
def v2_1(made, tmp_path):
    return shutil.copytree(made["v2.1"], tmp_path / "v2")


def shown(pictures):
    return (pictures.float().mean((-1, -2, -3)) / 10).round().long().tolist()


def edit(path, change):
    table = pd.read_parquet(path)
    change(table)
    table.to_parquet(path)


def edit_info(root, change):
    info = json.loads((root / "meta/info.json").read_text())
    change(info)
    (root / "meta/info.json").write_text(json.dumps(info))


def outcomes(root, **options):
    """The reason of each episode that fails. Every other frame must be right."""
    loader = mk.Loader(mk.from_lerobot(root, **options).map(mk.Decode()), batch_size=8, workers=0, max_failure_rate=1)
    delivered = set()
    for batch in loader:
        assert shown(batch[TOP]) == batch["index"].tolist() == [25 - own for own in shown(batch[WRIST])]
        delivered |= set(batch["episode_index"].tolist())
    failed = {int(row.key[8:14]): row.reason for row in loader.report().failures.itertuples()}
    assert delivered == set(range(4)) - failed.keys()
    return failed


pytestmark = pytest.mark.filterwarnings("ignore:skipped", "ignore:.*samples failed")


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_each_window_has_its_rows_and_frames_and_is_padded_within_its_episode(made, version):
    windows = {"action": range(-1, 6), TOP: [-3, 0], "next.done": [2]}
    ds = mk.from_lerobot(made[version], windows=windows).map(mk.Decode())
    (batch,) = mk.Loader(ds, batch_size=25, workers=1)
    index, episode = np.arange(25), np.arange(4).repeat(LENGTHS)
    first, last = STARTS[episode][:, None], STARTS[episode + 1][:, None] - 1
    got = {"action": batch["action"][..., 0].tolist(), TOP: shown(batch[TOP])}
    for name, offsets in windows.items():
        wanted = index[:, None] + offsets
        assert batch[f"{name}_is_pad"].tolist() == ((wanted < first) | (wanted > last)).tolist()
        assert got.get(name, wanted.clip(first, last).tolist()) == wanted.clip(first, last).tolist()
    assert batch["next.done"].tolist() == (index[:, None] + 2 >= last).tolist()
    assert shown(batch[WRIST]) == (25 - index).tolist() and batch[WRIST].shape == (25, 3, 32, 48)
    assert batch["task"] == batch["caption"] == [f"task {number % 2}" for number in episode]
    assert batch["key"][6] == "episode_000001/000001" and batch["frame_index"][6] == 1
    assert (batch["timestamp"].dtype, batch["index"].dtype) == (torch.float32, torch.int64)


def test_episodes_can_be_chosen_trimmed_and_renamed(made):
    options = {"names": {TOP: "front", "action": "act"}, "cameras": [TOP], "windows": {"act": [-1, 0, 1]}, "fps": 15}
    ds = mk.from_lerobot(made["v3.0"], episodes={3: slice(None, 1), 1: slice(2, -3)}, **options).map(mk.Decode())
    assert [sample["act"][:, 0].tolist() for sample in ds] == [[7, 7, 9], [7, 8, 10], [7, 9, 10], [8, 10, 10], [18] * 3]
    assert shown(ds[0]["front"]) == 7 and WRIST not in ds[0] and ds[0]["act_is_pad"].tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"windows": {"actions": [0]}}, "names 'actions', and the set has"),
        ({"windows": {"action": [0.0, 0.1]}}, "whole numbers of frames, not seconds"),
        ({"episodes": {1: slice(20, None)}}, "keeps none of the 9 frames"),
        ({"episodes": [4]}, "no episode 4"),
        ({"cameras": ["action"]}, "no camera"),
        ({"names": {TOP: WRIST}}, "two fields one name"),
        ({"fps": 20}, "do not lie at 20"),
    ],
)
def test_bad_options(made, options, text):
    with pytest.raises((TypeError, ValueError), match=text):
        mk.from_lerobot(made["v3.0"], **options)


def test_a_missing_or_short_video_fails_its_episode_alone(v2_1):
    videos = v2_1 / "videos/chunk-000" / TOP
    shutil.copy(videos / "episode_000002.mp4", videos / "episode_000003.mp4")
    (videos / "episode_000000.mp4").unlink()
    assert outcomes(v2_1) == {0: "not_found", 3: "out_of_sync"}


@pytest.mark.parametrize(("number", "frames", "failing"), [(1, 1, {1}), (2, -1, {2}), (3, 1, {3}), (1, 0.4, set())])
def test_an_offset_that_is_off_by_a_frame_fails_its_episode(v3, number, frames, failing):
    def shift(table):
        table.loc[number, f"videos/{TOP}/from_timestamp"] += frames / 30

    edit(v3 / EPISODES, shift)
    assert outcomes(v3) == dict.fromkeys(failing, "out_of_sync")


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_timestamps_may_jitter_but_not_start_a_frame_late(made, tmp_path, version):
    root = shutil.copytree(made[version], tmp_path / "set")

    def move(table):
        late = table["episode_index"] == 1
        table["timestamp"] = (table["frame_index"] + np.where(late, 1, 0.4 * (-1) ** table["index"])) / 30
        del table["frame_index"]

    for path in root.glob("data/*/*.parquet"):
        edit(path, move)
    assert outcomes(root) == {1: "out_of_sync"} and outcomes(root, timestamps=False) == {}


def test_metadata_that_does_not_fit_the_rows(v3):
    def spoil(table):
        table["data/file_index"] = [0, 9, None, 0]  # stale, which LeRobot never notices
        table.loc[3, "length"] = 6
        table.loc[0, f"videos/{WRIST}/file_index"] = None

    edit(v3 / EPISODES, spoil)
    assert outcomes(v3) == {0: "bad_episode", 3: "bad_episode"}


def test_a_damaged_file_and_an_empty_cell_fail_by_name(v2_1):
    (v2_1 / "data/chunk-000/episode_000002.parquet").write_bytes(b"PAR1 cut off")
    assert outcomes(v2_1) == {2: "corrupt"}
    table = parquet.read_table(path := v2_1 / "data/chunk-000/episode_000000.parquet")
    cells = pa.array([None, *table["action"].to_pylist()[1:]], table["action"].type)
    parquet.write_table(table.drop_columns("action").append_column("action", cells), path)
    assert mk.from_lerobot(v2_1)[1]["action"].tolist() == [1, -1, 7]
    with pytest.raises(mk.MediaError, match=r"'action' is not float32 \[3\]"):
        mk.from_lerobot(v2_1)[0]


def test_the_faults_of_a_converted_set(v2_1):
    def spoil(info):
        info["features"]["observation.images.unused"] = info["features"][TOP]
        info["chunks_size"] = 1000.0
        info["data_path"] = info["data_path"].replace("episode_chunk", "episode_index")

    edit_info(v2_1, spoil)
    with pytest.warns(UserWarning, match="declares the camera 'observation.images.unused'"):
        assert outcomes(v2_1) == {}
    edit_info(v2_1, lambda info: info.update(video_path="../{video_key}.mp4"))
    with pytest.raises(mk.MediaError, match="leads out of the set's folder"):
        mk.from_lerobot(v2_1)
    edit_info(v2_1, lambda info: info.update(storage_format="lance"))
    with pytest.raises(mk.MediaError, match="in lance"):
        mk.from_lerobot(v2_1)


def png(array):
    Image.fromarray(array).save(file := io.BytesIO(), "PNG")
    return {"bytes": file.getvalue(), "path": "gone.png"}


def add_pictures_and_depth(v3):
    def add(table):
        table["still"] = [png(np.full((8, 12, 3), 10 * n, np.uint8)) for n in range(25)]
        table["near"] = [png(np.full((8, 12), 2001 * n, np.uint16)) for n in range(25)]

    def declare(info):
        info["features"]["still"] = {"dtype": "image", "shape": [3, 8, 12]}
        info["features"]["near"] = {"dtype": "image", "shape": [8, 12, 1], "info": {"is_depth_map": True}}
        info["features"][TOP] |= {
            "info": {"video.is_depth_map": True, "video.depth_max": 4.105, "video.use_log": False}
        }

    edit(v3 / "data/chunk-000/file-000.parquet", add)
    edit_info(v3, declare)
    with av.open(v3 / f"videos/{TOP}/chunk-000/file-000.mp4", "w", "matroska") as container:
        stream = container.add_stream("ffv1", 30)
        stream.height, stream.width, stream.pix_fmt = 32, 48, "gray12le"
        for n in range(25):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((32, 48), 160 * n, np.uint16), "gray12le")))
        container.mux(stream.encode())


def test_pictures_in_parquet_and_depth(v3, tmp_path):
    add_pictures_and_depth(v3)
    ds = mk.from_lerobot(v3, windows={"still": [-9, 1, 1], TOP: [0, 1]}).map(mk.Decode(size=(8, 12)))
    for own in (ds, mk.cache(ds, tmp_path / "kept", **QUIET)):
        (batch,) = mk.Loader(own, batch_size=25, workers=0)
        assert shown(batch["still"][6]) == [5, 7, 7] and batch["near"][:, 0, 0, 0].tolist() == list(
            range(0, 50025, 2001)
        )
        assert batch[TOP].shape == (25, 2, 1, 8, 12) and batch[TOP][6, :, 0, 0, 0].tolist() == [970, 1130]
        assert isinstance(batch[TOP], mk.Depth)


def episodes_in(ds):
    return np.bincount([sample["episode_index"] for sample in ds], minlength=4).tolist()


def test_an_episode_stays_whole(made, tmp_path):
    ds = mk.from_lerobot(made["v3.0"])
    for own in (ds, mk.cache(ds.map(mk.Decode(size=8)), tmp_path, **QUIET), ds.repeat(2).take(25)):
        train, held_out = own.split(0.25)
        assert (np.array(episodes_in(train)) * episodes_in(held_out) == 0).all() and 0 < len(held_out) < 12
        assert episodes_in(own.exclude(held_out)) == episodes_in(train)
        for gone in (
            ["episode_000001"],
            ["episode_000001/000003"],
            mk.from_lerobot(made["v3.0"], episodes={1: range(2)}),
        ):
            assert episodes_in(own.exclude(gone)) == [5, 0, 4, 7]
    assert len(mk.mix({"a": ds, "b": mk.from_lerobot(made["v2.1"])}).exclude(["a/episode_000001"])) == 41


def test_one_draw_serves_all_frames_and_cameras(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (1, 4, 4, 3), np.uint8).repeat(8, 1).repeat(8, 2).repeat(4, 0)
    ds = mk.from_lerobot(write_episodes(tmp_path, [{"a": noise, "b": noise, "task": ""}]), windows={"a": [0, 0]})
    crop, varied = mk.RandomResizedCrop(16, flip_x=0.5), mk.Augment([v2.RandomCrop(16), v2.ColorJitter(0.5)])
    for steps in ([mk.Decode(), varied], [crop, mk.Decode()], [mk.Decode(), crop]):
        (batch,) = mk.Loader(ds.map(*steps), batch_size=4, normalize=(0, 1), workers=0)
        assert batch["a"].shape == (4, 2, 3, 16, 16) and batch["a"].max() <= 1
        assert batch["a"].equal(batch["b"][:, None].expand_as(batch["a"]))
        assert (batch["b"][0] - batch["b"][1]).abs().mean() > 0.05


def test_a_cache_stores_each_frame_once_and_sees_an_edit(v3, tmp_path):
    ds = mk.from_lerobot(v3, windows={TOP: range(-7, 1), "action": range(3)}, cameras=[TOP]).map(mk.Decode())
    kept = mk.cache(ds, tmp_path / "kept", **QUIET)
    assert all(own[name].equal(fresh[name]) for own, fresh in zip(kept, ds, strict=True) for name in (TOP, "action"))
    assert sum(file.stat().st_size for file in tmp_path.glob("kept/v1/raw/*.raw")) < 1.3 * 25 * 3 * 32 * 48
    edit(v3 / "data/chunk-000/file-000.parquet", lambda table: table.__setitem__("action", table["action"] * 2))
    assert mk.cache(ds, tmp_path / "kept", **QUIET)[1]["action"][:, 0].tolist() == [2, 4, 6]


def test_a_run_resumes(made):
    def loader():
        return mk.Loader(mk.from_lerobot(made["v3.0"]).map(mk.Decode(size=8)), batch_size=4, shuffle=True, workers=0)

    whole, first, second = [batch["key"] for batch in loader()], loader(), loader()
    next(iter(first))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert [batch["key"] for batch in second] == whole[1:]


def assert_figures(figures, values):
    expected = {name: getattr(values, name)(0) for name in ("min", "max", "mean", "std")}
    expected |= {f"q{n:02}": np.quantile(values, n / 100, axis=0) for n in range(1, 100)}
    for name, own in expected.items():
        assert figures[name].squeeze() == pytest.approx(own), name


def test_statistics_are_those_of_all_frames(made, tmp_path):
    actions = np.concatenate([numbered(number)["action"] for number in range(4)]).astype(float)
    ds = mk.from_lerobot(made["v3.0"], windows={"action": range(4)})
    assert_figures(mk.statistics(ds.map(mk.Decode()), ["action"])["action"], actions)
    assert_figures(mk.statistics(ds.exclude(["episode_000000"]), "action")["action"], actions[5:])
    steps = np.concatenate([np.arange(min(4, length - n)) for length in LENGTHS for n in range(length)])
    relative = ds.map(lambda sample: sample | {"action": sample["action"] - sample["action"][0]})
    assert_figures(mk.statistics(relative, "action", **QUIET)["action"], np.stack([steps, -steps, 0 * steps], 1))
    pixels = np.stack([sample[TOP].numpy() for sample in ds.map(mk.Decode(size=4))]) / 255
    assert_figures(
        mk.statistics(ds.map(mk.Decode(size=4)), TOP, **QUIET)[TOP], pixels.transpose(0, 2, 3, 1).reshape(-1, 3)
    )
    narrow = mk.from_lerobot(write_episodes(tmp_path, [{"action": np.full((5, 1), 99, np.float32), "task": ""}]))
    mixed = mk.statistics(mk.mix([mk.from_lerobot(made["v2.1"], cameras=[]), narrow], weights=[5, 2]), "action")[
        "action"
    ]
    assert mixed["count"].tolist() == [35, 25, 25] and mixed["mean"] == pytest.approx([(300 + 990) / 35, -12, 7])
    with pytest.raises(ValueError, match="no sample has a field 'actions'"):
        mk.statistics(ds, "actions")


def test_the_stored_statistics_of_episodes_are_merged(v2_1):
    actions = [numbered(number)["action"] for number in range(4)]
    figures = ({name: getattr(own, name)(0).tolist() for name in ("min", "max", "mean", "std")} for own in actions)
    lines = [{"stats": {"action": own | {"count": [length]}}} for own, length in zip(figures, LENGTHS, strict=True)]
    (v2_1 / "meta/episodes_stats.jsonl").write_text("\r\n".join(map(json.dumps, lines)), encoding="utf-8-sig")
    stored = mk.statistics(mk.from_lerobot(v2_1), "action", stored=True)
    assert stored["action"]["std"] == pytest.approx(np.concatenate(actions).std(0))
    with pytest.raises(ValueError, match="nothing for the mode 'q01_q99'"):
        mk.Normalize(stored, "q01_q99")


@pytest.mark.parametrize(
    ("mode", "scale"), [("mean_std", np.arange(25).std()), ("min_max", 12), ("q01_q99", 11.76), ("q10_q90", 9.6)]
)
def test_normalising_copes_with_a_constant_joint_and_is_undone(made, mode, scale):
    ds = mk.from_lerobot(made["v3.0"], windows={"action": [0, 0]}, cameras=[])
    normalize = mk.Normalize(json.loads(json.dumps(mk.Normalize(mk.statistics(ds, "action"), mode).statistics)), mode)
    expected = np.outer((np.arange(25) - 12) / scale, [1, -1, 0])
    (raw,) = mk.Loader(ds, batch_size=25, workers=0)
    in_workers = mk.Loader(ds.map(normalize), batch_size=25, workers=int(mode == "min_max"))
    for (batch,) in (in_workers, mk.Loader(ds, batch_size=25, workers=0, after=[normalize])):
        assert batch["action"][:, 1].numpy() == pytest.approx(expected, abs=1e-6)
        assert normalize.undo({"action": batch["action"]})["action"].allclose(raw["action"], atol=1e-5)
    assert normalize.undo({"action": [0, 0, 0]})["action"].tolist() == [12, -12, 7]
    with pytest.raises(ValueError, match=r"is \[2\], and its statistics are of \[3\]"):
        normalize({"action": np.zeros(2)})


def test_a_gripper_that_is_nearly_always_shut_goes_by_its_least_and_greatest():
    normalize = mk.Normalize({"grip": {"min": [0], "q01": [0], "q99": [0], "max": [800]}}, "q01_q99")
    assert normalize({"grip": torch.tensor([0, 800])})["grip"].tolist() == [-1, 1]


@pytest.fixture
def offsets(made):
    """Episode 3 starts at frame 18 of one camera's file, and at frame 4 of the other's."""
    times = {"top_from": 18 / 30, "top_to": 25 / 30, "wrist_from": 4 / 30, "wrist_to": 11 / 30}
    return times | {"top": f"{TOP}/chunk-000/file-000.mp4", "wrist": f"{WRIST}/chunk-000/file-001.mp4"}


ROLES = {"top_from": "start", "top_to": "end", "wrist_from": "start:wrist", "wrist_to": "end:wrist"}


def test_each_camera_of_a_table_has_its_own_span(made, offsets, tmp_path):
    def frames(ds, **options):
        batches = list(mk.Loader(ds, workers=0, **options))
        seen = [shown(batch["video"][0]) for batch in batches]
        assert seen == [[25 - own for own in shown(batch["wrist"][0])] for batch in batches]
        return seen

    pd.DataFrame([offsets]).to_csv(table := tmp_path / "table.csv", index=False)
    ds = mk.from_table(table, url="top", root=made["v3.0"] / "videos", roles=ROLES)
    decode = mk.Decode(fields=["video", "wrist"], clips=slice(None))
    assert frames(ds.map(decode)) == frames(ds.map(decode), batch_frames=9) == [list(range(18, 25))]
    assert frames(ds.map(mk.Chunks(seconds=0.1), decode)) == [[18, 19, 20], [21, 22, 23]]
    assert frames(mk.cache(ds.map(decode), tmp_path / "kept", **QUIET)) == [list(range(18, 25))]
    assert ds.schema.role["wrist_from"] == "start:wrist"
    for write in (mk.write_shards, mk.write_folder):
        with pytest.raises(ValueError, match="'wrist' has a span of its own"):
            write(ds, tmp_path / write.__name__, **QUIET)
    for camera in ("top", "hand"):
        with pytest.raises(ValueError, match=f"span to '{camera}'.*plain roles"):
            mk.from_table(table, url="top", root=made["v3.0"] / "videos", roles={"top_from": f"start:{camera}"})[0]


def test_a_step_gives_each_camera_its_own_span(made, offsets, tmp_path):
    def cut(sample):
        return sample | {f"{n}_span": mk.Span(sample[f"{n}_from"], sample[f"{n}_to"]) for n in ("top", "wrist")}

    row = offsets | {name: str(made["v3.0"] / "videos" / offsets[name]) for name in ("top", "wrist")}
    for late, expected in ((0, [7, 1]), (-1, [8, 2])):  # the cache must see the new offset
        moved = {name: row[name] + late / 30 for name in ("wrist_from", "wrist_to")}
        ds = mk.from_items([row | moved]).map(cut, mk.Decode(fields=["top", "wrist"], clips=[0, 6]))
        sample = mk.cache(ds, tmp_path, **QUIET)[0]
        assert shown(sample["top"].frames) == [18, 24] and shown(sample["wrist"].frames) == expected


FROM_THE_HUB = """import mediakit as mk
def read(name, **options):
    ds = mk.from_lerobot(name, cameras=["observation.images.wrist"], **options).map(mk.Decode())
    loader = mk.Loader(ds, batch_size=99, workers=0, max_failure_rate=1)
    (batch,) = loader
    greys = batch["observation.images.wrist"].float().mean((1, 2, 3))
    print((25 - greys / 10).round().long().tolist(), sorted(set(loader.report().failures.reason)))
read("me/new", episodes=[2])
read("hf://datasets/me/old@v2.1", episodes=[0, 1])
for name in ("me/none", "me/new@v9", "me/other"):
    try:
        mk.from_lerobot(name)
    except FileNotFoundError as error:
        print(error)
import huggingface_hub
huggingface_hub.constants.HF_HUB_OFFLINE = True
read("me/new", episodes=[2])
read("hf://datasets/me/old@v2.1", episodes=[0, 1])"""


def test_the_hub_is_asked_only_for_the_chosen_episodes_and_cameras(made, v2_1, tmp_path):
    (v2_1 / f"videos/chunk-000/{WRIST}/episode_000001.mp4").unlink()
    roots, commit, sent = {"new": made["v3.0"], "old": v2_1, "other": v2_1 / "data"}, "1" * 40, []

    async def answer(request):
        name, _, rest = request.path.partition("/datasets/me/")[2].partition("/")
        if name not in roots or "v9" in rest:
            return web.Response(
                status=404, headers={"X-Error-Code": "RevisionNotFound" if name in roots else "RepoNotFound"}
            )
        files = {
            str(path.relative_to(roots[name])): path.read_bytes() for path in roots[name].rglob("*.*") if path.is_file()
        }
        if rest.startswith("tree/"):
            listed = [
                {"type": "file", "path": n, "size": len(own), "oid": sha1(own).hexdigest()} for n, own in files.items()
            ]
            return web.json_response(listed)
        if not rest.startswith("resolve/"):
            return web.json_response({"id": f"me/{name}", "sha": commit, "siblings": [{"rfilename": n} for n in files]})
        if (path := rest.split("/", 2)[2]) not in files:
            return web.Response(status=404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        sent.extend([path] if request.method == "GET" and not path.startswith("meta/") else [])
        return web.Response(body=files[path], headers={"X-Repo-Commit": commit, "ETag": sha1(files[path]).hexdigest()})

    with serve_with(answer) as hub:  # the client reads its settings when it is imported
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
        env |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        done = subprocess.run([sys.executable, "-c", FROM_THE_HUB], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    assert lines[:2] == lines[5:] == ["[14, 15, 16, 17] []", "[0, 1, 2, 3, 4] ['not_found']"]
    assert "me/none is no folder" in lines[2] and "no revision 'v9'" in lines[3] and "no LeRobot set" in lines[4]
    assert sorted(sent) == [
        *(f"data/chunk-000/{name}.parquet" for name in ("episode_000000", "episode_000001", "file-000")),
        f"videos/chunk-000/{WRIST}/episode_000000.mp4",
        f"videos/{WRIST}/chunk-000/file-001.mp4",
    ]


def test_a_saved_scaling_is_not_taken_up_in_another_mode_nor_applied_twice(made):
    ds = mk.from_lerobot(made["v3.0"], windows={"action": [0, 1]})
    normalize = mk.Normalize(mk.statistics(ds, "action"), "min_max")
    with pytest.raises(ValueError, match="nothing for the mode 'mean_std'"):
        mk.Normalize(normalize.statistics)
    with pytest.raises(ValueError, match="'action' is scaled already"):
        next(iter(mk.recipes.robot(ds.map(normalize), scaling=normalize, workers=0)))
    once = next(iter(mk.recipes.robot(ds.map(normalize), scaling=None, train=False, size=8, workers=0)))
    assert once["action"][0, 0].tolist() == [-1, 1, 0]
    with pytest.raises(ValueError, match="a step may have changed the fields"):
        mk.statistics(ds.map(normalize), "action", stored=True)
    with pytest.raises(mk.MediaError, match="holds NaN"):
        ds.map(lambda sample: sample | {"action": sample["action"] / 0}, normalize)[0]


def test_a_filter_or_a_cache_changes_no_statistics_and_a_new_field_shares_its_padding(made, tmp_path):
    actions = np.concatenate([numbered(number)["action"] for number in range(4)]).astype(float)
    ds = mk.from_lerobot(made["v3.0"], windows={"action": range(4)}, cameras=[])
    for same in (ds.filter(lambda sample: True), ds.map(mk.Captions()), mk.cache(ds, None, **QUIET)):
        assert_figures(mk.statistics(same, "action", **QUIET)["action"], actions)
    narrow = write_episodes(
        tmp_path, [{"action": np.zeros((5, 1), np.float32), "next.done": [False] * 5, "task": ""}], 30
    )
    mixed = mk.mix([ds, mk.from_lerobot(narrow, windows={"action": range(4)})])
    figures = mk.statistics(mixed.map(lambda sample: sample | {"twice": 2 * sample["action"]}), "twice", **QUIET)[
        "twice"
    ]
    assert figures["mean"][2] == 14 and figures["count"].tolist() == [90, 76, 76]


def test_a_video_that_is_far_longer_than_its_rows_may_be_another_episodes(tmp_path):
    episodes = [{TOP: np.zeros((length, 16, 16, 3), np.uint8), "task": ""} for length in (3, 4, 12)]
    videos = write_episodes(tmp_path, episodes, version="v2.1") / "videos/chunk-000" / TOP
    shutil.copy(videos / "episode_000001.mp4", videos / "episode_000000.mp4")
    shutil.copy(videos / "episode_000002.mp4", videos / "episode_000001.mp4")
    ds = mk.from_lerobot(tmp_path).map(mk.Decode())
    assert ds[0][TOP].shape == (3, 16, 16)
    with pytest.raises(mk.MediaError, match="the video has 12 frames, and the episode's 4 rows"):
        ds[3]


def test_a_written_set_has_true_colours_for_a_reader_that_ignores_tags(tmp_path):
    red = np.broadcast_to(np.uint8([220, 30, 30]), (2, 16, 16, 3)).copy()
    mk.write_lerobot(mk.from_lerobot(write_episodes(tmp_path / "a", [{TOP: red, "task": ""}])), tmp_path / "b", **QUIET)
    with av.open(next(tmp_path.glob("b/videos/*/*/*.mp4"))) as container:
        assumed = next(container.decode()).to_ndarray(format="rgb24", src_colorspace="ITU601")[8, 8]
    ours = mk.from_lerobot(tmp_path / "b").map(mk.Decode())[0][TOP][:, 8, 8]
    assert [*assumed.tolist(), *ours.tolist()] == pytest.approx([220, 30, 30] * 2, abs=4)
