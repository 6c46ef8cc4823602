"""`from_coco`: its fields against pycocotools, its layouts and faults, its kept index, and the stores."""

import gzip
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import keys, needs_points, picture, reasons, run, saved, write_files
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from torchvision import tv_tensors

import mediakit as mk
from mediakit.io.file_parts import Slice, file_version
from mediakit.io.formats import coco_index, json_members
from mediakit.sources.layouts.coco_objects import mirror_order

STORED, SIZE = Path(__file__).with_name("stored"), (30, 40)
PICTURE = picture(90, SIZE)


def document():
    """Three images, of which the second is empty. The annotations are in no order, and come first."""
    block = np.zeros(SIZE, np.uint8, order="F")
    block[4:14, 20:36] = 1
    packed = {"size": list(SIZE), "counts": coco_mask.encode(block)["counts"].decode()}
    two_parts = [[2, 3, 12.5, 3, 12.5, 11], [2, 8, 6, 8, 6, 11, 2, 11]]
    runs = {"size": list(SIZE), "counts": [60, 90, 1050]}
    return {
        "annotations": [
            {"id": 1, "image_id": 7, "category_id": 18, "bbox": [2, 3, 10.5, 8], "segmentation": two_parts, "area": 9},
            {"id": 2, "image_id": 9, "category_id": 1, "bbox": [2, 0, 3, 30], "segmentation": runs, "iscrowd": 1},
            {"id": 3, "image_id": 7, "category_id": 3, "bbox": [20, 4, 16, 10], "segmentation": packed, "iscrowd": 0},
        ],
        "images": [{"id": n, "file_name": f"{n}.jpg", "height": 30, "width": 40} for n in (7, 8, 9)],
        "categories": [{"id": 18, "name": "chien é"}, {"id": 1, "name": "person"}, {"id": 3, "name": "car"}],
    }


def written(folder, coco=None, file="annotations/instances_val2017.json", pictures="val2017"):
    files = {f"{pictures}/{n}.jpg": PICTURE for n in (7, 8, 9)}
    return write_files(folder, files | {file: json.dumps(coco or document(), ensure_ascii=False)}) / file


def objects(ds):
    return [(sample["key"], sample["boxes"].tolist(), sample["class_labels"].tolist()) for sample in ds]


EXPECTED = [
    ("7.jpg", [[2, 3, 12.5, 11], [20, 4, 36, 14]], [2, 1]),
    ("8.jpg", [], []),
    ("9.jpg", [[2, 0, 5, 30]], [0]),
]


def test_the_fields_are_those_of_pycocotools(tmp_path):
    ds, oracle = mk.from_coco(file := written(tmp_path), masks=True), COCO(file)
    assert objects(ds) == EXPECTED and ds.classes == ["person", "car", "chien é"] and ds.class_ids == [1, 3, 18]
    assert [sample["is_crowd"].tolist() for sample in ds] == [[False, False], [], [True]]
    fields = {"key", "url", "image", "caption", "image_id", "boxes", "class_labels", "is_crowd", "masks", "_notes"}
    for sample, decoded in zip(ds, ds.map(mk.Decode()), strict=True):
        assert set(sample) == {*fields, "class_names"} and sample["boxes"].canvas_size == SIZE
        assert decoded["class_names"] == [ds.classes[label] for label in decoded["class_labels"]]
        assert isinstance(decoded["masks"], tv_tensors.Mask) and decoded["masks"].shape[1:] == SIZE
        expected = [oracle.annToMask(own).tolist() for own in oracle.imgToAnns[sample["image_id"]]]
        assert decoded["masks"].tolist() == expected
    roles = ds.schema.role
    assert roles["annotations.bbox"] == "boxes:xywh" and roles["annotations.area"] == "unused"
    assert "masks" not in mk.from_coco(file)[0]


def test_a_loader_with_workers_flips_the_boxes(tmp_path):
    flip = mk.RandomResizedCrop((15, 20), scale=(1, 1), ratio=(4 / 3, 4 / 3), flip_x=1)
    with mk.Loader(
        mk.from_coco(written(tmp_path), masks=True).map(flip, mk.Decode()), batch_size=3, workers=1
    ) as loader:
        (batch,) = loader
    assert [boxes.tolist() for boxes in batch["boxes"]][1:] == [[], [[17.5, 0, 19, 15]]]
    assert [len(masks) for masks in batch["masks"]] == [2, 0, 1] and batch["image_id"].tolist() == [7, 8, 9]


