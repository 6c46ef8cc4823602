"""Pictures with labels, crops of several sizes, and batches as arrays."""

import io
import sys
from itertools import islice

import numpy as np
import pytest
import torch
from helpers import comparable, keys, movie, noise, picture, resize_rounding, saved, write_tar
from PIL import Image
from torchvision import transforms
from torchvision.transforms import v2

import mediakit as mk

NAMES = ("cat", "dog", "fox")


def write_classes(folder, names=NAMES):
    """Four flat pictures of each class, whose level is 100 times its number."""
    for name in names:
        (folder / name).mkdir(parents=True)
        for n in range(4):
            (folder / name / f"{n}.png").write_bytes(picture(100 * NAMES.index(name), (20, 24), "PNG"))
    return folder


def recipe(source, **options):
    return mk.recipes.image_classes(source, **{"size": 16, "workers": 0, "batch_size": 4} | options)


def labels(loader):
    return {key: int(label) for batch in loader for key, label in zip(batch["key"], batch["label"], strict=True)}


@pytest.mark.parametrize("shape", [(375, 500), (500, 333), (257, 301), (100, 131), (1100, 1467)])
def test_validation_has_the_pixels_of_torchvision(shape):
    data = noise(*shape, format="JPEG")
    theirs = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224), transforms.PILToTensor()])
    (batch,) = recipe(mk.from_items([{"image": data}]), train=False, size=224, normalize=None)
    difference = (batch["image"][0].int() - theirs(Image.open(io.BytesIO(data))).int()).abs()
    assert difference.max() <= 1 and (resize_rounding() or difference.float().mean() < 0.05)


@pytest.mark.parametrize("ranks", [1, 5])
def test_validation_gives_every_picture_once_with_the_numbers_of_training(tmp_path, ranks):
    trained = labels(recipe(write_classes(tmp_path / "train")))
    val = write_classes(tmp_path / "val", NAMES[1:])
    loaders = [recipe(val, train=False, rank=rank, world_size=ranks) for rank in range(ranks)]
    assert sorted(key for loader in loaders for key in keys(loader)) == sorted(k for k in trained if "cat" not in k)
    assert all(labels(loader).items() <= trained.items() and not loader._setup.together for loader in loaders)
    apart = write_classes(tmp_path / "elsewhere", NAMES[2:])
    assert set(labels(recipe(apart, train=False, classes=NAMES)).values()) == {2}


@pytest.mark.filterwarnings("ignore:skipped ")
def test_a_shards_cls_is_its_label(tmp_path):
    write_tar(tmp_path / "0.tar", {f"{n}.{end}": v for n in range(3) for end, v in (("jpg", picture(0)), ("cls", n))})
    (batch,) = mk.Loader(mk.from_shards(tmp_path).map(mk.Decode()), batch_size=3, workers=0)
    assert batch.inputs["labels"].tolist() == batch["cls"].tolist() == [0, 1, 2]
    assert mk.from_shards(tmp_path).schema.role["cls"] == "label"
    for source in (tmp_path, f"{tmp_path}/{{0..0}}.tar", mk.from_shards(tmp_path, stream=True)):
        assert labels(recipe(source)) == {f"0.tar/{n}": n for n in range(3)}
    assert len(keys(loader := recipe(tmp_path, classes=2))) == 2
    assert "from 0 to 1, not 2" in loader.report().failures.message[0]
    with pytest.raises(ValueError, match="pass classes="):
        recipe(tmp_path, mixup=1)


@pytest.mark.parametrize("blend", [{"mixup": 1}, {"cutmix": 1}, {"mixup": 1, "cutmix": 1}])
def test_blended_labels_tell_the_pixels_and_repeat(tmp_path, blend):
    folder, options = write_classes(tmp_path), {"normalize": (0, 1), "steps": 8, **blend}
    batches = list(recipe(folder, **options))
    for batch in batches:
        torch.testing.assert_close(batch["image"].mean((1, 2, 3)), batch["label"] @ torch.tensor([0, 100, 200.0]) / 255)
    assert any(((batch["label"] > 0.1) & (batch["label"] < 0.9)).any() for batch in batches)
    torch.manual_seed(1)
    list(islice(loader := recipe(folder, **options), 3))
    (resumed := recipe(folder, workers=2, executor="thread", **options)).load_state_dict(saved(loader))
    assert comparable(resumed) == comparable(batches[3:])
    assert comparable(recipe(folder, seed=1, **options)) != comparable(batches)


def test_what_the_recipe_refuses(tmp_path):
    ds = mk.from_folder(write_classes(tmp_path), labels=True)
    for options, words in (
        ({"mixup": 1, "normalize": None}, "need float pixels"),
        ({"cutmix": -1}, "alpha above 0"),
        ({"train": False, "resize": 8}, "would be padded"),
        ({"classes": NAMES[::-1]}, "numbers its classes otherwise"),
    ):
        with pytest.raises(ValueError, match=words):
            recipe(ds, **options)


def dino_crops(pixels):
    large, small = v2.RandomResizedCrop(16), v2.RandomResizedCrop(8)
    lead = "image" if pixels.ndim == 3 else "video"
    return {lead: [large(pixels) for _ in range(2)], "local": [small(pixels) for _ in range(8)], "one": small(pixels)}


