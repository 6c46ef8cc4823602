"""Run the code that the users' pages show, as one who copies it would: `pages.py [--install] [page ...]`.

A page is run from top to bottom in a process and a folder of its own, without its hidden cells and folded source.
With --install, what a page says that it needs is installed for it, and removed again afterwards.
"""

import argparse
import json
import multiprocessing
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import invalidate_caches, metadata
from pathlib import Path
from typing import Any

import yaml

NBS = Path(__file__).resolve().parents[1] / "nbs"
NOT_RUN = "# Not run here:"


def listed(contents: list[Any]) -> Iterator[str]:
    for item in contents:
        if isinstance(item, str):
            yield item.removesuffix(".ipynb")
        elif item["section"] != "Internals":
            yield from listed(item["contents"])


@cache
def user_pages() -> list[str]:
    return list(listed(yaml.safe_load((NBS / "sidebar.yml").read_text())["website"]["sidebar"]["contents"]))


def cells_of(page: str) -> Iterator[tuple[str, str]]:
    for cell in json.loads((NBS / f"{page}.ipynb").read_text(encoding="utf-8"))["cells"]:
        yield cell["cell_type"], "".join(cell["source"])


def is_recipe(page: str, source: str) -> bool:
    """A recipe is there to be copied, so the site shows it whole although it is exported."""
    return page.startswith("recipes/") and bool(re.search(r"import mediakit as mk|\bmk\.\w+\(", source))


def visible_code(page: str) -> Iterator[str]:
    for kind, source in cells_of(page):
        flags = set(re.findall(r"(?m)^#\| *(.+?) *$", source))
        if kind == "markdown":
            yield from re.findall(r"(?s)```python\n(.*?)```", source)
        elif flags & {"hide", "echo: false", "include: false", "notest"}:
            continue
        elif "export" not in flags or is_recipe(page, source):
            yield re.sub(r"(?m)^#\|.*\n?|^.*#\| *hide_line *$", "", source)


def needs(page: str) -> tuple[str, ...]:
    """The arguments of pip that the page names."""
    text = "\n".join(source for kind, source in cells_of(page) if kind == "markdown")
    return tuple(shlex.split(" ".join(re.findall(r"This page needs `pip install ([^`]+)`", text))))


def run(page: str, folder: Path) -> None:
    """In IPython, as in a notebook: the last value of a cell is shown, and workers cannot import what it defines."""
    with open(folder / "log", "w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    (folder / "work").mkdir()
    os.chdir(folder / "work")
    invalidate_caches()
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}), colors="nocolor")
    for code in visible_code(page):
        if not code.startswith(NOT_RUN) and not shell.run_cell(code).success:
            sys.exit(1)


def passes(page: str, processes: Any) -> bool:
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        process = processes.Process(target=run, args=(page, Path(folder)))
        process.start()
        process.join(3600)  # in CI it gets only the time that the tests leave
        process.kill()
        said = Path(folder, "log").read_text(errors="replace")
    # A value that fails to draw itself is only a traceback in the output.
    good = process.exitcode == 0 and "Traceback (most recent call last)" not in said
    print(f"{'ok' if good else 'FAILED'} {page} ({time.monotonic() - started:.0f} s)", flush=True)
    if not good:
        print(said[-1500:], flush=True)
    return good


def installed() -> set[str]:
    invalidate_caches()
    return {package.name for package in metadata.distributions()}


@contextmanager
def with_packages(arguments: tuple[str, ...]) -> Iterator[None]:
    pip, before = [sys.executable, "-m", "pip", "-q"], installed()
    wanted = [re.sub(r"^\.\[", "mediakit[", argument) for argument in arguments]  # the one that is installed
    subprocess.run([*pip, "install", "--no-compile", *wanted], check=True)
    try:
        yield
    finally:
        if added := installed() - before:
            subprocess.run([*pip, "uninstall", "-y", *added], check=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="*", help="such as engine/loader; by default, all but the internals")
    parser.add_argument("--install", action="store_true", help="for an environment that holds only the wheel")
    options = parser.parse_args()
    if options.install:
        metadata.version("mediakit")  # or pip would fetch another project of that name
    groups: dict[tuple[str, ...], list[str]] = {}
    for page in options.pages or user_pages():
        groups.setdefault(needs(page) if options.install else (), []).append(page)
    # Forked from a process that has imported the slow libraries, none of which looks for an extra so early.
    processes = multiprocessing.get_context("forkserver")
    slow = [] if options.pages else ["pandas", "torchvision", "matplotlib.figure", "aiohttp.web"]
    processes.set_forkserver_preload(["IPython", *slow])
    results = [passes(page, processes) for page in groups.pop((), [])]
    for arguments, pages in groups.items():
        with with_packages(arguments):
            results += [passes(page, processes) for page in pages]
    print(f"The code of {sum(results)} of {len(results)} pages runs as shown.")
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
