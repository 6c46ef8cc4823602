"""The roles of boxes: every layout in every container gives the same sample."""

import json

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import needs_points, picture, reasons, run, write_files, write_tar
from PIL import Image
from torchvision import tv_tensors

import mediakit as mk

PICTURE = picture(90, (32, 64))
XYWH, CORNERS = [[8, 4, 16, 8], [32, 16, 16, 16]], [[8, 4, 24, 12], [32, 16, 48, 32]]
OBJECTS = {"id": [71, 72], "bbox": XYWH, "category": [2, 0], "area": [128, 256]}
ROLE = {"objects.bbox": "boxes:xywh"}


def as_dicts(lists):
    return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]


def emptied(cell):
    return {name: [] for name in cell} if isinstance(cell, dict) else []


def dataset(container, folder, rows, roles, **options):
    write_files(folder, {f"{n}.jpg": PICTURE for n in range(len(rows))})
    named = [{"file_name": f"{n}.jpg", **row} for n, row in enumerate(rows)]
    own = [{"image": str(folder / f"{n}.jpg"), **row} for n, row in enumerate(rows)]
    if container in ("jsonl", "folder"):
        write_files(folder, {"metadata.jsonl": "\n".join(map(json.dumps, named))})
        source = mk.from_folder if container == "folder" else mk.from_table
        return source(folder, roles=roles, **options)
    if container in ("csv", "parquet"):
        getattr(pd.DataFrame(named), f"to_{container}")(file := folder / f"rows.{container}", index=False)
        return mk.from_table(file, roles=roles, **options)
    if container == "pandas":  # which holds lists as arrays
        pd.DataFrame(named).to_parquet(folder / "rows.parquet")
        return mk.from_table(pd.read_parquet(folder / "rows.parquet"), root=folder, roles=roles, **options)
    if container == "shards":
        members = [pair for n, row in enumerate(rows) for pair in ((f"{n}.jpg", PICTURE), (f"{n}.json", row))]
        return mk.from_shards(write_tar(folder / "0.tar", members), roles=roles)
    return getattr(mk, f"from_{container}")((lambda: own) if container == "stream" else own, roles=roles)


