import numpy as np
import pytest
import torch
from helpers import barcodes, comparable, keys
from torch.utils.data import DataLoader
from torchvision.transforms.v2.functional import normalize

import mediakit as mk
from mediakit.viz.parts import Picture


def clip(count, height, width):
    frames = torch.arange(1, count + 1, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 3, height, width)
    return mk.Clip(frames=frames, indices=np.arange(count), times=np.arange(count) / 2, duration=9)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("pad_frames", ["zeros", "repeat"])
def test_masks_say_exactly_what_is_real(seed, pad_frames):
    shapes = np.random.default_rng(seed).integers(1, 6, (4, 3)).tolist()
    batch = mk.Collate(pad_frames=pad_frames)([{"video": clip(*shape)} for shape in shapes])
    longest, tallest, widest = np.max(shapes, 0)
    for row, (count, height, width) in enumerate(shapes):
        expected = torch.zeros(longest, 3, tallest, widest, dtype=torch.uint8)
        for t in range(longest if pad_frames == "repeat" else count):
            expected[t, :, :height, :width] = min(t + 1, count)
        assert batch["video"][row].equal(expected)
        assert batch["video_mask"][row].equal(expected[0, 0] > 0)
        assert batch["frame_mask"][row].tolist() == [t < count for t in range(longest)]
        assert batch["num_frames"][row] == count
        assert batch["times"][row, :count].tolist() == [t / 2 for t in range(count)]


def test_images_alone_mixed_and_missing():
    image = {"image": torch.full((3, 2, 4), 7, dtype=torch.uint8)}
    alone = mk.Collate()([image, {"image": torch.ones(3, 3, 1, dtype=torch.uint8)}, {"caption": "text only"}])
    assert alone["image"].shape == (3, 3, 3, 4) and alone["image_mask"].sum((1, 2)).tolist() == [8, 3, 0]
    mixed = mk.Collate()([image, {"video": clip(2, 2, 4)}])
    assert "image" not in mixed and mixed["video"][:, :, 0, 0, 0].tolist() == [[7, 0], [1, 2]]
    assert mixed["num_frames"].tolist() == [1, 2]
    both = mk.Collate(pad_frames="repeat")([image | {"video": clip(2, 2, 4)}, image])
    assert both["image"].shape == (2, 3, 2, 4) and both["num_frames"].tolist() == [2, 0]


def test_other_columns_ride_along():
    first = {
        "n": 1,
        "x": 0.1,
        "ok": True,
        "hash": 2**64 - 1,
        "tags": ["a"],
        "boxes": np.ones((2, 4))[::-1],
        "note": "a",
    }
    second = {"n": 2, "x": 2, "ok": False, "hash": 1, "tags": [], "boxes": np.ones((1, 4))}
    (batch,) = comparable([mk.Collate()([first, second])])
    assert batch == {
        "n": [1, 2],
        "x": [0.1, 2],
        "ok": [True, False],
        "hash": [2**64 - 1, 1],
        "tags": [["a"], []],
        "boxes": [[[1] * 4] * 2, [[1] * 4, [0] * 4]],
        "boxes_mask": [[[True] * 4] * 2, [[True] * 4, [False] * 4]],
        "note": ["a", None],
    }


def test_a_column_is_never_overwritten():
    with pytest.raises(ValueError, match="num_frames"):
        mk.Collate()([{"video": clip(1, 1, 1), "num_frames": 300}])


def test_tokens():
    samples = [
        {"key": "a", "input_ids": [1, 2, 3], "labels": [-100, 2, 3]},
        {"key": "b", "input_ids": [4], "labels": [4]},
    ]
    assert comparable([mk.Collate(pad_id=9, pad_to_multiple_of=4, inputs_only=True)(samples)]) == [
        {
            "input_ids": [[1, 2, 3, 9], [4, 9, 9, 9]],
            "attention_mask": [[1, 1, 1, 0], [1, 0, 0, 0]],
            "labels": [[-100, 2, 3, -100], [4, -100, -100, -100]],
        }
    ]
    assert mk.Collate(pad_id=9)([s | {"labels": 1} for s in samples])["labels"].tolist() == [1, 1]


@pytest.mark.parametrize(
    "option, mean, std",
    [
        ("imagenet", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ("clip", (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
        ("signed", [0.5] * 3, [0.5] * 3),
        (([0.1, 0.2, 0.3], 2), (0.1, 0.2, 0.3), [2] * 3),
    ],
)
def test_normalize_agrees_with_torchvision(files, option, mean, std):
    ds = mk.from_items([{"image": files / "exif_6.jpg", "video": files / "h264.mkv"}]).map(mk.Decode(size=16))
    (raw,), (batch,) = mk.Loader(ds, workers=0, device="cpu"), mk.Loader(ds, workers=0, device="cpu", normalize=option)
    for name in ("image", "video"):
        assert raw[name].dtype == torch.uint8
        torch.testing.assert_close(batch[name], normalize(raw[name] / 255, mean, std))
    shown, plain = (
        np.asarray(Picture(mk.show(each).part.parts[1]).image, int) for each in (batch, raw)
    )  # under the title
    difference = shown - plain
    assert not difference.any()


def test_every_tensor_moves_and_after_runs_there(files):
    ds = mk.from_items([files / "h264.mkv"]).map(mk.Decode(size=8))
    after = [lambda batch: mk.Batch(batch, mean=batch["video"].mean())]
    (batch,) = mk.Loader(ds, workers=0, device="meta", normalize="signed", after=after)
    assert {value.device.type for value in batch.values() if isinstance(value, torch.Tensor)} == {"meta"}
    assert batch["mean"].dtype == torch.float32


@pytest.mark.parametrize("option", ["imagenet1k", (0.5, 0), ([1, 2], 1), 0.5])
def test_bad_normalize(option):
    with pytest.raises(ValueError, match="normalize"):
        mk.Loader(mk.from_items([]), normalize=option)


@pytest.mark.parametrize("context", [None, "fork", "spawn"])
def test_torch_dataloader_gives_the_same_batches(files, context):
    ds = mk.from_items([{"video": files / "h264.mkv"}] * 6).map(lambda s: s, mk.Decode(clips=mk.clips.window(3)))
    ours, dataset = mk.Loader(ds, batch_size=4, seed=5, workers=0), ds.to_torch(seed=5)
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": context} if context else {}
    theirs = DataLoader(dataset, batch_size=4, collate_fn=mk.Collate(), **options)
    for epoch in range(2):
        dataset.set_epoch(epoch)
        for mine, batch in zip(ours, theirs, strict=True):
            assert isinstance(batch, mk.Batch) and batch["video"].equal(mine["video"])
            assert barcodes(batch["video"][0]) == batch["frame_indices"][0].tolist()


def test_to_torch_raises_or_replaces(files, caplog):
    ds = mk.from_items([{"image": files / name} for name in ("grey.jpg", "html.jpg", "cmyk.jpg")]).map(mk.Decode())
    with pytest.raises(mk.MediaError, match=r"html\.jpg"):
        list(DataLoader(ds.to_torch(), collate_fn=mk.Collate(), num_workers=1))
    runs = [keys(DataLoader(ds.to_torch(on_error="replace"), collate_fn=mk.Collate())) for _ in range(2)]
    assert runs[0] == runs[1] and runs[0] in (["0", "0", "2"], ["0", "2", "2"])
    assert "replaces 1" in caplog.text
    with pytest.raises(mk.MediaError, match="no sample could be read"):
        ds.filter(lambda sample: False).to_torch(on_error="replace")[0]
