"""Boxes, points, masks, class maps and depth: exact values, and what is refused."""

import io
import os
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from helpers import needs_points
from PIL import Image
from pycocotools import mask as coco
from torchvision import tv_tensors
from torchvision.transforms import v2

import mediakit as mk
from mediakit.batching.device import _staged
from mediakit.core.targets.outlines import Outlines

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
QUIET = {"workers": 0, "progress": False}
STORED = Path(__file__).with_name("stored")
FLIP = mk.RandomResizedCrop((50, 100), scale=(1, 1), ratio=(2, 2), flip_x=1)


def boxes(corners, size=(50, 100), format="XYXY"):
    return tv_tensors.BoundingBoxes(torch.tensor(corners).reshape(-1, 4), format=format, canvas_size=size)


def photo(size=(50, 100), turn=1, **fields):
    """One sample, whose stored pixels are white from 10, 5 to 30, 25."""
    picture, exif, file = Image.new("RGB", size[::-1]), Image.Exif(), io.BytesIO()
    picture.paste("white", (10, 5, 30, 25))
    exif[274] = turn
    picture.save(file, "PNG", exif=exif)
    return {"image": file.getvalue(), **fields}


def one(*steps, **fields):
    return mk.from_items([photo(**fields)]).map(*steps)[0]


def white_box(image):
    y, x = (image[0] > 127).numpy().nonzero()
    return [x.min(), y.min(), x.max() + 1, y.max() + 1]


def noted(**notes):
    return lambda sample: mk.Notes.add(sample, **notes)


def fails(reason, text, make):
    with pytest.raises(mk.MediaError, match=text) as caught:
        make()
    assert caught.value.reason == reason


MOVERS = {
    "Decode": lambda: [FLIP, mk.Decode()],
    "torchvision": lambda: [mk.Decode(), mk.Augment([v2.RandomHorizontalFlip(1)])],
    "albumentations": lambda: [mk.Decode(), mk.Augment([{"name": "albumentations.HorizontalFlip", "p": 1}])],
}


@needs_points
@pytest.mark.parametrize("mover", MOVERS)
def test_a_flip_mirrors_every_target_exactly_and_swaps_left_and_right(mover):
    ids = torch.arange(5000).reshape(50, 100)
    points = tv_tensors.KeyPoints([[[12.0, 7], [25, 8], [0, 0]]], canvas_size=(50, 100))
    targets = {"boxes": boxes([10, 5, 20, 20], format="XYWH"), "classes": mk.ClassMap(ids), "depth": mk.Depth(ids / 7)}
    targets |= {"keypoints": points, "keypoints_visible": torch.tensor([[2, 1, 0]])}
    sample = one(noted(mirrored_points=(1, 0, 2)), *MOVERS[mover](), **targets)
    assert sample["boxes"][0].tolist() == pytest.approx([70, 5, 20, 20]) and white_box(sample["image"]) == [
        70,
        5,
        90,
        25,
    ]
    assert sample["classes"].equal(ids.flip(1)) and sample["depth"][0].equal(ids.flip(1) / 7)
    assert sample["keypoints"].tolist() == [[[74, 8], [87, 7], [0, 0]]]
    assert sample["keypoints_visible"].tolist() == [[1, 2, 0]]
    assert sample["way_back"].boxes([[70, 5, 90, 25]])[0].tolist() == pytest.approx([10, 5, 30, 25])
    with pytest.raises(ValueError, match="which of the 3 points in 'keypoints' are pairs"):
        one(*MOVERS[mover](), **targets)


@pytest.mark.parametrize("size", [(17, 31), (150, 300), (73, 100)])
@pytest.mark.parametrize("library", ["Decode", "torchvision", "albumentations"])
def test_a_resized_map_takes_the_value_under_each_centre(size, library):
    steps = {
        "Decode": [mk.Decode(size=size, fit="stretch")],
        "torchvision": [mk.Decode(), mk.Augment([v2.Resize(size)])],
        "albumentations": [mk.Decode(), mk.Augment([{"method": "Resize", "height": size[0], "width": size[1]}])],
    }
    columns = one(*steps[library], classes=mk.ClassMap(torch.arange(100).repeat(50, 1)))["classes"][0].numpy() + 0.5
    errors = (columns - (np.arange(size[1]) + 0.5) * 100 / size[1])[1:-1]
    assert np.abs(errors).max() < 0.6 and abs(errors.mean()) < 0.1


