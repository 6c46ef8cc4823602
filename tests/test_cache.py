import os
import resource
import subprocess
import threading
import time
from collections import Counter

import pytest
import torch
import transformers
from helpers import movie, noise, picture, reasons, run, script, write_files
from safetensors.torch import load_file

import mediakit as mk
from mediakit.cli.commands import main
from mediakit.testing.models import tiny_video_vae
from mediakit.testing.samples import sample_folder

pytestmark = pytest.mark.filterwarnings("ignore:skipped ")
BUCKET = mk.Bucket(resolution=16, multiple=8)


def pool(batch):
    return batch["pixels"].flatten(2).mean(2)


def spell(batch):
    return [torch.tensor(list(text.encode()) or [0]) for text in batch["caption"]]


class Project:
    """A folder, and a count of all the work that caching it takes."""

    def __init__(self, root):
        files = {f"{n}.png": noise(16, 16 + 8 * (n % 2), seed=n) for n in range(6)} | {
            f"{n}.txt": f"cat {n // 2}" for n in range(6)
        }
        self.data, self.folder, self.work = write_files(root / "data", files), root / "cache", Counter()
        self.steps, self.encoders = [BUCKET, mk.Decode(), mk.Captions()], {}
        self.add("latents", pool)
        self.add("text", spell, inputs=["caption"])

    def add(self, name, function, **options):
        def load():
            self.work["loads"] += 1
            return lambda batch: self.work.update({name: len(next(iter(batch.values())))}) or function(batch)

        self.encoders[name] = mk.Encoder(load, **{"version": 1, "name": name} | options)

    def source(self):
        def count(sample):
            self.work["decoded"] += 1
            return sample

        count.version = 1
        return mk.from_folder(self.data).map(count, *self.steps)

    def cache(self, **options):
        self.work.clear()
        return mk.cache(
            self.source(),
            **{"folder": self.folder, "encoders": self.encoders, "workers": 0, "progress": False} | options,
        )

    def check(self, epochs=1, workers=0, **options):
        """The work that caching takes. What it serves must equal a live run."""
        ds, settings = self.cache(**options), {"batch_size": 2, "shuffle": True, "normalize": "signed"}
        work = {name: count for name, count in self.work.items() if name != "loads"}
        assert self.work["loads"] <= len(work)
        live, served = (
            mk.Loader(self.source(), after=self.encoders.values(), workers=0, **settings),
            mk.Loader(ds, workers=workers, **settings),
        )
        for _ in range(epochs):
            for theirs, ours in zip(live, served, strict=True):
                assert set(theirs) - set(ours) <= {
                    "image",
                    "image_mask",
                    "video",
                    "video_mask",
                    "frame_mask",
                    "times",
                    "num_frames",
                    "frame_indices",
                }
                for name, value in ours.items():
                    assert (
                        torch.allclose(value, theirs[name], atol=1e-5)
                        if isinstance(value, torch.Tensor)
                        else value == theirs[name]
                    ), name
            assert reasons(live.report()) == reasons(served.report())
        return work

    def entries(self):
        return sorted(self.folder.rglob("*.safetensors"))


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_an_edit_recomputes_just_what_depends_on_it(project):
    data = project.data
    assert project.check(workers=2) == {"decoded": 6, "latents": 6, "text": 3} and project.check() == {}
    assert len([load_file(path) for path in project.entries()]) == 9
    write_files(data, {"0.png": noise(16, 16, seed=99)})
    assert project.check() == {"decoded": 1, "latents": 1}
    write_files(data, {"1.txt": "cat 9"})
    assert project.check() == {"decoded": 1, "text": 1}
    for end in ("png", "txt"):
        (data / f"2.{end}").rename(data / f"moved.{end}")
    assert project.check() == {"decoded": 1}
    os.utime(data / "3.png", (1, 1))
    assert project.check() == {}
    (data / "4.txt").unlink()
    assert project.check() == {"decoded": 1, "text": 1}
    write_files(data, {"default.txt": "cat 1"})
    assert project.check() == {"decoded": 1}
    project.steps[0] = mk.Bucket(resolution=16, multiple=8, flip_x=1)
    project.add("latents", lambda batch: batch["pixels"][..., 0, :4])
    project.encoders["latents"] = mk.Encoder(project.encoders["latents"].load, version=2)
    assert project.check() == {"decoded": 6, "latents": 6}
    project.steps[0] = BUCKET
    assert project.check() == {"decoded": 6, "latents": 6}
    project.add("text", lambda batch: [row + 1 for row in spell(batch)], inputs=["caption"], version=2)
    assert project.check() == {"decoded": 6, "text": 4}


