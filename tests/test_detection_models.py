"""The detection and segmentation recipes, against transformers' own processors, real model classes and pycocotools."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers as tf
from helpers import HAS_POINTS, needs_points
from PIL import Image, ImageOps
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.models import detection as tv
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign
from transformers.models.detr.modeling_detr import DetrObjectDetectionOutput
from transformers.models.mask2former.modeling_mask2former import Mask2FormerForUniversalSegmentationOutput

import mediakit as mk
from mediakit.testing import models
from mediakit.testing.shapes import shapes_folder

EDGES = {"shortest_edge": 100, "longest_edge": 140}
SQUARE = {"height": 96, "width": 96}
DETECTORS = {
    "detr": lambda: tf.DetrImageProcessor(size=EDGES),
    "detr, Pillow's": lambda: tf.DetrImageProcessorPil(size=EDGES),
    "detr, no resize": lambda: tf.DetrImageProcessor(do_resize=False),
    "detr, one canvas": lambda: tf.DetrImageProcessor(
        size={"max_height": 100, "max_width": 110}, pad_size={"height": 112, "width": 128}
    ),
    "rt-detr": lambda: tf.RTDetrImageProcessor(size=SQUARE),
    "rt-detr, padded": lambda: tf.RTDetrImageProcessor(size=EDGES, do_pad=True, do_normalize=True),
}
IN_ORDER = {"flip": False, "shuffle": False, "workers": 0}


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Tiny models lose far more to waiting threads than they gain."""
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(count)


@pytest.fixture(scope="module")
def val(tmp_path_factory):
    """The drawn set, with two keypoints on each object. A copy of its file has a crowd and two faulty boxes too."""
    folder = shutil.copytree(shapes_folder() / "val", tmp_path_factory.mktemp("shapes") / "val")
    whole = json.loads((folder / "annotations.json").read_text())
    for category in whole["categories"] if HAS_POINTS else ():
        category["keypoints"] = ["left_end", "right_end"]
    for own in whole["annotations"]:
        x, y, width, height = own["bbox"]
        own["area"] = width * height
        if HAS_POINTS:
            own["num_keypoints"] = 2
            own["keypoints"] = [int(x) + 2, int(y) + 3, 2, int(x + width) - 2, int(y) + 5, 1]
    (folder / "annotations.json").write_text(json.dumps(whole))
    like = whole["annotations"][0]
    whole["annotations"] += [
        like | {"id": 100, "iscrowd": 1, "bbox": [5, 5, 60, 60]},
        like | {"id": 101, "bbox": [20, 20, 0, 9]},
        like | {"id": 102, "bbox": [140, 100, 50, 50], "area": 400},
    ]
    (folder / "faulty.json").write_text(json.dumps(whole))
    return folder


def pictures(folder):
    return [Image.open(path) for path in sorted(folder.glob("images/*"))]


def class_maps(folder):
    return [np.array(Image.open(path)) for path in sorted(folder.glob("classes/*"))]


def with_maps(folder, **options):
    return mk.from_folder(folder / "images").map(mk.Companions("classes", folder / "classes", **options))


def assert_same_pixels(ours, theirs, processor):
    assert ours["pixel_values"].shape == theirs["pixel_values"].shape
    levels = (ours["pixel_values"] - theirs["pixel_values"]).abs() * 255 * (0.229 if processor.do_normalize else 1)
    assert levels.mean() < 0.6 and levels.max() < 4
    if "pixel_mask" in theirs:
        torch.testing.assert_close(ours["pixel_mask"], theirs["pixel_mask"])
        assert not (ours["pixel_values"] * (1 - ours["pixel_mask"][:, None])).any()


def average_precision(file, results, kind="bbox"):
    truth = COCO(file)
    found = json.loads(json.dumps([own for picture in results.values() for own in picture]))
    scores = COCOeval(truth, truth.loadRes(found), kind)
    scores.params.kpt_oks_sigmas = np.full(2, 0.001)
    scores.evaluate()
    scores.accumulate()
    scores.summarize()
    return scores.stats


