"""A drawn shape and its targets still coincide after any chain of steps, through shards, folders and caches too."""

import os

import numpy as np
import pytest
import torch
from helpers import needs_points
from PIL import Image
from scipy import ndimage
from torchvision import tv_tensors
from torchvision.transforms import v2

import mediakit as mk
from mediakit.core.targets.outlines import Outlines

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
pytestmark = needs_points

QUIET = {"workers": 0, "progress": False}
COLOURS = np.array([(0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255)])  # The background, and an object in each channel
IDS, DEPTHS = np.array([7, 300, 1000, 40000], np.uint16), np.array([500, 1001, 20002, 65003], np.uint16)
TURNS = {3: Image.Transpose.ROTATE_180, 5: Image.Transpose.TRANSPOSE, 6: Image.Transpose.ROTATE_90}


def drawn(folder, rng):
    """A photo of three rectangles, with each kind of target. They lie on its stored pixels, which EXIF may turn."""
    height, width = (int(side) for side in rng.integers(150, 240, 2))
    which, boxes, points = np.zeros((height, width), int), [], []
    for number, cell in enumerate(rng.permutation(4)[:3], 1):
        left, top = cell % 2 * width // 2 + rng.integers(4, 20), cell // 2 * height // 2 + rng.integers(4, 20)
        right, bottom = left + rng.integers(36, 54), top + rng.integers(36, 54)
        which[top:bottom, left:right] = number
        boxes.append([left, top, right, bottom])
        points.append([[left + 12, top + 12], [right - 13, top + 12], [left + 18, bottom - 13]])  # left, right, below
    exif = Image.Exif()
    exif[274] = int(rng.choice([1, 1, 1, *TURNS]))
    for name in ("images", "classes", "depth"):
        (folder / name).mkdir()
    Image.fromarray(COLOURS[which].astype(np.uint8)).save(folder / "images/a.png", exif=exif)
    Image.fromarray(IDS[which]).save(folder / "classes/a.png")
    Image.fromarray(DEPTHS[which]).save(folder / "depth/a.png")
    polygons = [[[a, b, c, b, c, d, a, d]] for a, b, c, d in boxes]
    dense = tv_tensors.Mask(np.stack([which == number for number in (1, 2, 3)]).astype(np.uint8))
    corners = tv_tensors.BoundingBoxes(np.array(boxes, np.float32), format="XYXY", canvas_size=(height, width))
    sample = {
        "image": str(folder / "images/a.png"),
        "boxes": v2.ConvertBoundingBoxFormat(str(rng.choice(["XYXY", "XYWH", "CXCYWH"])))(corners),
        "class_labels": torch.tensor([1, 2, 3]),
        "names": ["red", "green", "blue"],
        "masks": Outlines.of(polygons, (height, width)) if rng.random() < 0.5 else dense,
        "keypoints": tv_tensors.KeyPoints(np.array(points, np.float32), canvas_size=(height, width)),
        "bars": [int(depth) for depth in rng.integers(0, 25, 4)],
    }
    sample = mk.Notes.add(sample, per_object=("names",), mirrored_points=(1, 0, 2), drawn_on="stored")
    maps = mk.Companions("classes", folder / "classes"), mk.Companions("depth", folder / "depth")
    return mk.from_items([sample]).map(*maps), which, np.array(points)


def side(rng):
    return int(rng.integers(130, 260))


def fitted(rng):
    return {"size": (side(rng), side(rng)), "fit": str(rng.choice(["crop", "pad", "stretch", "shorter", "longer"]))}


def random_crop(rng):
    return mk.RandomResizedCrop((side(rng), side(rng)), scale=(0.5, 1), flip_x=0.5)


def decoding(rng, may_have_views):
    bars = [mk.CropBars()] * (rng.random() < 0.3)
    bucket = mk.Bucket(resolution=192, multiple=16, crop="random", random_scale=1.3, flip_x=0.5, flip_y=0.5)
    choices = [
        [mk.Decode(**fitted(rng))],
        [random_crop(rng), mk.Decode()],
        [bucket, mk.Decode()],
        [mk.Decode(size=side(rng), views=mk.Views(crops=3))],
    ]
    return bars + choices[rng.integers(3 + may_have_views)]


def augmenting(rng):
    """A step, and whether upright boxes stay tight."""
    import albumentations as A

    smooth = {"interpolation": v2.InterpolationMode.BILINEAR}
    choices = [
        ([v2.RandomHorizontalFlip(), v2.RandomVerticalFlip(), v2.Resize((side(rng), side(rng)))], True),
        ([v2.RandomResizedCrop(side(rng), (0.5, 1)), v2.Pad((3, 5, 11, 7)), v2.SanitizeBoundingBoxes()], True),
        ([v2.RandomZoomOut(side_range=(1, 1.3)), v2.RandomIoUCrop(0.7), v2.RandomCrop(170, pad_if_needed=True)], True),
        ([v2.RandomAffine(40, (0.1, 0.1), (0.8, 1.2), **smooth), v2.RandomHorizontalFlip()], False),
        ([v2.RandomPerspective(0.2, p=1)], False),
        (A.Compose([A.D4(p=1), A.Resize(side(rng), side(rng)), A.PadIfNeeded(200, 200), A.RandomCrop(180, 180)]), True),
        (A.Compose([A.Affine(rotate=(-40, 40), p=1), A.HorizontalFlip()], A.BboxParams("yolo", ["unused"])), False),
    ]
    transforms, is_tight = choices[rng.integers(len(choices))]
    return mk.Augment(transforms), is_tight