CONTAINERS = ["jsonl", "folder", "csv", "parquet", "pandas", "shards", "items", "sequence", "stream"]
FOUR = dict(zip(("x1", "y1", "x2", "y2"), np.transpose(CORNERS).tolist(), strict=True))
LAYOUTS = {
    "a dict of lists": ({"objects": OBJECTS}, ROLE),
    "a list of dicts": ({"objects": as_dicts(OBJECTS)}, ROLE),
    "objects itself": ({"objects": OBJECTS}, {"objects": "boxes:xywh"}),
    "flattened": ({f"objects.{name}": cell for name, cell in OBJECTS.items()}, ROLE),
    "columns": ({"boxes": CORNERS, "labels": [2, 0], "area": [128, 256]}, {"boxes": "boxes:xyxy"}),
    "shares": (
        {"b": [[0.25, 0.25, 0.25, 0.25], [0.625, 0.75, 0.25, 0.5]], "kind": [2, 0]},
        {"b": "boxes:cxcywh:shares", "kind": "class_labels"},
    ),
    "four members": (
        {"objects": as_dicts({"box": as_dicts(FOUR), "label": [2, 0]})},
        {f"objects.box.{name}": "boxes:xyxy" for name in FOUR},
    ),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_in_every_container(tmp_path, layout, container):
    row, roles = LAYOUTS[layout]
    ds = dataset(container, tmp_path, [row, {name: emptied(cell) for name, cell in row.items()}], roles)
    full, empty = ds
    assert isinstance(full["boxes"], tv_tensors.BoundingBoxes) and full["boxes"].tolist() == CORNERS
    assert full["class_labels"].tolist() == [2, 0] and full["class_labels"].dtype == torch.int64
    assert empty["boxes"].shape == (0, 4) and empty["class_labels"].shape == (0,) and empty.keys() == full.keys()
    left = {name for name in (*full, *full.get("json", ())) if not name.startswith("_")}
    assert left <= {"key", "url", "image", "caption", "json", "boxes", "class_labels", "objects.id"}
    assert {*roles.values(), "class_labels"} <= set(ds.schema.role)

    (batch,) = mk.Loader(ds.map(mk.Decode(size=(32, 16))), batch_size=2, workers=0)
    assert [boxes.tolist() for boxes in batch["boxes"]] == [[[8, 16, 16, 32]], []]
    assert [labels.tolist() for labels in batch["class_labels"]] == [[0], []]
    assert "objects.id" not in full or [list(own) for own in batch["objects.id"]] == [[72], []]


@pytest.mark.parametrize("cell", ["[8, 4, 16, 8]", "8 4 16 8", "8,4,16,8", "[ 8.  4. 16.  8.]", "(8, 4, 16, 8)"])
def test_one_box_as_text(tmp_path, cell):
    rows = [{"bbox": cell, "label": "dog"}, {"bbox": "[0, 0, 4, 4]", "label": "cat"}, {"bbox": "", "label": ""}]
    ds = dataset("csv", tmp_path, rows, {"bbox": "boxes:xywh"}, labels=True)
    assert ds[0]["boxes"].tolist() == CORNERS[:1] and ds.classes == ["cat", "dog"] and "bbox" not in ds[0]
    assert [sample["class_labels"].tolist() for sample in ds] == [[1], [0], []] and ds[0]["label"] == 1


def test_one_box_in_four_columns(tmp_path):
    row = {"x": 8, "y": 4, "width": 16, "height": 8, "class": 3}
    (sample,) = dataset("csv", tmp_path, [row], dict.fromkeys(("x", "y", "width", "height"), "boxes:xywh"))
    assert sample["boxes"].tolist() == CORNERS[:1] and sample["class_labels"].tolist() == [3]


@pytest.mark.parametrize("container", ["dataset", "stream", "parquet"])
@pytest.mark.parametrize("is_list", [False, True])
def test_class_names_of_hugging_face(tmp_path, container, is_list):
    members = {"bbox": datasets.List(datasets.Value("float32")), "category": datasets.ClassLabel(names=["a", "b", "c"])}
    lists = {name: OBJECTS[name] for name in members}
    objects = datasets.List(members) if is_list else {name: datasets.List(own) for name, own in members.items()}
    cell = as_dicts(lists) if is_list else lists
    rows = {"image": [{"bytes": PICTURE, "path": None}] * 2, "objects": [emptied(cell), cell], "scene": [0, 1]}
    features = {"image": datasets.Image(), "objects": objects, "scene": datasets.ClassLabel(names=["in", "out"])}
    source = datasets.Dataset.from_dict(rows, datasets.Features(features))
    source.to_parquet(file := tmp_path / "rows.parquet")
    source = {"dataset": source, "stream": source.to_iterable_dataset(), "parquet": file}[container]
    ds = mk.from_table(source, roles=ROLE)
    assert ds.classes == ["a", "b", "c"] and [s["class_labels"].tolist() for s in ds] == [[], [2, 0]]
    ds = mk.from_table(source, roles=ROLE, labels=["c", "b", "a"])
    assert [s["class_labels"].tolist() for s in ds] == [[], [0, 2]]
    assert mk.from_table(source).classes == ["in", "out"]


def test_names_of_classes_are_numbered_or_refused(tmp_path):
    rows = [{"objects": OBJECTS | {"category": ["dog", "cat"]}}]
    with pytest.raises(mk.MediaError, match=r"'objects.category' has 'dog'.*labels="):
        dataset("jsonl", tmp_path, rows, ROLE)[0]
    ds = dataset("jsonl", tmp_path, rows, ROLE, labels=True)
    assert ds.classes == ["cat", "dog"] and ds[0]["class_labels"].tolist() == [1, 0]
    with pytest.raises(mk.MediaError, match="'dog', is none of the classes"):
        dataset("jsonl", tmp_path, rows, ROLE, labels=["cat"])[0]


@pytest.mark.parametrize("container", ["jsonl", "pandas"])
def test_masks_and_crowds(tmp_path, container):
    polygons = [[[x1, y1, x2, y1, x2, y2, x1, y2]] for x1, y1, x2, y2 in CORNERS]
    row = {"objects": OBJECTS | {"segmentation": polygons, "iscrowd": [0, 1]}}
    (sample,), expected = dataset(container, tmp_path, [row], ROLE).map(mk.Decode()), np.zeros((2, 32, 64))
    expected[0, 4:12, 8:24] = expected[1, 16:, 32:48] = 1
    assert sample["masks"].tolist() == expected.tolist() and sample["is_crowd"].tolist() == [False, True]


def test_the_size_that_a_row_states(tmp_path):
    row = {"objects": OBJECTS, "width": 128, "height": 64}
    assert dataset("jsonl", tmp_path, [row], ROLE).map(mk.Decode())[0]["boxes"][0].tolist() == [4, 2, 12, 6]
    row |= {"original_width": 64, "original_height": 32}
    with pytest.raises(mk.MediaError, match="different sizes"):
        dataset("jsonl", tmp_path, [row], ROLE)[0]
    assert dataset("jsonl", tmp_path, [row], ROLE | {"width": "carry"})[0]["boxes"].canvas_size == (32, 64)


def test_shares_of_a_turned_photo_need_a_stated_size(tmp_path):
    exif = Image.Exif()
    exif[0x112] = 6
    Image.new("RGB", (32, 64)).save(file := tmp_path / "a.jpg", exif=exif)
    row, roles = {"image": file, "box": [0, 0, 0.5, 0.5]}, {"box": "boxes:xyxy:shares"}
    with pytest.raises(mk.MediaError, match=r"EXIF.*width and height"):
        mk.from_items([row], roles=roles)[0]
    stored = mk.from_items([row | {"width": 32, "height": 64}], roles=roles).map(mk.Decode())
    assert stored[0]["boxes"].tolist() == [[32, 0, 64, 16]]


@pytest.mark.parametrize(
    ("change", "role", "message"),
    [
        ({"bbox": [[8, 4, 16], [1, 2, 3, 4]]}, "boxes:xywh", "4 numbers"),
        ({}, "boxes:xyxy", "negative size"),
        ({}, "boxes:xywh:shares", "far outside 0 to 1"),
        ({"bbox": [[0.1, 0.1, 0.5, 0.5]] * 2}, "boxes:xywh", "boxes:xywh:shares"),
        ({"category": [1]}, "boxes:xywh", "a value for each of the 2 boxes"),
        ({"category": [1, -1]}, "boxes:xywh", "no number of a class"),
    ],
)
def test_a_bad_row_fails_alone(tmp_path, change, role, message):
    rows = [{"objects": OBJECTS | change}, {"objects": None}]
    samples, report = run(ds := dataset("jsonl", tmp_path, rows, {"objects.bbox": role}))
    assert len(samples) == 1 and reasons(report) == {"0": "bad_annotation"}
    with pytest.raises(mk.MediaError, match=message):
        ds[0]


def test_a_misspelt_role_gives_no_empty_samples(tmp_path):
    with pytest.raises(ValueError, match=r"no column 'objcts.bbox'"):
        dataset("jsonl", tmp_path, [{"objects": OBJECTS}], {"objcts.bbox": "boxes:xywh"})
    for container, name in (("jsonl", "objects.bbx"), ("shards", "objcts.bbox")):
        with pytest.raises(mk.MediaError, match=f"no boxes in '{name}'; it has .*objects.bbox"):
            dataset(container, tmp_path, [{"objects": OBJECTS}], {name: "boxes:xywh"})[0]


@pytest.mark.parametrize("container", ["jsonl", "folder", "shards", "items"])
def test_with_no_role_they_are_refused_and_with_carry_they_stay(tmp_path, container):
    rows, shrink = [{"objects": OBJECTS}], mk.Decode(size=(16, 32))
    ds = dataset(container, tmp_path, rows, None)
    assert ds.schema.role["objects"] == "unread" and ds.map(mk.Decode())[0]["objects"] == OBJECTS
    with pytest.raises(mk.MediaError, match=r"objects.bbox"):
        ds.map(shrink)[0]
    for name in ("objects", "objects.bbox"):
        (sample,) = dataset(container, tmp_path, rows, {name: "carry"}).map(shrink)
        assert sample["objects"] == OBJECTS and mk.Notes.of(sample).carry == (name,)


def test_other_coordinates_and_lists_beside_the_boxes(tmp_path):
    row = {"objects": OBJECTS | {"landmarks": [[9, 9], [40, 20]]}, "tags": ["a", "b", "c"], "hard": [True, False]}
    crop, roles = mk.Decode(size=(32, 16)), ROLE | {"objects.landmarks": "carry"}
    with pytest.raises(mk.MediaError, match=r"'objects.landmarks' seems.*tv_tensors.KeyPoints.*'carry'"):
        dataset("jsonl", tmp_path, [row], ROLE).map(crop)[0]
    with pytest.raises(mk.MediaError, match="'hard' may have a value for each"):
        dataset("jsonl", tmp_path, [row], roles).map(crop)[0]
    (sample,) = dataset("jsonl", tmp_path, [row], roles | {"hard": "per_object"}).map(crop)
    assert (
        sample["hard"] == [False]
        and sample["tags"] == row["tags"]
        and sample["objects.landmarks"] == [[9, 9], [40, 20]]
    )


@pytest.mark.parametrize("source", [mk.from_items, mk.from_sequence, lambda rows: mk.from_stream(lambda: rows)])
@needs_points
def test_typed_targets_pass_untouched(source):
    targets = {
        "regions": tv_tensors.BoundingBoxes(XYWH, format="XYWH", canvas_size=(32, 64)),
        "masks": tv_tensors.Mask(torch.ones(2, 32, 64, dtype=torch.uint8)),
        "joints": tv_tensors.KeyPoints(torch.ones(2, 1, 2), canvas_size=(32, 64)),
        "classes": mk.ClassMap(torch.ones(32, 64, dtype=torch.uint8), ignore=7),
        "depth": mk.Depth(torch.ones(1, 32, 64)),
    }
    (sample,) = ds = source([{"image": PICTURE, **targets}])
    assert sample.keys() == {"key", "image", *targets} and "unread" not in set(ds.schema.role)
    for name, value in targets.items():
        assert type(sample[name]) is type(value) and vars(sample[name]) == vars(value) and sample[name].equal(value)
