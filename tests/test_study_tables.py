from pathlib import Path

import openpyxl
import pytest

from hsitool import HsiError
from hsitool.formats.study import read_study

CLEAN = "image,labels,subject,split\nscans/a.hdr,a.png,007,train\nscans/b 2.hdr,,Müller,test\n"


def summary(name):
    return [(row.image, row.file("labels"), row.cells["subject"], row.part) for row in read_study(Path(name))]


EXPECTED = [(Path("scans/a.hdr"), Path("a.png"), "007", 1), (Path("scans/b 2.hdr"), None, "Müller", 3)]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";").replace("\n", "\r\n").encode(),
        CLEAN.replace(",", " , ").encode(),
        CLEAN.replace("/", "\\").encode(),
        CLEAN.replace("image", "Image ").replace("train", "Train").replace(",,", ",NA,").encode(),
        ("Our study,,,\n\n" + CLEAN.replace("\n", "\n,,,\n")).encode(),
        ("sep=;\n" + CLEAN.replace(",", ";")).encode(),
    ],
)
def test_tables_as_people_save_them(saved):
    Path("study.csv").write_bytes(saved)
    assert summary("study.csv") == EXPECTED


@pytest.mark.parametrize(
    "cells", [["a_1.hdr", "a_2.hdr"], ["my scans/a.hdr", "my scans/b.hdr"], ["x\\a-1.hdr", "x\\a-2.hdr"]]
)
def test_a_single_column_is_not_split(cells):
    Path("study.csv").write_text("\n".join(["image", *cells]))
    assert [row.cells["image"] for row in read_study(Path("study.csv"))] == cells


def test_xlsx():
    workbook = openpyxl.Workbook()
    for row in (["Our study"], [], ["image", "subject", "split"], ["a.hdr", 12, 1], ["b.hdr", "007", "test"]):
        workbook.active.append(row)
    workbook.active.append(["c.hdr", None, "test"])
    workbook.active.merge_cells("B5:B6")
    workbook.save("study.xlsx")
    assert summary("study.xlsx") == [
        (Path(f"{name}.hdr"), None, *rest) for name, *rest in (("a", "12", 1), ("b", "007", 3), ("c", "007", 3))
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("image", "file", "no column named `image`"),
        ("subject", "patient_id", "`patient_id` but none named `subject`"),
        ("labels", "label", "`label` but none named `labels`"),
        ("split", "subject", "more than one column"),
        ("train", "tset", "line 2.*'tset'"),
        ("scans/b 2", "scans/a", "more than once"),
        ("scans/a.hdr", "", "line 2 names no image"),
        ("Müller", "Müller, Anna", "line 3 has more cells"),
    ],
)
def test_ambiguous_tables_are_refused(old, new, message):
    Path("study.csv").write_text(CLEAN.replace(old, new))
    with pytest.raises(HsiError, match=message):
        read_study(Path("study.csv"))