def through_a_store(ds, folder, rng, is_decoded):
    """The dataset as it is read back, and whether it is decoded."""
    store = rng.choice(["shards", "sized", "folder", "cache"][: 3 + is_decoded])
    if store == "cache":
        return mk.cache(ds, folder, variants=2, **QUIET), True
    if store == "folder":
        mk.write_folder(ds, folder, **QUIET)
        return mk.from_table(folder), False
    report = mk.write_shards(ds, folder, quality=100, **QUIET, **(fitted(rng) if store == "sized" else {}))
    assert report.delivered == 1
    return mk.from_shards(folder), False


def without_bars(sample):
    return sample | {"bars": None}


def chain(ds, folder, rng):
    is_tight, is_decoded, has_bucket = True, False, False
    for number in reversed(range(rng.integers(1, 4))):
        if rng.random() < 0.4:
            ds, is_decoded = through_a_store(ds, folder / f"store{number}", rng, is_decoded)
            if is_decoded and not has_bucket:
                ds = ds.map(random_crop(rng))
        if not is_decoded:
            steps = decoding(rng, may_have_views=number == 0)
            ds, is_decoded = ds.map(*steps, without_bars), True
            has_bucket = any(isinstance(step, mk.Bucket) for step in steps)
        if rng.random() < 0.6:
            step, stays_tight = augmenting(rng)
            ds, is_tight = ds.map(step), is_tight and stays_tight
    return ds, is_tight


def assert_coincide(mask, seen):
    """But for a thin edge. Each resize of a mask moves its edges by up to half a pixel, which a later one enlarges."""
    assert not ndimage.binary_erosion(mask != seen, np.ones((4, 4))).any()
    if seen.sum() > 600:
        shift = np.subtract(ndimage.center_of_mass(mask), ndimage.center_of_mass(seen))
        assert np.abs(shift).max() < 0.05 * np.sqrt(seen.sum())


@pytest.mark.filterwarnings("ignore:.*one draw of")
@pytest.mark.parametrize("seed", range(int(os.environ.get("TARGET_CHAINS", 60))))
def test_a_shape_and_its_targets_coincide_after_any_chain_of_steps(tmp_path, seed):
    rng = np.random.default_rng(seed)
    ds, which, points = drawn(tmp_path, rng)
    ds, is_tight = chain(ds, tmp_path, rng)
    (batch,) = mk.Loader(ds, seed=seed, workers=0)
    sample = {name: value[0][-1] if name in batch._views else value[0] for name, value in batch.items()}
    seen, classes, depth = sample["image"].numpy() > 127, sample["classes"].numpy(), sample["depth"][0].numpy()
    labels, way_back = sample["class_labels"].tolist(), sample["way_back"]

    assert set(np.unique(classes)) <= {*IDS, 65535} and set(np.unique(depth)) <= {*DEPTHS, 0}
    assert ((classes == 65535) == (depth == 0)).all()
    assert sample["names"] == [["red", "green", "blue"][label - 1] for label in labels]
    assert sample["boxes"].canvas_size == sample["keypoints"].canvas_size == way_back.size == seen.shape[1:]
    for label in (1, 2, 3):
        assert_coincide(classes == IDS[label], seen[label - 1])
        assert ((depth == DEPTHS[label]) == (classes == IDS[label])).all()
    is_filtered = any("IoUCrop" in str(step) for step in ds.steps) or "store" in str(list(tmp_path.iterdir()))
    if not is_filtered:  # that crop drops an object whose centre it leaves out
        assert {label for label in (1, 2, 3) if ndimage.binary_erosion(seen[label - 1]).any()} <= set(labels)

    corners = v2.ConvertBoundingBoxFormat("XYXY")(sample["boxes"]).numpy()
    rows = zip(labels, corners, sample["masks"], sample["keypoints"], sample["keypoints_visible"], strict=True)
    for label, box, mask, own_points, visible in rows:
        shape = seen[label - 1]
        assert_coincide(mask.numpy() > 0, shape)
        if (inner := ndimage.binary_opening(shape, np.ones((3, 3)))).any():
            (y, x), margins = inner.nonzero(), [1, 1, -1, -1]
            slack = (np.array([x.min(), y.min(), x.max() + 1, y.max() + 1]) - box) * margins
            assert slack.min() > -2 and (not is_tight or slack.max() < 2)
        for x, y in own_points[visible > 0].round().int().tolist():
            assert shape[max(y - 1, 0) : y + 2, max(x - 1, 0) : x + 2].any()
        if visible.all():  # seen from the front, left is still left of right
            (a, b), (c, d) = (own_points[1:] - own_points[0]).tolist()
            assert a * d - b * c > 0
        if way_back.matrix is not None and visible.any():
            distances = np.abs(way_back.points(own_points[visible > 0]).numpy()[:, None] - points[label - 1]).max(-1)
            assert distances.min(1).max() < 0.01
    if way_back.matrix is not None:
        back = way_back.map(classes, fill=65535).numpy()
        assert_coincide(back == IDS[1], (which == 1) & (back != 65535))