@pytest.mark.parametrize("steps", [[mk.Decode(size=50)], [mk.Decode(), mk.Augment([v2.CenterCrop(50)])]])
def test_a_box_that_a_crop_removes_takes_its_fields_along(steps):
    fields = {
        "boxes": boxes([[0, 0, 25.5, 9], [10, 5, 30, 25], [80, 0, 90, 9], [40, 9, 40, 19], [50, 9, 50.5, 9.5]]),
        "labels": list("abcde"),
        "masks": tv_tensors.Mask(torch.eye(50, dtype=torch.uint8)[:5, :, None].repeat(1, 1, 100)),
        "objects": {"id": [1, 2, 3, 4, 5], "source": "camera"},
        "tags": list("vwxyz"),
    }
    sample = one(noted(per_object=("objects",), carry=("tags",)), noted(carry=("another",)), *steps, **fields)
    assert sample["boxes"].tolist() == [[0, 5, 5, 25], [25, 9, 25.5, 9.5]] and sample["labels"] == ["b", "e"]
    assert sample["masks"][:, :, 0].argmax(1).tolist() == [1, 4] and sample["tags"] == list("vwxyz")
    assert sample["objects"] == {"id": [2, 5], "source": "camera"}
    with pytest.raises(mk.MediaError, match="'tags' may have a value for each"):
        one(noted(per_object=("objects",)), *steps, **fields)


def test_objects_are_kept_by_flags_or_by_numbers():
    masks = Outlines.of([[], [[0, 0, 4, 0, 4, 4, 0, 4]]], (50, 100))
    sample = {"boxes": boxes([[0, 0, 1, 1], [0, 0, 4, 4]]), "class_labels": torch.tensor([5, 6]), "masks": masks}
    for which in ([False, True], torch.tensor([False, True]), [1]):
        kept = mk.keep_objects(sample, which)
        assert kept["boxes"].canvas_size == (50, 100) and kept["class_labels"] == 6 and np.sum(kept["masks"]) == 16
    assert mk.keep_objects(sample, [])["masks"].shape == (0, 50, 100)


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"boxes": boxes([30, 5, 10, 25])}, "no box of the format XYXY"),
        ({"boxes": boxes([0, 0, float("nan"), 5])}, "no box"),
        ({"boxes": boxes([200, 5, 210, 25])}, "lies outside its picture of 100x50"),
        ({"boxes": boxes([1, 1, 5, 5], (100, 100))}, "is of a picture of 100x100, and this one is 100x50"),
        ({"boxes": boxes([1, 1, 5, 5]), "class_labels": [1, 2]}, "a value for each of the 1 objects"),
    ],
)
def test_a_bad_annotation_fails_its_sample(fields, text):
    fails("bad_annotation", text, lambda: one(mk.Decode(), **fields))


def test_a_target_of_a_scaled_copy_fits_and_leads_back_to_that_copy():
    sample = one(mk.Decode(), boxes=boxes([20, 10, 60, 50], (100, 200)), depth=mk.Depth(torch.ones(25, 50)))
    assert sample["boxes"].tolist() == [[10, 5, 30, 25]] and sample["depth"].shape == (1, 50, 100)
    assert sample["way_back"].boxes(sample["boxes"]).tolist() == [[20, 10, 60, 50]]


def test_a_target_that_missed_the_decode_is_refused():
    late = [mk.Decode(size=25), lambda sample: sample | {"boxes": boxes([1, 1, 5, 5])}, mk.Augment([v2.Resize(9)])]
    with pytest.raises(ValueError, match="lies on a picture of 100x50, and Augment has one of 25x25"):
        one(*late)


UNPLACED = [
    {"objects": {"bbox": [[10, 6, 20, 20]], "category": [2]}},
    {"annotations": [{"bbox": [10, 6, 20, 20], "category_id": 2}]},
    {"bboxes": "[[10, 6, 20, 20]]"},
    {"gtBoxes": torch.tensor([[0.1, 0.1, 0.2, 0.2]])},
    {"xmin": 1, "ymin": 2, "xmax": 3, "ymax": 4},
    {"kaesten": [[10, 6, 20, 20]]},
    {"landmarks": [[1, 2], [3, 4]]},
    {"trimap": np.zeros((50, 100), np.uint8)},
    {"target": {"found": boxes([1, 1, 5, 5])}},
]


@pytest.mark.parametrize("fields", UNPLACED, ids=lambda fields: next(iter(fields)))
def test_coordinates_with_no_type_are_refused_only_by_a_step_that_moves_the_picture(fields, tmp_path):
    for mover in MOVERS.values():
        fails("unplaced_target", "would not follow", lambda mover=mover: one(*mover(), **fields))
        assert one(noted(carry=tuple(fields)), *mover(), **fields).keys() >= fields.keys()
    still = mk.Augment([v2.ColorJitter(0.5), {"name": "albumentations.ToGray"}])
    assert one(mk.Decode(), still, **fields).keys() >= fields.keys()
    decoded = mk.from_items([photo(**fields)]).map(mk.Decode())
    with pytest.raises(mk.MediaError, match="would not follow the writer"), pytest.warns(UserWarning):
        mk.write_shards(decoded, tmp_path, size=20, **QUIET)


