"""Targets are drawn where they lie, and counted as they are annotated."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import needs_points
from PIL import Image
from scipy.ndimage import binary_opening
from torchvision import tv_tensors

import mediakit as mk
from mediakit.cli.commands import main
from mediakit.cli.kinds import kind_of
from mediakit.testing.samples import write_video
from mediakit.testing.shapes import CLASSES, shapes_folder
from mediakit.viz.parts import Card, Group, Photo, Text
from mediakit.viz.targets import colour_of

BOX = [40, 30, 100, 70]


def parts_of(part, kind):
    if isinstance(part, kind):
        yield part
    for inner in part.parts if isinstance(part, Group) else [part.inside] if isinstance(part, Card) else ():
        yield from parts_of(inner, kind)


def photos(view):
    return [np.array(photo.image).astype(int) for photo in parts_of(view.part, Photo) if not photo.crisp]


def texts(view):
    return [text.text for text in parts_of(view.part, Text)]


def bounds(flags):
    rows, columns = np.nonzero(flags)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def assert_box_is_around_the_white(photo, number=1):
    """The picture is black but for the object, and the outline is two pixels wide."""
    outline, white = (photo == colour_of(number)).all(2), bounds(binary_opening((photo > 200).all(2), np.ones((5, 5))))
    left, _, right, bottom = bounds(outline[white[1] + 2 :])
    assert np.abs(np.subtract([left + 2, right - 2, bottom + white[1]], [white[0], white[2], white[3]])).max() <= 1
    assert outline[white[1] - 3 : white[1], white[0] : white[2]].all(1).any()


def scene(size=(100, 160)):
    pixels = np.zeros((*size, 3), np.uint8)
    pixels[BOX[1] : BOX[3], BOX[0] : BOX[2]] = 255
    return Image.fromarray(pixels)


def boxed(folder, name="a", size=(100, 160), **fields):
    scene(size).save(folder / f"{name}.png")
    boxes = tv_tensors.BoundingBoxes([BOX], format="XYXY", canvas_size=size)
    return {"key": name, "image": folder / f"{name}.png", "boxes": boxes, "class_labels": torch.tensor([1])} | fields


@pytest.mark.parametrize(
    "steps",
    [
        [],
        [mk.Decode()],
        [mk.Decode(size=120, fit="pad")],
        [mk.RandomResizedCrop(96, scale=(0.9, 1), ratio=(1.5, 1.7), flip_x=1)],
        [mk.RandomResizedCrop(96, scale=(0.9, 1), ratio=(1.5, 1.7), flip_x=1), mk.Decode()],
    ],
)
def test_a_box_is_drawn_around_its_object(tmp_path, steps):
    ds = mk.from_items([boxed(tmp_path)]).map(*steps)
    for view in (mk.show(ds[0], classes=["cat", "dog"]), mk.show(ds, classes=["cat", "dog"])):
        assert_box_is_around_the_white(photos(view)[-1])
        assert "dog" in texts(view) and "cat" not in texts(view)


def test_a_box_on_the_stored_pixels_of_a_turned_photo(tmp_path):
    sample, exif = boxed(tmp_path), Image.Exif()
    exif[0x0112] = 6
    scene().save(tmp_path / "a.jpg", exif=exif, quality=100)
    (photo,) = photos(mk.show(sample | {"image": tmp_path / "a.jpg"}))
    assert photo.shape[0] > photo.shape[1]
    assert_box_is_around_the_white(photo)


def test_a_normalised_and_padded_batch(tmp_path):
    ds = mk.from_items([boxed(tmp_path), boxed(tmp_path, "b", (220, 120))]).map(mk.Decode())
    (batch,) = mk.Loader(ds, batch_size=2, workers=0, normalize="imagenet")
    first, second = photos(mk.show(batch))
    assert first.shape == second.shape == (200, 145, 3)
    assert_box_is_around_the_white(first)
    assert_box_is_around_the_white(second)


@needs_points
def test_masks_points_classes_and_depth(tmp_path):
    inside = torch.from_numpy(np.array(scene())[..., 0] > 0)
    ids = inside.long() * 2
    ids[:, 140:] = 99
    sample = boxed(
        tmp_path,
        masks=tv_tensors.Mask(inside[None].to(torch.uint8)),
        keypoints=tv_tensors.KeyPoints([[[120.0, 85.0], [20.0, 85.0]]], canvas_size=(100, 160)),
        keypoints_visible=torch.tensor([[2, 0]]),
        classes=mk.ClassMap(ids, ignore=99),
        depth=mk.Depth(inside * torch.linspace(0, 1590, 160)),
    )
    ds = mk.from_items([sample]).map(mk.Decode())
    for view in (mk.show(ds[0]), mk.show(next(iter(mk.Loader(ds, workers=0, normalize="signed"))))):
        objects, classes, depth = photos(view)

        def at(photo, x, y):
            return photo[int((y + 0.5) * len(photo) / 100), int((x + 0.5) * len(photo) / 100)]

        np.testing.assert_allclose(at(objects, 70, 50), np.add(colour_of(1), 255) / 2, atol=1)
        assert at(objects, 120, 85).tolist() == list(colour_of(1))
        assert not at(objects, 20, 85).any() and not at(objects, 110, 50).any()
        np.testing.assert_allclose(at(classes, 70, 50), np.multiply(colour_of(2), 0.75) + 255 * 0.25, atol=1)
        np.testing.assert_allclose(at(classes, 20, 50), np.multiply(colour_of(0), 0.75), atol=1)
        assert at(classes, 150, 50).tolist() == [204] * 3
        assert not at(depth, 20, 50).any() and at(depth, 42, 50).sum() > at(depth, 98, 50).sum()
        assert {"ignored (99)", "class 0", "class 2", "depth: 400 to 990"} <= set(texts(view))


def test_each_frame_and_view_of_a_video_has_its_own_targets(tmp_path):
    frames = [scene(), Image.new("RGB", (160, 100)), scene().transpose(Image.Transpose.FLIP_LEFT_RIGHT)]
    write_video(tmp_path / "a.mp4", frames, 5)
    sample = {
        "key": "a",
        "video": tmp_path / "a.mp4",
        "boxes": tv_tensors.BoundingBoxes([BOX, [60, 30, 120, 70]], format="XYXY", canvas_size=(100, 160)),
        "class_labels": torch.tensor([1, 2]),
        "object_frames": torch.tensor([0, 2]),
        "classes": mk.ClassMap(torch.arange(3)[:, None, None].repeat(1, 100, 160)),
    }
    for views in (None, mk.Views(crops=2)):
        ds = mk.from_items([sample]).map(mk.Decode(clips=[0, 1, 2], size=(100, 150), views=views))
        for view in (mk.show(ds[0]), mk.show(next(iter(mk.Loader(ds, workers=0))))):
            shown = photos(view)
            assert len(shown) == (12 if views else 6)
            for first, second, third, *maps in (shown[:6], shown[-6:]):
                assert_box_is_around_the_white(first)
                assert second.max() < 10
                assert_box_is_around_the_white(third, 2)
                np.testing.assert_allclose(
                    [own[2, 2] for own in maps], 0.75 * np.array(list(map(colour_of, range(3)))), atol=4
                )
    assert_box_is_around_the_white(photos(mk.show(sample))[0])
    assert len(photos(mk.show(mk.from_items([sample])))) == 1


def test_class_names_come_from_the_dataset_and_stay_text(tmp_path):
    folder = shutil.copytree(shapes_folder() / "val", tmp_path / "val")
    file, name = folder / "annotations.json", "<img src=x> $a$ 猫\nb"
    file.write_text(file.read_text().replace('"square"', json.dumps(name)))
    ds = mk.from_coco(file)
    (batch,) = mk.recipes.detection(ds, workers=0)
    for view in (mk.show(ds), mk.show(batch), mk.show(mk.check(ds, workers=0, progress=False))):
        assert name in "".join(texts(view))
        assert "<img src=x>" not in view._repr_html_() and view.image.width
    maps = mk.from_folder(folder / "images").map(mk.Companions("classes", folder / "classes"))
    assert {*CLASSES, "ignored (255)"} <= set(texts(mk.show(maps, classes=CLASSES)))


def test_a_bad_annotation_is_named_beside_its_picture(tmp_path):
    sample = boxed(tmp_path, boxes=tv_tensors.BoundingBoxes([[500, 0, 600, 9]], format="XYXY", canvas_size=(100, 160)))
    view = mk.show(sample)
    assert len(photos(view)) == 1 and any("cannot be drawn" in text for text in texts(view))


def write_coco(folder, boxes):
    """`boxes` has each one's picture, category id and COCO box."""
    for name in "abcd":
        if not (folder / f"{name}.png").exists():
            scene((200, 300)).save(folder / f"{name}.png")
    whole = {
        "images": [{"id": ord(name), "file_name": f"{name}.png", "height": 200, "width": 300} for name in "abcd"],
        "annotations": [
            {"id": n, "image_id": ord(name), "category_id": category, "bbox": box}
            for n, (name, category, box) in enumerate(boxes)
        ],
        "categories": [{"id": 4, "name": "cat"}, {"id": 9, "name": "dog"}],
    }
    (folder / "set.json").write_text(json.dumps(whole, indent=2))
    return folder / "set.json"