@pytest.mark.parametrize("name", DETECTORS)
def test_detection_gives_what_the_processor_gives(val, name):
    processor, coco = DETECTORS[name](), COCO(val / "faulty.json")
    annotations = [
        {
            "image_id": number,
            "annotations": [
                {field: own[field] for field in ("bbox", "area", "iscrowd")}
                | {"category_id": [1, 3, 7].index(own["category_id"])}
                for own in coco.imgToAnns[number]
            ],
        }
        for number in coco.imgs
    ]
    theirs = processor(pictures(val), annotations, return_tensors="pt")
    (batch,) = mk.recipes.detection(val / "faulty.json", processor, **IN_ORDER)
    ours = batch.inputs
    assert ours.keys() == theirs.keys()
    assert_same_pixels(ours, theirs, processor)
    assert [len(own["boxes"]) for own in ours["labels"]] == [2, 2, 3, 1, 2, 3, 1, 0]
    for own, other in zip(ours["labels"], theirs["labels"], strict=True):
        other = dict(other) | {"size": other.get("size", other["orig_size"])}  # it gives none if it changes none
        torch.testing.assert_close(own, other, rtol=1e-4, atol=1e-5)


def true_outputs(labels):
    """What a perfect DETR or RT-DETR gives."""
    logits, boxes = torch.full((len(labels), 5, 4), -20.0), torch.full((len(labels), 5, 4), 0.5)
    logits[..., 3] = -5
    for row, own in enumerate(labels):
        logits[row, torch.arange(len(own["boxes"])), own["class_labels"]] = 20
        boxes[row, : len(own["boxes"])] = own["boxes"]
    return DetrObjectDetectionOutput(logits=logits, pred_boxes=boxes)


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("name", ["detr", "detr, one canvas", "rt-detr"])
def test_true_boxes_come_back_with_an_ap_of_1(val, name, train):
    results, flips, sizes = {}, set(), set()
    for batch in mk.recipes.detection(
        val / "annotations.json", DETECTORS[name](), train=train, batch_size=4, workers=0
    ):
        results |= batch.results(true_outputs(batch.inputs["labels"]))
        flips |= {way_back.matrix[0] < 0 for way_back in batch["way_back"]}
        sizes.add(len({way_back.size for way_back in batch["way_back"]}))
    assert flips == {False, train}
    if name == "detr":
        assert (max(sizes) > 1) == train
    assert average_precision(val / "annotations.json", results)[0] == pytest.approx(1)
    best = [own for picture in results.values() for own in picture if own["score"] > 0.9]
    best, truth = sorted(own["bbox"] for own in best), COCO(val / "annotations.json").anns.values()
    np.testing.assert_allclose(best, sorted(own["bbox"] for own in truth), atol=0.01)


def test_earlier_steps_of_the_dataset_are_on_the_way_back(val):
    from torchvision.transforms import v2

    ds = mk.from_coco(val / "annotations.json")
    for steps in (
        [mk.Decode(size=200, fit="pad"), mk.Augment(v2.RandomVerticalFlip(1))],
        [mk.RandomResizedCrop(80, scale=(1, 1), ratio=(0.1, 0.1001), flip_x=1)],
    ):
        (batch,) = mk.recipes.detection(ds.map(*steps), DETECTORS["detr"](), workers=0)
        assert batch.inputs["pixel_values"].shape == (8, 3, 100, 100)
        results = batch.results(true_outputs(batch.inputs["labels"]))
        if len(steps) == 2:
            assert average_precision(val / "annotations.json", results)[0] == pytest.approx(1)
        else:  # a strip in the middle
            for key, way_back in zip(batch["key"], batch["way_back"], strict=True):
                height, width = way_back.file_size
                for own in (own for own in results[key] if own["score"] > 0.9):
                    assert abs(own["bbox"][0] - width / 2) <= height / 20 + 1


