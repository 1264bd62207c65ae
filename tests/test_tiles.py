"""Masks, classes, stacks and slides, from `patchify` to `evaluate`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import zarr
from PIL import Image

import hsitool
from hsitool import HsiError, Source
from hsitool.errors import UsageError
from hsitool.learning import predictor, trainer
from hsitool.learning.pool import Pool
from hsitool.learning.predictor import Predictor
from hsitool.learning.tiles import Tile
from hsitool.models.registry import REGISTRY
from hsitool.stores import canvas
from tests import slides
from tests.scenes import array, attributes, scene, shell, write_scene
from tests.slides import PINK, PURPLE, box
from tests.test_classifiers import write_backbone
from tests.test_models import every_device


def taking(target):
    return [name for name, entry in REGISTRY.items() if target in entry.forms and name != "pretrained"]


def train(patches, model="hsinet", target="class", **options):
    narrow = {"width": 8} if isinstance(REGISTRY[model].forms[target].options({}).get("width"), int) else {}
    return hsitool.train(patches, model=model, **{"options": narrow, "epochs": 1, "device": "cpu"} | options)


def striped(number, shape=(16, 16)):
    """Class 0 is dark with fine stripes, and class 1 is bright."""
    noise = np.random.default_rng(number).integers(0, 40, (*shape, 3))
    return (noise + (170 if number % 2 else 60 * (np.arange(shape[1]) % 2)[:, None])).astype("u1")


def write_stack(name="stack", count=48, shape=(16, 16), **more):
    arrays = {"images": [striped(n, shape) for n in range(count)], "labels": np.arange(count) % 2}
    np.savez(f"{name}.npz", **arrays | {"subject": np.arange(count) // 6} | more)
    return Path(f"{name}.npz")


def write_slide(name="slide", factor=1, pixel_size_um=0.5, **options):
    """Tissue in the top left three quarters, whose lower half is tumour."""
    sides = np.array([(384, 640, 0, 0), (0, 256, 0, 512), (128, 256, 0, 512)]) * factor
    picture = slides.painted(sides[0, :2], (*sides[1], PINK), (*sides[2], PURPLE), **options)
    labels = slides.write_asap(f"{name}.xml", ("Tumor", box(*sides[2])))
    return Source(slides.write_pyramid(f"{name}.tif", picture, pixel_size_um=pixel_size_um), labels=labels)


@pytest.mark.parametrize("model", taking("class"))
@every_device
def test_a_classifier_gives_each_picture_of_a_stack_its_plain_forward(model, device):
    side = max(16, REGISTRY[model].forms["class"].smallest)
    patches = hsitool.patchify(write_stack(count=24, shape=(side, side)))
    trained = train(
        patches, model, device=device, epoch_size=8, batch_size=2 if side > 16 else 4, epochs=1 + (device == "cuda")
    )
    [prediction] = hsitool.predict_test_part(trained, device=device)
    x = torch.from_numpy(np.load("stack.npz")["images"]).permute(0, 3, 1, 2).float()
    with torch.no_grad():
        expected = hsitool.load_model(trained)(x).softmax(1).T
    np.testing.assert_allclose(array(prediction)[..., 0], expected, atol=1e-4)
    assert hsitool.evaluate(prediction)["count"] == 6


@pytest.mark.parametrize("model", taking("mask"))
@every_device
def test_a_segmenter_in_blocks_gives_its_plain_forward_on_the_whole_image(model, device, monkeypatch):
    patches = hsitool.patchify(write_scene("x", *scene(shape=(80, 120), bands=3)), target="mask", size=40)
    trained = train(patches, model, "mask", device=device, epoch_size=8, batch_size=2)
    network, other = hsitool.load_model(trained), scene(1, (37, 500 if model == "epscgan" else 900), 3)[0]
    other[:, 1, 1] = np.nan
    monkeypatch.setattr(Predictor, "block_shape", lambda self, shape: (37, 301))
    prediction = hsitool.predict(write_scene("other", other, other[0] > 0), model=trained, device=device)
    with torch.no_grad():
        expected = network(torch.from_numpy(other)[None])[0].softmax(0).numpy()
    expected[:, 1, 1] = np.nan
    # A tie between two maxima can fall either way, and SegNet then moves a value.
    assert np.isclose(array(prediction), expected, atol=1e-4, equal_nan=True).mean() > (
        0.999 if model == "segnet" else 1 - 1e-9
    )


def test_overlapping_tiles_are_blended_without_seams_whatever_the_blocks(monkeypatch):
    source = write_scene("x", *scene(shape=(64, 400), bands=3))
    trained = train(hsitool.patchify(source, target="mask", size=32), "epscgan", "mask", epoch_size=2)
    monkeypatch.setattr(predictor, "BLENDED_SIDE", 64)
    # Its answer for a tile is that tile's mean, so unblended tiles would meet in steps.
    monkeypatch.setattr(
        Predictor, "_dense", lambda self, x: torch.tensor([x.mean(), 0, 0])[:, None, None].expand(3, *x.shape[1:])
    )
    ramp = write_scene("ramp", np.broadcast_to(np.linspace(-2, 2, 400, dtype="f4"), (3, 64, 400)), np.ones((64, 400)))
    whole = array(hsitool.predict(ramp, model=trained))
    assert np.ptp(whole[0]) > 0.6 and abs(np.diff(whole[0])).max() < 0.02
    monkeypatch.setattr(Predictor, "block_shape", lambda self, shape: (23, 50))
    np.testing.assert_allclose(array(hsitool.predict(ramp, model=trained, overwrite=True)), whole, atol=1e-6)


@pytest.mark.parametrize(("target", "stride"), [("mask", None), ("class", None), ("class", 9)])
def test_tiles_of_two_parts_never_overlap_and_test_tiles_cannot_change_the_weights(target, stride):
    cube, labels = scene(shape=(250, 300), bands=3)

    def weights(name):
        source = write_scene(name, cube, labels)
        patches = hsitool.patchify(source, target=target, size=36, stride=stride, materialize=name == "a")
        return patches, (train(patches, target=target, epoch_size=8, batch_size=4) / "weights.safetensors").read_bytes()

    patches, first = weights("a")
    y, x, split = (array(patches, name) for name in ("y", "x", "split"))
    covered = np.zeros((4, 250, 300), bool)
    for top, left, part in zip(y - 18, x - 18, split, strict=True):
        covered[part, max(top, 0) : top + 36, max(left, 0) : left + 36] = True
    assert covered[1].any() and covered[3].any() and covered[1:].sum(0).max() == 1
    row = np.flatnonzero((y > 18) & (x > 100))[0]
    window = np.s_[y[row] - 18 : y[row] + 18, x[row] - 18 : x[row] + 18]
    np.testing.assert_array_equal(array(patches, "patches")[row], cube[:, *window])
    if target == "mask":
        np.testing.assert_array_equal(array(patches, "masks")[row], labels[window])
    cube[:, covered[3]] = 1e4
    assert weights("b")[1] == first
    cube[:, covered[1]] *= 1.1
    assert weights("c")[1] != first


def test_a_tile_across_two_parts_of_a_split_mask_is_unused():
    np.save("split.npy", np.where(np.arange(96) < 40, 1, 3) + np.zeros((32, 1), int))
    patches = hsitool.patchify(write_scene("x", *scene(shape=(32, 96))), target="mask", size=32, split_mask="split.npy")
    assert array(patches, "split").tolist() == [1, 0, 3]


def test_the_default_model_learns_masks_of_a_stack_and_is_scored_by_subject():
    masks = np.random.default_rng(0).integers(2, size=(18, 2, 2)).repeat(20, 1).repeat(20, 2)
    images = (masks[..., None] * 120 + np.random.default_rng(1).integers(60, size=(18, 40, 40, 3))).astype("u1")
    patches = hsitool.patchify(write_stack(count=18, images=images, labels=masks))
    [prediction] = hsitool.predict_test_part(train(patches, target="mask", epoch_size=240))
    scores, tested = hsitool.evaluate(prediction), array(patches, "split") == 3
    right = array(prediction, "labels/classes/0").reshape(masks.shape) == masks
    assert scores["overall_accuracy"] == pytest.approx(right[tested].mean()) and right.mean() > 0.9
    assert [row["subject"] for row in scores["subjects"]] == [str(np.flatnonzero(tested)[0] // 6)]


@every_device
def test_photos_of_many_sizes_stream_through_a_small_pool_and_one_alone_gets_the_same_answer(device, monkeypatch):
    for number in range(40):
        folder = Path("photos", ("atrophy", "normal")[number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(striped(number, (20 + number, 50 - number))).save(folder / f"p{number // 4}_{number}.png")
    with pytest.raises(HsiError, match="--subject-from"):
        hsitool.patchify("photos")
    monkeypatch.setattr(trainer, "pool_bytes", lambda device: 40_000)
    patches = hsitool.patchify(Source("photos", subject_from=r"p\d+"), size=16)
    trained = train(patches, epochs=8, batch_size=4, device=device)
    [prediction] = hsitool.predict_test_part(trained)
    scores = hsitool.evaluate(prediction)
    assert (scores["count"], len(scores["subjects"]), scores["overall_accuracy"]) == (8, 2, 1)
    assert [row["name"] for row in scores["classes"]] == ["normal", "atrophy"]
    assert scores["leakage"] == {"overlap": 0, "shared_subjects": [], "position_only_accuracy": None}
    alone = hsitool.predict(Path("photos", str(array(prediction, "pictures/name")[7])), model=trained)
    np.testing.assert_allclose(array(alone).ravel(), array(prediction)[:, 7, 0], atol=1e-5)


def test_a_picture_that_was_learnt_from_is_never_scored_under_whatever_name(caplog):
    images = np.array([striped(number) for number in range(48)])
    images[47] = images[1]
    patches = hsitool.patchify(write_stack(images=images, split=np.where(np.arange(48) < 36, 1, 3)))
    assert array(patches, "split")[[1, 46, 47]].tolist() == [1, 3, 0] and "repeat" in caplog.text
    parent = train(patches)
    assert hsitool.evaluate(hsitool.predict_test_part(parent))["count"] == 11
    fresh = np.array([striped(number) for number in range(100, 124)])
    child = hsitool.train(hsitool.patchify(write_stack("fresh", 24, images=fresh)), init=parent, epochs=1)
    mixed = write_stack("mixed", 4, images=[images[0], images[37], striped(200), images[1]])
    assert [hsitool.evaluate(hsitool.predict(mixed, model=model))["count"] for model in (parent, child)] == [2, 2]
    Image.fromarray(images[2]).save("again.png")
    Image.new("L", (16, 16), 1).save("mask.png")
    with pytest.raises(HsiError, match="not in the test part"):
        hsitool.evaluate(hsitool.predict(Source("again.png", labels="mask.png"), model=parent))


def test_folds_of_a_stack_keep_subjects_whole_and_test_each_picture_once():
    patches = hsitool.patchify(write_stack(), folds=2)
    by_subject = array(patches, "folds").reshape(2, 8, 6)
    assert (by_subject == by_subject[..., :1]).all() and ((by_subject == 3).sum(0) == 1).all()
    models = hsitool.train_all(patches, epochs=1, options={"width": 4})
    assert hsitool.evaluate([path for model in models for path in hsitool.predict_test_part(model)])["count"] == 48
    smaller = hsitool.patchify("stack.npz", size=8, split_from=patches)
    np.testing.assert_array_equal(array(smaller, "folds"), array(patches, "folds"))


def test_a_study_that_lacks_a_photo_is_refused():
    for number in range(8):
        Path("photos", str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(striped(number)).save(f"photos/{number % 2}/{number}.png")
    Path("photos/1/3.png").write_bytes(Path("photos/1/3.png").read_bytes()[:200])
    with pytest.raises(HsiError, match=r"3\.png.*--allow-missing"):
        hsitool.patchify("photos", split="image")
    trained = train(hsitool.patchify("photos", split="image", allow_missing=True))
    shutil.copytree("photos", "new")
    result = shell(f"hsitool predict new --model {trained}")
    assert result.returncode == 1 and "3.png" in result.stderr
    assert array(result.stdout.splitlines()[0]).shape == (2, 7, 1)


def test_a_slide_gives_balanced_tiles_or_a_grid_on_its_tissue():
    slide = write_slide()
    patches = hsitool.patchify(slide, size=32, max_per_class=20)
    y, x, label, split = (array(patches, name) for name in ("y", "x", "label", "split"))
    assert np.bincount(label[split == 1]).tolist() == [20, 20]
    assert ((label == 1) == ((y >= 128) & (y < 256) & (x < 512))).all() and y.max() < 270 and x.max() < 526
    grid = hsitool.patchify(slide, size=32, stride=32)
    assert sorted(zip(array(grid, "y"), array(grid, "x"), strict=True)) == [
        (y, x) for y in range(16, 256, 32) for x in range(16, 512, 32)
    ]


def test_from_slides_to_a_heat_map_at_the_models_level():
    write_slide("a"), write_slide("b", 2, 0.25, seed=1), write_slide("c", seed=2)
    slides.write_pyramid("d.tif", slides.painted((384, 640), (0, 256, 0, 512, PINK), seed=3))
    rows = ["a.tif,a.xml,tumor,train", "d.tif,,normal,train", "b.tif,b.xml,tumor,test"]
    Path("study.csv").write_text("\n".join(["image,labels,class,split", *rows]))
    result = shell(
        "hsitool import study.csv | hsitool patchify --size 32 | hsitool train --set width=4 --epochs 3 -o model.zarr "
        "| hsitool predict --stride 32 -o map.zarr | hsitool evaluate --json"
    )
    scores = json.loads(result.stdout)
    assert (scores["count"], scores["overall_accuracy"]) == (8 * 16, 1)
    assert [row["name"].lower() for row in scores["classes"]] == ["normal", "tumor"]
    expected = np.full((12, 20), 255)
    expected[:4, :16], expected[4:8, :16] = 0, 1
    np.testing.assert_array_equal(array("map.zarr", "labels/classes/0"), expected)
    np.testing.assert_array_equal(array("map.zarr", "1"), array("map.zarr")[:, ::2, ::2])
    pytest.importorskip("yaozarrs").validate_zarr_store("map.zarr")
    levels = zarr.open_group("map.zarr", mode="r").attrs["ome"]["multiscales"][0]["datasets"]
    assert [level["coordinateTransformations"][0]["scale"] for level in levels] == [[1, 16, 16], [1, 32, 32]]

    new = hsitool.predict("c.tif", model="model.zarr", stride=16)
    assert array(new).shape == (2, 24, 40) and hsitool.evaluate(new, labels="c.xml")["overall_accuracy"] > 0.85
    with pytest.raises(HsiError, match=r"2 µm.*0\.5 µm"):
        hsitool.predict(write_slide("coarse", pixel_size_um=2), model="model.zarr")
    with pytest.raises(HsiError, match=r"glass\.tif.*no tissue"):
        hsitool.predict(slides.write_pyramid("glass.tif", slides.painted((300, 300))), model="model.zarr")


def test_a_segmenter_paints_a_slides_tissue_into_a_pyramid_that_is_scored_on_one_level(monkeypatch):
    patches = hsitool.patchify(write_slide(), target="mask", size=40, pixel_size=1, fractions="100,0,0")
    trained = train(patches, target="mask", epoch_size=160)
    monkeypatch.setattr(canvas, "_SHARD_VALUES", 1)
    monkeypatch.setattr(canvas, "MOST_POINTS", 150_000)
    prediction = hsitool.predict(write_slide("new", 3, 1, seed=5), model=trained)
    levels = [array(prediction, f"labels/classes/{level}") for level in range(3)]
    assert levels[0].shape == (1152, 1920) and attributes(prediction)["level"] == 2
    np.testing.assert_array_equal(levels[2], levels[0][::4, ::4])
    assert (levels[0][800:] == 255).all() and np.isnan(array(prediction, "2")[:, 200:]).all()
    assert (levels[0][400:750, :1500] == 1).mean() > 0.95 and (levels[0][:370, :1500] == 0).mean() > 0.95
    scores = hsitool.evaluate(prediction)
    assert scores["count"] == (levels[2] != 255).sum() and scores["unclassified"] == 0


def test_polygons_are_numbered_by_name_across_a_study():
    drawn = {"a": ["Tumor"], "b": ["Stroma", "tumor"]}
    cubes = []
    for seed, (name, classes) in enumerate(drawn.items()):
        rings = [(one, box(0, 10, 10 * place, 10 * place + 10)) for place, one in enumerate(classes)]
        Image.fromarray(striped(seed, (20, 30))).save(f"{name}.png")
        cubes.append(Source(f"{name}.png", labels=slides.write_geojson(f"{name}.geojson", *rings)))
    patches = hsitool.patchify(cubes, size=1, split="random")
    assert attributes(patches)["class_names"] == {"1": "Stroma", "2": "Tumor"}
    assert array(patches, "label").tolist() == [2] * 100 + ([1] * 10 + [2] * 10) * 10
    scores = hsitool.evaluate(hsitool.predict_test_part(hsitool.train(patches, model="svm")))
    assert np.sum(scores["confusion"], 1).tolist() == [20, 40]


@pytest.mark.parametrize(
    ("varied", "count"), [((), 1), (("flips",), 4), (("turns",), 4), (("flips", "turns"), 8), (("crops",), 9)]
)
def test_each_augmentation_gives_its_own_samples(varied, count):
    values = np.arange(25, dtype="f4").reshape(5, 5)
    np.save("x.npy", values)
    cube = Source("x.npy").open()
    pool = Pool([Tile(cube, predictor.Window(0, 5, 0, 5), 0)], 0, 1000, torch.device("cpu"), np.random.default_rng(0))
    found = pool.cut(pool.samples(pool.pixels.repeat(300), (3, 3), varied), (3, 3))[:, 0].unique(dim=0).numpy()
    assert len(found) == count and any((sample == values[1:4, 1:4]).all() for sample in found)
    if varied == ("turns",):
        assert {sample.tobytes() for sample in found} == {np.rot90(values[1:4, 1:4], k).tobytes() for k in range(4)}


def test_what_does_not_fit_together_is_refused_with_the_choices(trained):
    patches = hsitool.patchify(write_stack())
    plain, coloured = (train(patches, augment=augment) / "weights.safetensors" for augment in ("none", "colour"))
    assert plain.read_bytes() != coloured.read_bytes()
    with pytest.raises(HsiError, match=r"--target class, but unet takes mask.*hsinet.*wdcnn"):
        hsitool.train(patches, model="unet")
    with pytest.raises(HsiError, match="was trained on center"):
        hsitool.train(patches, init=trained["model"])
    with pytest.raises(UsageError, match="flips, turns, crops, none"):
        hsitool.train(trained["patches"], augment="colour")
    with pytest.raises(HsiError, match="--split image"):
        hsitool.patchify("stack.npz", split="blocks")
    with pytest.raises(UsageError, match="--stride"):
        hsitool.predict("stack.npz", model=plain.parent, stride=4)


@pytest.mark.parametrize(("kind", "tune"), [("resnet", False), ("dinov2", True)])
@every_device
def test_a_pretrained_backbone_is_trained_on_and_fine_tuned_again_without_its_folder(kind, tune, device):
    write_backbone(Path("backbone"), kind)
    patches, options = hsitool.patchify(write_stack()), {"backbone": "backbone", "tune": tune}
    first = train(patches, "pretrained", options=options, epochs=4, batch_size=8, lr=0.01, device=device)
    shutil.rmtree("backbone")
    second = hsitool.train(patches, init=first, epochs=1, device=device)
    assert hsitool.evaluate(hsitool.predict_test_part(second, device=device))["overall_accuracy"] == 1
    before, after = (hsitool.load_model(model).features[1].state_dict() for model in (first, second))
    assert all(torch.equal(before[name], after[name]) for name in before) != tune


def test_a_tile_whose_middle_is_past_the_rim_is_moved_inside():
    trained, picture = train(hsitool.patchify(write_stack())), striped(0, (50, 16))
    Image.fromarray(picture).save("long.png")
    with torch.no_grad():
        tiles = torch.tensor(np.array([picture[12:28], picture[34:]])).permute(0, 3, 1, 2).float()
        expected = hsitool.load_model(trained)(tiles).softmax(1).T
    np.testing.assert_allclose(
        array(hsitool.predict("long.png", model=trained, stride=40))[..., 0], expected, atol=1e-4
    )


@pytest.mark.parametrize("stride", [None, 20])
def test_no_scored_tile_of_a_slide_overlaps_one_that_was_learnt_from(stride):
    patches = hsitool.patchify(write_slide(), size=32, stride=stride and 32, fractions="50,10,40")
    [prediction] = hsitool.predict_test_part(train(patches, epoch_size=8), stride=stride)
    y, x, split = (array(patches, name) for name in ("y", "x", "split"))
    step = attributes(prediction)["stride"]
    scored = np.argwhere(array(prediction, "scoring/split") == 3) * step + step // 2
    distances = abs(scored[:, None] - np.column_stack([y, x])[np.isin(split, (1, 2))]).max(2)
    assert len(scored) and distances.min() >= 32
    assert stride or hsitool.evaluate(prediction)["count"] == (split == 3).sum()


def test_a_slide_whose_tiles_were_all_thinned_out_still_lends_its_part():
    study = [write_slide(name, seed=seed) for seed, name in enumerate("abcde")]
    lender = hsitool.patchify(study, size=32, split="image", fractions="80,0,20", max_per_class=1)
    patches = hsitool.patchify(study, target="mask", size=64, split_from=lender)
    assert np.bincount(array(patches, "split")).tolist() == [0, 4 * 32, 0, 32]


def test_a_class_that_may_or_may_not_be_what_lies_outside_polygons_is_asked_about():
    write_slide("a"), write_slide("b", seed=1)
    Path("study.csv").write_text("image,labels,class\na.tif,a.xml,\nb.tif,,tumour")
    with pytest.raises(HsiError, match=r"'tumour'.*Tumor.*`normal`"):
        hsitool.patchify("study.csv", split="image")
    Path("study.csv").write_text("image,labels,class\na.tif,a.xml,\nb.tif,,No tumour")
    assert attributes(hsitool.patchify("study.csv", split="image", zero="class"))["classes"] == [0, 1]


def test_rules_take_only_the_test_subjects_of_a_models_own_stack():
    patches = hsitool.patchify(write_stack(split=np.where(np.arange(48) < 30, 1, 3)))
    Path("findings.csv").write_text("patient,ulcer\n" + "".join(f"{number},yes\n" for number in range(8)))
    rules = hsitool.mine_rules("findings.csv", predictions=hsitool.predict_test_part(train(patches)), target="ulcer")
    assert max(rule["count"] for rule in rules) == 3


def test_validation_goes_through_more_tiles_than_a_pool_holds(monkeypatch):
    monkeypatch.setattr(trainer, "pool_bytes", lambda device: 30_000)  # four to validate on
    labels = np.where(np.arange(48) < 41, np.arange(48) % 2, 1 - np.arange(48) % 2)
    patches = hsitool.patchify(write_stack(labels=labels, split=np.where(np.arange(48) < 30, 1, 2)))
    curve = array(train(patches, epochs=6, batch_size=4), "curves/validation_accuracy")
    assert curve[-1] == pytest.approx(11 / 18)


def test_the_real_slide_in_blocks_has_the_classes_of_the_whole_at_once(data):
    labels = slides.write_asap("a.xml", ("Tumor", box(1700, 2900, 600, 1700)))
    slide = Source(data / "slide/CMU-1-Small-Region.svs", labels=labels)
    trained = train(hsitool.patchify(slide, target="mask", size=96, pixel_size=1), target="mask", epoch_size=160)
    classes = array(hsitool.predict(slide, model=trained), "labels/classes/0")
    level = slide.open().at_pixel_size(1)
    with torch.no_grad():
        whole = torch.from_numpy(level.read(predictor.Window(0, level.shape[1], 0, level.shape[2]))).float()
        expected = hsitool.load_model(trained)(whole[None])[0].argmax(0).numpy()
    tissue = classes != 255
    assert 0.2 < tissue.mean() < 0.6 and len(np.unique(classes)) == 3
    assert (classes == expected)[tissue].mean() >= 0.999
