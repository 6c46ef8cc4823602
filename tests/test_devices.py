"""Batches, encoders and caches on the device. The same bodies run on the CPU, and with `make test-gpu` on CUDA."""

import re
import threading
from collections import UserDict
from datetime import timedelta
from pathlib import Path

import pandas as pd
import pytest
import torch
import torch.distributed as dist
from helpers import run_script
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import mediakit as mk
from mediakit.core.ranks import _timeout
from mediakit.testing import models
from mediakit.testing.samples import sample_folder
from mediakit.testing.server import serve
from mediakit.testing.shapes import shapes_folder
from mediakit.testing.shards import sample_shards
from mediakit.testing.timed import class_folder, timed_folder

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
on_each = pytest.mark.parametrize("device", ["cpu", CUDA])
off_the_cpu = pytest.mark.parametrize("device", ["meta", CUDA])
QUIET = {"workers": 0, "progress": False}


@pytest.fixture(autouse=True)
def _whole_precision():
    """Convolutions on a GPU round to ten bits unless told not to."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def pictures():
    return mk.from_folder(sample_folder() / "images").map(mk.Decode(size=16))


def places(batch):
    return {value.device.type for value in batch.values() if isinstance(value, torch.Tensor)}


@on_each
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_arrive_whole_while_the_device_is_busy(device, workers):
    side = 512 if device == "cuda" else 8

    def draw(sample):
        return sample | {"image": torch.full((3, side, side), sample["level"], dtype=torch.uint8)}

    ds, sums = mk.from_items([{"level": level} for level in range(96)]).map(draw), []
    work = torch.ones(4 * side, 4 * side, device=device)
    with mk.Loader(ds, batch_size=4, workers=workers, executor="thread", device=device) as loader:
        for batch in loader:
            assert places(batch) == {device} and batch["image"].dtype == torch.uint8
            for _ in range(8):  # nothing here waits for a GPU, so later batches are copied before this one is read
                work = work @ work / len(work)
            sums.append(batch["image"].sum((1, 2, 3)))
    assert torch.cat(sums).tolist() == [3 * side * side * level for level in range(96)]


@on_each
def test_tensors_of_any_layout_arrive(device):
    rows = torch.arange(24).view(2, 3, 4)
    odd = {"expanded": rows[0].expand(5, 3, 4), "permuted": rows.permute(2, 0, 1), "sliced": rows[..., ::2]}
    odd |= {"empty": rows[:0], "scalar": rows[1, 1, 1], "flags": rows > 5, "half": rows.bfloat16()}
    odd |= {"windows": rows.flatten().unfold(0, 4, 1), "there": rows.to(device)}
    (batch,) = mk.Loader(mk.from_items([{}]), workers=0, device=device, collate=lambda _: {"nested": [odd]})
    assert places(batch["nested"][0]) == {device}
    assert_close(batch["nested"][0], odd, check_device=False)


@on_each
def test_sparse_tensors_and_a_mapping_of_your_own_arrive(device):
    class Fields(UserDict):
        def __copy__(self):  # shares its contents, as the default copy of many a mapping does
            (twin := Fields()).data = self.data
            return twin

    dense = torch.eye(3)
    fields = Fields(dense=dense, sparse=dense.to_sparse())
    (batch,) = mk.Loader(mk.from_items([{}]), workers=0, device=device, collate=lambda _: fields)
    assert places(batch) == {device}
    assert batch["dense"].cpu().equal(dense) and batch["sparse"].to_dense().cpu().equal(dense)


@off_the_cpu
@pytest.mark.parametrize("lacking", [0, 1])
def test_an_encoder_on_the_device_copes_with_a_row_that_lacks_its_input(device, lacking):
    items = [{"image": None if n == lacking else torch.ones(3, 8, 8, dtype=torch.uint8)} for n in range(2)]
    encoder = mk.Encoder(lambda: lambda given: given["image"].float()[:, :, ::2, ::2], inputs=["image"])
    (batch,) = mk.Loader(mk.from_items(items), batch_size=2, workers=0, device=device, after=[encoder])
    assert batch["latents"].shape == (2, 3, 4, 4) and places(batch) == {device}


def test_another_device_gets_no_float64_and_is_used_by_the_training_thread_alone(monkeypatch):
    threads, to = set(), torch.Tensor.to

    def noting(tensor, *args, **options):
        if (result := to(tensor, *args, **options)).is_meta:
            threads.add(threading.current_thread())
        return result

    monkeypatch.setattr(torch.Tensor, "to", noting)
    ds = pictures().take(2).map(lambda sample: sample | {"weight": 0.5})
    with mk.Loader(ds, batch_size=2, workers=1, executor="thread", device="meta", normalize="signed") as loader:
        (batch,) = loader
    assert threads == {threading.current_thread()}
    assert batch["weight"].dtype == batch["image"].dtype == torch.float32
    assert mk.Collate()(list(ds)).to("meta")["weight"].dtype == torch.float32


@on_each
def test_kept_pixels_arrive_and_a_profile_times_their_transfer(device, tmp_path):
    kept = mk.cache(pictures(), tmp_path, **QUIET)
    loader = mk.Loader(kept, batch_size=2, workers=0, device=device, normalize="signed")
    for batch, raw in zip(loader, mk.Loader(pictures(), batch_size=2, workers=0), strict=True):
        assert_close(batch["image"].cpu(), raw["image"] / 127.5 - 1)
    profile = loader.profile(batches=2, step=lambda batch: batch["image"].square().sum())
    assert profile.seconds["transfer"] > 0 and profile.seconds["training"] > 0


@pytest.mark.gpu
def test_the_copy_is_from_pinned_memory_on_another_stream():
    from mediakit.batching.device import Transfer, _pinned

    assert _pinned(torch.zeros(1).expand(3)).is_pinned()
    sent, event = (transfer := Transfer("cuda", "signed")).send({"image": torch.zeros(1, 3, 2, 2, dtype=torch.uint8)})
    assert sent["image"].is_cuda and sent["image"].dtype == torch.uint8
    assert transfer.stream != torch.cuda.current_stream()
    assert transfer.receive((sent, event))["image"].unique().tolist() == [-1]


@on_each
def test_decoded_clips_are_normalised_there_and_replayed(device):
    ds = mk.from_folder(sample_folder() / "videos").map(mk.Decode(clips=mk.clips.uniform(2), size=32))
    mean, std = torch.tensor([[0.1, 0.2, 0.3], [0.5, 0.25, 2]])[..., None, None]
    options = {"batch_size": 4, "device": device, "normalize": ((0.1, 0.2, 0.3), (0.5, 0.25, 2))}
    with mk.Loader(ds, workers=1, **options) as loader:
        for batch, raw in zip(loader, mk.Loader(ds, batch_size=4, workers=0), strict=True):
            assert places(batch) == {device}
            assert_close(batch["video"].cpu(), (raw["video"] / 255 - mean) / std)
    assert_close(mk.Loader(ds, workers=0, **options).replay(batch.ticket)["video"], batch["video"])
    assert "<img" in mk.show(batch)._repr_html_()


def test_the_gpu_is_chosen_by_the_thread_that_iterates_and_no_sooner(monkeypatch):
    def current_device():
        raise LookupError(threading.current_thread().name)

    for name, value in {"is_available": lambda: True, "device_count": lambda: 2}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.cuda, "current_device", current_device)
    loader = mk.Loader(pictures(), workers=1, executor="thread", device="cuda", normalize="clip")
    assert "to cuda" in str(loader.plan())
    with pytest.raises(LookupError, match=threading.current_thread().name):
        iter(loader)
    with pytest.raises(ValueError, match="sees 2 CUDA devices"):
        mk.Loader(pictures(), device="cuda:2")


@pytest.mark.gpu
def test_a_loader_built_before_set_device_follows_it(tmp_path):
    code = """
    import torch, mediakit as mk
    ds = mk.from_items([{"image": torch.zeros(3, 2, 2, dtype=torch.uint8)}] * 4)
    loader = mk.Loader(ds, workers=1, executor="thread", device="cuda", normalize="signed")
    assert not torch.cuda.is_initialized()
    for index in reversed(range(torch.cuda.device_count())):
        torch.cuda.set_device(index)
        assert {batch["image"].device.index for batch in loader} == {index}
    """
    run_script(tmp_path, code)


class Witness(torch.nn.Module):
    """Notes where it and its inputs were. Its outputs are on the CPU, where even those of `meta` can be stored."""

    def __init__(self):
        super().__init__()
        self.weight, self.saw = torch.nn.Parameter(torch.ones(1)), set()

    def forward(self, given):
        given = given if isinstance(given, dict) else {"video": given}
        self.saw |= {self.weight.device.type, *places(given)}
        return torch.ones(len(next(iter(given.values()))), 1)


def in_a_loader(encoder, **options):
    return list(mk.Loader(pictures(), batch_size=3, workers=0, after=[encoder], **options))


def in_a_cache(encoder, **options):
    return mk.cache(pictures(), None, encoders={"latents": encoder}, **QUIET, **options)


def in_a_measure(encoder, **options):
    return mk.measure(mk.from_folder(sample_folder() / "images"), None, measures=[encoder], size=16, **QUIET, **options)


@off_the_cpu
@pytest.mark.parametrize("use", [in_a_loader, in_a_cache, in_a_measure])
@pytest.mark.parametrize("reads", ["pixels", "caption"])
def test_a_model_moves_only_when_a_device_is_asked_for(device, use, reads):
    there, here = Witness().to(device), Witness()
    use(mk.Encoder(lambda: there, inputs=[reads], version=1))
    use(mk.Encoder(lambda: here, inputs=[reads], version=1), device=device)
    assert there.saw == here.saw == {device}


@off_the_cpu
def test_the_latents_recipe_moves_a_module_only_when_asked(device):
    ds, there, here = mk.from_items([{"video": sample_folder() / "videos/red_square_up.mp4"}]), Witness(), Witness()
    list(mk.recipes.video_latents(ds, there.to(device), size=16, n_frames=1, workers=0))
    list(mk.recipes.video_latents(ds, here, size=16, n_frames=1, workers=0, device=device))
    assert there.saw == here.saw == {device}


@off_the_cpu
def test_a_batch_of_captions_alone_is_encoded_on_the_device(device):
    encoder = mk.Encoder(lambda: model, inputs=["caption"], name="text")
    model, ds = Witness(), mk.from_items([{"caption": "a"}])
    (batch,) = mk.Loader(ds, workers=0, device=device, collate=lambda _: {"caption": ["a"]}, after=[encoder])
    assert model.saw == places(batch) == {device}


@off_the_cpu
def test_outside_a_loader_a_model_follows_its_inputs_off_the_cpu(device):
    model = Witness()
    mk.Encoder(lambda: model)(mk.Batch(image=torch.zeros(1, 3, 2, 2, device=device)))
    assert model.saw == {device}


@pytest.mark.gpu
def test_a_model_comes_back_when_the_cpu_is_asked_for():
    model = Witness().cuda()
    in_a_cache(mk.Encoder(lambda: model, version=1), device="cpu")
    assert model.saw == {"cpu"}


class Text(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        ids = [list(text.encode()[:24].ljust(24)) for text in batch["caption"]]
        return self.model(torch.tensor(ids, device=self.model.device)).last_hidden_state


def diffusion_encoders():
    vae, text, _ = models.tiny_diffusion()
    return {
        "latents": mk.Encoder(lambda: vae, version=1),
        "text": mk.Encoder(lambda: Text(text), inputs=["caption"], version=1),
    }


@on_each
def test_live_and_cached_encoders_give_what_the_models_give_on_the_cpu(device, tmp_path):
    (raw,), (vae, text, _) = mk.Loader(pictures(), batch_size=6, workers=0), models.tiny_diffusion()
    with torch.no_grad():
        expected = {"latents": vae.encode(raw["image"] / 127.5 - 1).latent_dist.mean, "text": Text(text)(raw)}
    options = {"batch_size": 6, "workers": 0, "device": device}
    after = [mk.Encoder(e.load, inputs=e.inputs, name=name) for name, e in diffusion_encoders().items()]
    loaders = [mk.Loader(pictures(), normalize="signed", after=after, **options)]
    never = {n: mk.Encoder(pytest.fail, inputs=e.inputs, version=1) for n, e in diffusion_encoders().items()}
    for encoders, filled_on in (diffusion_encoders(), device), (never, None):  # the second finds it full
        cached = mk.cache(pictures(), tmp_path, encoders=encoders, device=filled_on, **QUIET)
        loaders.append(mk.Loader(cached, **options))
    for (batch,) in loaders:
        assert places(batch) == {device}
        assert_close({name: batch[name].cpu() for name in expected}, expected, atol=1e-3, rtol=1e-3)


@on_each
def test_a_group_of_one_rank_trains_and_resumes(device, tmp_path, monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    options = {"batch_size": 2, "shuffle": True, "workers": 0, "device": device, "normalize": "signed"}
    loader, patience = mk.Loader(pictures(), **options), timedelta(seconds=77)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{tmp_path}/store", patience, world_size=1, rank=0)
    try:
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv2d(3, 1, 1).to(device))
        keys, states = [], []
        for batch in loader:
            model(batch["image"]).mean().backward()
            keys.append(batch["key"])
            states.append(loader.state_dict(gather=True))
        assert model.module.bias.grad.item() == pytest.approx(3, rel=1e-4)  # each batch adds 1
        assert loader.report(gather=True).delivered == 6
        resumed = mk.Loader(pictures(), group=dist.group.WORLD, **options)
        resumed.load_state_dict(states[0])
        assert [batch["key"] for batch in resumed] == keys[1:]
        assert _timeout(dist.group.WORLD) == patience  # which the ranks' own gloo group is given
    finally:
        dist.destroy_process_group()


# Each gives a recipe's batches, a model, and the loss of that model on a batch.
CLIPS = {"frames": 4, "size": 32, "batch_size": 3}


def own_loss(model, batch):
    return model(**batch.inputs).loss


def video_classes(options):
    return mk.recipes.video_classes(class_folder(), **CLIPS, **options), models.tiny_videomae(4), own_loss


def image_classes(options):
    ds = mk.from_folder(sample_folder() / "images").map(lambda sample: sample | {"label": int("red" in sample["key"])})
    loader = mk.recipes.image_classes(ds, size=8, classes=2, mixup=1, cutmix=1, batch_size=4, **options)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 2))
    return loader, model, lambda model, batch: cross_entropy(model(batch["image"]), batch["label"])


def masked_video(options):
    mask = mk.MaskPatches("tube", ratio=0.75, patch=8)
    return mk.recipes.masked_video(class_folder(), mask=mask, **CLIPS, **options), models.tiny_videomae(), own_loss


def video_text(options):
    loader = mk.recipes.video_text(timed_folder(), tokenizer := mk.byte_tokenizer(), **CLIPS, **options)
    return loader, models.tiny_xclip(len(tokenizer)), lambda model, batch: model(**batch.inputs, return_loss=True).loss


def vlm_chats(options):
    import vlm_zoo

    processor, path = vlm_zoo.processor("InternVL"), sample_folder() / "chats.jsonl"
    chat = {"video_as": "video"}
    loader = mk.recipes.vlm_chats(path, processor, max_clips=2, video_size=32, batch_size=3, chat=chat, **options)
    return loader, vlm_zoo.new_model("InternVL"), own_loss


def vlm_shards(options):
    def loss(model, batch):
        seen = model["eyes"](batch["video"].mean((3, 4)) * batch["frame_mask"][..., None]).sum(1, keepdim=True)
        logits = model["head"](model["words"](batch["input_ids"][:, :-1]) + seen)
        return cross_entropy(logits.transpose(1, 2), batch["labels"][:, 1:])

    tokenizer, nn = mk.byte_tokenizer(), torch.nn
    parts = {"eyes": nn.Linear(3, 8), "words": nn.Embedding(len(tokenizer), 8), "head": nn.Linear(8, len(tokenizer))}
    loader = mk.recipes.vlm_shards(sample_shards() / "frames.tar", tokenizer, size=16, batch_size=2, **options)
    return loader, nn.ModuleDict(parts), loss


def diffusion_folder(options):
    def loss(unet, batch):
        return (unet(batch["latents"], 500, batch["text"]).sample - batch["latents"]).square().mean()

    options = options | {"bucket": mk.Bucket(resolution=32, multiple=16), "encoders": diffusion_encoders()}
    loader = mk.recipes.diffusion_folder(sample_folder() / "images", batch_size=2, **options)
    return loader, models.tiny_diffusion()[2], loss


def detection(options):
    from transformers import DetrImageProcessor

    processor = DetrImageProcessor(size={"shortest_edge": 48, "longest_edge": 64})
    loader = mk.recipes.detection(shapes_folder() / "train/annotations.json", processor, batch_size=2, **options)
    return loader, models.tiny_detr(3), lambda model, batch: model(**batch.inputs).loss


def segmentation(options):
    from transformers import SegformerImageProcessor

    train = shapes_folder() / "train"
    ds = mk.from_folder(train / "images").map(mk.Companions("classes", train / "classes"))
    loader = mk.recipes.segmentation(ds, SegformerImageProcessor(size=64), batch_size=2, **options)
    return loader, models.tiny_segformer(4), lambda model, batch: model(**batch.inputs).loss


def robot(options):
    from mediakit.testing.robots import robot_folder

    def loss(model, batch):
        return (model(batch["observation.state"])[:, None] - batch["action"]).square().mean()

    return mk.recipes.robot(robot_folder(), chunk=4, size=16, batch_size=2, **options), torch.nn.Linear(2, 2), loss


def speech(options):
    from transformers import Wav2Vec2FeatureExtractor, Wav2Vec2ForSequenceClassification

    from mediakit.testing.speech import speech_folder

    voices, extractor = speech_folder() / "sentences", Wav2Vec2FeatureExtractor()
    loader = mk.recipes.speech(voices, extractor, seconds=0.5, augment=[mk.Gain()], batch_size=4, **options)
    return loader, Wav2Vec2ForSequenceClassification(models.tiny_wav2vec2().config), own_loss


def links(server, pattern):
    paths = sorted(sample_folder().glob(pattern))
    return pd.DataFrame({"url": f"{server.url}/{path.parent.name}/{path.name}", "caption": path.stem} for path in paths)


def video_latents(options):
    options = options | {"fetch": mk.Fetch(allow_private=True), "size": 16, "n_frames": 5, "batch_size": 2}
    with serve(sample_folder()) as server:
        batches = list(mk.recipes.video_latents(links(server, "videos/*.mp4"), models.tiny_video_vae(), **options))
    return batches, torch.nn.Conv3d(16, 16, 1), lambda model, b: (model(b["latents"]) - b["latents"]).square().mean()


def web_media(options):
    options = options | {"fetch": mk.Fetch(allow_private=True), "size": 16, "batch_size": 2, "normalize": "signed"}
    with serve(sample_folder()) as server:
        batches = list(mk.recipes.web_media(links(server, "images/*.jpg"), **options))
    return batches, torch.nn.Conv2d(3, 3, 1), lambda model, b: (model(b["image"]) - b["image"]).square().mean()


@on_each
@pytest.mark.parametrize("recipe", mk.recipes.__all__)
def test_each_recipe_trains(device, recipe):
    torch.manual_seed(0)
    loader, model, loss_of = globals()[recipe]({"device": device, "workers": 2 if device == "cuda" else 0, "steps": 3})
    optimizer, steps = torch.optim.Adam(model.to(device).eval().parameters(), 1e-4), 0
    for batch in loader:
        assert places(batch) == {device}
        (before := loss_of(model, batch)).backward()
        optimizer.step()
        assert loss_of(model, batch) < before
        optimizer.zero_grad()
        optimizer.state.clear()  # with no momentum, a small step lowers this batch's loss
        steps += 1
    assert steps == 3


def test_no_gpu_check_hides_from_the_marker():
    root = Path(__file__).parents[1]
    tests = [path for path in root.glob("tests/test_*.py") if path.name != Path(__file__).name]
    assert [path.name for path in tests if re.search(r"skip.*cuda", path.read_text(encoding="utf-8"))] == []
    assert [path.name for path in root.glob("nbs/**/*.ipynb") if "#| gpu" in path.read_text(encoding="utf-8")] == []