def test_a_models_own_class_numbers_are_matched_by_name(val):
    names = {0: "triangle", 1: "star", 2: "circle", 3: "square"}
    (batch,) = mk.recipes.detection(val / "annotations.json", DETECTORS["rt-detr"](), classes=names, **IN_ORDER)
    labels, coco = batch.inputs["labels"], COCO(val / "annotations.json")
    given = [names[number] for own in labels for number in own["class_labels"].tolist()]
    assert given == [coco.cats[own["category_id"]]["name"] for own in coco.anns.values()]
    assert average_precision(val / "annotations.json", batch.results(true_outputs(labels)))[0] == pytest.approx(1)
    with pytest.raises(ValueError, match=r"lacks 1 .* 'square'"):
        mk.recipes.detection(val / "annotations.json", classes=["paper", "circle", "triangle"])


def test_torchvisions_targets_come_back_with_an_ap_of_1(val):
    file = val / "annotations.json"
    for train in (True, False):
        (batch,) = mk.recipes.detection(mk.from_coco(file, masks=True), train=train, workers=0)
        images, targets = batch.inputs.values()
        for image, number, way_back in zip(images, batch["image_id"], batch["way_back"], strict=True):
            picture = pictures(val)[number - 1]
            picture = np.array(ImageOps.mirror(picture) if way_back.matrix[0] < 0 else picture)
            assert np.abs(image.permute(1, 2, 0).numpy() * 255 - picture).mean() < 0.5
        assert set(torch.cat([own["labels"] for own in targets]).tolist()) == {1, 2, 3}
        outputs = [own | {"scores": torch.ones(len(own["boxes"])), "masks": own["masks"][:, None]} for own in targets]
        if train and HAS_POINTS:
            with pytest.raises(ValueError, match="swaps left and right"):
                batch.results(outputs)
            outputs = [{name: own[name] for name in ("boxes", "labels", "scores")} for own in outputs]
        for kind in ["bbox"] if train else ["bbox", "segm", *(["keypoints"] if HAS_POINTS else [])]:
            assert average_precision(file, batch.results(outputs), kind)[0] == pytest.approx(1)


def tiny_rcnn(kind=tv.FasterRCNN, **options):
    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 4, 8, 8)
    backbone.out_channels = 4
    counts = {f"rpn_post_nms_top_n_{when}": 4 for when in ("train", "test")}
    anchors, pool = AnchorGenerator(((16, 32),), ((1.0,),)), MultiScaleRoIAlign(["0"], 2, 1)
    return kind(backbone, 4, min_size=64, rpn_anchor_generator=anchors, box_roi_pool=pool, **counts, **options)


@pytest.mark.parametrize("part", ["box_reg", "mask", pytest.param("keypoint", marks=needs_points)])
def test_torchvisions_models_train_and_predict(val, part):
    pool = MultiScaleRoIAlign(["0"], 2, 1)
    model = {
        "box_reg": tiny_rcnn,
        "mask": lambda: tiny_rcnn(tv.MaskRCNN, mask_roi_pool=pool),
        "keypoint": lambda: tiny_rcnn(tv.KeypointRCNN, keypoint_roi_pool=pool, num_keypoints=2),
    }[part]()
    (batch,) = mk.recipes.detection(mk.from_coco(val / "faulty.json", masks=True), workers=0)
    model(**batch.inputs)[f"loss_{part}"].backward()
    assert model.backbone.weight.grad.abs().sum() > 0
    (batch,) = mk.recipes.detection(val / "annotations.json", train=False, workers=0)
    with torch.no_grad():
        results = batch.results(model.eval()(**batch.inputs))
    kind = {"box_reg": "bbox", "mask": "segm", "keypoint": "keypoints"}[part]
    assert 0 <= average_precision(val / "annotations.json", results, kind)[0] < 0.5


@pytest.mark.parametrize("reduce", [False, True])
def test_segformer_gets_what_its_processor_gives(val, reduce):
    processor = tf.SegformerImageProcessor(size={"height": 80, "width": 112}, do_reduce_labels=reduce)
    theirs = processor(pictures(val), class_maps(val), return_tensors="pt")
    (batch,) = mk.recipes.segmentation(with_maps(val), processor, **IN_ORDER)
    assert batch.inputs.keys() == theirs.keys()
    assert_same_pixels(batch.inputs, theirs, processor)
    torch.testing.assert_close(batch.inputs["labels"], theirs["labels"])
    assert theirs["labels"].unique().tolist() == [*range(4 - reduce), 255]


