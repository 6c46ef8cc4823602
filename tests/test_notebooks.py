import json
import multiprocessing
import os
import re
from pathlib import Path

import pytest

NBS = Path(__file__).parents[1] / "nbs"
NOTEBOOKS = sorted(
    path for path in NBS.rglob("*.ipynb") if not any(part[0] in "._" for part in path.relative_to(NBS).parts)
)

# Each notebook gets a fresh process, forked from one that has imported the slow libraries.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    [
        "pytest",
        "nbdev.test",
        "pandas",
        "av",
        "matplotlib.figure",
        "matplotlib.backends.backend_agg",
        "aiohttp.web",
        "torchvision",
        "transformers.processing_utils",
        "transformers.modeling_utils",
    ]
)


def run(path, log):
    with open(log, "w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    from nbdev.test import nbdev_test  # after the redirection, so that the log shows a broken install

    nbdev_test(str(path), n_workers=0)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: str(path.relative_to(NBS)))
def test_notebook(path, tmp_path):
    if path.match("training/trainer.ipynb") or path.match("guides/from_trl.ipynb"):
        pytest.importorskip("torch", minversion="2.6")  # before that, Trainer reads no checkpoint
    if path.match("targets/moving.ipynb"):
        pytest.importorskip("torchvision", minversion="0.23")  # before that, there are no keypoints
    process = PROCESSES.Process(target=run, args=(path, tmp_path / "log"))
    process.start()
    try:
        process.join()
    finally:
        process.kill()
    said = (tmp_path / "log").read_text()
    assert process.exitcode == 0 and "Success." in said, said


@pytest.mark.parametrize("folder", sorted({path.parent for path in NOTEBOOKS}), ids=lambda folder: folder.name)
def test_links_between_pages_lead_somewhere(folder):
    for path in (path for path in NOTEBOOKS if path.parent == folder):
        cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
        text = "".join(line for cell in cells if cell["cell_type"] == "markdown" for line in cell["source"])
        links = re.findall(r"\]\((?!https?:)([^)#\s]+)[^)\s]*\)", text)
        assert [link for link in links if not (folder / link).exists()] == [], path.name


def test_the_sidebar_lists_each_page_once():
    listed = re.findall(r"- (\S+\.ipynb)", (NBS / "sidebar.yml").read_text())
    assert sorted(listed) == sorted(str(path.relative_to(NBS)) for path in NOTEBOOKS)