def test_other_numbers_ride_along():
    fields = {"points": 12, "box_office": 1.5, "bbox": [], "pose": [[0.1, -0.2, 0.3, 0.9]], "embedding": np.ones(100)}
    assert one(mk.Decode(size=20), **fields, segmentation="masks/1.png").keys() >= fields.keys()


@pytest.mark.parametrize("turn", range(2, 9))
def test_targets_on_a_photo_that_exif_turns(turn):
    stored = torch.zeros(50, 100, dtype=torch.int32)
    stored[5:25, 10:30] = 1
    fields = {"turn": turn, "boxes": boxes([10, 5, 30, 25]), "classes": mk.ClassMap(stored)}
    if turn < 5:  # no shape tells
        fails("unplaced_target", "drawn_on='upright' or 'stored'", lambda: one(mk.Decode(), **fields))
        assert one(noted(drawn_on="upright"), mk.Decode(), **fields)["boxes"].tolist() == [[10, 5, 30, 25]]
    sample = one(noted(drawn_on="stored" if turn < 5 else None), mk.Decode(), **fields)
    assert sample["boxes"].tolist() == [white_box(sample["image"])]
    assert (sample["classes"] == (sample["image"][0] > 127)).all()
    assert sample["way_back"].boxes(sample["boxes"]).tolist() == [[10, 5, 30, 25]]
    assert sample["way_back"].map(sample["classes"]).equal(stored)


def file_of(values, format="PNG", palette=None, **options):
    file = io.BytesIO()
    if format == "NPY":
        np.save(file, values)
        return file.getvalue()
    picture = Image.fromarray(values)
    if palette is not None:
        picture.putpalette(palette)
    picture.save(file, format, **options)
    return file.getvalue()


def spread(values, dtype):
    """50x100, in upright stripes."""
    return np.resize(np.array(values, dtype).repeat(5), (50, 100))


COLOURED = np.random.default_rng(0).integers(0, 256, 768, np.uint8).tobytes()
VALUES = {
    "palette": (spread([0, 1, 15, 16, 255], np.uint8), {"palette": COLOURED}, 255),
    "palette of 4 bits": (spread([0, 1, 15, 3], np.uint8), {"palette": COLOURED[:48], "bits": 4}, 255),
    "grey": (spread([0, 1, 150, 3], np.uint8), {}, 255),
    "one bit": (spread([0, 1], bool), {}, 255),
    "16 bits": (spread([0, 255, 26001, 65534], np.uint16), {}, 65535),
    "32 bits": (spread([0, 255, 70000, 16_000_001], np.int32), {"format": "TIFF"}, -1),
    "array": (spread([0, 1, 70000, 3], np.int64), {"format": "NPY"}, -1),
}


@pytest.mark.parametrize("name", VALUES)
def test_ids_and_depth_are_the_stored_values_with_an_ignore_value_in_padding(name, tmp_path):
    values, options, ignore = VALUES[name]
    ds = mk.from_items([photo(file=file_of(values, **options))])
    ds = ds.map(lambda sample: sample | {"other": sample["file"]})
    ds = ds.map(mk.Companions("classes", column="file"), mk.Companions("depth", column="other"))
    mk.write_shards(ds, tmp_path / "files", **QUIET)
    mk.write_shards(ds, tmp_path / "sized", size=100, fit="pad", **QUIET)
    for source in (ds, mk.from_shards(tmp_path / "files"), mk.from_shards(tmp_path / "sized")):
        sample = source.map(mk.Decode(size=100, fit="pad"))[0]
        assert sample["classes"].ignore == ignore and sample["depth"].dtype == torch.float32
        assert (
            sample["classes"].tolist()
            == np.pad(values.astype(int), ((25, 25), (0, 0)), constant_values=ignore).tolist()
        )
        assert sample["depth"][0].tolist() == np.pad(values.astype(int), ((25, 25), (0, 0))).tolist()


def test_maps_in_memory_keep_their_values():
    ids, metres = spread([0, 300], np.uint16), spread([0.25, 80.125], np.float32)
    steps = mk.Companions("classes", column="annotation", ignore=-100), mk.Companions("depth", column="metres")
    sample = one(*steps, mk.Decode(), annotation=Image.fromarray(ids), metres=metres)
    assert sample["classes"].tolist() == ids.tolist() and sample["depth"][0].tolist() == metres.tolist()
    assert sample["classes"].ignore == -100 and "annotation" not in sample