@needs_points
def test_keypoints(tmp_path):
    coco = document()
    coco["categories"][0]["keypoints"] = ["nose", "left_paw", "right_paw"]
    coco["annotations"][0]["keypoints"] = [5, 6, 2, 3, 4, 1, 9, 9, 0]
    first, empty, _ = ds = mk.from_coco(written(tmp_path, coco))
    assert first["keypoints"].tolist() == [[[5, 6], [3, 4], [0, 0]], [[0, 0]] * 3]
    assert first["keypoints_visible"].tolist() == [[2, 1, 0], [0, 0, 0]] and empty["keypoints"].shape == (0, 3, 2)
    flipped = ds.map(mk.RandomResizedCrop(SIZE, scale=(1, 1), ratio=(4 / 3, 4 / 3), flip_x=1), mk.Decode())[0]
    assert flipped["keypoints"][0].tolist() == [[34, 6], [0, 0], [36, 4]]


@pytest.mark.parametrize(
    ("names", "order"),
    [
        ("LEFT_EYE RIGHT_EYE", (1, 0)),
        ("leftEye rightEye neck", (1, 0, 2)),
        ("lefteye righteye lhip rhip root", (1, 0, 3, 2, 4)),
        ("paw.L paw.R top-left top-right", (1, 0, 3, 2)),
        ("LShoulder1 RShoulder2 RShoulder1 LShoulder2", (2, 3, 0, 1)),
        ("left_eye right_eye left_ear", ()),
        ("a a left right", ()),
        ("p1 p2", ()),
    ],
)
def test_the_mirror_order_is_told_from_the_names_or_not_at_all(names, order):
    assert mirror_order(names.split()) == order


def test_captions(tmp_path):
    texts = [(7, " A dog. \n"), (9, "A crowd."), (7, "A car.")]
    coco = document() | {"annotations": [{"id": n, "image_id": i, "caption": t} for n, (i, t) in enumerate(texts)]}
    ds = mk.from_coco(written(tmp_path, coco))
    expected = [("A dog.", ["A dog.", "A car."]), ("", []), ("A crowd.", ["A crowd."])]
    assert [(sample["caption"], sample["captions"]) for sample in ds] == expected and "boxes" not in ds[0]


@pytest.mark.parametrize(
    ("file", "pictures"),
    [
        ("annotations/person_keypoints_val2017.json", "images/val2017"),
        ("annotations/instances_default.json", "images"),
        ("valid/_annotations.coco.json", "valid"),
        ("labels.json", "data"),
        ("val.json", "val"),
    ],
)
def test_usual_layouts_need_no_root(tmp_path, file, pictures):
    write_files(tmp_path, {f"train/{n}.jpg": b"another split's" for n in (7, 8, 9)})
    assert mk.from_coco(written(tmp_path, None, file, pictures))[0]["image"] == str(tmp_path / pictures / "7.jpg")


def test_lvis_names_its_files_by_url(tmp_path):
    coco = document()
    for image in coco["images"]:
        image["coco_url"] = f"http://127.0.0.1:9/val2017/{image.pop('file_name')}"
    assert mk.from_coco(written(tmp_path, coco, "lvis_v1_val.json"))[2]["image"] == str(tmp_path / "val2017/9.jpg")


def test_archives(tmp_path):
    file = written(tmp_path / "set")
    whole = shutil.make_archive(tmp_path / "whole", "zip", tmp_path / "set")
    pictures = shutil.make_archive(tmp_path / "val2017", "zip", tmp_path / "set", "val2017")
    shutil.rmtree(tmp_path / "set/val2017")
    with pytest.raises(FileNotFoundError, match=r"such as 7.jpg.*root="):
        mk.from_coco(file)
    inside = mk.from_coco(f"{whole}/annotations/{file.name}")
    for ds in (inside, mk.from_coco(file, root=pictures), mk.from_coco(file, root=whole)):
        assert objects(ds.map(mk.Decode())) == EXPECTED


