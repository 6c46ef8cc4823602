"""`from_yolo`: its lines, its layouts and faults, and the stores."""

import shutil

import numpy as np
import pytest
from helpers import needs_points, picture, reasons, run, saved, write_files
from PIL import Image

import mediakit as mk

PICTURE, NAMES = picture(90, (32, 64)), "names: [cat, dog]\n"
LINES = "1 0.5 0.5 0.25 0.5\n0 0.125 0.25 0.25 0.5\n"
BOXES = [[24, 8, 40, 24], [0, 0, 16, 16]]


def written(folder, lines=LINES, yaml="train: images/train\n" + NAMES, images="images/train"):
    """`a` has these lines, `b` an empty file and `c` none."""
    labels = images.replace("images", "labels")
    files = {f"{images}/{name}.jpg": PICTURE for name in "abc"} | {f"{labels}/a.txt": lines, f"{labels}/b.txt": ""}
    return write_files(folder, files | {"data.yaml": yaml}) / "data.yaml"


def boxes(ds):
    return [sample["boxes"].tolist() for sample in ds]


def test_boxes(tmp_path):
    ds = mk.from_yolo(written(tmp_path))
    assert (
        boxes(ds) == [BOXES, [], []]
        and ds[0]["class_labels"].tolist() == [1, 0]
        and ds[0]["key"] == "images/train/a.jpg"
    )
    assert ds.classes == ["cat", "dog"] and ds.class_ids == [0, 1] and ds[0].keys() == ds[2].keys()
    assert ds.schema.role.tolist() == ["image", "boxes:cxcywh:shares"]
    (batch,) = mk.Loader(ds.map(mk.Decode(size=(16, 32))), batch_size=3, workers=0)
    assert batch["boxes"][0].tolist() == [[12, 4, 20, 12], [0, 0, 8, 8]] and "masks" not in batch


def test_as_people_save_it(tmp_path):
    lines = "\ufeff\r\n1.0\t.5  5e-1 0.25 0.5 \r\n\r\n0 0.125 0.25 0.25 0.5\r\n1 0.5 0.5 0.25 0.5"
    ds = mk.from_yolo(written(tmp_path, lines, "\ufefftrain: images\\train\r\nnames:\r\n  1: 007\r\n  0: no\r\n"))
    assert boxes(ds)[0] == BOXES and ds.classes == ["no", "007"]


def test_polygons(tmp_path):
    polygon, expected = "1 0.25 0.25 0.5 0.25 0.5 0.75 0.25 0.75\n", np.zeros((1, 32, 64))
    expected[0, 8:24, 16:32] = 1
    first, empty, _ = mk.from_yolo(file := written(tmp_path, polygon)).map(mk.Decode())
    assert first["boxes"].tolist() == [[16, 8, 32, 24]] and first["masks"].tolist() == expected.tolist()
    assert empty["masks"].shape == (0, 32, 64) and "masks" not in mk.from_yolo(file, masks=False)[0]
    mixed = mk.from_yolo(written(tmp_path, polygon + LINES))[0]
    assert mixed["boxes"].tolist() == [[16, 8, 32, 24], *BOXES] and "masks" not in mixed
    with pytest.raises(mk.MediaError, match="object 1 has a box and no mask"):
        mk.from_yolo(file, masks=True)[0]


@pytest.mark.parametrize(
    ("numbers", "points", "visible"),
    [(3, "0.5 0.5 2 0.25 0.25 1 0.1 0.1 0", [2, 1, 0]), (2, "0.5 0.5 0.25 0.25 0 0", [2, 2, 0])],
)
@needs_points
def test_poses(tmp_path, numbers, points, visible):
    yaml = f"train: images/train\nkpt_shape: [3, {numbers}]\nflip_idx: [0, 2, 1]\n{NAMES}"
    first, empty, _ = ds = mk.from_yolo(written(tmp_path, f"1 0.5 0.5 0.25 0.5 {points}", yaml))
    assert first["keypoints"].tolist() == [[[32, 16], [16, 8], [0, 0]]] and first["boxes"].tolist() == BOXES[:1]
    assert first["keypoints_visible"].tolist() == [visible] and empty["keypoints"].shape == (0, 3, 2)
    flipped = ds.map(mk.RandomResizedCrop((32, 64), scale=(1, 1), ratio=(2, 2), flip_x=1), mk.Decode())[0]
    assert flipped["keypoints"].tolist() == [[[31, 16], [0, 0], [47, 8]]]


def test_sizes_are_after_the_exif_turn(tmp_path):
    file, exif = written(tmp_path), Image.Exif()
    exif[0x112] = 6
    Image.new("RGB", (32, 64)).save(tmp_path / "images/train/a.jpg", exif=exif)
    sample = mk.from_yolo(file).map(mk.Decode())[0]
    assert sample["boxes"].tolist() == BOXES and sample["image"].shape == (3, 32, 64)