@pytest.mark.parametrize(
    ("kind", "file", "text"),
    [
        ("classes", file_of(spread([0, 9], np.uint8), "JPEG"), "a JPEG file changes the ids"),
        ("classes", file_of(np.dstack([spread([0, n], np.uint8) for n in (1, 2, 3)])), "it holds colours"),
        ("classes", file_of(spread([0.5, 1], np.float32), "TIFF"), "it holds fractions"),
        ("depth", b"P5 100 50 1000 " + bytes(10000), "does not give its exact values back"),
        ("mask", file_of(spread([0, 1, 15, 255], np.uint8), palette=COLOURED), "class ids, as palette colours"),
        ("mask", file_of(spread([0, 1, 2, 19], np.uint8)), "class ids"),
        ("control", file_of(spread([0, 500, 4000, 10000], np.uint16)), "16-bit levels end at 10000"),
        ("classes", file_of(spread([0, 255], np.uint8)), "it has only 0 and 255"),
    ],
    ids=["jpeg", "colours", "fractions", "scaled", "palette", "dark", "millimetres", "white"],
)
def test_a_file_that_would_give_other_values_is_refused(kind, file, text):
    fails("bad_companion", text, lambda: one(mk.Companions(kind, column="file"), mk.Decode(size=20), file=file))


@pytest.mark.parametrize("palette", [None, [0, 0, 0, 128, 0, 0], [0, 0, 0, 255, 255, 255]])
def test_a_mask_of_0_and_1_has_the_weights_0_and_1(palette):
    values = spread([0, 1], np.uint8)
    sample = one(mk.Companions("mask", column="file"), mk.Decode(), file=file_of(values, palette=palette))
    assert sample["mask"][0].tolist() == values.tolist()


def test_a_mask_whose_shape_fits_only_the_stored_photo_is_turned_with_it():
    mask = np.zeros((50, 100), np.uint8)
    mask[5:25, 10:30] = 255
    for file in (mask, np.rot90(mask, -1)):
        sample = one(mk.Companions("mask", column="file"), mk.Decode(), turn=6, file=file_of(file.copy()))
        assert (sample["mask"][0] == sample["image"][0] / 255).all()


def test_the_layout_of_cityscapes(tmp_path):
    for city, number in (("aachen", 1), ("aachen", 2), ("ulm", 1)):
        for folder in ("leftImg8bit", "gtFine"):
            (tmp_path / folder / city).mkdir(parents=True, exist_ok=True)
        (tmp_path / f"leftImg8bit/{city}/{city}_{number}_leftImg8bit.png").write_bytes(photo()["image"])
        for name, value in (("labelIds", len(city) + number), ("color", 0)):
            (tmp_path / f"gtFine/{city}/{city}_{number}_gtFine_{name}.png").write_bytes(
                file_of(spread([value], np.uint8))
            )
    maps = mk.Companions("classes", tmp_path / "gtFine", pattern="{stem}_gtFine_labelIds")
    assert [int(s["classes"][0, 0]) for s in mk.from_folder(tmp_path / "leftImg8bit").map(maps, mk.Decode())] == [
        7,
        8,
        4,
    ]


@pytest.mark.parametrize(
    ("transform", "padding"),
    [
        (v2.Pad(2, fill=(9, 9, 9)), 255),
        (v2.Pad(2, fill={tv_tensors.Mask: 254, "others": 9}), 254),
        (v2.Pad(2, fill={tv_tensors.Image: 9, "others": 0}), 255),
        ({"method": "Pad", "padding": 2, "fill": 9}, 255),
        ({"method": "Pad", "padding": 2, "fill": 9, "fill_mask": 254}, 254),
    ],
)
def test_what_a_transform_uncovers(transform, padding):
    full = torch.ones(1, 50, 100, dtype=torch.uint8)
    fields = {"classes": tv_tensors.Mask(7 * full[0]), "masks": tv_tensors.Mask(full), "depth": mk.Depth(3 * full)}
    sample = one(mk.Decode(), mk.Augment([transform]), boxes=boxes([0, 0, 100, 50]), **fields)
    corner = [int(sample[name].flatten()[0]) for name in ("image", "classes", "masks", "depth")]
    assert corner == [9, padding, 0, 0] and sample["classes"].unique().tolist() == [7, padding]


