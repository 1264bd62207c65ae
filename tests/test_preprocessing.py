"""`correct` and `denoise`."""

import numpy as np
import pytest
import scipy.ndimage
import tifffile
from hypothesis import given
from hypothesis import strategies as st

import hsitool
from hsitool import HsiError
from hsitool.algorithms.filters import median
from hsitool.algorithms.windows import tiles
from hsitool.stores import images
from tests.scenes import array, files, write_envi, write_scene, write_study

RNG = np.random.default_rng(0)
RAW = RNG.integers(50, 2000, (4, 5, 12)).astype("u2")


def reference(lines, level):
    return (np.random.default_rng(lines).integers(0, 50, (4, lines, 12)) + level).astype("u2")


@pytest.mark.parametrize("lines", [1, 3, 5, 100])
def test_references_are_averaged_unless_they_have_the_scans_lines(lines):
    blank, dark = reference(lines, 3000), reference(lines, 400)
    store = hsitool.correct(
        write_envi("raw.hdr", RAW),
        write_envi("blank.hdr", blank.astype(">f4"), "bip"),
        dark=write_envi("dark.hdr", dark),
    )
    blank, dark = (item.astype(float) if lines == 5 else item.mean(1, keepdims=True) for item in (blank, dark))
    assert array(store).dtype == np.float32 and array(store).min() < 0
    np.testing.assert_allclose(array(store), (RAW - dark) / (blank - dark), atol=1e-6)


def test_a_dead_blank_pixel_is_a_counted_nan_that_does_not_spread(caplog):
    blank, dark = reference(5, 3000), reference(5, 10)
    blank[1, 2, 3], blank[2, 0, 0] = dark[1, 2, 3], 0
    store = hsitool.correct(
        write_envi("raw.hdr", RAW), write_envi("blank.hdr", blank), dark=write_envi("dark.hdr", dark)
    )
    assert "2 of 240 values are invalid" in caplog.text
    for path in (store, hsitool.denoise(store)):
        assert np.argwhere(np.isnan(array(path))).tolist() == [[1, 2, 3], [2, 0, 0]]
        assert hsitool.info(path)["invalid_values"] == 2


@pytest.mark.parametrize(
    ("blank", "message"),
    [
        (reference(5, 3000)[:, :, :11], "width of 11.*has 12"),
        (reference(5, 3000)[:3], "3 bands.*4 bands"),
        (RAW // 2, "swapped.*--trust-blank"),
        (RNG.permuted(RAW), "another tissue"),
        (RAW * 0, "nowhere above the dark"),
    ],
)
def test_a_wrong_blank_is_refused_and_nothing_changes(blank, message):
    paths = write_envi("raw.hdr", RAW), write_envi("blank.hdr", blank)
    before = files()
    with pytest.raises(HsiError, match=message):
        hsitool.correct(*paths)
    assert files() == before


def test_trusting_a_blank_once_does_not_trust_it_for_good():
    paths = write_envi("raw.hdr", RAW * 2), write_envi("blank.hdr", RAW)
    assert (array(hsitool.correct(*paths, trust_blank=True)) == 2).all()
    with pytest.raises(HsiError, match="--trust-blank"):
        hsitool.correct(*paths)


def test_what_cannot_be_a_scan_or_a_blank():
    raw, blank = write_envi("raw.hdr", RAW), write_envi("blank.hdr", reference(5, 3000))
    labelled = hsitool.import_cube(write_scene("tissue", reference(5, 3000), RAW[0] % 2))
    for arguments, message in [
        ((hsitool.correct(raw, blank), blank), "already corrected"),
        ((raw, labelled), "has labels"),
        ((raw, "raw.raw"), "both the scan and its blank"),
        ((raw,), "--blank"),
    ]:
        with pytest.raises(HsiError, match=message):
            hsitool.correct(*arguments)


def test_a_bare_reference_follows_its_scan():
    np.save("raw.npy", RAW.transpose(1, 0, 2))
    np.save("blank.npy", np.full((1, 4, 12), 4000))
    np.testing.assert_allclose(array(hsitool.correct(hsitool.Source("raw.npy", axes="ybx"), "blank.npy")), RAW / 4000)


def test_a_shared_blank_is_stored_once_and_facts_travel(tmp_path):
    cubes = [hsitool.import_cube(source) for source in hsitool.sources(write_study(".", subjects=3))]
    assert len(list(tmp_path.glob("blank.*.zarr"))) == 1
    first, last = hsitool.info(cubes[1]), hsitool.info(hsitool.denoise(hsitool.correct(cubes[1])))
    assert (last["subject"], [entry["step"] for entry in last["history"]]) == ("001", ["import", "correct", "denoise"])
    for key in ("wavelengths_nm", "labels", "fingerprint", "study"):
        assert first[key] and last[key] == first[key]


def test_specim_core_gives_the_authors_reflectance(data):
    folder = data / "specim-core"
    for name in ("WHITEREF", "DARKREF"):
        cut = tifffile.imread(folder / f"{name}_CORE_XYZ.tif")[:, 88:1287]
        tifffile.imwrite(f"{name}.tif", cut, photometric="minisblack", planarconfig="contig")
    ours = array(hsitool.correct(folder / "CORE_XYZ.tif", "WHITEREF.tif", dark="DARKREF.tif")).transpose(1, 2, 0)
    theirs = tifffile.imread(folder / "REFLECTANCE_CORE_XYZ_ROI_1.tif")
    np.testing.assert_allclose(ours.clip(0)[6:74, 860:1195], theirs, atol=1e-6, rtol=0)


@given(
    shape=st.tuples(*[st.integers(1, 12)] * 2), size=st.sampled_from([3, 5, 7]), invalid=st.sampled_from([0, 0.1, 0.9])
)
def test_median_is_that_of_the_valid_neighbours(shape, size, invalid):
    rng = np.random.default_rng(0)
    band = np.where(rng.random(shape) < invalid, np.nan, rng.random(shape)).astype("f4")

    def middle(values):
        return np.nan if np.isnan(values[len(values) // 2]) else np.nanmedian(values)

    expected = scipy.ndimage.generic_filter(band, middle, size, mode="nearest")
    np.testing.assert_allclose(median(band[None], size=size)[0], expected, rtol=1e-6)


@pytest.mark.parametrize("size", [3, 7])
def test_denoise_has_no_seams_between_blocks(size, monkeypatch):
    cube = RNG.integers(0, 4096, (3, 70, 90)).astype("u2")
    whole = hsitool.import_cube(write_envi("whole.hdr", cube))
    monkeypatch.setattr(images, "block_shape", lambda shape: (20, 37))
    store = hsitool.denoise(write_envi("x.hdr", cube, "bil"), size=size)
    assert len(list(store.glob("0/c.*"))) == len(tiles(cube.shape, (20, 37)))
    np.testing.assert_array_equal(array(store), scipy.ndimage.median_filter(cube, (1, size, size), mode="nearest"))
    assert hsitool.info(store)["fingerprint"] == hsitool.info(whole)["fingerprint"]
