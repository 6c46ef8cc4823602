"""A report leaves out the files that failed, whichever list they are in, and no others."""

import os
import shutil
import warnings
from pathlib import Path

import pandas as pd
import pytest
from helpers import picture, write_files

import mediakit as mk
from mediakit.testing.server import serve

GOOD, BAD = ["1.jpg", "12.jpg", "3.jpg"], ["2.jpg", "21.jpg"]


@pytest.fixture
def folder(tmp_path):
    return write_files(tmp_path / "2_cat", dict.fromkeys(GOOD, picture(0)) | dict.fromkeys(BAD, b"broken"))


@pytest.fixture(params=[None, "report.csv", "report.parquet"])
def report_of(request, tmp_path):
    def report_of(ds):
        report = mk.check(ds, workers=0, progress=False)
        if request.param:
            report.save(tmp_path / request.param)
        return tmp_path / request.param if request.param else report

    return report_of


def listed(folder, names):
    return mk.from_table(pd.DataFrame({"path": names}), root=folder)


def names(ds):
    return sorted(os.path.basename(sample["image"]) for sample in ds)


def test_repeats_go_with_their_file(folder, report_of):
    report = report_of(mk.from_folder(folder.parent))
    with warnings.catch_warnings(action="ignore"):  # of the missing captions
        kohya = mk.from_kohya(folder.parent)
    assert names(kohya.exclude(report)) == sorted(GOOD * 2)
    assert names(mk.from_folder(folder.parent).repeat(3).exclude(report)) == sorted(GOOD * 3)


def test_a_table_in_another_order_loses_the_same_files(folder, report_of):
    report = report_of(listed(folder, BAD + GOOD))
    with pytest.warns(UserWarning, match="2 of its drops went by their files"):
        assert names(listed(folder, GOOD + BAD).exclude(report)) == GOOD


def test_a_table_of_other_files_loses_none(folder, report_of):
    report = report_of(listed(folder, BAD))
    with pytest.warns(UserWarning, match="2 of the keys match nothing here"):
        assert names(listed(folder, GOOD).exclude(report)) == GOOD


def test_a_folders_report_serves_a_list_of_it(folder, report_of):
    report = report_of(mk.from_folder(folder))
    with pytest.warns(UserWarning, match="went by their files"):
        assert names(listed(folder, BAD + GOOD).exclude(report)) == GOOD


def test_a_set_that_has_moved_needs_no_warning(folder, report_of):
    report = report_of(listed(folder, BAD + GOOD))
    moved = Path(shutil.move(folder, folder.with_name("moved")))
    with warnings.catch_warnings(action="error"):
        assert names(listed(moved, BAD + GOOD).exclude(report)) == GOOD


def test_links_that_are_signed_anew_are_the_same_rows(folder, report_of):
    def links(server, signature, order):
        return mk.from_table(pd.DataFrame({"url": [f"{server.url}/{name}?sig={signature}" for name in order]}))

    with serve(folder) as server:
        report = report_of(links(server, "a", ["gone.jpg", *GOOD]).map(mk.Fetch(allow_private=True)))
    with warnings.catch_warnings(action="error"):
        assert [sample["key"] for sample in links(server, "b", ["gone.jpg", *GOOD]).exclude(report)] == ["1", "2", "3"]
    with pytest.warns(UserWarning, match="went by their files"):
        assert [sample["key"] for sample in links(server, "b", [*GOOD, "gone.jpg"]).exclude(report)] == ["0", "1", "2"]


def test_the_split_lists_of_ucf101(tmp_path):
    files = [f"{kind}/v_{kind}_g0{group}_c01.avi" for kind in ("Archery", "Biking") for group in (1, 8, 9)]
    write_files(tmp_path / "UCF-101", dict.fromkeys(files, b""))
    (tmp_path / "testlist01.txt").write_bytes(f"{files[0]}\r\n{files[3]}\r\n".encode())
    ucf = mk.from_folder(tmp_path / "UCF-101", labels=True)
    train = ucf.exclude(mk.from_table(tmp_path / "testlist01.txt", columns=["path"], root=tmp_path / "UCF-101"))
    assert [sample["label"] for sample in train] == [0, 0, 1, 1] and train.classes == ucf.classes
    assert [(sample["key"], sample["label"]) for sample in ucf.exclude(train)] == [(files[0], 0), (files[3], 1)]
