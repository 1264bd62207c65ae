"""A GPU's ways of predicting: sizes from its memory, and half precision. A CPU stands in, except in the cuda tests."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

import hsitool
from hsitool import HsiError
from hsitool.learning import budget
from hsitool.learning.budget import FEWEST_PIXELS, MOST_PIXELS, Budget
from hsitool.learning.engine import Engine
from hsitool.learning.predictor import Predictor
from hsitool.models.network import Network, PatchNetwork
from hsitool.models.scaling import Standardize
from hsitool.steps import painting
from tests.scenes import array, scene, write_envi, write_scene
from tests.test_models import HALF_TOLERANCE, fitting, needs_cuda, plain_probabilities
from tests.test_tiles import train, write_stack

CPU = torch.device("cpu")


@pytest.fixture
def as_gpu(monkeypatch):
    return lambda free=80 << 30: monkeypatch.setattr(budget, "free_bytes", lambda device: free)


@pytest.fixture
def watch():
    """Shows a function the input and output of every layer."""
    hooks = []
    yield lambda look: hooks.append(register_module_forward_hook(lambda layer, x, out: look(layer, x[0], out)))
    for hook in hooks:
        hook.remove()


def trained_as(kind):
    """A model, and what it may predict."""
    if kind == "tiles":
        return train(hsitool.patchify(write_stack(count=24)), epoch_size=8, batch_size=4), write_stack("new", 400)
    source, other = write_scene("x", *scene(shape=(40, 60))), write_envi("other.hdr", scene(1, (130, 150))[0])
    if kind == "mask":
        return train(hsitool.patchify(source, target="mask", size=20), "unet", kind, epoch_size=2, batch_size=2), other
    patches = hsitool.patchify(source, size=fitting(kind, 3), split="random")
    return hsitool.train(patches, model=kind, epochs=1, epoch_size=12, batch_size=6, device="cpu"), other


def test_sizes_follow_the_free_memory_within_limits(as_gpu):
    found = []
    for free in (0, 1 << 30, 3 << 29, 2 << 30, 1 << 40):
        as_gpu(free)
        found.append(Budget(CPU).pixels)
    assert found == [FEWEST_PIXELS, 1 << 15, 1 << 15, 1 << 16, MOST_PIXELS]


@pytest.mark.parametrize(("kind", "most"), [("hsinet", 7000), ("ssftt", 2500), ("tiles", 12_000), ("mask", 19_000)])
def test_running_out_of_memory_halves_the_sizes_for_good_and_changes_no_answer(kind, most, as_gpu, watch, monkeypatch):
    model, source = trained_as(kind)
    if kind == "mask":  # long enough that a part with its margins is less than a block
        source = write_envi("long.hdr", scene(1, (48, 1500))[0])
    expected, failures = array(hsitool.predict(source, model=model, device="cpu")), []
    monkeypatch.setattr(Predictor, "block_shape", lambda self, shape: (65, 750))

    def cramped(layer, x, out):
        if isinstance(layer, Standardize | Network) and x.ndim == 4 and x[:, 0].numel() > most:
            failures.append(x.shape)
            raise torch.OutOfMemoryError

    as_gpu()
    watch(cramped)
    found = hsitool.predict(source, model=model, device="cpu", output="cramped.zarr")
    np.testing.assert_allclose(array(found), expected, atol=1e-5)
    assert 0 < len(failures) <= np.log2(MOST_PIXELS / FEWEST_PIXELS)


def test_a_device_too_full_for_the_smallest_size_is_an_error_with_advice(trained, as_gpu, watch):
    def full(layer, x, out):
        raise torch.OutOfMemoryError

    as_gpu()
    watch(full)
    with pytest.raises(HsiError, match=r"ran out of memory.*--device cpu"):
        hsitool.predict(trained["cubes"][0], model=trained["model"], device="cpu")
    assert not list(Path().glob("*.zarr"))


@pytest.mark.parametrize("name", ["inception-fsca", "s3at", "hybridsn", "ssftt", "svm"])
def test_only_the_networks_that_bear_it_use_half_precision_and_never_in_scaling(name, as_gpu, watch):
    model, values, types = trained_as(name)[0], scene(1, (4, 6))[0], {}
    expected = plain_probabilities(model, values)
    as_gpu()
    watch(lambda layer, x, out: types.setdefault(type(layer).__module__, set()).add(getattr(out, "dtype", None)))
    prediction = hsitool.predict(write_envi("new.hdr", values), model=model, device="cpu")
    assert types["hsitool.models.scaling"] == {torch.float32}
    assert any(torch.float16 in found for found in types.values()) == (name not in ("ssftt", "svm"))
    np.testing.assert_allclose(array(prediction), expected, atol=1e-4 if name in ("ssftt", "svm") else HALF_TOLERANCE)
    np.testing.assert_array_equal(array(prediction).argmax(0), expected.argmax(0))


@pytest.mark.parametrize("weights", [(1.0, 1.0001, -1.0), (1e4, 2e4, -1e4)], ids=["near ties", "overflow"])
def test_pixels_that_half_precision_cannot_decide_get_the_class_of_float32(weights, as_gpu):
    layer = torch.nn.Conv2d(1, 3, 3, bias=False).requires_grad_(False)
    layer.weight[:] = torch.tensor(weights)[:, None, None, None]
    network = PatchNetwork(3, Standardize(1), [layer], [torch.nn.Flatten()]).eval()
    x = torch.randn(1, 30, 40, generator=torch.Generator().manual_seed(0)) * 3
    expected = layer(x)
    with torch.autocast("cpu", torch.float16):
        assert (layer(x[None])[0].argmax(0) != expected.argmax(0)).sum() > 50
    as_gpu()
    with torch.inference_mode():
        found = Engine(network, 1, CPU, half=True)(x)
    assert found.isfinite().all()
    assert torch.equal(found.argmax(0), expected.argmax(0))


def test_a_model_is_built_once_for_many_cubes(trained, monkeypatch):
    loaded = []
    painting._ready.cache_clear()
    monkeypatch.setattr(painting, "load_model", lambda path: loaded.append(path) or hsitool.load_model(path))
    for cube in trained["cubes"][:3]:
        hsitool.predict(cube, model=trained["model"], device="cpu")
    assert len(loaded) == 1


def predict_within(allowed_bytes, source, model):
    """The probabilities, and how often the sizes were halved. The limit is torch's, so the device seems free."""
    torch.cuda.set_per_process_memory_fraction(allowed_bytes / torch.cuda.mem_get_info()[1])
    with mock.patch.object(Predictor, "block_shape", return_value=(900, 900)), mock.patch.object(budget, "log") as log:
        return array(hsitool.predict(source, model=model, device="cuda", output="cramped.zarr")), log.debug.call_count


@needs_cuda
@pytest.mark.parametrize("kind", ["hsinet", "inception-fsca", "tiles"])
def test_a_cuda_device_that_runs_out_of_memory_gives_the_same_answers(kind):
    model = trained_as(kind)[0]
    source = write_stack("many", 16_000) if kind == "tiles" else write_envi("large.hdr", scene(1, (900, 900))[0])
    expected = array(hsitool.predict(source, model=model, device="cuda"))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # with nothing in torch's cache
        found, halvings = pool.submit(predict_within, 192 << 20, source, model).result()
    assert halvings
    np.testing.assert_allclose(found, expected, atol=HALF_TOLERANCE if kind == "inception-fsca" else 1e-4)
    assert (found.argmax(0) == expected.argmax(0)).mean() >= 0.999