def test_a_full_cache_opens_no_media(project, monkeypatch):
    write_files(project.data, {"bad.png": b"junk"})
    project.check()
    with monkeypatch.context() as patch:
        patch.setattr("mediakit.io.file_signatures._sha256", lambda *_: pytest.fail("it was read"))
        samples, report = run(project.cache())
    assert not project.work and len(samples) == 6 and reasons(report) == {"bad.png": "not_media"}
    write_files(project.data, {"bad.png": picture(0)})
    assert run(project.cache())[1].delivered == 7


def test_companions_count_only_for_the_encoders_that_see_them(project, tmp_path):
    controls = write_files(tmp_path / "controls", {f"{n}.png": picture(10 * n) for n in range(5)})
    project.steps.insert(1, mk.Companions("control", controls, optional=True))
    project.steps[-1] = mk.Captions(trigger="ohwx", class_word="dog", self_reference=True, dropout=0.5)

    def conditioned(batch):
        seen = (
            9 if batch["control"] is None else batch["control"].mean((1, 2, 3)) + batch["first_frame"].mean((1, 2, 3))
        )
        return torch.tensor([float(len(text)) for text in batch["caption"]]) * 100 + seen

    project.add("edit", conditioned, inputs=["caption", "control", "first_frame"])
    assert project.check(epochs=4) == {"decoded": 6, "latents": 6, "text": 3 * 4, "edit": 3 * 7}
    samples = [sample for seed in range(4) for sample in run(project.cache(), seed=seed)[0]]
    assert {(float(s["edit"]), float(s["edit_class"])) for s in samples if s["caption_dropped"]} == {(409, 309)}
    assert 4 < sum(s["caption_dropped"] for s in samples) < 20
    write_files(controls, {"5.jpg": picture(200), "unrelated.png": b""})
    assert project.check() == {"decoded": 1, "edit": 3}
    write_files(controls, {"0.png": picture(99)})
    assert project.check() == {"decoded": 1, "edit": 3}


def global_noise(sample):
    return sample | {"n": float(torch.rand(()))}


global_noise.version = 1
RANDOM_STEPS = {
    "Bucket": [mk.Bucket(resolution=8, multiple=8, square=True, crop="random"), mk.Decode()],
    "Augment": [BUCKET, mk.Decode(), mk.Augment([{"name": "ColorJitter", "brightness": 0.5}])],
    "Captions": [BUCKET, mk.Decode(), mk.Captions(random_triggers=list("abcdefgh"), max_random_triggers=5)],
    "Companions": [BUCKET, mk.Companions("control", draw=1), mk.Decode()],
    "global_noise": [BUCKET, mk.Decode(), global_noise],
}


@pytest.mark.parametrize("name", RANDOM_STEPS)
def test_random_steps_need_variants(project, name):
    project.steps = RANDOM_STEPS[name]
    with pytest.raises(ValueError, match=f"{name} draws random numbers.*variants=N"):
        project.cache()
    if name != "global_noise":
        project.check(epochs=3, variants=3)
    loader = mk.Loader(project.cache(variants=3), workers=0, collate=list)
    epochs = [str([sample for batch in loader for sample in batch]) for _ in range(5)]
    assert len(set(epochs)) == 3 and epochs[3:] == epochs[:2]


def test_code_that_cannot_be_compared_must_state_a_version(project):
    lock = threading.Lock()

    def brighten(sample):
        with lock:
            return sample | {"image": sample["image"] + amount}

    (transform := torch.nn.Identity()).lock = lock
    unknown = [brighten, mk.Decode(clips=lambda timeline, rng: lock and [0]), mk.Augment([transform])]
    for ds in [*map(project.source().map, unknown), project.source().filter(lambda sample: lock)]:
        with pytest.raises(ValueError, match=r"step\.version = 1"):
            mk.cache(ds, project.folder, encoders=project.encoders)
    with pytest.raises(ValueError, match="needs version="):
        project.cache(encoders={"x": mk.Encoder(dict)})
    with pytest.raises(ValueError, match="no sample has the inputs"):
        project.cache(encoders={"x": mk.Encoder(dict, inputs=["video"], version=1)})
    project.steps.append(brighten)
    for amount in (1, 2):
        brighten.version = amount
        assert project.check()["latents"] == 6
    project.steps[2] = mk.Captions(dropout=0.5)
    with pytest.raises(ValueError, match="put brighten before Captions"):
        project.cache()