def test_transforms_that_targets_cannot_follow_are_refused():
    def roll(pixels):
        return pixels.roll(10, -1)

    ids = mk.ClassMap(torch.arange(100).repeat(50, 1))
    with pytest.raises(TypeError, match="not known whether roll should move"):
        one(mk.Decode(), mk.Augment([roll]), classes=ids)
    roll.geometric = True
    rolled = one(mk.Decode(), mk.Augment([roll]), classes=ids)
    assert rolled["classes"].equal(ids.roll(10, -1))
    with pytest.raises(ValueError, match="no way back"):
        rolled["way_back"].map(rolled["classes"])
    with pytest.raises(TypeError, match="boxes cannot follow roll"):
        one(mk.Decode(), mk.Augment([roll]), boxes=boxes([1, 1, 5, 5]))
    reflecting = {"method": "Pad", "padding": 20, "border_mode": "cv2.BORDER_REFLECT_101"}
    with pytest.raises(ValueError, match="mirrors objects into its border"):
        one(mk.Decode(), mk.Augment([reflecting]), boxes=boxes([1, 1, 5, 5]))
    with pytest.raises(TypeError, match="holds several ids"):
        one(mk.Decode(size=20, fit="pad"), ids=tv_tensors.Mask(ids[None]))


def test_the_usual_last_transforms():
    import albumentations as A
    from albumentations.pytorch import ToTensorV2

    fields = {"boxes": boxes([10, 5, 30, 25]), "classes": mk.ClassMap(torch.arange(100).repeat(50, 1))}
    ending = [A.Resize(25, 50), A.Normalize(0, 1), ToTensorV2(transpose_mask=True)]
    sample = one(mk.Decode(), mk.Augment(A.Compose(ending)), **fields)
    assert sample["boxes"][0].tolist() == pytest.approx([5, 2.5, 15, 12.5]) and sample["classes"].shape == (25, 50)
    assert sample["image"].shape == (3, 25, 50) and sample["image"][0, 8, 10] == pytest.approx(1)
    assert one(mk.Decode(), mk.Augment(A.Compose(ending)))["image"].equal(sample["image"])
    floats = v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True)
    sample = one(mk.Decode(), mk.Augment([v2.ConvertBoundingBoxFormat("CXCYWH"), v2.Pad(1), floats]), **fields)
    assert sample["boxes"].tolist() == [[21, 16, 20, 20]] and sample["boxes"].format.name == "CXCYWH"
    assert sample["image"].max() == 1 and sample["image"].dtype == torch.float32


def test_a_crop_can_look_for_an_object():
    ids = torch.zeros(50, 100, dtype=torch.uint8)
    ids[40, 90], ids[:10] = 3, 255
    steps = mk.Augment([v2.RandomHorizontalFlip(1), {"method": "CropNonEmptyMaskIfExists", "height": 4, "width": 4}])
    assert one(mk.Decode(), steps, classes=mk.ClassMap(ids))["classes"].sum() == 3


def test_a_transform_with_no_augment_is_refused_where_it_would_miss_a_field():
    assert one(mk.Decode(), v2.CenterCrop(8))["image"].shape == (3, 8, 8)
    with pytest.raises(TypeError, match=r"map mk.Augment\(\[v2.CenterCrop"):
        one(mk.Decode(), v2.CenterCrop(8), boxes=boxes([1, 1, 5, 5]))
    with pytest.raises(TypeError, match="as after= it would do nothing"):
        mk.Loader(mk.from_items([photo()]), after=[v2.CenterCrop(8)])


def test_a_batch_refuses_what_a_users_step_has_put_out_of_step():
    def batch(step):
        items = [photo(size, classes=mk.ClassMap(torch.ones(size).byte())) for size in ((50, 100), (40, 40))]
        return mk.Collate()(list(mk.from_items(items).map(mk.Decode(), step)))

    with pytest.raises(ValueError, match="'classes' lies on a picture of 100x50, and that of '0' is 50x25"):
        batch(lambda sample: sample | {"image": sample["image"][:, ::2, ::2]})
    with pytest.raises(ValueError, match="'classes' is a plain array, so its padding would be 0"):
        batch(lambda sample: sample | {"classes": sample["classes"] + 1})
    halved = batch(lambda s: s | {"image": s["image"][:, ::2, ::2], "classes": mk.ClassMap(s["classes"][::2, ::2])})
    with pytest.raises(ValueError, match="no way back"):
        halved["way_back"][0].boxes([[0, 0, 1, 1]])


def test_a_tables_objects_say_when_they_are_seen_and_which_format_they_are_not():
    def clip(role="boxes:xyxy", **members):
        row = {
            "video": torch.zeros(4, 3, 50, 100).byte(),
            "objects": {"bbox": [[9, 5, 30, 25], [20, 5, 40, 25]], **members},
        }
        return mk.from_items([row], roles={"objects": role}).map(mk.Decode(clips=[3]))[0]

    assert clip(object_frames=[0, 3], area=[420, 400])["boxes"].tolist() == [[20, 5, 40, 25]]
    fails("unplaced_target", "'objects.frame_id' seems to say when", lambda: clip(frame_id=[1, 4]))
    fails("bad_annotation", "are those of 'boxes:xyxy'", lambda: clip("boxes:xywh", area=[420, 400]))


