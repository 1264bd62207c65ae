"""Several models: folds and repeats, ensembles, fine-tuning and the lab's registry."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from threading import Barrier, get_ident

import numpy as np
import pytest
import torch

import hsitool
from hsitool import HsiError
from hsitool.errors import UsageError
from hsitool.steps.models import list_models
from hsitool.steps.train import train_all
from hsitool.stores import published
from tests.scenes import array, attributes, files, scene, write_envi, write_scene

QUICK = {"epochs": 1, "epoch_size": 6, "device": "cpu"}


def banded(source, codes, size=1, **options):
    """A patch set of a 24×30 scene, with a part for each four rows."""
    name = f"split-{''.join(map(str, codes))}.npy"
    np.save(name, np.repeat(codes, 4)[:, None] + np.zeros(30, "u1"))
    return hsitool.patchify(source, size=size, split_mask=name, **options)


def quick(patches, **options):
    return hsitool.train(patches, **QUICK | options)


def weights(model):
    return (model / "weights.safetensors").read_bytes()


def run(prediction):
    return attributes(prediction)["run"]


def rows_scored(prediction):
    return sorted({int(row) // 4 for row in np.nonzero(array(prediction, "labels/split/0") == 3)[0]})


def test_folds_and_repeats_are_one_group_and_no_fold_reads_its_subject():
    def study(noise):
        scenes = [scene(0), scene(1), (scene(2)[0] + noise, scene(2 + noise)[1])]
        sources = [replace(write_scene(f"x{noise}{n}", *item), subject=f"p{n}") for n, item in enumerate(scenes)]
        return hsitool.patchify(sources, size=3, folds="loo")

    patches, finished = study(0), []
    models = train_all(patches, repeats=2, seed=5, on_model=finished.append, **QUICK)
    assert finished == models and len(set(map(weights, models))) == 6
    assert quick(patches, fold=3, seed=6) == models[5]
    assert weights(quick(study(1), fold=3, seed=6)) == weights(models[5])
    runs = [run(*hsitool.predict_test_part(model)) for model in models[1:4]]
    assert [(item["fold"], item["folds"], item["subjects"], *item["expected"].values()) for item in runs] == [
        (2, 3, ["p0", "p2"], "x01"),
        (3, 3, ["p0", "p1"], "x02"),
        (1, 3, ["p1", "p2"], "x00"),
    ]
    assert len({item["group"] for item in runs}) == 1 and len({item["id"] for item in runs}) == 3
    for call, message in [
        (lambda: quick(patches), "has 3 folds"),
        (lambda: quick(patches, fold=0), "1 to 3"),
        (lambda: train_all(patches, output="m.zarr"), "3 models"),
        (lambda: hsitool.predict_test_part(models[:3]), "no test part beside its folds"),
    ]:
        with pytest.raises(HsiError, match=message):
            call()


def test_an_ensemble_averages_and_scores_what_no_member_has_seen():
    source = write_scene("x", *scene(ids=(2, 7)))
    dense = quick(banded(source, [1, 3, 3, 3, 3, 0]))
    other = quick(banded(source, [3, 3, 2, 3, 1, 3], size=3), model="inception-fsca", options={"width": 0.05})
    alone = [hsitool.predict(source, model=model) for model in (dense, other)]
    both = hsitool.predict(source, model=[other, dense])
    np.testing.assert_allclose(array(both), np.mean([array(item) for item in alone], 0), atol=1e-6)
    assert rows_scored(both) == [1, 3] and hsitool.evaluate(both)["count"] == 240
    assert (run(both)["architecture"], len(run(both)["members"])) == ("hsinet+inception-fsca", 2)
    # Only the larger patches reach past their own rows, and each radius counts for its own model's pixels.
    assert np.flatnonzero(array(both, "labels/reached/0").all(1)).tolist() == [*range(4), *range(15, 21)]
    assert hsitool.evaluate(both)["leakage"]["overlap"] == 1 / 8
    assert hsitool.predict(source, model=[dense, other]) == both

    middle = float(np.quantile(array(both)[1], 0.9))
    cut = hsitool.predict(source, model=[dense, other], threshold=middle)
    np.testing.assert_array_equal(array(cut, "labels/classes/0"), np.where(array(both)[1] >= middle, 7, 2))
    assert len({run(item)[key] for item in (*alone, both, cut) for key in ("id", "group")}) == 8
    with pytest.raises(UsageError, match="0 to 1"):
        hsitool.predict(source, model=dense, threshold=50)

    three = quick(banded(write_scene("y", *scene(1)), [1] * 6))
    with pytest.raises(HsiError, match="same classes"):
        hsitool.predict(source, model=[dense, three])
    with pytest.raises(HsiError, match="two classes"):
        hsitool.predict(source, model=three, threshold=0.5)


def test_a_fold_that_lacks_a_class_gives_it_no_probability():
    sources = [write_scene(f"x{n}", *scene(n, ids=ids)) for n, ids in enumerate([(1, 3), (1, 2, 3)])]
    models = train_all(hsitool.patchify(sources, size=1, split="image", folds=2), **QUICK)
    cube = scene(5)[0]
    cube[:, 0, 0] = np.nan
    new = write_envi("new.hdr", cube)
    whole, lacking, both = (array(hsitool.predict(new, model=model)) for model in (*models, models))
    np.testing.assert_allclose(both, (whole + np.insert(lacking, 1, 0, 0)) / 2, atol=1e-6)


def test_nothing_is_scored_on_a_known_image_that_is_framed_otherwise():
    source = write_scene("x", *scene(shape=(30, 30)))
    top, lower = (hsitool.select(source, crop=crop) for crop in ("0:24,0:30", "6:30,0:30"))
    model = quick(banded(top, [3, 3, 3, 1, 1, 1]))
    scored = [rows_scored(hsitool.predict(cube, model=model)) for cube in (top, lower, source)]
    assert scored == [[0, 1, 2], [], []]


def test_prepare_gives_what_the_commands_give():
    source = write_scene("x", *scene(shape=(48, 60)))
    ready = hsitool.select(hsitool.denoise(source), bands="2-5", resize=0.5)
    model = quick(banded(ready, [1, 1, 3, 3, 3, 3]))
    with pytest.raises(HsiError, match=r"6 bands.*--prepare"):
        hsitool.predict(source, model=model)
    expected = hsitool.predict(ready, model=model)
    assert hsitool.predict(source, model=model, prepare=True) == expected
    np.save("halves.npy", np.repeat([3, 1], 24)[:, None] + np.zeros(60, "u1"))
    [found] = hsitool.predict_test_part(model, hsitool.patchify(source, split_mask="halves.npy"), prepare=True)
    for name in ("0", "labels/truth/0"):
        np.testing.assert_array_equal(array(found, name), array(expected, name))
    assert rows_scored(found) == [2]
    with pytest.raises(UsageError):
        hsitool.predict(source, model=model, prepare=True, as_is=True)


@pytest.mark.parametrize("ids", [(1, 10, 14), (1, 2, 3), (1, 2)])
def test_fine_tuning_keeps_all_but_the_layers_of_other_classes(ids):
    parent = quick(banded(write_scene("x", *scene()), [1] * 6), options={"width": 12})
    cube, labels = scene(1, ids=ids)
    child = quick(banded(write_scene("y", 3 * cube, labels), [1] * 6), init=parent, lr=1e-12, seed=1)
    before, after = (hsitool.load_model(model) for model in (parent, child))
    renewed = {
        name
        for (name, old), new in zip(before.named_parameters(), after.parameters(), strict=True)
        if old.shape != new.shape or not torch.allclose(old, new, atol=1e-6)
    }
    heads = {f"{layer}.{key}" for layer in ("spectral.4", "classify", "classify_early") for key in ("weight", "bias")}
    assert renewed == (set() if 14 in ids else heads)
    assert torch.equal(before.whitening, after.whitening) and torch.equal(before.scale.typical, after.scale.typical)


def test_what_ancestors_have_seen_is_never_scored():
    source, other = (replace(write_scene(name, *scene(n)), subject=name) for n, name in enumerate("xy"))
    first = quick(banded(source, [1, 0, 2, 3, 3, 0], size=3))
    second = quick(banded(other, [1] * 6), init=first)
    patches = banded(source, [3, 3, 3, 3, 1, 3])
    third = quick(patches, init=second)
    shutil.rmtree(first)
    [prediction] = hsitool.predict_test_part(third)
    tested = (array(prediction, "labels/split/0") == 3).all(1)
    assert np.flatnonzero(tested).tolist() == [5, 6, *range(12, 16), *range(20, 24)]
    assert run(prediction)["subjects"] == ["x", "y"] and hsitool.evaluate(prediction)["leakage"]["overlap"] == 0
    assert rows_scored(hsitool.predict(other, model=third)) == []
    for options, message in [({"model": "inception-fsca"}, "is hsinet"), ({"options": {"width": 8}}, "width=96")]:
        with pytest.raises(HsiError, match=message):
            quick(patches, init=second, **options)
    for cube, message in [(write_scene("z", *scene(bands=5)), "5 bands"), (hsitool.denoise(source), "denoise")]:
        with pytest.raises(HsiError, match=message):
            quick(banded(cube, [1] * 6), init=second)


def test_versions_are_added_once_and_never_change():
    source = write_scene("x", *scene())
    patches = banded(source, [1, 1, 1, 3, 3, 3])
    first = quick(patches, name="liver")
    before = files("registry")
    train_all(patches, repeats=2, name="liver", **QUICK)
    quick(patches, name="liver", overwrite=True)
    assert sorted(path.name for path in Path("registry/liver").iterdir()) == ["1", "2"]
    assert before.items() < files("registry").items()
    assert hsitool.predict_test_part("liver@1") == hsitool.predict_test_part(first)
    assert len(run(hsitool.predict(source, model="liver"))["members"]) == 2
    assert torch.equal(hsitool.load_model("liver@1").classify.weight, hsitool.load_model(first).classify.weight)
    assert quick(patches, init="liver@1") == quick(patches, init=first)
    assert list_models()[-1].items() >= {"name": "liver", "version": 2, "architecture": "hsinet×2"}.items()
    for name, message in [("liver", "ensemble of 2"), ("liver@3", "1, 2"), ("lung", "Choose from: liver")]:
        with pytest.raises(HsiError, match=message):
            hsitool.load_model(name)


def test_jobs_that_publish_at_once_or_fail_leave_whole_versions(trained, monkeypatch):
    copy, barrier = published._copy, Barrier(3)

    def copy_together(store, place):
        copy(store, place)
        if place.name == "1.zarr":
            barrier.wait(30)

    monkeypatch.setattr(published, "_copy", copy_together)
    monkeypatch.setattr(published.os, "getuid", get_ident)  # colleagues, since one user's jobs take turns
    with ThreadPoolExecutor(3) as pool:
        numbers = list(pool.map(lambda count: published.publish([trained["model"]] * count, "liver"), (1, 2, 1)))
    assert numbers in ([1, 2, 1], [2, 1, 2])
    barrier.abort()
    with pytest.raises(RuntimeError):
        published.publish([trained["model"]] * 3, "liver")
    assert sorted(len(list(path.iterdir())) for path in Path("registry/liver").iterdir()) == [1, 2]


@pytest.mark.parametrize("name", ["", "..", "../x", "a/b", ".x", "a@1", "x.zarr", "a\n", "hsinet"])
def test_bad_names_are_refused_before_training(trained, name):
    with pytest.raises(UsageError, match="--name"):
        train_all(trained["patches"], name=name)
    assert not list(Path().iterdir())