def test_videos_sound_and_kept_pixels(tmp_path):
    decode = mk.Decode(clips=mk.clips.on_grid(8, 4, max_frames=5), audio=True, sample_rate=8000)
    ds, vae = mk.from_folder(sample_folder() / "videos").take(4).map(BUCKET, decode), tiny_video_vae()
    encoders = {
        "latents": mk.Encoder(lambda: vae, version=1),
        "first": mk.Encoder(
            lambda: lambda batch: batch["first_frame"], inputs=["first_frame"], version=1, as_uint8=True
        ),
        "sound": mk.Encoder(
            lambda: lambda batch: {"sound": batch["audio"][..., :9], "top": batch["audio"].amax(2)},
            inputs=["audio"],
            version=1,
        ),
    }
    served = mk.cache(ds, tmp_path, encoders=encoders, keep=["pixels", "audio"], workers=1, progress=False)
    for sample, live in zip(served, ds, strict=True):
        pixels = live["video"].frames / 127.5 - 1
        latents = vae.encode(pixels.transpose(0, 1)[None]).latent_dist
        torch.testing.assert_close(
            (sample["latents"], sample["latents_logvar"]), (latents.mean[0], latents.logvar[0]), atol=1e-4, rtol=0
        )
        assert sample["first"].allclose(pixels[0]) and sample["video"].frames.equal(live["video"].frames)
        assert (sample["video"].times.tolist(), sample["video"].fps) == (live["video"].times.tolist(), 8)
        assert ("sound" in sample) == sample["has_audio"] == (live["audio"] is not None)
        if sample["has_audio"]:
            assert sample["sound_top"].equal(live["audio"].samples.amax(1)) and sample["audio"].samples.allclose(
                live["audio"].samples, atol=2e-5
            )
    types = {
        (name, tensor.dtype) for path in tmp_path.rglob("*.safetensors") for name, tensor in load_file(path).items()
    }
    assert types >= {("output", torch.uint8), ("video", torch.uint8), ("audio", torch.int16)}
    assert sum(len(batch["key"]) for batch in mk.Loader(served, batch_size=4, workers=0)) == 4


@pytest.mark.parametrize("unconditional", ["blank", "noise"])
def test_vision_encoders(project, unconditional):
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 2,
        "num_attention_heads": 1,
        "patch_size": 4,
    }
    model = transformers.CLIPVisionModelWithProjection(
        transformers.CLIPVisionConfig(image_size=8, projection_dim=3, **sizes)
    )
    project.steps.insert(1, mk.Companions("reference", project.data.parent / "data", size=8, split=True, optional=True))
    write_files(project.data, {f"{n}.png.jpg": noise(20, 20, format="JPEG", seed=n) for n in range(2)})
    project.encoders = {
        "seen": mk.Encoder(lambda: model, inputs=["reference"], version=1, name="seen", unconditional=unconditional)
    }
    project.check()
    one, other = (sample for sample in project.cache() if sample["key"] in ("0.png", "1.png"))
    output = model(one["reference"] / 127.5 - 1, output_hidden_states=True)
    expected = output.image_embeds, output.last_hidden_state, output.hidden_states[1]
    torch.testing.assert_close(
        (one["seen_pooled"], one["seen_last"], one["seen_penultimate"]), expected, atol=1e-4, rtol=0
    )
    blank = model(torch.zeros(4, 3, 8, 8)).image_embeds
    assert one["seen_unconditional_pooled"].equal(other["seen_unconditional_pooled"])
    assert one["seen_unconditional_pooled"].allclose(blank, atol=1e-5) == (unconditional == "blank")


def test_memory(project):
    assert project.check(folder=None, workers=2)["latents"] == 6 and not project.folder.exists()
    project.cache()
    ds = project.cache(memory=True)
    first = [sample["latents"].add_(1).tolist() for sample in ds]
    for path in project.entries():
        path.unlink()
    assert [(sample["latents"] + 1).tolist() for sample in run(ds, workers=2)[0]] == first


