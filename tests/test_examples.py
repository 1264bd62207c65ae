"""Every command line of the example scripts runs, on tiny inputs."""

import csv
import runpy
from pathlib import Path

import pytest

from tests.scenes import ROOT, attributes, shell, write_study
from tests.warm import serving


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """Runs a script with the quick `hsitool` of tests/warm.py, and gives its stdout."""
    folder = tmp_path_factory.mktemp("warm")

    def run(command, **variables):
        settings = " ".join(f"{name}='{value}'" for name, value in variables.items())
        result = shell(f"PATH='{folder}':$PATH {settings} '{ROOT}'/examples/{command}")
        assert result.returncode == 0, result.stderr
        return result.stdout

    with serving(folder):
        yield run


@pytest.fixture
def simulated():
    runpy.run_path(str(ROOT / "examples/simulate_pictures.py"))["simulate"](Path())


def pooled(table):
    return {row["label"]: row for row in csv.DictReader(table.splitlines()) if row["scope"] == "all"}


def test_the_small_examples_run(example):
    write_study(".")
    assert "on 720 pixels" in shell(f"python '{ROOT}/examples/from_python.py' study.csv 1").stdout
    assert example("one_scene.sh scan0.hdr scan0.png --epochs 1").count("\nall,hsinet") == 2


def test_a_script_fails_with_the_command_that_failed(example):
    with pytest.raises(AssertionError, match=r"hsitool import: .*absent\.csv"):
        example("wdcnn_paper.sh absent.csv")


def test_the_inception_papers_protocol_runs(example):
    write_study(".", subjects=2)
    assert len(pooled(example("inception_fsca_paper.sh study.csv --epochs 1", REPEATS=1, BANDS="1,3,5"))) == 10
    assert Path("inception-fsca-paper/report.html").exists()


def test_the_s3at_papers_protocol_runs(example):
    write_study(".", subjects=2)
    example("s3at_paper.sh study.csv --epochs 2 --epoch-size 64 --batch-size 16", REPEATS=1)
    for name, count in (("comparison", 7), ("ablations", 5)):
        assert len(pooled(Path(f"s3at-paper/{name}.csv").read_text())) == count
    assert len(list(Path("s3at-paper").glob("*.png"))) == 1


def test_the_wdcnn_papers_protocol_runs(example, simulated):
    rows = pooled(
        example("wdcnn_paper.sh slides.csv --epochs 1 --epoch-size 4", REPEATS=1, SIZE=32, SPLIT="--stride 48")
    )
    assert [row["model"] for row in rows.values()] == ["wdcnn"] * 5 + ["vgg16", "wd-vgg16"]
    assert all(any(word in label for label in rows) for word in ("bior2.2", "db2", "haar", "max", "average"))
    folder = Path("wdcnn-paper")
    assert len(list(folder.glob("*.train.*"))) == 7, "the heat map's model is one of those"
    assert len(list(folder.glob("case*.png"))) == 1 and (folder / "report.html").exists()


def test_the_epscgan_papers_protocol_runs(example, simulated):
    rows = pooled(example("epscgan_paper.sh sections.csv --epochs 1 --set width=4", SIZE=64))
    assert list(rows) == ["epscgan", *(f"fcn (stride={stride})" for stride in (32, 16, 8)), "unet", "unet++", "segnet"]
    assert {int(row["count"]) for row in rows.values()} == {2 * 64 * 64}
    assert len(list(Path("epscgan-paper").glob("*-errors.*.png"))) == 2 and Path("epscgan-paper/report.html").exists()


def test_the_sr_cagnet_papers_protocol_runs(example, simulated):
    rows = pooled(example("sr_cagnet_paper.sh photos findings.csv --epochs 1 --epoch-size 4", RESIZE="20x20", SIZE=16))
    assert list(rows) == ["sr-cagnet (attention=se)", "sr-cagnet (attention=none)", "resnet32", "alexnet"]
    # Five folds, each tested on the same four patients' two photos.
    assert {(row["runs"], row["count"]) for row in rows.values()} == {("5", "40")}
    folder = Path("sr-cagnet-paper")
    steps = attributes(next(folder.glob("*.train.*")))["preprocessing"]
    assert "inpaint" in steps[0] and (folder / "maps.png").exists() and (folder / "report.html").exists()

    def read(path):
        return list(csv.DictReader(path.read_text().splitlines()))

    infected = [row["diagnosis"] for row in read(Path("findings.csv")) if row["h_pylori"] == "yes"]
    rules = {(row["antecedent"], row["consequent"]): row for row in read(folder / "rules.csv")}
    confidence = float(rules["h_pylori=yes", "diagnosis=atrophy"]["confidence"])
    assert confidence == pytest.approx(infected.count("atrophy") / len(infected))
    joined = read(folder / "rules-with-predictions.csv")
    assert {round(int(row["count"]) / float(row["support"])) for row in joined} == {4}  # the test patients
