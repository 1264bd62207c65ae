from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import distance_transform_cdt

import hsitool
from hsitool import HsiError
from hsitool.algorithms import splits
from hsitool.errors import UsageError
from tests.scenes import array, attributes, scene, write_envi, write_scene, write_study


def index(store):
    return {name: array(store, name) for name in ("image", "y", "x", "label", "split")}


def parts_by_subject(store):
    rows, found = index(store), {}
    for number, cube in enumerate(attributes(store)["cubes"]):
        found.setdefault(cube["facts"]["subject"], set()).update(rows["split"][rows["image"] == number].tolist())
    return found


def test_subjects_stay_whole_whatever_the_order_of_arrival():
    cubes = hsitool.sources(write_study(".", subjects=5, each=2))
    store = hsitool.patchify(cubes)
    assert sorted(map(sorted, parts_by_subject(store).values())) == [[1], [1], [1], [2], [3]]
    assert hsitool.patchify(cubes[::-1]) == store


def test_images_without_subjects_are_refused():
    cubes = [write_scene(f"p{number // 2}_roi{number}", *scene(number)) for number in range(4)]
    with pytest.raises(HsiError, match=r"--subject-from.*--split image"):
        hsitool.patchify(cubes)
    assert set(index(hsitool.patchify(cubes, split="image"))["split"]) == {1, 2, 3}
    named = hsitool.patchify([replace(cube, subject_from=r"p(\d)_") for cube in cubes])
    assert sorted(parts_by_subject(named)) == ["0", "1"]
    with pytest.raises(HsiError, match="differ only in case"):
        hsitool.patchify([replace(cube, subject=name) for cube, name in zip(cubes, "aAbc", strict=True)])


def test_one_image_under_two_names_is_refused():
    with pytest.raises(HsiError, match="same image"):
        hsitool.patchify([replace(write_scene(name, *scene()), subject=name) for name in "ab"])


@given(seed=st.integers(0, 1000), radius=st.integers(0, 4), train=st.sampled_from([0.1, 0.7]))
def test_blocks_have_a_gap_and_train_on_every_class(seed, radius, train):
    rng = np.random.default_rng(seed)
    labels = rng.integers(-1, 5, (12, 12)).repeat(12, 0).repeat(12, 1)
    labels[70:73, 5:8] = 9
    split = splits.split_blocks(labels, (train, 0.1, 0.9 - train), radius, rng)
    assert set(labels[split == 1]) == set(labels[labels >= 0]) and not split[labels < 0].any()
    assert distance_transform_cdt(split != 1)[split > 1].min() > radius
    assert distance_transform_cdt(split != 2)[split == 3].min() > radius


@given(
    count=st.integers(1, 50),
    fractions=st.sampled_from([(0.7, 0.1, 0.2), (0.1, 0, 0.9), (0.9, 0.1, 0), (0.98, 0.01, 0.01)]),
)
def test_quotas_add_up_and_leave_no_wanted_part_empty(count, fractions):
    quotas = splits.quotas(count, fractions)
    assert sum(quotas) == count and min(quotas) >= 0 and quotas[0] >= 1
    assert all(share or not quota for share, quota in zip(fractions, quotas, strict=True))
    assert count < 4 or all(quota or not share for share, quota in zip(fractions, quotas, strict=True))


def test_a_single_image_is_split_in_blocks():
    store = hsitool.patchify(write_scene("x", *scene(shape=(60, 60))))
    assert attributes(store)["split"] == "blocks" and set(index(store)["split"]) == {0, 1, 2, 3}


def test_random_is_stratified_and_the_cap_thins_training_alone():
    source = write_scene("x", *scene())
    rows = index(hsitool.patchify(source, split="random", fractions="15,5,80"))
    capped = index(hsitool.patchify(source, split="random", fractions="15,5,80", max_per_class=10))
    np.testing.assert_array_equal(rows["label"], scene()[1][rows["y"], rows["x"]])
    for class_id in (1, 10, 14):
        assert np.bincount(rows["split"][rows["label"] == class_id]).tolist() == [0, 36, 12, 192]
        assert np.bincount(capped["split"][rows["label"] == class_id]).tolist() == [26, 10, 12, 192]
    assert (
        index(hsitool.patchify(source, split="random", fractions="15,5,80", seed=1))["split"] != rows["split"]
    ).any()


def test_the_cap_is_for_the_whole_study():
    rows = index(hsitool.patchify(write_study(".", subjects=5), max_per_class=50))
    assert np.unique(rows["label"][rows["split"] == 1], return_counts=True)[1].tolist() == [50, 50, 50]