@pytest.mark.parametrize(
    "save",
    [
        lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode() + b"\r\n\r\n",
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace('"image_id": 7', '"image_id": "7"').replace('"id": 18', '"id": 18.0').encode(),
    ],
)
def test_as_tools_save_it(tmp_path, save):
    (file := written(tmp_path)).write_bytes(save(json.dumps(document(), indent=1, ensure_ascii=False)))
    assert objects(ds := mk.from_coco(file)) == EXPECTED and ds.classes[2] == "chien é"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"category_id": 2}, "category_id 2"),
        ({"bbox": [5, 5, -1, 4]}, "negative size"),
        ({"bbox": [5, float("nan"), 1, 4]}, "4 numbers"),
        ({"bbox": None}, "4 numbers"),
        ({"bbox": [1, 2, 3]}, "4 numbers"),
        ({"segmentation": [[1, 2, 3]]}, "mask of object 0"),
        ({"segmentation": {"counts": [5, 5], "size": [30, 40]}}, "run lengths"),
        ({"segmentation": []}, "no mask"),
        pytest.param({"keypoints": [1, 2, 2, 3]}, "keypoints of object 0", marks=needs_points),
    ],
)
def test_a_bad_annotation_fails_its_own_sample(tmp_path, change, message):
    coco = document()
    coco["annotations"][1] |= change
    samples, report = run(ds := mk.from_coco(written(tmp_path, coco), masks=True))
    assert objects(samples) == EXPECTED[:2] and reasons(report) == {"9.jpg": "bad_annotation"}
    with pytest.raises(mk.MediaError, match=message):
        ds[2]