def test_stored_frames_keep_their_objects_when_there_are_as_many(tmp_path):
    item, _ = moving_square(tmp_path)
    mk.write_shards(
        mk.from_items([item | {"object_frames": [0, 2, 3, 7]}]), tmp_path / "out", frames=[0, 2, 3, 7], **QUIET
    )
    assert mk.from_shards(tmp_path / "out").map(mk.Decode(clips=[1]))[0]["class_labels"] == [2]


def test_outlines_are_pycocotools_masks():
    rng = np.random.default_rng(0)
    polygons = [[rng.uniform(-5, 105, 12).round(2).tolist() for _ in range(2)] for _ in range(5)]
    packed = [coco.merge(coco.frPyObjects(own, 50, 100)) for own in polygons]
    expected = np.stack([coco.decode(own) for own in packed])
    for given in (polygons, packed, Outlines.around(expected).segmentations()):
        assert (one(mk.Decode(), masks=Outlines.of(given, (50, 100)))["masks"].numpy() == expected).all()
    for bad in ({"counts": [5, 5]}, {"counts": "\x01"}, [[1, 2, 3]], [[0, 0, 1e9, 0, 5, 5]], 7, {"size": [50, 100]}):
        fails("bad_annotation", "the mask of object 0", lambda bad=bad: Outlines.of([bad], (50, 100)))


def test_a_batch_lists_objects_and_pads_maps_as_their_pictures():
    def sample(size, count):
        ids = mk.ClassMap(torch.ones(size, dtype=torch.uint8), ignore=-100)
        masks = tv_tensors.Mask(torch.full((count, *size), 255, dtype=torch.uint8))
        objects = {"boxes": boxes([[1, 1, 5, 5]] * count, size), "class_labels": torch.arange(count), "masks": masks}
        return photo(size, classes=ids, depth=mk.Depth(torch.ones(size)), **objects)

    ds = mk.from_items([sample((50, 100), 3), sample((60, 40), 3), sample((30, 30), 0), photo((70, 20))])
    (batch,) = mk.Loader(ds.map(mk.Decode()), batch_size=4, workers=1, normalize="imagenet", device="cpu")
    assert [own if own is None else len(own) for own in batch["boxes"]] == [3, 3, 0, None]
    assert type(batch["boxes"][1]) is tv_tensors.BoundingBoxes and batch["boxes"][1].canvas_size == (60, 40)
    assert [type(batch[name]) for name in ("class_labels", "masks", "way_back")] == [list] * 3
    real = batch["image_mask"] & torch.tensor([True, True, True, False])[:, None, None]
    assert batch["classes"].equal(torch.where(real, 1, -100)) and batch["depth"][:, 0].equal(real.float())
    assert batch["classes"].to(torch.int16).ignore == _staged(batch["classes"], pin=False).ignore == -100
    assert _staged(batch["boxes"][1], pin=False).canvas_size == (60, 40)


def test_a_missing_map_is_ignored_with_the_id_of_its_batch():
    ds = mk.from_items([photo(file=None), photo(file=file_of(spread([300], np.uint16)))])
    (batch,) = mk.Loader(
        ds.map(mk.Companions("classes", column="file", optional=True), mk.Decode()), batch_size=2, workers=0
    )
    assert batch["classes"][:, 0, 0].tolist() == [65535, 300] and batch["classes_present"].tolist() == [False, True]


def test_each_view_has_its_own_objects():
    fields = {"boxes": boxes([[10, 5, 30, 25], [90, 0, 99, 9]]), "labels": ["left", "right"]}
    ds = mk.from_items([photo(classes=mk.ClassMap(torch.arange(100).repeat(50, 1)), **fields)])
    (batch,) = mk.Loader(ds.map(mk.Decode(size=50, views=mk.Views(crops=3))), workers=0)
    assert batch["labels"] == [[["left"], ["left"], ["right"]]] and batch["classes"][0, :, 0, 0].tolist() == [0, 25, 50]
    assert [own.tolist() for own in batch["boxes"][0]] == [[[10, 5, 30, 25]], [[0, 5, 5, 25]], [[40, 0, 49, 9]]]


