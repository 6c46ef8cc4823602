"""How long each kind of training waits for data with four workers, and what `loader.profile()` says of it."""

import json
from collections.abc import Iterator
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from drawn import coco_objects, linked
from feeding import FRAMES, STRIDE, Scale, Step, classifier, pace, trainer
from timing import header, row
from torchvision.models import resnet18
from torchvision.models.detection import maskrcnn_resnet50_fpn

import mediakit as mk
from mediakit.testing.robots import write_episodes
from mediakit.testing.speech import speech_folder

CHUNK, JOINTS = 50, 14
CAMERAS = ("observation.images.top", "observation.images.wrist")


class Workload(NamedTuple):
    name: str
    loader: mk.Loader
    step: Step


def kept_photos(photos: Path, root: Path, scale: Scale, options: dict[str, Any]) -> Iterator[Workload]:
    decoded = mk.from_folder(photos).take(scale.files // 5).map(mk.Decode(size=scale.side * 8 // 7, fit="shorter"))
    ds = mk.cache(decoded, root / "kept photos", progress=False).map(mk.RandomResizedCrop(scale.side, flip_x=0.5))
    loader = mk.Loader(ds, batch_size=scale.photos, shuffle=True, normalize="imagenet", **options)
    step = classifier("vit", scale)
    yield Workload("ViT-B on kept photos", loader, lambda batch: step(batch["image"]))


def prepared_clips(clips: Path, scale: Scale, options: dict[str, Any]) -> Iterator[Workload]:
    steps = mk.RandomResizedCrop(scale.side, flip_x=0.5), mk.Decode(clips=mk.clips.window(FRAMES, stride=STRIDE))
    ds = mk.from_folder(clips).map(*steps)
    loader = mk.Loader(ds, batch_size=scale.clips, shuffle=True, normalize="imagenet", **options)
    step = classifier("videomae", scale)
    yield Workload("VideoMAE-B on prepared clips", loader, lambda batch: step(batch["video"]))


def episodes(videos: list[Path], root: Path, scale: Scale, options: dict[str, Any]) -> Iterator[Workload]:
    """Two cameras in H.264 with a keyframe every 2 frames, and a ResNet-18 that predicts a chunk of actions."""
    seen = [mk.Video(video).read(slice(None)).frames.permute(0, 2, 3, 1).contiguous().numpy() for video in videos]
    joints = np.random.default_rng(0).normal(size=(len(seen[0]), JOINTS)).astype(np.float32)
    episode = dict(zip(CAMERAS, seen, strict=True)) | {"observation.state": joints, "action": joints, "task": "reach"}
    folder = write_episodes(root / "episodes", [episode] * (1 if scale.tiny else 4), fps=25)
    ds = mk.from_lerobot(folder, windows={"action": range(CHUNK)})
    kept = mk.cache(ds.map(mk.Decode(size=scale.side, fit="pad")), root / "kept episodes", progress=False)
    model = resnet18(num_classes=CHUNK * JOINTS)

    def loss_of(batch: mk.Batch) -> Any:
        predicted = model(torch.cat([batch[camera] for camera in CAMERAS])).unflatten(0, (len(CAMERAS), -1)).mean(0)
        return (predicted.unflatten(1, (CHUNK, JOINTS)) - batch["action"]).abs().mean()

    step, options = trainer(model, loss_of, scale), options | {"batch_size": 2 * scale.clips, "normalize": "imagenet"}
    yield Workload("a ResNet-18 policy on episodes", mk.recipes.robot(ds, size=scale.side, **options), step)
    yield Workload("a ResNet-18 policy on kept episodes", mk.recipes.robot(kept, size=None, **options), step)


def objects(photos: Path, root: Path, scale: Scale, options: dict[str, Any]) -> Iterator[Workload]:
    rng, (width, height) = np.random.default_rng(0), (500, 375)
    images = [{"id": n, "file_name": f"{n}.jpg", "width": width, "height": height} for n in range(scale.files // 10)]
    found = [own | {"image_id": image["id"]} for image in images for own in coco_objects(rng, width, height)]
    document = {
        "images": images,
        "annotations": [own | {"id": number} for number, own in enumerate(found)],
        "categories": [{"id": number, "name": f"class {number}"} for number in range(1, 81)],
    }
    (file := root / "instances.json").write_text(json.dumps(document))
    small = {"min_size": 64, "rpn_post_nms_top_n_train": 4, "box_batch_size_per_image": 4} if scale.tiny else {}
    model = maskrcnn_resnet50_fpn(weights=None, weights_backbone=None, num_classes=81, **small)
    ds = mk.from_coco(file, root=photos, masks=True)
    loader = mk.recipes.detection(ds, None, batch_size=max(scale.clips // 4, 2), **options)
    step = trainer(model, lambda batch: sum(model(**batch.inputs).values()), scale)
    yield Workload("Mask R-CNN on photos with masks", loader, step)


def speech(root: Path, scale: Scale, options: dict[str, Any]) -> Iterator[Workload]:
    """Whisper-small's encoder learns the voice, since a transcript's labels would need the download of a tokenizer."""
    for voice in (speech_folder() / "sentences").iterdir():
        linked(sorted(voice.glob("*.flac")), root / "voices" / voice.name, scale.files // 10)
    width, layers, heads = (16, 1, 2) if scale.tiny else (768, 12, 12)
    sizes = {"d_model": width, "encoder_ffn_dim": 4 * width, "encoder_layers": layers, "encoder_attention_heads": heads}
    model = transformers.WhisperForAudioClassification(transformers.WhisperConfig(**sizes))
    extractor = transformers.WhisperFeatureExtractor()
    loader = mk.recipes.speech(root / "voices", extractor, batch_size=scale.clips, **options)
    step = trainer(model, lambda batch: model(**batch.inputs).loss, scale)
    yield Workload("Whisper-small's encoder on FLAC files", loader, step)


def measure(workload: Workload, scale: Scale) -> None:
    name, loader, step = workload
    with loader:
        size = len((first := next(batches := iter(loader)))["key"])
        most = pace(repeat(first), step, size, 1, scale.warm_up / 2, scale.seconds / 2).rate
        # The loader has filled its buffers meanwhile, so it gets twice the warm-up.
        fed = pace(batches, step, size, 1, 2 * scale.warm_up, scale.seconds)
    profile = loader.profile(batches=max(round(fed.rate / size * scale.seconds / 2), 3), step=step)
    waiting = 1 - profile.seconds["training"] / profile.wall
    row(name, f"{most:.0f}", f"{fed.rate:.0f}", f"{fed.waiting:.1%}", f"{waiting:.1%}", str(profile.bottleneck))


def workloads(photos: Path, clips: Path, videos: list[Path], root: Path, scale: Scale) -> None:
    workers = min(4, max(scale.workers))
    options = {"device": scale.device, "workers": workers, "on_error": "raise", "steps": 10**9}
    columns = "with no loading, per s", "mediakit, per s", "waiting", "waiting, by the profile", "its bottleneck"
    header(f"{'tiny models' if scale.tiny else 'training'}, workers={workers}", *columns)
    for made in (
        kept_photos(photos, root, scale, options),
        prepared_clips(clips, scale, options),
        episodes(videos, root, scale, options),
        objects(photos, root, scale, options),
        speech(root, scale, options),
    ):
        for workload in made:
            measure(workload, scale)
