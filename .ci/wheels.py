"""Gather the wheels that `make test-gpu` and `make bench PARTS=gpu` need, and that another Linux machine lacks."""

import argparse
import shutil
import subprocess
import sys
import tempfile
import zipfile
from configparser import ConfigParser
from email import message_from_bytes
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

WIDGETS = ("anywidget", "ipywidgets")  # With IPython they weigh 9 MB, and only notebooks use them
TOOLS = ("psutil", "pytest", "pytest-timeout", "pytest-xdist")
TAGS = [f"manylinux_2_{minor}" for minor in range(28, 16, -1)] + ["manylinux2014"]


def wanted() -> list[Requirement]:
    settings = ConfigParser()
    settings.read(Path(__file__).parents[1] / "settings.ini", encoding="utf-8")
    lists = settings["dependencies"]["install"], settings["extras"]["diffusers"], settings["extras"]["decord"]
    needs = [Requirement(line) for lines in (*lists, *TOOLS) for line in lines.strip().splitlines()]
    return [need for need in needs if need.name not in WIDGETS]


def fetch(need: str, folder: Path, python: str, machine: str) -> Path:
    pip, platforms = [sys.executable, "-m", "pip"], [f"--platform={tag}_{machine}" for tag in TAGS]
    with tempfile.TemporaryDirectory() as own:
        download = ["download", "-q", "--no-deps", "--only-binary=:all:", f"--python-version={python}", *platforms]
        refused = subprocess.run([*pip, *download, "-d", own, need], capture_output=True, text=True)
        if refused.returncode:  # some pure Python is published only as source
            subprocess.run([*pip, "wheel", "-q", "--no-deps", "-w", own, need])
        if not (wheel := next(Path(own).glob("*-none-any.whl" if refused.returncode else "*.whl"), None)):
            sys.exit(f"{refused.stderr}There is no wheel of {need} for Python {python} on {machine}.")
        return Path(shutil.move(wheel, folder))


def needs_of(wheel: Path) -> list[Requirement]:
    with zipfile.ZipFile(wheel) as archive:
        name = min((name for name in archive.namelist() if name.endswith(".dist-info/METADATA")), key=len)
        return list(map(Requirement, message_from_bytes(archive.read(name)).get_all("Requires-Dist", [])))


def gather(have: dict[str, str], folder: Path, python: str, machine: str) -> None:
    there = {"python_version": python, "python_full_version": f"{python}.0", "platform_machine": machine, "extra": ""}
    there |= {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob("*.whl"):
        stale.unlink()
    needs = wanted()
    for need in needs:
        name = canonicalize_name(need.name)
        is_there = name in have and (not have[name] or need.specifier.contains(have[name], prereleases=True))
        if not is_there and (need.marker is None or need.marker.evaluate(there)):
            wheel, have[name] = fetch(f"{name}{need.specifier}", folder, python, machine), ""
            print(f"{wheel.stat().st_size / 2**20:6.1f} MiB  {wheel.name}")
            needs += needs_of(wheel)
    print(f"{sum(wheel.stat().st_size for wheel in folder.glob('*.whl')) / 2**20:6.1f} MiB  in {folder}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "have", type=Path, help="what `pip list --format=freeze` prints there; versions may be left out"
    )
    parser.add_argument("folder", type=Path, help="the wheels that it holds are replaced")
    parser.add_argument("--python", required=True, help="that machine's version, such as 3.12")
    parser.add_argument("--machine", default="x86_64", help="what `uname -m` prints there")
    given = parser.parse_args()
    lines = (line.partition("==") for line in given.have.read_text(encoding="utf-8").split())
    gather({canonicalize_name(name): version for name, _, version in lines}, given.folder, given.python, given.machine)