BOXES = [
    ("a", 4, [0, 0, 31, 33]),
    ("a", 4, [0, 0, 32, 32]),
    ("a", 9, [204.5, 0, 96, 96]),
    ("b", 9, [10, 10, 0, 5]),
    ("b", 4, [290, 0, 20, 20]),
    ("c", 4, [400, 0, 10, 10]),
]
COUNTS = ["object_count", "small_objects", "medium_objects", "large_objects", "empty_boxes", "outside_boxes"]


def test_measure_counts_objects_and_follows_an_edited_annotation(tmp_path):
    def measured(boxes):
        return mk.measure(mk.from_coco(write_coco(tmp_path, boxes)), tmp_path / "facts", workers=0, progress=False)

    facts = measured(BOXES)
    assert facts[COUNTS].to_numpy().tolist() == [[3, 1, 1, 1, 0, 0], [2, 1, 0, 0, 1, 1], [1, 1, 0, 0, 0, 1], [0] * 6]
    assert facts.object_classes.explode().value_counts().to_dict() == {"cat": 4, "dog": 2}
    assert "empty boxes: 1, in b.png" in repr(facts.report) and "2, in b.png, c.png" in repr(facts.report)
    kept = mk.from_coco(tmp_path / "set.json").join(tmp_path / "facts").query("outside_boxes == 0")
    assert [sample["key"] for sample in kept] == ["a.png", "d.png"]

    facts = measured([("a", 9, [0, 0, 31, 33]), *BOXES[1:5], ("c", 4, [0, 0, 100, 100])])
    assert facts.object_classes["a.png"] == ["dog", "cat", "dog"]
    assert facts.loc["c.png", COUNTS].tolist() == [1, 0, 0, 1, 0, 0]
    assert "object_count" not in mk.measure(mk.from_folder(tmp_path), tmp_path / "facts", workers=0, progress=False)