def test_a_cache_with_an_encoder_keeps_the_types(tmp_path):
    fields = {
        "boxes": boxes([10, 5, 20, 20], format="XYWH"),
        "classes": mk.ClassMap(torch.ones(50, 100).int(), ignore=9),
    }
    ds = mk.from_items([photo(weights=[0.5], **fields)]).map(noted(per_object=("weights",)), mk.Decode(size=(25, 50)))
    encoder = mk.Encoder(lambda: lambda batch: batch["pixels"].float().mean((2, 3)), version=1)
    (batch,) = mk.Loader(mk.cache(ds, tmp_path, encoders={"mean": encoder}, **QUIET), workers=0)
    (box,) = batch["boxes"]
    assert (box.tolist(), box.format.name, box.canvas_size) == ([[5, 2.5, 10, 10]], "XYWH", (25, 50))
    assert batch["classes"].ignore == 9 and batch["way_back"][0].file_size == (50, 100) and batch["weights"] == [[0.5]]


def test_stores_see_a_changed_format(tmp_path):
    for format, expected in (("XYXY", [10, 5, 30, 25]), ("XYWH", [10, 5, 40, 30])):
        ds = mk.from_items([photo(boxes=boxes([10, 5, 30, 25], format=format))])
        mk.write_shards(ds, tmp_path / "shards", update=True, max_removed=1, **QUIET)
        for kept in (mk.from_shards(tmp_path / "shards"), mk.cache(ds.map(mk.Decode()), tmp_path / "cache", **QUIET)):
            assert v2.ConvertBoundingBoxFormat("XYXY")(kept[0]["boxes"]).tolist() == [expected]


def moving_square(folder, annotated=(0, 2, 3, 7)):
    """Eight frames as DAVIS lays them out. In frame n, the square starts at 8n and has the id n + 1."""
    for name in ("frames/bear", "ids/bear"):
        (folder / name).mkdir(parents=True)
    ids = np.zeros((8, 48, 96), np.uint8)
    for n in range(8):
        ids[n, 8:24, 8 * n : 8 * n + 16] = n + 1
        Image.fromarray((ids[n] > 0) * np.uint8(255)).save(folder / f"frames/bear/{5 * n:05}.png")
        if n in annotated:
            (folder / f"ids/bear/{5 * n:05}.png").write_bytes(file_of(ids[n], palette=COLOURED))
    corners = boxes([[8 * n, 8, 8 * n + 16, 24] for n in annotated], (48, 96))
    return {"video": str(folder / "frames/bear"), "fps": 4, "boxes": corners, "class_labels": list(annotated)}, ids


def assert_in_step(sample, frames, annotated=(0, 2, 3, 7)):
    present = [frame in annotated for frame in frames]
    assert sample["classes_present"].tolist() == sample["boxes_present"].tolist() == present
    assert sample["class_labels"] == [frame for frame in frames if frame in annotated]
    assert sample["object_frames"].tolist() == np.flatnonzero(present).tolist()
    for box, place in zip(sample["boxes"].tolist(), sample["object_frames"].tolist(), strict=True):
        picture = sample["video"].frames[place]
        assert box == pytest.approx(white_box(picture))
        assert sample["classes"][place].equal((picture[0] > 127).byte() * (frames[place] + 1))
    assert (sample["classes"][~sample["classes_present"]] == 255).all()


@pytest.mark.filterwarnings("ignore:.*too few frames")
@pytest.mark.parametrize("when", [{"object_frames": [0, 2, 3, 7]}, {"object_times": [0, 0.51, 0.74, 1.75]}])
@pytest.mark.parametrize("store", ["none", "files", "frames", "encoded", "encoded clip", "cache", "folder"])
def test_each_chosen_frame_has_its_own_targets(tmp_path, when, store):
    item, _ = moving_square(tmp_path)
    ds = mk.from_items([item | when | {"span": mk.Span(0.5, 2)}]).map(mk.Companions("classes", tmp_path / "ids"))
    half, out = {"size": (24, 48)}, tmp_path / "out"
    if store == "cache":
        ds, half = mk.cache(ds.map(mk.Decode(clips=slice(None), **half)), out, **QUIET), {}
    elif store == "folder":
        mk.write_folder(ds, out, video=mk.Encode(size=24), **QUIET)
        ds = mk.from_folder(out)
    elif store != "none":
        ds = ds.map(mk.Decode(clips=slice(None), audio=False)) if store == "encoded clip" else ds
        options = {"files": {}, "frames": {"frames": slice(None), **half}}.get(store, {"video": mk.Encode(size=24)})
        mk.write_shards(ds, out, **options, **QUIET)
        ds = mk.from_shards(out)
    ds = ds.map(mk.Decode(clips=[5, 1, 1, 2, 0], **half), mk.Augment([v2.RandomHorizontalFlip(1)]))
    assert_in_step(ds[0], [7, 3, 3, 4, 2])