def test_segformer_ignores_the_maps_own_ignore_id(val, tmp_path):
    folder = shutil.copytree(val, tmp_path / "val")
    processor = tf.SegformerImageProcessor(size=SQUARE)
    with pytest.raises(ValueError, match="ignores 255, which is a class here"):
        list(mk.recipes.segmentation(with_maps(folder, ignore=9), processor, **IN_ORDER))
    for path, ids in zip(sorted(folder.glob("classes/*")), class_maps(val), strict=True):
        Image.fromarray(np.where(ids == 255, 9, ids)).save(path)
    (batch,) = mk.recipes.segmentation(with_maps(folder, ignore=9), processor, **IN_ORDER)
    assert torch.equal(batch.inputs["labels"], processor(pictures(val), class_maps(val), return_tensors="pt")["labels"])


@pytest.mark.parametrize(
    "options",
    [
        {"size": EDGES},
        {"size": {"height": 90, "width": 70}, "do_reduce_labels": True},
        {"size": EDGES, "pad_size": {"height": 160, "width": 192}},
        {"size": {"height": 128, "width": 64}, "size_divisor": 0},
    ],
)
def test_mask2former_gets_what_its_processor_gives(val, options):
    processor = tf.Mask2FormerImageProcessor(ignore_index=255, **options)
    # Lowering the classes, the processor would make a class 254 of the ignored pixels.
    maps = [np.where(ids == 255, 0, ids) if processor.do_reduce_labels else ids for ids in class_maps(val)]
    theirs = processor(pictures(val), maps, return_tensors="pt")
    (batch,) = mk.recipes.segmentation(with_maps(val), processor, **IN_ORDER)
    ours = batch.inputs
    assert ours.keys() == theirs.keys()
    assert_same_pixels(ours, theirs, processor)
    torch.testing.assert_close(ours["class_labels"], theirs["class_labels"])
    # It pads masks of 0 and 1 with 255.
    masks = [own * real for own, real in zip(theirs["mask_labels"], theirs["pixel_mask"], strict=True)]
    torch.testing.assert_close(ours["mask_labels"], masks)


def test_mask2former_gets_instances_as_its_processor_gives_them(val):
    processor, coco = tf.Mask2FormerImageProcessor(do_resize=False, ignore_index=0), COCO(val / "annotations.json")
    maps, classes = [], []
    for number, about in coco.imgs.items():
        objects = list(enumerate(coco.imgToAnns[number], 1))
        blank = np.zeros((about["height"], about["width"]), np.uint8)
        maps.append(sum((n * coco.annToMask(own) for n, own in objects), blank))
        classes.append({n: [1, 3, 7].index(own["category_id"]) for n, own in objects})
    theirs = processor(pictures(val), maps, classes, return_tensors="pt")
    (batch,) = mk.recipes.segmentation(val / "annotations.json", processor, **IN_ORDER)
    for name in ("mask_labels", "class_labels", "pixel_mask"):
        torch.testing.assert_close(batch.inputs[name], theirs[name])


def true_masks(inputs):
    """What a perfect Mask2Former gives."""
    count, _, height, width = inputs["pixel_values"].shape
    logits, masks = torch.full((count, 4, 5), -20.0), torch.full((count, 4, height, width), -20.0)
    logits[..., 4] = 0
    for row, (own, classes) in enumerate(zip(inputs["mask_labels"], inputs["class_labels"], strict=True)):
        logits[row, torch.arange(len(own)), classes] = 20
        masks[row, : len(own)] = own * 40 - 20
    return Mask2FormerForUniversalSegmentationOutput(class_queries_logits=logits, masks_queries_logits=masks)


