"""The engine beside that of the last release, which git provides."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import footage
from engine import links
from probes import PROBES
from timing import header, row

RELEASE = "4e1c683"
HERE = Path(__file__).resolve().parent


def release(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as root:
        archive = subprocess.run(
            ["git", "archive", RELEASE, "mediakit"], cwd=HERE.parent, capture_output=True, check=True
        )
        subprocess.run(["tar", "-x", "-C", root], input=archive.stdout, check=True)
        data = (
            links([footage.photo(1024, 768, False)], 2400, Path(root, "photos")),
            footage.original("bigbuckbunny.mp4"),
        )

        def measure(name: str, package: str | Path) -> float:
            command, env = [sys.executable, HERE / "probes.py", name, *data], os.environ | {"PYTHONPATH": str(package)}
            return float(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout)

        header("", "now", "0.2")
        for name in PROBES:
            pairs = [(measure(name, HERE.parent), measure(name, root)) for _ in range(rounds // 2)]
            row(name, *(f"{median(values):.3g}" for values in zip(*pairs, strict=True)))