def test_damage_is_found_and_mended(project):
    project.check()
    flipped, cut, gone, swapped, other, *_ = project.entries()
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"\x55")
    cut.write_bytes(cut.read_bytes()[:20])
    gone.unlink()
    swapped.write_bytes(other.read_bytes())
    work = project.check()
    assert work.get("latents", 0) + work.get("text", 0) == 4

    ds, before = project.cache(), other.stat()  # rot that leaves the time alone shows on reading
    other.write_bytes(other.read_bytes()[:-1] + b"\x55")
    os.utime(other, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert set(run(ds)[1].failures.reason) == {"damaged_cache"} and len(project.check()) == 2
    for log in project.folder.rglob("*.jsonl"):
        log.write_bytes(log.read_bytes().replace(b"cat", b"dog")[:-9])
    assert project.check() == {"decoded": 6}


def test_info_and_prune(project, capsys):
    def command(action):
        assert main(["cache", action, str(project.folder)]) == 0
        return capsys.readouterr().out

    project.cache()
    project.add("latents", pool, version=2)
    project.cache()
    project.add("latents", pool, version=1)
    assert project.check() == {}
    (project.data / "5.png").unlink()
    (stray := project.folder / "v1/entries/notes.txt").touch()
    shown = command("info")
    assert (
        all(part in shown for part in ("samples: 5", "latents, text", "in use: 8 ", "unused: 7 "))
        and len(project.entries()) == 15
    )
    assert (
        "deleted: 7 " in command("prune") and len(project.entries()) == 8 and stray.exists() and project.check() == {}
    )
    assert main(["cache", "prune", str(project.data)]) == 2 and "holds no cache" in capsys.readouterr().err


FILLER = """
    import os, sys, time, torch, mediakit as mk

    def encode(batch):
        with open(sys.argv[3], "a") as log:
            log.write("x" * len(batch["pixels"]))
        time.sleep(float(sys.argv[4]))
        return batch["pixels"].repeat(1, 8, 1, 1)

    while len(sys.argv) > 5 and len(os.listdir(sys.argv[5])) < 2:  # both have started
        open(f"{sys.argv[5]}/{os.getpid()}", "w").close()
    ds = mk.from_folder(sys.argv[1]).map(mk.Decode())
    encoders = {"latents": mk.Encoder(lambda: encode, version=1)}
    served = mk.cache(ds, sys.argv[2], encoders=encoders, batch_size=2, workers=0, progress=False)
    for a, b in zip(served, ds, strict=True):
        assert a["latents"].allclose((b["image"] / 127.5 - 1).repeat(8, 1, 1), atol=1e-6)
"""


@pytest.fixture
def filler(tmp_path):
    write_files(tmp_path / "data", {f"{n}.png": noise(16, 16 + 16 * (n > 19), seed=n) for n in range(40)})
    return lambda log, *rest: [*script(tmp_path, FILLER), tmp_path / "data", tmp_path / "cache", tmp_path / log, *rest]


def test_a_kill_and_a_full_disk_lose_nothing(filler, tmp_path):
    def entries():
        return len(list(tmp_path.rglob("*.safetensors")))

    with subprocess.Popen(filler("first", "0.1")) as process:
        while entries() < 6 and process.poll() is None:
            time.sleep(0.001)
        process.kill()
    assert 6 <= entries() < 20
    limit = (30_000, 30_000)  # the later entries are larger
    done = subprocess.run(
        filler("second", "0"), capture_output=True, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    )
    assert b"File too large" in done.stderr and entries() == 20
    subprocess.run(filler("third", "0"), check=True)
    assert len((tmp_path / "third").read_text()) == 20


@pytest.mark.parametrize("ranks", [1, 2])
def test_two_writers_and_two_ranks(filler, tmp_path, ranks):
    (gate := tmp_path / "gate").mkdir()
    places = [os.environ | {"RANK": str(n % ranks), "WORLD_SIZE": str(ranks)} for n in (0, 1)]
    commands = [filler(f"log{n}", "0.1", gate) for n in (0, 1)]
    processes = [subprocess.Popen(command, env=env) for command, env in zip(commands, places, strict=True)]
    assert [process.wait() for process in processes] == [0, 0]
    assert sorted(len(log.read_text()) for log in tmp_path.glob("log?")) == ([20, 20] if ranks == 2 else [40])


def test_a_crash_is_reported_and_not_remembered(project, tmp_path):
    def fragile(sample, flag=tmp_path / "fixed"):
        if sample["key"] == "3.png" and not flag.exists():
            os._exit(1)
        return sample

    fragile.version = 1
    write_files(project.data, {"6.mp4": movie([0, 9])})
    ds, options = (
        mk.from_folder(project.data).map(fragile),
        {"encoders": {"text": project.encoders["text"]}, "progress": False},
    )
    assert reasons(run(mk.cache(ds, project.folder, workers=1, **options))[1]) == {"3.png": "crashed"}
    (tmp_path / "fixed").touch()
    assert run(mk.cache(ds, project.folder, workers=0, **options))[1].delivered == 7