def test_check_counts_the_annotations_before_any_crop(tmp_path):
    ds = mk.from_coco(write_coco(tmp_path, BOXES))
    for own in (ds, ds.map(mk.RandomResizedCrop(32), mk.Decode())):
        report = mk.check(own, workers=0, progress=False)
        assert report.notices == (
            "objects: 5 (2 small, 1 medium, 1 large, 1 with no size); samples with none: 1",
            "objects by class: cat 3, dog 2",
            "empty boxes: 1, in b.png",
            "boxes that reach outside their picture: 1, in b.png",
            "samples that fail for an annotation, and are in no count: c.png",
        )
    assert {"objects by class", "objects by size"} <= set(texts(mk.show(report)))


def test_a_checks_own_resize_refuses_no_column(tmp_path):
    ds = mk.from_items([{"image": boxed(tmp_path)["image"], "bbox": [[1, 2, 30, 40]]}])
    assert mk.check(ds, workers=0, progress=False).delivered == 1
    assert mk.check(ds.map(mk.Decode(size=32)), workers=0, progress=False).failed == 1


def test_the_commands_take_coco_and_yolo_files(tmp_path, capsys):
    file, here = str(write_coco(tmp_path, BOXES)), ["--workers", "0"]
    assert main(["check", file, "--html", str(tmp_path / "a.html"), "--save", str(tmp_path / "a.csv"), *here]) == 1
    assert "cat 3, dog 2" in capsys.readouterr().out
    assert pd.read_csv(tmp_path / "a.csv", index_col="key").empty_boxes["b.png"] == 1
    assert main(["measure", file, str(tmp_path / "facts"), *here]) == 0
    assert "cat 4, dog 2" in capsys.readouterr().out

    for folder in ("images/train", "labels/train"):
        (tmp_path / folder).mkdir(parents=True)
    scene().save(tmp_path / "images/train/a.png")
    (tmp_path / "labels/train/a.txt").write_text("1 0.5 0.5 0.1 0.1\n1 0.5 0.5 1 1\n")
    (yaml := tmp_path / "data.yaml").write_bytes(b"\xef\xbb\xbftrain: images/train\r\nnames: [cat, dog]\r\n")
    assert main(["check", str(yaml), *here]) == 0
    assert "objects: 2 (1 small, 0 medium, 1 large)" in capsys.readouterr().out
    assert main(["prepare", str(yaml), str(tmp_path / "shards"), *here]) == 0
    assert mk.from_shards(tmp_path / "shards")[0]["class_labels"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("name", "text", "kind"),
    [
        ("a.json", '{"info": {}, "images": [\n{"id": 1},\n{"id": 2}]}', "coco"),
        ("a.json", '{"images": [{"path": "a.jpg"}]}\n{"images": [{"path": "b.jpg"}]}', "table"),
        ("a.json", '{"messages": [], "images": [{"path": "a.jpg"}]}', "chats"),
        ("a.yaml", "datasets:\n  - json_path: a.json\n", "mixture"),
    ],
)
def test_other_json_and_yaml_files_keep_their_kind(tmp_path, name, text, kind):
    (tmp_path / name).write_text(text)
    assert kind_of(str(tmp_path / name)) == kind
