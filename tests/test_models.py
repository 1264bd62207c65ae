"""What holds for every registered model, and then what each paper says."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

import hsitool
from hsitool import HsiError
from hsitool.errors import UsageError
from hsitool.learning import trainer
from hsitool.learning.losses import Loss
from hsitool.learning.predictor import Predictor
from hsitool.models.hsinet import PartialBlock, soft_whitening
from hsitool.models.inception_fsca import InceptionFSCA
from hsitool.models.layers import FSCA
from hsitool.models.registry import REGISTRY, register
from tests.benchmarks import baselines
from tests.scenes import array, attributes, scene, write_envi, write_scene, write_study

every_model = pytest.mark.parametrize("model", REGISTRY)
every_device = pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device"))],
)


def train(patches, model, **options):
    return hsitool.train(
        patches, model=model, **{"epochs": 2, "epoch_size": 240, "batch_size": 12, "device": "cpu"} | options
    )


def plain_probabilities(model, cube):
    network = hsitool.load_model(model)
    assert not network.training
    with torch.no_grad():
        if network.dense:
            return network(torch.from_numpy(cube)[None])[0].softmax(0).numpy()
    return baselines.predict_by_patch(network, cube, attributes(model)["size"])


@every_model
@every_device
def test_it_learns_despite_invalid_values_and_predicts_as_its_plain_forward(model, device, monkeypatch):
    cube, labels = scene()
    cube[2], cube[:, 5, 5], cube[0, 9, 20] = np.nan, np.nan, np.nan
    patches = hsitool.patchify(write_scene("x", cube, labels), size=5, split="random", fractions="40,10,50")
    trained = train(patches, model, device=device)
    scores = hsitool.evaluate(hsitool.predict_test_part(trained, device=device))
    assert scores["overall_accuracy"] > 0.9

    monkeypatch.setattr(Predictor, "block_shape", lambda self, shape: (16, 21))
    for shape in ((45, 50), (2, 3)):
        other = scene(1, shape)[0]
        other[:, 1, 1] = np.nan
        prediction = hsitool.predict(write_envi("other.hdr", other), model=trained, device=device)
        expected = plain_probabilities(trained, other)
        ids = np.array([1, 10, 14])[expected.argmax(0)]
        expected[:, 1, 1], ids[1, 1] = np.nan, attributes(prediction)["no_data"]
        np.testing.assert_allclose(array(prediction), expected, atol=1e-4)
        np.testing.assert_array_equal(array(prediction, "labels/classes/0"), ids)


@every_model
def test_every_weight_gets_a_gradient_in_the_mixed_precision_that_cuda_trains_in(model):
    x = torch.from_numpy(scene()[0][None, :, :7, :7]).repeat(2, 1, 1, 1)
    network = REGISTRY[model].build(6, 3, 7)
    network.fit(x[0].flatten(1).T)
    x[0, :, 1, 1] = torch.nan
    with torch.autocast("cpu", torch.bfloat16):
        outputs = network.supervised(x)
    targets = torch.ones((2, 7, 7) if network.dense else (2,), dtype=torch.long)
    Loss(REGISTRY[model].schedule, [1, 1, 1], x.device)(outputs, targets).backward()
    assert all(weight.grad.isfinite().all() for weight in network.parameters())


def weights(name, cube, labels, split, model, **options):
    np.save("split.npy", split)
    patches = hsitool.patchify(write_scene(name, cube, labels), size=7, split_mask="split.npy", zero="unlabelled")
    return (train(patches, model, epoch_size=36, **options) / "weights.safetensors").read_bytes()


@every_model
def test_test_pixels_cannot_change_the_weights(model):
    cube, labels = scene(shape=(40, 30))
    split = np.zeros(labels.shape, "u1")
    split[:12], split[17:20], split[20:] = 1, 2, 3  # validation touches the test part
    first = weights("a", cube, labels, split, model)
    cube[:, 20:], labels[20:] = 1e4, 77
    assert weights("b", cube, labels, split, model) == first
    assert weights("b", cube, labels, split, model, seed=1) != first
    cube[:, :12:2] *= 1.1
    assert weights("c", cube, labels, split, model) != first


@every_model
def test_test_pixels_of_an_indian_pines_half_cannot_change_the_weights(model, data):
    source = hsitool.Source(
        data / "indian-pines/Indian_pines_corrected.npy", labels=data / "indian-pines/Indian_pines_gt.mat"
    )
    store = hsitool.import_cube(source)
    cube, labels, split = array(store), array(store, "labels/truth/0"), np.load(data / "indian-pines/split_upper.npy")
    first = weights("a", cube, labels, split, model)
    cube[:, split == 3] = np.random.default_rng(0).integers(0, 65535, (200, 3102))
    assert weights("b", cube, labels, split, model) == first


@every_model
@every_device
def test_a_study_larger_than_the_pool_is_streamed(model, device, monkeypatch):
    monkeypatch.setattr(trainer, "pool_bytes", lambda device: 50_000)  # two tiles
    trained = train(
        hsitool.patchify(write_study(".", subjects=7), size=3), model, epochs=6, epoch_size=240, device=device
    )
    assert hsitool.evaluate(hsitool.predict_test_part(trained))["overall_accuracy"] > 0.9


@every_model
@pytest.mark.parametrize("size", [1, 5])
def test_a_tiny_cube_is_classified_whole(model, size):
    patches = hsitool.patchify(write_scene("x", *scene(shape=(9, 9))), size=size)
    [prediction] = hsitool.predict_test_part(train(patches, model, epoch_size=12))
    assert np.isin(array(prediction, "labels/classes/0"), (1, 10, 14)).all()


@every_model
def test_training_pixels_with_no_valid_value_are_refused(model):
    cube, labels = scene()
    with pytest.raises(HsiError, match="no valid value"):
        train(hsitool.patchify(write_scene("x", cube * np.nan, labels)), model)


@every_model
def test_a_band_that_is_constant_in_training_is_ignored(model):
    x = torch.from_numpy(scene()[0][None, :, :7, :7])
    x[:, 0] = 65535
    network = REGISTRY[model].build(6, 3, 7).eval()
    network.fit(x[0].flatten(1).T)
    before = network(x)
    x[:, 0] = 1
    assert torch.equal(network(x), before)


def test_a_whole_number_is_a_learning_rate(trained):
    models = [train(trained["patches"], "hsinet", epochs=1, epoch_size=24, lr=lr) for lr in (1, 1.0)]
    assert len({(model / "weights.safetensors").read_bytes() for model in models}) == 1


def test_a_mistyped_keyword_is_refused(trained):
    with pytest.raises(TypeError, match="epoch"):
        hsitool.train(trained["patches"], epoch=1)
    with pytest.raises(TypeError, match="label"):
        hsitool.evaluate(trained["predictions"], label="mask.png")


def test_a_model_refuses_cubes_unlike_its_own(trained):
    cube = hsitool.Source(trained["cubes"][0])
    write_envi("raw.hdr", scene()[0])
    write_envi("few.hdr", scene(bands=5)[0])
    for source, message in [
        ("few.hdr", "5 bands.*trained on 6"),
        (replace(cube, wavelengths="530,580,630,680,730,780"), "530 nm.*500 nm"),
        (hsitool.denoise(cube), "denoise.*--as-is"),
        (
            hsitool.correct(
                "raw.hdr", write_envi("white.hdr", scene()[0] + 1), dark=write_envi("dark.hdr", scene()[0] / 9)
            ),
            "--dark",
        ),
        ("raw.hdr", "no preprocessing.*correct"),
    ]:
        with pytest.raises(HsiError, match=message):
            hsitool.predict(source, model=trained["model"])
    assert hsitool.predict("raw.hdr", model=trained["model"], as_is=True).exists()
    assert hsitool.predict(
        replace(cube, wavelengths="520,570,620,670,720,770", pixel_size_um=2), model=trained["model"]
    ).exists()


def test_pixel_size_and_a_changed_cube_are_noticed():
    source = replace(write_scene("x", *scene()), pixel_size_um=1.0)
    patches = hsitool.patchify(source, size=3)
    model = train(patches, "hsinet", epoch_size=12)
    with pytest.raises(HsiError, match=r"1\.2 µm.*1 µm"):
        hsitool.predict(replace(source, pixel_size_um=1.2), model=model)
    write_envi("x.hdr", scene(1)[0])
    with pytest.raises(HsiError, match="has changed"):
        train(patches, "hsinet")
    (model / "weights.safetensors").write_bytes(b"")
    with pytest.raises(HsiError, match="truncated"):
        hsitool.load_model(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "resnet"}, "hsinet, inception-fsca"),
        ({"options": {"depth": "3"}}, "width"),
        ({"options": {"width": "wide"}}, "positive int"),
        ({"model": "inception-fsca", "options": {"attention": "eca"}}, "fsca, se, none"),
        ({"loss": "dice"}, "focal, cross-entropy"),
        ({"epochs": 0}, "--epochs"),
        ({"device": "tpu"}, "auto, cpu, cuda"),
    ],
)
def test_bad_options_list_the_choices(trained, options, message):
    with pytest.raises(UsageError, match=message):
        hsitool.train(trained["patches"], **options)


def test_soft_whitening_decorrelates_strong_signals_and_ignores_a_dead_band():
    torch.manual_seed(0)
    scores = (torch.randn(5000, 1) + 0.1 * torch.randn(5000, 41)) / 1.005
    gain = torch.ones(41)
    scores[:, 3] = gain[3] = 0
    matrix = soft_whitening(scores, gain)
    covariance = (scores.double() @ matrix).T.cov()
    assert not matrix[3].any() and abs(covariance - covariance.diag().diag()).max() < 0.01
    assert covariance[-1, -1] > 0.9 and covariance[-2, -2] < 0.1


def test_a_name_is_registered_once():
    with pytest.raises(ValueError, match="hsinet"):
        register("hsinet", REGISTRY["hsinet"].schedule)(InceptionFSCA)


@pytest.mark.parametrize(("width", "count"), [(1, 13.1e6), (0.25, 0.82e6)])
def test_inception_has_the_expected_parameters(width, count):
    assert sum(p.numel() for p in InceptionFSCA(60, 2, 7, width=width).parameters()) == pytest.approx(count, rel=0.01)


@pytest.mark.parametrize("attention", ["fsca", "se", "none"])
def test_inception_is_the_network_of_the_frozen_baseline(attention):
    torch.manual_seed(0)
    ours, x = InceptionFSCA(6, 2, 7, attention=attention), torch.randn(16, 6, 7, 7)
    torch.optim.swa_utils.update_bn([x], ours)
    with torch.no_grad():
        expected = baselines.inception_like(ours.eval(), attention)(x)
        torch.testing.assert_close(ours(x), expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(ours.accelerated()(x), expected, atol=1e-4, rtol=0)


def test_fsca_keeps_the_papers_frequencies_and_has_a_gradient_at_zero():
    x = torch.rand(2, 3, 7, 7)
    spectrum = abs(np.fft.fftshift(np.fft.fft2(x.numpy()), (2, 3))) / 49
    magnitudes = FSCA(3, 7).magnitudes(x).mT
    np.testing.assert_allclose(magnitudes, spectrum[..., [0, 1, 2, 3, 2, 1, 0], range(7)], atol=1e-5)
    torch.testing.assert_close(magnitudes[..., 3], x.mean((2, 3)))
    zeros = torch.zeros(1, 3, 7, 7, requires_grad=True)
    FSCA(3, 7)(zeros).sum().backward()
    assert zeros.grad.isfinite().all()


def test_losses_follow_their_formulas():
    torch.manual_seed(0)
    logits, targets, cpu = torch.randn(50, 2) * 3, torch.randint(2, (50,)), torch.device("cpu")
    p = logits.softmax(1)[:, 1]
    focal = torch.where(targets == 1, -0.6 * (1 - p) * p.log(), -0.4 * p * (1 - p).log()).mean()
    paper = REGISTRY["inception-fsca"].schedule
    torch.testing.assert_close(Loss(paper, [9, 1], cpu)([logits], targets), focal)
    for smoothing in (0, 0.1):
        loss = Loss(replace(paper, loss="cross-entropy", label_smoothing=smoothing), [9, 1], cpu)([logits], targets)
        torch.testing.assert_close(loss, functional.cross_entropy(logits, targets, label_smoothing=smoothing))


@pytest.mark.parametrize("dilation", [1, 4])
def test_a_partial_convolution_does_not_see_holes_or_the_rim(dilation):
    torch.manual_seed(0)
    block, valid = PartialBlock(2, dilation).eval(), (torch.rand(1, 1, 9, 6) > 0.4).float()
    torch.nn.init.ones_(block.conv.weight)
    x = torch.where(valid == 1, 1.0, 99.0).expand(-1, 2, -1, -1)
    assert block(x, valid)[:, :1][valid == 1].tolist() == pytest.approx([1 + 2 * 9] * int(valid.sum()), rel=1e-4)