def test_short_clips_and_images_are_padded_in_time(tmp_path):
    item, _ = moving_square(tmp_path)
    clips = mk.from_items([item | {"object_frames": [0, 2, 3, 7]}]).map(mk.Companions("classes", tmp_path / "ids"))
    image = photo((48, 96), boxes=boxes([1, 1, 5, 5], (48, 96)), classes=mk.ClassMap(torch.ones(48, 96).byte()))
    samples = [clips.map(mk.Decode(clips=[0, 1, 2]))[0], mk.from_items([image]).map(mk.Decode())[0]]
    batch = mk.Collate(frame_buckets=[4])(samples)
    flags = [[True, False, True, False], [True, False, False, False]]
    assert batch["classes_present"].tolist() == batch["boxes_present"].tolist() == flags
    assert (batch["classes"] != 255).any(-1).any(-1).tolist() == flags
    assert [own.tolist() for own in batch["object_frames"]] == [[0, 2], [0]]


def write_values(path, planes, rate, codec="ffv1", format="gray16le"):
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate)
        stream.height, stream.width, stream.pix_fmt = *planes.shape[1:], format
        for plane in planes:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(plane, "gray16le")))
        container.mux(stream.encode())


def test_a_video_of_depth_is_paired_by_time(tmp_path):
    item, ids = moving_square(tmp_path)
    millimetres = ids[::2].astype(np.uint16) * 7001
    write_values(tmp_path / "ids/bear.mkv", millimetres[:3], 2)
    ds = mk.from_items([{"video": item["video"], "fps": 4}]).map(mk.Companions("depth", tmp_path / "ids"))
    sample = ds.map(mk.Decode(clips=[0, 1, 4, 6]))[0]
    assert sample["depth_present"].tolist() == [True, False, True, False]
    assert sample["depth"][:, 0].tolist() == (millimetres * np.array([1, 0, 1, 0])[:, None, None]).tolist()
    write_values(tmp_path / "ids/bear.mkv", millimetres, 2, "libx264", "yuv420p")
    fails("bad_companion", "hold light, and no exact values", lambda: ds.map(mk.Decode())[0])


def test_maps_that_cannot_be_paired_with_frames_are_refused(tmp_path):
    item, ids = moving_square(tmp_path, annotated=(2, 3))
    maps = mk.Companions("classes", tmp_path / "ids")
    write_values(tmp_path / "bear.mkv", ids.astype(np.uint16), 4)
    fails("bad_companion", "from 0 or from 1", lambda: mk.from_items([{"video": tmp_path / "bear.mkv"}]).map(maps)[0])
    (tmp_path / "ids/bear/00011.png").write_bytes(file_of(ids[0]))
    fails("bad_companion", "the number of 00011.png", lambda: mk.from_items([item]).map(maps)[0])
    late = mk.from_items([item | {"object_frames": [2, 8]}]).map(mk.Decode())
    fails("bad_annotation", "numbers of the video's frames", lambda: late[0])


def test_a_chats_boxes_follow_augment_and_the_writer(tmp_path):
    turns = [{"role": "user", "content": "<image>Where?"}, {"role": "assistant", "content": "<bbox> <bbox>"}]
    ds = mk.from_items([photo(messages=turns, objects={"bbox": [[10, 5, 30, 25], [20, 10]]})]).map(mk.Decode())
    flipped = ds.map(mk.Augment([v2.RandomHorizontalFlip(1)]))
    with pytest.warns(UserWarning, match="one draw of Augment"):
        mk.write_shards(flipped, tmp_path, size=100, fit="pad", **QUIET)
    box, point = mk.from_shards(tmp_path)[0]["objects"]["bbox"]
    assert [*box, *point] == pytest.approx([0.7, 0.3, 0.9, 0.5, 0.8, 0.35])
    with pytest.raises(mk.Filtered, match="leaves out one of the chat's boxes"):
        ds.map(mk.Augment([v2.CenterCrop(20)]))[0]


@needs_points
def test_version_1_of_stored_targets_opens():
    sample = mk.from_shards(STORED / "shard_targets_v1.tar").map(mk.Decode())[0]
    assert sample["boxes"].tolist() == [[5, 2.5, 15, 12.5]] and sample["class_labels"].tolist() == [3]
    assert sample["masks"].sum() == 100 and sample["keypoints"].tolist() == [[[6, 4], [12, 4]]]
    assert sample["classes"].unique().tolist() == [300] and sample["depth"].unique().tolist() == [1.5]
    assert sample["way_back"].boxes(sample["boxes"]).tolist() == [[10, 5, 30, 25]]
    assert mk.Notes.of(sample).mirrored_points == (1, 0) and sample["weights"] == [0.5]
