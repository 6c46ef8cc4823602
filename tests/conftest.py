import json
import os
import shutil
import signal
import subprocess
import tempfile
from collections import OrderedDict
from functools import cache
from hashlib import sha256
from pathlib import Path

import pytest

CACHE = Path(__file__).parents[1] / ".test_cache"
ENCODERS = ("libx264", "libx265", "libvpx-vp9", "libaom-av1", "libtheora", "libmp3lame", "libopus", "libxvid")


def ffmpeg_says(*arguments):
    return subprocess.run(["ffmpeg", "-hide_banner", *arguments], capture_output=True, text=True).stdout


def find_ffmpeg():
    """The system's ffmpeg writes the test files if it can; otherwise the one that pip installed does."""
    if shutil.which("ffmpeg") and "-fps_mode" in ffmpeg_says("-h", "long"):
        listed = ffmpeg_says("-encoders")
        if all(name in listed for name in ENCODERS) and "zscale" in ffmpeg_says("-filters"):
            return
    from imageio_ffmpeg import get_ffmpeg_exe

    link = CACHE / "bin" / "ffmpeg"
    link.parent.mkdir(exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(get_ffmpeg_exe())
    os.environ["PATH"] = f"{link.parent}{os.pathsep}{os.environ['PATH']}"


@cache
def corpus():
    """The corpus's folder and facts. It is rebuilt when its generator or ffmpeg changes."""
    from declared import make_declared
    from make_corpus import make_corpus
    from more_traits import make_more

    scripts = b"".join(path.read_bytes() for path in sorted(Path(__file__).with_name("corpus").glob("*.py")))
    root = CACHE / sha256(scripts + ffmpeg_says("-version").encode()).hexdigest()[:12]
    if not root.exists():
        draft = Path(tempfile.mkdtemp(dir=CACHE))
        (draft / "expected.json").write_text(json.dumps(make_corpus(draft) | make_more(draft) | make_declared(draft)))
        draft.rename(root)
    return root, json.loads((root / "expected.json").read_text())


def pytest_configure(config):
    CACHE.mkdir(exist_ok=True)
    os.environ["XDG_CACHE_HOME"] = str(CACHE)
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks PyPI for its latest version
    # A shell's background job ignores Ctrl-C, and the programs that the tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if config.option.markexpr != "gpu":
        find_ffmpeg()
        corpus()  # before xdist starts its workers, so that it is built once


def pytest_ignore_collect(collection_path, config):
    """A GPU machine need not have what the other files import."""
    if config.option.markexpr == "gpu" and collection_path.match("test_*.py"):
        return "mark.gpu" not in collection_path.read_text(encoding="utf-8") or None
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


def pytest_generate_tests(metafunc):
    """A test with a parameter such as `video_case` or `colour_case` runs on each file of that kind in the corpus."""
    for kind in ("video", "image", "audio", "colour", "made", "sound"):
        if f"{kind}_case" in metafunc.fixturenames:
            root, expected = corpus()
            fitting = {name: facts for name, facts in expected.items() if facts["kind"] == kind or kind in facts}
            names = [name for name, facts in fitting.items() if not facts.get("error")]
            metafunc.parametrize(f"{kind}_case", [(root / name, expected[name]) for name in names], ids=names)


@pytest.fixture
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _no_indexes_kept(monkeypatch):
    """What a test opens must not depend on the tests before it."""
    monkeypatch.setattr("mediakit.decode.video.pyav._recent", OrderedDict())
    monkeypatch.setattr("mediakit.decode.video.pyav._recent_bytes", 0)


@pytest.fixture(scope="session")
def files():
    return corpus()[0]


@pytest.fixture(scope="session")
def s3():
    """fsspec's options for an S3 server on loopback, and a client of it. It has one bucket, `data`."""
    import boto3
    from moto.server import ThreadedMotoServer

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        keys = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing"}
        client = boto3.client("s3", endpoint_url=url, region_name="us-east-1", **keys)
        client.create_bucket(Bucket="data")
        yield {"endpoint_url": url, "key": "testing", "secret": "testing"}, client
        server.stop()
