"""Telea inpainting of a given mask, and of the text that is found."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import hsitool
from hsitool import HsiError, Source
from hsitool.algorithms.overlays import find_text
from hsitool.steps.prepare import prepared
from hsitool.stores import images
from tests.endoscopy import frame, held_out, scores
from tests.scenes import array, attributes, shell, write_envi


def holes():
    mask = np.zeros((150, 90), np.uint8)
    mask[55:75, 20:40], mask[:3, :9], mask[100, 50], mask[104:140, 52:54] = 255, 1, 7, 1
    np.save("mask.npy", mask)
    return mask > 0


def test_a_photo_is_filled_as_opencv_fills_it():
    photo, mask = np.random.default_rng(0).integers(0, 256, (150, 90, 3), np.uint8), holes()
    Image.fromarray(photo).save("a.png")
    assert shell("hsitool denoise a.png --method inpaint --mask mask.npy -o a.zarr").returncode == 0
    expected = cv2.inpaint(photo, mask.view("u1"), 3, cv2.INPAINT_TELEA)
    np.testing.assert_array_equal(array("a.zarr").transpose(1, 2, 0), expected, strict=True)


def test_small_floats_are_filled_across_blocks_and_the_rest_stays_exact(monkeypatch):
    y, x = np.mgrid[:150, :90]
    clean = np.stack([0.2 + y / 1000, 0.01 + x / 1e5, -0.5 + 0 * x, 0.3 + x / 500]).astype("f4")
    cube, mask = clean.copy(), holes()
    cube[:, mask] = 9
    cube[0, 54, 25] = cube[1, 60, 30] = np.nan
    whole = array(hsitool.denoise(write_envi("a.hdr", cube), method="inpaint", mask="mask.npy"))
    np.testing.assert_array_equal(whole[:, ~mask], cube[:, ~mask])
    assert (abs(whole - clean)[:, mask].max(1) <= 0.15 * np.ptp(clean, axis=(1, 2))).all()
    monkeypatch.setattr(images, "block_shape", lambda *_, **__: (64, 32))
    np.testing.assert_allclose(array(hsitool.denoise("a.hdr", method="inpaint", mask="mask.npy", output="b")), whole)


def test_a_mask_enters_the_recipe_and_must_fit_and_cannot_be_replayed():
    Image.fromarray(holes()).save("a.png")
    first = hsitool.denoise("a.png", method="inpaint", mask="mask.npy")
    steps = attributes(first)["facts"]["preprocessing"]
    assert steps == ["denoise --method inpaint --mask"]
    with pytest.raises(HsiError, match="does not hold that mask"):
        prepared("a.png", steps)
    np.save("mask.npy", np.eye(150, 90))
    assert hsitool.denoise("a.png", method="inpaint", mask="mask.npy") != first
    for mask, message in ((np.ones((90, 150)), "90×150"), (np.ones((150, 90)), "0 on the pixels to keep")):
        np.save("mask.npy", mask)
        with pytest.raises(HsiError, match=message):
            hsitool.denoise("a.png", method="inpaint", mask="mask.npy")
    with pytest.raises(HsiError, match="--mask is for --method inpaint"):
        hsitool.denoise("a.png", mask="mask.npy")


def test_each_photo_of_a_stack_loses_its_own_text_as_it_would_alone():
    frames = [frame(np.full((512, 512, 3), 200), seed, lines=lines) for seed, lines in enumerate((2, 2, 0))]
    Path("photos").mkdir()
    for number, (photo, _) in enumerate(frames):
        Image.fromarray(photo).save(f"photos/{number}.bmp")
    stack = Source(hsitool.denoise("photos", method="inpaint")).open()
    for number, (photo, ink) in enumerate(frames[:2]):
        assert photo[ink == 1].max(1).mean() > 150 and stack.values(number)[:, ink == 1].max(0).mean() < 30
        alone = prepared(f"photos/{number}.bmp", stack.facts.preprocessing)
        np.testing.assert_array_equal(array(alone.path), stack.values(number), strict=True)
    np.testing.assert_array_equal(stack.values(2), frames[2][0].transpose(2, 0, 1))

    photo, ink = frames[0]
    for name, cube in (("rgb", photo), ("many", photo.repeat(2, 2))):
        store = hsitool.denoise(write_envi(f"{name}.hdr", cube.transpose(2, 0, 1) / np.float32(255)), method="inpaint")
        assert array(store)[:, ink == 1].mean() < 0.15


def test_text_is_found_on_real_tissue_and_glints_are_not(data):
    tissues = held_out(data)[:8]
    frames = [frame(tissue, 3000 + seed) for seed, tissue in enumerate(tissues)]
    found, pixels = sum(scores(find_text(photo.transpose(2, 0, 1)), ink) for photo, ink in frames).T
    on_border, over_tissue, elsewhere = found / pixels
    assert on_border > 0.97 and over_tissue > 0.9 and elsewhere < 0.005
    clean = [*tissues, *(frame(tissue, 4000 + seed, lines=0)[0] for seed, tissue in enumerate(tissues))]
    assert not any(find_text(photo.transpose(2, 0, 1)).any() for photo in clean)