@pytest.mark.parametrize("labelled", [False, True])
def test_materialized_patches_are_zero_padded_windows(labelled):
    cube, labels = scene(shape=(40, 50), bands=70, ids=(0, 1, 2))
    source = write_scene("x", cube, labels)
    store = hsitool.patchify(source if labelled else source.path, size=9, zero="unlabelled", materialize=True)
    rows, padded = index(store), np.pad(cube, ((0, 0), (4, 4), (4, 4)))
    assert len(rows["y"]) == (np.count_nonzero(labels) if labelled else labels.size)
    expected = [padded[:, y : y + 9, x : x + 9] for y, x in zip(rows["y"], rows["x"], strict=True)]
    np.testing.assert_array_equal(array(store, "patches"), expected)


@pytest.mark.parametrize(
    ("ids", "zero", "classes"),
    [
        ((0, 255), None, [0, 255]),
        ((0, 1, 2), None, None),
        ((0, 1, 2), "class", [0, 1, 2]),
        ((0, 1, 2), "unlabelled", [1, 2]),
    ],
)
def test_label_zero(ids, zero, classes):
    source = write_scene("x", *scene(ids=ids))
    if classes:
        imported = hsitool.import_cube(replace(source, zero=zero))
        for store in (hsitool.patchify(source, zero=zero), hsitool.patchify(imported)):
            assert np.unique(index(store)["label"]).tolist() == classes
    else:
        with pytest.raises(HsiError, match="--zero"):
            hsitool.patchify(source)


def test_label_zero_is_settled_over_the_whole_study():
    with pytest.raises(HsiError, match="--zero"):
        hsitool.patchify([write_scene(f"x{n}", *scene(n, ids=(0, n))) for n in (1, 2)], split="image")


def test_a_table_gives_classes_and_splits_and_an_image_may_have_no_labels():
    rows = ["a.hdr,Tumour,train", "b.hdr,normal,train", "c.hdr,tumour,test", "d.hdr,,"]
    for number, name in enumerate("abcd"):
        write_envi(f"{name}.hdr", scene(number)[0])
    Path("study.csv").write_text("\n".join(["image,class,split", *rows]))
    store = hsitool.patchify("study.csv")
    found = index(store)
    assert set(zip(found["image"], found["label"], found["split"], strict=True)) == {(0, 2, 1), (1, 1, 1), (2, 2, 3)}
    assert attributes(store)["class_names"] == {"1": "normal", "2": "Tumour"}


def test_every_row_of_the_table_as_it_now_is_must_arrive():
    table = write_study(".")
    cubes = [hsitool.correct(source) for source in hsitool.sources(table)]
    with pytest.raises(HsiError, match=r"1 of the 4 rows.*scan3\.hdr.*--allow-missing"):
        hsitool.patchify(cubes[:3])
    assert len(attributes(hsitool.patchify(cubes[:3], allow_missing=True))["cubes"]) == 3
    with pytest.raises(HsiError, match="several inputs"):
        hsitool.patchify([*cubes, hsitool.denoise(cubes[0])])
    table.write_text(table.read_text().replace("scan3.hdr,blank.hdr,scan3.png,003\n", ""))
    assert len(attributes(hsitool.patchify(cubes[:3]))["cubes"]) == 3
    with pytest.raises(HsiError, match=r"no row for.*scan3"):
        hsitool.patchify(cubes)


def test_a_corrected_table_rewrites_no_spectra():
    table = write_study(".")
    cubes = [hsitool.correct(source) for source in hsitool.sources(table)]
    table.write_text(table.read_text().replace(",001", ",000"))
    with pytest.raises(HsiError, match=r"`subject`.*has changed.*--labels"):
        hsitool.patchify(cubes)
    Image.fromarray(np.full((24, 30), 10, "u1")).save("scan0.png")
    with pytest.raises(HsiError, match=r"scan0\.png has changed.*--labels"):
        hsitool.patchify(cubes)
    store = hsitool.patchify(cubes, labels=table)
    rows = index(store)
    assert set(rows["label"][rows["image"] == 0]) == {10} and sorted(parts_by_subject(store)) == ["000", "002", "003"]


def test_unlike_cubes_are_refused():
    cubes = [write_scene(f"x{bands}", *scene(bands=bands)) for bands in (5, 6)]
    with pytest.raises(HsiError, match=r"6 bands.*5 bands"):
        hsitool.patchify(cubes, split="image")


@pytest.mark.parametrize(
    "options",
    [
        {"size": 4},
        {"split": "folds"},
        {"fractions": "10,90"},
        {"fractions": "50,50,50"},
        {"split": "random", "split_mask": "x"},
        {"folds": 1},
        {"folds": "many"},
        {"folds": 3, "split_mask": "x"},
        {"folds": 3, "split_from": "x"},
    ],
)
def test_bad_options(options):
    with pytest.raises(UsageError):
        hsitool.patchify(write_scene("x", *scene()), **options)
