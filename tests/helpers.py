import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import textwrap
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import av
import marks
import numpy as np
import psutil
import pytest
import torch
from packaging.version import Version
from PIL import Image

import mediakit as mk
from mediakit.core.identity import describe


def is_before(package, release):
    return Version(package.__version__) < Version(release)


HAS_POINTS = Version(version("torchvision")) >= Version("0.23")
needs_points = pytest.mark.skipif(not HAS_POINTS, reason="this torchvision has no keypoints")


def resize_rounding():
    """0 if torchvision resizes bytes as bytes. Older versions often go through floats, and are up to 1 off."""
    from torchvision.transforms.v2 import functional

    pixels = torch.randint(256, (1, 3, 40, 40), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    as_bytes = torch.nn.functional.interpolate(pixels, (17, 17), mode="bilinear", antialias=True)
    return int(not torch.equal(functional.resize(pixels, [17, 17]), as_bytes))


def hwc(pixels):
    return pixels.movedim(-3, -1).numpy()


def barcodes(frames):
    return [marks.barcode(frame) for frame in hwc(frames)]


def plain_decode(source):
    """Every frame, with no seeking and no skipping."""
    with av.open(io.BytesIO(source) if isinstance(source, bytes) else str(source)) as file:
        frames = list(file.decode(video=0))
    format = "gbrp" if frames[0].format.components[0].bits > 8 else "rgb24"  # from 10 bits, rgb24's white is 253
    return np.stack([frame.to_ndarray(format=format) for frame in frames])


def reason(function, *arguments, **options):
    """The reason of the MediaError that the call raises, or None."""
    try:
        function(*arguments, **options)
    except mk.MediaError as error:
        return error.reason
    return None


def comparable(batches):
    return [{k: v.tolist() if isinstance(v, torch.Tensor) else v for k, v in batch.items()} for batch in batches]


def keys(batches):
    return [key for batch in batches for key in batch["key"]]


def script(folder, code):
    path = folder / "script.py"
    path.write_text(textwrap.dedent(code))
    return [sys.executable, str(path)]


def run_script(folder, code):
    done = subprocess.run(script(folder, code), capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done


_LOOPBACK_UP = """import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 1))
os.execvp(sys.argv[1], sys.argv[1:])"""


def isolated(command, folder, timeout=280, spaces="-n"):
    """Run in a network of its own, with only loopback: Ray and torchrun would listen on every interface."""
    unshare = ["unshare", spaces, *["-r"] * (os.geteuid() != 0)]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace: unshare -n")
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "RAY_USAGE_STATS_ENABLED": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    with open(folder / "output.log", "w+") as log:
        options = {"cwd": folder, "env": env, "stdout": log, "stderr": log, "start_new_session": True}
        process = subprocess.Popen([*unshare, sys.executable, "-c", _LOOPBACK_UP, *command], **options)
        try:
            process.wait(timeout)
        finally:
            with suppress(psutil.Error):
                for member in [*(parent := psutil.Process(process.pid)).children(recursive=True), parent] * (
                    process.poll() is None
                ):
                    member.kill()
            log.seek(0)
            print(log.read()[-6000:])
    assert process.returncode == 0


def torchrun(ranks, *arguments):
    options = f"--nnodes 1 --nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port 29500"
    return [sys.executable, "-m", "torch.distributed.run", *options.split(), *map(str, arguments)]


def picture(level, size=(16, 16), format="JPEG"):
    """A flat grey image whose level says which one it is."""
    Image.new("RGB", size[::-1], (level,) * 3).save(file := io.BytesIO(), format)
    return file.getvalue()


def noise(height, width, mode="RGB", format="PNG", seed=0, **options):
    pixels = np.random.default_rng(seed).integers(0, 200, (height, width, 3), np.uint8)
    Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def write_files(folder, files):
    """`files` maps paths to bytes or text."""
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder


def movie(levels, fps=1, size=(32, 32)):
    """An MP4 with a flat grey frame for each level."""
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", fps, {"qp": "0", "preset": "ultrafast"})
        stream.codec_context.height, stream.codec_context.width = size
        for level in levels:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((*size, 3), level, np.uint8))))
        container.mux(stream.encode())
    return file.getvalue()


def levels(frames, step=10):
    """The grey level of each frame, to the nearest `step`."""
    return [round(float(frame.float().mean()) / step) * step for frame in frames]


def write_tar(path, members, mode="w", **options):
    """`members` are pairs of a name and bytes, text, or a value for JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, **options) as tar:
        for name, value in members.items() if isinstance(members, dict) else members:
            data = (
                value if isinstance(value, bytes) else (value if isinstance(value, str) else json.dumps(value)).encode()
            )
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def run(ds, **options):
    """The samples that a loader delivers, and its report."""
    with mk.Loader(ds, **{"workers": 0, "collate": list, "max_failure_rate": 1} | options) as loader:
        return [sample for batch in loader for sample in batch], loader.report()


def dropped(ds):
    """The reason for each key, where nothing is delivered."""
    loader = mk.Loader(ds, workers=0)
    with pytest.raises(mk.MediaError, match="none of"):
        list(loader)
    return reasons(loader.report())


def reasons(report):
    return dict(report.failures[["key", "reason"]].values)


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def as_when_cached(monkeypatch, version):
    """A cache's plans are named after the version and the steps' options. Put those back as they were."""
    released = json.loads((Path(__file__).with_name("stored") / "public_api.json").read_text())
    monkeypatch.setattr("mediakit.stored.cache.cache.__version__", version)

    def identity(step):
        names = (option.strip("*").partition("=")[0] for option in released[f"mediakit.{type(step).__name__}"])
        options = {name: getattr(step, name) for name in names}
        if "clips" in options:
            options["clips"] = {name: value for name, value in describe(step.clips).items() if name != "tolerance"}
        return options

    for step in (mk.Bucket, mk.Captions, mk.Decode):
        monkeypatch.setattr(step, "identity", identity)
    monkeypatch.setattr(mk.Decode, "__call__", lambda *_, **__: pytest.fail("it was decoded"))