def batch_of(item, *steps, **options):
    (batch,) = mk.Loader(mk.from_items([item] * 3).map(*steps), batch_size=3, workers=0, **options)
    return batch


@pytest.mark.parametrize("kind", ["image", "video"])
def test_crops_of_several_sizes_are_all_normalised(kind):
    item, frames = ({"image": noise(24, 32)}, ()) if kind == "image" else ({"video": movie([50, 200])}, (2,))
    steps = mk.Decode(clips=slice(None)), mk.Augment([dino_crops])
    raw, batch = batch_of(item, *steps), batch_of(item, *steps, normalize="signed")
    for name, shape in {
        kind: (2, *frames, 3, 16, 16),
        "local": (8, *frames, 3, 8, 8),
        "one": (*frames, 3, 8, 8),
    }.items():
        assert batch[name].shape == (3, *shape)
        torch.testing.assert_close(batch[name], raw[name] / 127.5 - 1)
    assert kind == "video" or not batch["local"][0, 0].equal(batch["local"][0, 1])
    assert "<img" in batch._repr_html_()


def test_crops_may_be_stacked_and_have_masks_beside_them():
    def crops(image):
        return {"image": torch.stack([image] * 2), "hidden": [torch.ones(3, 4, 4).bool()] * 2, "box": torch.ones(4)}

    batch = batch_of({"image": picture(255)}, mk.Decode(), mk.Augment([crops]), normalize="signed")
    assert batch["image_mask"].shape == (3, 2, *batch["image"].shape[-2:]) and batch["image"].unique().tolist() == [1]
    assert (batch["hidden"].shape, batch["hidden"].dtype, batch["box"].shape) == ((3, 2, 3, 4, 4), torch.bool, (3, 4))


def test_a_state_holds_the_blends():
    ds = mk.from_items([{"image": picture(9), "label": 0}] * 4)
    blended, plain = (mk.recipes.image_classes(ds, classes=2, size=8, mixup=alpha, workers=0) for alpha in (0.2, 0))
    with pytest.raises(ValueError, match="blends"):
        plain.load_state_dict(blended.state_dict())


def test_a_list_of_crops_is_normalised():
    step = mk.Augment([lambda image: [image, image[:, :4, :4]]])
    batch = batch_of({"image": picture(255)}, mk.Decode(), step, normalize="signed")
    assert [(crop.shape[1], crop.unique().tolist()) for crop in batch["image"][2]] == [(16, [1]), (4, [1])]


@pytest.mark.parametrize("held", [lambda x: x, lambda x: [x, x], lambda x: torch.stack([x, x]), lambda x: {"a": [x]}])
def test_pixels_that_normalize_would_miss_are_refused(held):
    def loaded(convert):
        steps = mk.Decode(), lambda sample: sample | {"own": held(convert(sample["image"]))}
        return batch_of({"image": picture(255)}, *steps, normalize="signed")

    with pytest.raises(ValueError, match="would leave a field as uint8: 'own'"):
        loaded(lambda image: image)
    for convert in (lambda image: image[:1], lambda image: image // 255, torch.Tensor.short):
        assert loaded(convert)["image"].max() == 1


def test_crops_that_cannot_be_made():
    for steps, words in (
        ([mk.Augment([dino_crops, v2.RandomInvert()])], "must be last"),
        ([mk.Augment([dino_crops]), mk.Augment([v2.RandomInvert()])], "a second Augment"),
        ([mk.Augment([dino_crops], views=2)], "cannot go with"),
        ([mk.Augment([lambda image: {"both": [image, image[:, :4]]}])], "tensors of one size"),
        ([mk.Augment([lambda image: {"key": image}])], "name them otherwise"),
    ):
        with pytest.raises(ValueError, match=words):
            batch_of({"image": picture(0)}, mk.Decode(), *steps)


def test_numpy_gives_arrays_at_any_depth(monkeypatch):
    values = torch.tensor([1.5, -2, 0.25])
    batch = mk.Batch(
        key=["a"],
        plain=values,
        learned=values.clone().requires_grad_(),
        half=values.bfloat16()[::2],
        nested=[{"pair": (values.long(), None)}],
        clips=[mk.Clip.still(torch.ones(3, 2, 2, dtype=torch.uint8))],
    )
    arrays = batch.numpy()
    assert type(arrays) is dict and arrays["key"] == ["a"] and np.shares_memory(arrays["plain"], values.numpy())
    assert arrays["learned"].tolist() == [1.5, -2, 0.25]
    assert (arrays["half"].dtype.name, arrays["half"].tolist()) == ("bfloat16", [1.5, 0.25])
    assert isinstance(pair := arrays["nested"][0]["pair"], tuple) and pair[0].dtype == np.int64 and pair[1] is None
    assert arrays["clips"][0]["frames"].dtype == np.uint8
    with pytest.raises(ValueError, match="'plain' is on the meta device"):
        batch.to("meta").numpy()
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(TypeError, match="'half' is bfloat16, which NumPy lacks"):
        batch.numpy()