@pytest.mark.parametrize("reduce", [False, True])
@pytest.mark.parametrize("model", ["Segformer", "Mask2Former"])
def test_true_class_maps_come_back(val, model, reduce):
    size = {"height": 200, "width": 240} if model == "Segformer" else {"shortest_edge": 250, "longest_edge": 384}
    processor = getattr(tf, f"{model}ImageProcessor")(size=size, do_reduce_labels=reduce)
    (batch,) = mk.recipes.segmentation(with_maps(val), processor, workers=0)
    assert {way_back.matrix[0] < 0 for way_back in batch["way_back"]} == {False, True}
    if model == "Segformer":
        logits = (batch.inputs["labels"][:, None] == torch.arange(4)[:, None, None]).float()
        results = batch.results(tf.modeling_outputs.SemanticSegmenterOutput(logits=logits))
    else:
        results = batch.results(true_masks(batch.inputs))
    for key, truth in zip(sorted(results), class_maps(val), strict=True):
        is_scored = (truth != 255) & (truth >= reduce)
        assert results[key].shape == truth.shape
        assert (results[key].numpy() == truth)[is_scored].all()


def test_true_instance_masks_come_back(val):
    processor = tf.Mask2FormerImageProcessor(size={"shortest_edge": 250, "longest_edge": 384})
    (batch,) = mk.recipes.segmentation(val / "annotations.json", processor, workers=0)
    results = batch.results(true_masks(batch.inputs))
    at_75 = average_precision(val / "annotations.json", results, "segm")[2]  # edges are drawn at two sizes
    assert at_75 == pytest.approx(1)


class Trainer(mk.TrainerMixin, tf.Trainer):
    pass


def trainer_of(model, folder, **options):
    arguments = tf.TrainingArguments(folder, max_steps=2, save_strategy="no", report_to=[], use_cpu=True)
    return Trainer(model, arguments, **options)


def recipe_of(name, val):
    """A tiny model, and a function that makes its loader."""
    file = val / "annotations.json"
    model, recipe, source, processor = {
        "detr": (models.tiny_detr, "detection", file, DETECTORS["detr"]()),
        "rt-detr": (models.tiny_rt_detr, "detection", file, DETECTORS["rt-detr"]()),
        "segformer": (models.tiny_segformer, "segmentation", with_maps(val), tf.SegformerImageProcessor(size=64)),
        "mask2former": (
            models.tiny_mask2former,
            "segmentation",
            with_maps(val),
            tf.Mask2FormerImageProcessor(size=EDGES),
        ),
        "instances": (models.tiny_mask2former, "segmentation", file, tf.Mask2FormerImageProcessor(size=EDGES)),
    }[name]
    make = getattr(mk.recipes, recipe)
    return model(3 if source == file else 4), lambda **options: make(source, processor, workers=0, **options)


@pytest.mark.parametrize("name", ["detr", "rt-detr", "segformer", "mask2former", "instances"])
def test_the_trainer_trains_and_gives_results(val, tmp_path, name):
    (model, loader), seen = recipe_of(name, val), []
    before = [weight.clone() for weight in model.parameters()]
    trainer = trainer_of(
        model, tmp_path, train_dataset=loader(batch_size=4), compute_metrics=lambda p: seen.append(p) or {}
    )
    assert np.isfinite(trainer.train().training_loss)
    assert np.mean([not torch.equal(*pair) for pair in zip(before, model.parameters(), strict=True)]) > 0.7
    metrics = trainer.evaluate(loader(train=False, batch_size=3))
    assert metrics["eval_samples"] == 8 and np.isfinite(metrics["eval_loss"])
    expected = {}
    for batch in loader(train=False, batch_size=3):
        with torch.no_grad():
            expected |= batch.results(model.eval()(**batch.inputs))
    assert seen[0].keys == sorted(expected)
    np.testing.assert_equal(
        [np.asarray(own) for own in seen[0].predictions], [np.asarray(expected[key]) for key in seen[0].keys]
    )


def test_a_trainer_that_chooses_its_outputs_gets_each_samples_labels(val, tmp_path):
    model, loader = recipe_of("detr", val)
    trainer = trainer_of(model, tmp_path, preprocess_logits_for_metrics=lambda outputs, labels: outputs[1:3])
    (logits, boxes), labels, _ = trainer.predict(loader(train=False, batch_size=2))
    assert logits.shape == boxes.shape == (8, 10, 4)
    assert [(own["image_id"].item(), len(own["boxes"])) for own in labels] == list(
        enumerate([1, 2, 3, 1, 2, 3, 1, 0], 1)
    )


