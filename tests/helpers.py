import io
import subprocess
import sys
import textwrap

import av
import marks
import numpy as np
import torch

import mediakit as mk


def hwc(pixels):
    return pixels.movedim(-3, -1).numpy()


def barcodes(frames):
    return [marks.barcode(frame) for frame in hwc(frames)]


def plain_decode(source):
    """Every frame, with no seeking and no skipping."""
    with av.open(io.BytesIO(source) if isinstance(source, bytes) else str(source)) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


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