def test_nothing_is_lost_in_silence(tmp_path):
    coco = document()
    coco["annotations"] += [coco["annotations"][0] | {"image_id": 99}]
    coco["images"] += [{"id": 9, "file_name": "8.jpg"}, {"id": 10}, {"id": 11, "file_name": "../7.jpg"}]
    with pytest.warns(UserWarning) as caught:
        samples, report = run(mk.from_coco(written(tmp_path, coco)))
    for notice, words in zip(report.notices, ("such as 99", "one id, such as 1", "such as 8.jpg"), strict=True):
        assert words in notice and notice in [str(warning.message) for warning in caught]
    assert [sample["key"] for sample in samples] == ["7.jpg", "8.jpg:1"]
    assert reasons(report) == dict.fromkeys(["9.jpg", "8.jpg:3", ":4"], "bad_annotation") | {"../7.jpg": "outside_root"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"annotations": [{"image_id": 7, "segments_info": [{"id": 1, "bbox": [0, 0, 1, 1]}]}]}, "panoptic"),
        ({"annotations": [{"image_id": "7.jpg", "bbox": [0, 0, 1, 1]}]}, "no annotation names a listed image"),
        ({"annotations": [{"image_id": 7, "category_id": 1}]}, "no bbox and no caption"),
        ({"annotations": [{"image_id": 7, "bbox": [0, 0, 1, 1], "segmentation": []}]}, "no segmentation"),
        ({"categories": [{"id": 1, "name": "a"}, {"id": 1, "name": "b"}]}, "share the id 1"),
        ({"images": []}, "no images"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_by_name(tmp_path, change, message):
    with pytest.raises(ValueError, match=f"instances_val2017.json.*{message}"):
        mk.from_coco(written(tmp_path, document() | change), masks=True)


def test_a_file_that_is_cut_off_is_refused(tmp_path):
    (file := written(tmp_path)).write_bytes(file.read_bytes()[:-20])
    with pytest.raises(mk.MediaError, match="not valid JSON"):
        mk.from_coco(file)


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("piece", range(1, 12))
def test_the_scan_agrees_with_json_wherever_a_piece_ends(monkeypatch, piece, indent):
    members = {
        "né": [-1.25e-30, 123456, 'a "]" \\ 犬', None, [[1], {}]],
        "none": [],
        "info": {"a": [1]},
        "last": 1.5e300,
    }
    text = json.dumps(members, ensure_ascii=False, indent=indent).encode()
    monkeypatch.setattr(json_members, "_PIECE", piece)
    found = list(json_members.member_items(io.BytesIO(text)))
    expected = [(name, item) for name, own in members.items() for item in (own if isinstance(own, list) else [own])]
    assert [(name, item) for name, item, *_ in found] == expected
    assert [(name, json.loads(text[start:end])) for name, _, start, end in found] == expected


def edit(file):
    file.write_text(file.read_text().replace("[2, 0, 3, 30]", "[4, 0, 3, 30]"))


def test_a_large_file_is_scanned_once(tmp_path, monkeypatch):
    file, scans, scan = written(tmp_path), [], coco_index._scanned
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(coco_index, "LEAST_BYTES", 1)
    monkeypatch.setattr(coco_index, "_scanned", lambda path: scans.append(path) or scan(path))
    assert objects(mk.from_coco(file)) == objects(mk.from_coco(file)) == EXPECTED and len(scans) == 1
    (kept,) = tmp_path.glob("cache/mediakit/lines/*.v1")
    kept.write_bytes(kept.read_bytes()[:-8])
    assert objects(mk.from_coco(file)) == EXPECTED and len(scans) == 2
    edit(file)
    assert mk.from_coco(file)[2]["boxes"].tolist() == [[4, 0, 7, 30]]
    assert len(list(tmp_path.glob("cache/mediakit/lines/*.v1"))) == 1


def test_a_stored_index():
    path = str(STORED / "coco_index_v1/set.json")
    index = coco_index.CocoIndex.load(STORED / "coco_index_v1/index")
    image, *annotations = json.loads(index.read(1, Slice(path, file_version(path), 0, 0)))
    assert image["id"] == 9 and [own["id"] for own in annotations] == [1, 3]
    assert index.names == ["7.jpg", "9.jpg"] and index[3:] == coco_index.coco_index(path)[3:]


def test_a_state_resumes_until_an_annotation_is_edited(tmp_path):
    def loader():
        return mk.Loader(mk.from_coco(file), batch_size=1, workers=0, collate=list)

    file = written(tmp_path)
    next(iter(first := loader()))
    (resumed := loader()).load_state_dict(state := saved(first))
    assert objects(sample for batch in resumed for sample in batch) == EXPECTED[1:]
    edit(file)
    with pytest.raises(ValueError, match="data"):
        loader().load_state_dict(state)


def test_a_cache_and_shards_see_an_edit_and_keep_the_classes(tmp_path):
    def stored():
        mk.write_shards(mk.from_coco(file, masks=True), tmp_path / "shards", update=True, workers=0)
        cached = mk.cache(mk.from_coco(file, masks=True).map(mk.Decode()), tmp_path / "cache", workers=0)
        return cached, mk.from_shards(tmp_path / "shards")

    def by_id(ds):
        return [own[1:] for own in objects(sorted(ds, key=lambda sample: sample["image_id"]))]

    file = written(tmp_path)
    assert [by_id(ds) for ds in stored()] == [[own[1:] for own in EXPECTED]] * 2
    edit(file)
    for ds in stored():
        assert by_id(ds) == [EXPECTED[0][1:], ([], []), ([[4, 0, 7, 30]], [0])]
        assert ds.classes == ["person", "car", "chien é"] and ds.class_ids == [1, 3, 18]


def test_split_query_and_exclude(tmp_path):
    ds = mk.from_coco(written(tmp_path))
    train, held = ds.split(0.34)
    assert sorted(objects(train) + objects(held)) == EXPECTED and held.class_ids == [1, 3, 18]
    assert objects(ds.exclude(held)) == objects(train)
    assert objects(ds.query("image_id > 7 and class_labels.str.len() > 0")) == EXPECTED[2:]


def test_sets_with_other_classes_mix_only_under_one_list(tmp_path):
    coco = document()
    coco["categories"] = [{"id": 1, "name": "car"}, {"id": 3, "name": "bus"}, {"id": 18, "name": "chien é"}]
    files = written(tmp_path / "a"), written(tmp_path / "b", coco)
    with pytest.raises(ValueError, match=r"different classes.*labels="):
        mk.mix([mk.from_coco(file) for file in files])
    labels = ["bus", "car", "chien é", "person"]
    mixed = mk.mix([mk.from_coco(file, labels=labels) for file in files])
    names = [[mixed.classes[label] for label in sample["class_labels"]] for sample in mixed]
    assert names == [["chien é", "car"], [], ["person"], ["chien é", "bus"], [], ["car"]]
    assert mixed.class_ids == [3, None, 18, 1]
    assert keys(mk.Loader(mixed.map(mk.Decode()), batch_size=6, workers=0))[3] == "1/7.jpg"
    with pytest.raises(ValueError, match="does not list, such as 'person'"):
        mk.from_coco(files[0], labels=labels[:3])


def test_drawn_on(tmp_path):
    file, exif = written(tmp_path), Image.Exif()
    exif[0x112] = 3
    Image.new("RGB", SIZE[::-1]).save(tmp_path / "val2017/9.jpg", exif=exif)
    with pytest.raises(mk.MediaError, match="drawn_on"):
        mk.from_coco(file).map(mk.Decode())[2]
    for drawn_on, box in {"upright": [2, 0, 5, 30], "stored": [35, 0, 38, 30]}.items():
        assert mk.from_coco(file, drawn_on=drawn_on).map(mk.Decode())[2]["boxes"].tolist() == [box]