@pytest.mark.parametrize(
    ("yaml", "images"),
    [
        ("val: ../valid/images", "valid/images"),
        ("path: inner\nval: images/val", "inner/images/val"),
        ("path: /content/elsewhere\nvalid: images/val", "images/val"),
        ("val: [images/val, more]", "images/val"),
        ("val: lists/val.txt", "images/val"),
        ("val: flat", "flat"),
    ],
)
def test_layouts(tmp_path, yaml, images):
    listed = "./images/val/a.jpg\r\n\r\nimages/val/b.jpg\n" + str(tmp_path / "set/images/val/c.jpg")
    write_files(tmp_path / "set", {"lists/val.txt": listed, "more/notes.md": ""})
    file = written(tmp_path / "set", yaml=f"{yaml}\n{NAMES}", images=images)
    assert boxes(mk.from_yolo(file, split="val")) == [BOXES, [], []]


def test_an_archive(tmp_path):
    file = written(tmp_path / "set")
    archive = shutil.make_archive(tmp_path / "set", "zip", tmp_path, "set")
    shutil.rmtree(tmp_path / "set/images")
    for ds in (mk.from_yolo(f"{archive}/set/data.yaml"), mk.from_yolo(file, root=archive)):
        assert boxes(ds.map(mk.Decode())) == [BOXES, [], []]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2 0.5 0.5 0.1 0.1", "line 3 has the class 2"),
        ("-1 0.5 0.5 0.1 0.1", "class -1"),
        ("cat 0.5 0.5 0.1 0.1", "line 3 must be 5 numbers"),
        ("0 0.5 nan 0.1 0.1", "line 3 must be 5 numbers"),
        ("0 0.5 0.5 -0.1 0.1", "negative size"),
        ("0 0.5 0.5 0.1 0.1 0.9", "no box and no polygon"),
        ("0 20 10 40 20", "no shares"),
    ],
)
def test_a_bad_line_fails_its_own_sample(tmp_path, line, message):
    samples, report = run(ds := mk.from_yolo(written(tmp_path, LINES + line)))
    assert len(samples) == 2 and reasons(report) == {"images/train/a.jpg": "bad_annotation"}
    with pytest.raises(mk.MediaError, match=f"a.txt.*{message}"):
        ds[0]


@pytest.mark.parametrize(
    ("yaml", "message"),
    [
        ("val: images/train\n" + NAMES, "split='train'; it has val"),
        ("train: images/train\n", "names"),
        ("train: images/train\nnc: 3\n" + NAMES, "nc is 3"),
        ("train: images/train\nkpt_shape: [2, 3]\nflip_idx: [0, 0]\n" + NAMES, "flip_idx"),
        ("train: [", "not valid YAML"),
    ],
)
def test_a_bad_yaml_file_is_refused_by_name(tmp_path, yaml, message):
    with pytest.raises(ValueError, match=f"data.yaml.*{message}"):
        mk.from_yolo(written(tmp_path, yaml=yaml))


def test_a_set_with_no_labels_or_pictures_is_refused_and_never_downloaded(tmp_path):
    file = written(tmp_path, yaml=f"train: images/train\nval: gone\n{NAMES}download: open('{tmp_path}/ran', 'w')\n")
    shutil.rmtree(tmp_path / "labels")
    with pytest.raises(FileNotFoundError, match="no picture has a label file"):
        mk.from_yolo(file)
    with pytest.raises(FileNotFoundError, match="downloads nothing"):
        mk.from_yolo(file, split="val")
    assert not (tmp_path / "ran").exists()


def test_classes_in_another_order(tmp_path):
    ds = mk.from_yolo(written(tmp_path), labels=["dog", "bird", "cat"])
    assert ds[0]["class_labels"].tolist() == [0, 2] and ds.class_ids == [1, None, 0]


def test_stores_and_states_see_an_edited_and_a_new_label_file(tmp_path):
    def stored():
        mk.write_shards(mk.from_yolo(file), tmp_path / "shards", update=True, workers=0)
        cached = mk.cache(mk.from_yolo(file).map(mk.Decode()), tmp_path / "cache", workers=0)
        return [
            boxes(sorted(ds, key=lambda s: s.get("__key__", s["key"])))
            for ds in (cached, mk.from_shards(tmp_path / "shards"))
        ]

    file = written(tmp_path / "set")
    assert stored() == [[BOXES, [], []]] * 2
    state = saved(mk.Loader(mk.from_yolo(file), workers=0))
    write_files(tmp_path / "set/labels/train", {"a.txt": LINES.replace("0.125", "0.375"), "c.txt": LINES})
    assert stored() == [[[BOXES[0], [16, 0, 32, 16]], [], BOXES]] * 2
    with pytest.raises(ValueError, match="data"):
        mk.Loader(mk.from_yolo(file), workers=0).load_state_dict(state)