def test_segformers_loss_is_the_mean_over_pixels_that_are_not_ignored(val, tmp_path):
    processor, trainer = (
        tf.SegformerImageProcessor(size=64, do_reduce_labels=True),
        trainer_of(models.tiny_segformer(3), tmp_path),
    )
    one, whole = (
        trainer.evaluate(mk.recipes.segmentation(with_maps(val), processor, train=False, batch_size=size, workers=0))
        for size in (1, 8)
    )
    assert one["eval_loss"] == pytest.approx(whole["eval_loss"], rel=1e-5)


def test_the_trainer_predicts_with_torchvisions_models_and_says_that_they_give_no_loss(val, tmp_path):
    file = val / "annotations.json"
    trainer = trainer_of(tiny_rcnn(), tmp_path, train_dataset=mk.recipes.detection(file, workers=0))
    found = trainer.predict(mk.recipes.detection(file, train=False, workers=0)).predictions
    assert [{own["image_id"] for own in picture} for picture in found] == [{number} for number in range(1, 9)]
    with pytest.raises(ValueError, match="did not return a loss"):
        trainer.train()


def test_a_run_resumes_and_a_batch_is_replayed(val):
    _, loader = recipe_of("detr", val)
    batches = iter(first := loader(batch_size=3))
    next(batches)
    (resumed := loader(batch_size=3)).load_state_dict(first.state_dict())
    second = next(batches)
    torch.testing.assert_close(next(iter(resumed)).to("cpu").inputs, second.inputs, rtol=0, atol=0)
    torch.testing.assert_close(resumed.replay(second.ticket).inputs, second.inputs, rtol=0, atol=0)


def test_pictures_with_no_annotations_are_predicted_but_not_trained_on(val):
    ds = mk.from_folder(val / "images")
    (batch,) = mk.recipes.detection(ds, DETECTORS["rt-detr"](), train=False, workers=2)
    with torch.no_grad():
        assert batch.results(models.tiny_rt_detr(3).eval()(**batch.inputs))["01.jpg"][0]["image_id"] == "01.jpg"
        (batch,) = mk.recipes.segmentation(ds, tf.SegformerImageProcessor(size=64), train=False, workers=0)
        assert batch.results(models.tiny_segformer(4).eval()(**batch.inputs))["01.jpg"].shape == (160, 120)
    with pytest.raises(mk.MediaError, match="has no 'boxes'"):
        list(mk.recipes.detection(ds, workers=0, on_error="raise"))
    with pytest.raises(mk.MediaError, match="no class map"):
        list(mk.recipes.segmentation(ds, tf.SegformerImageProcessor(), workers=0, on_error="raise"))


@pytest.mark.parametrize(
    ("recipe", "processor", "message"),
    [
        ("detection", lambda: tf.YolosImageProcessor(), "not with YolosImageProcessor"),
        ("detection", lambda: tf.DeformableDetrImageProcessor(), "not with DeformableDetr"),
        ("segmentation", lambda: tf.DetrImageProcessor(), "not with DetrImageProcessor"),
        ("detection", lambda: tf.DetrImageProcessor(resample=3), "resample=3"),
        ("detection", lambda: tf.DetrImageProcessor(do_rescale=False), "do_rescale=False"),
        ("detection", lambda: tf.DetrImageProcessor(do_normalize=False), "do_convert_annotations=False"),
        ("detection", lambda: tf.DetrImageProcessor(format="coco_panoptic"), "format='coco_panoptic'"),
        ("detection", lambda: tf.DetrImageProcessor(do_pad=False), "does not pad"),
        ("segmentation", lambda: tf.SegformerImageProcessor(size={"shortest_edge": 64}), "size must be"),
    ],
)
def test_what_is_not_proven_is_refused(val, recipe, processor, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(mk.recipes, recipe)(val / "annotations.json", processor())
