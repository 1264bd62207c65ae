"""Training that is stopped and resumed, streamed, or shared between processes."""

import json
import signal
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import hsitool
from hsitool.learning import pool, step, trainer
from tests import teamwork
from tests.scenes import ROOT, array, attributes, environment, scene, shell, write_scene
from tests.teamwork import signal_at
from tests.test_models import every_device
from tests.test_tiles import write_stack


def result(model):
    return attributes(model)["weights_sha256"], {
        path.name: array(path, "").tolist() for path in model.glob("curves/*/")
    }


def patch_set(kind, folder="."):
    if kind == "photos":  # larger than their crops
        return hsitool.patchify(write_stack(count=24, shape=(40, 44)), size=32, fractions="50,25,25")
    cube, labels = scene(shape=(100, 170))
    split = np.ones(labels.shape, "u1")
    split[64:], labels[10:30, :90] = 2, 0  # crops hold unequal numbers of labels
    if kind == "pixels":
        split[65:] = 3
    np.save(f"{folder}/split.npy", split)
    options = {"size": 32, "target": "mask"} if kind == "masks" else {"size": 9, "max_per_class": 400}
    source = write_scene(f"{folder}/x", cube, labels)
    return hsitool.patchify(source, split_mask=f"{folder}/split.npy", zero="unlabelled", **options)


@pytest.mark.parametrize(
    ("model", "kind", "budget"),
    [
        ("hsinet", "pixels", None),
        ("ssftt", "pixels", 250_000),
        ("epscgan", "masks", None),
        ("hsinet", "photos", 90_000),
    ],
)
def test_a_stopped_training_goes_on_to_the_weights_of_an_unbroken_one(model, kind, budget, monkeypatch):
    if budget:
        monkeypatch.setattr(trainer, "pool_bytes", lambda device: budget)
    patches = patch_set(kind)
    options = {"model": model, "epochs": 3, "epoch_size": 12, "batch_size": 3, "device": "cpu"}
    options["options"] = {} if model == "ssftt" else {"width": 4}
    unbroken = hsitool.train(patches, output="unbroken.zarr", **options)
    taken = []
    for stop in (2, 2, 3, 5):  # within an epoch, at its end, and at the very end
        with signal_at(stop) as steps, pytest.raises(KeyboardInterrupt):
            hsitool.train(patches, output="resumed.zarr", **options)
        taken.append(len(steps))
        assert not Path("resumed.zarr").exists()
    with signal_at(None) as steps:
        resumed = hsitool.train(patches, output="resumed.zarr", **options)
    assert (taken, steps) == ([2, 2, 3, 5], []) and result(resumed) == result(unbroken)
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize("change", ["options", "overwrite", "damage"])
def test_a_checkpoint_that_is_not_this_commands_is_not_used(trained, change):
    options = {"epochs": 1, "epoch_size": 18, "device": "cpu", "output": "model.zarr"}
    with signal_at(2), pytest.raises(KeyboardInterrupt):
        hsitool.train(trained["patches"], **options)
    if change == "damage":
        [checkpoint] = Path().glob(".model.zarr.partial/*/checkpoint")
        checkpoint.write_bytes(checkpoint.read_bytes()[:-100] + bytes(100))
    options |= {"options": {"lr": 0.003}, "overwrite": {"overwrite": True}}.get(change, {})
    with signal_at(None) as steps:
        hsitool.train(trained["patches"], **options)
    assert steps == [1, 2, 3] and not list(Path().glob(".*"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_the_command_saves_and_stops_on_a_schedulers_signal(trained, number):
    command = ["hsitool", "train", trained["patches"], "--model", "spectral-mlp", "--epochs", "9999", "-o", "m.zarr"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment() | {"HSITOOL_SAVE_EVERY": "0"}, **pipes) as process:
        while not list(Path().glob(".m.zarr.partial/saved-*/checkpoint")) and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(number)
        stdout, stderr = process.communicate()
    assert process.returncode == 128 + number and f"saved a checkpoint, on {number.name}" in stderr
    assert stdout.startswith("!") and [path.name for path in Path().iterdir()] == [".m.zarr.partial"]


@every_device
def test_training_resumes_on_another_device(trained, device):
    options = {"epochs": 2, "output": "model.zarr"}
    for stop, used in ((30, device), (10, "cpu")):
        with signal_at(stop), pytest.raises(KeyboardInterrupt):
            hsitool.train(trained["patches"], device=used, **options)
    with signal_at(None) as steps:
        model = hsitool.train(trained["patches"], device=device, **options)
    assert len(steps) == 40 and hsitool.evaluate(hsitool.predict_test_part(model))["overall_accuracy"] > 0.9


@pytest.mark.parametrize("kind", ["pixels", "photos"])
def test_reading_ahead_as_a_gpu_does_changes_nothing(kind, monkeypatch):
    monkeypatch.setattr(trainer, "pool_bytes", lambda device: 250_000 if kind == "pixels" else 90_000)
    patches, taken, take = patch_set(kind), [], pool._Ahead.take
    options = {"model": "ssftt" if kind == "pixels" else "hsinet", "epochs": 3, "epoch_size": 8, "device": "cpu"}
    plain = hsitool.train(patches, output="plain.zarr", batch_size=4, **options)
    monkeypatch.setattr(pool, "READS_AHEAD", ("cpu",))
    monkeypatch.setattr(pool._Ahead, "take", lambda *given: taken.append(take(*given)) or taken[-1])
    assert result(hsitool.train(patches, output="ahead.zarr", batch_size=4, **options)) == result(plain)
    assert len(taken) >= 2 and all(taken)


def test_a_batch_in_pieces_has_the_gradient_of_the_whole(monkeypatch):
    patches = patch_set("pixels")
    whole = teamwork.first_step(patches)[0]
    monkeypatch.setattr(step, "CPU_PIECE_PIXELS", 2048)
    np.testing.assert_allclose(teamwork.first_step(patches, overwrite=True)[0], whole, atol=1e-5 * abs(whole).max())


def torchrun(count):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"--master-addr 127.0.0.1 --master-port {free.getsockname()[1]}"
    return f"GLOO_SOCKET_IFNAME=lo PYTHONPATH='{ROOT}' torchrun --nproc-per-node {count} {address}"


def test_two_processes_train_as_one():
    Path("masks").mkdir()
    patches, tiles = patch_set("pixels"), patch_set("masks", "masks")
    run = shell(f"{torchrun(2)} -m tests.teamwork {patches} {tiles} team")
    assert run.returncode == 0 and "Warning" not in run.stderr, run.stderr
    teamwork.main(patches, tiles, "alone")
    leader, follower = (json.loads(Path(f"team/{rank}.json").read_text()) for rank in range(2))
    alone = json.loads(Path("alone/0.json").read_text())
    validated = (array(patches, "split") == 2).sum()
    for model, count in ("hsinet", validated), ("inception-fsca", validated), ("fcn", 36 * 170):
        expected, *found = (np.load(f"{one}.npy") for one in (f"alone/{model}-0", f"team/{model}-0", f"team/{model}-1"))
        np.testing.assert_array_equal(*found)
        np.testing.assert_allclose(found[0], expected, atol=1e-5 * abs(expected).max())
        assert leader[model][1] == alone[model][1] == count and abs(leader[model][0] - alone[model][0]) <= 2
    assert leader == follower and leader["steps"] == [1, 2] and "different trainings" in leader["refusal"]
    assert result(Path("team/resumed.zarr")) == result(Path("team/unbroken.zarr"))
    assert result(Path(leader["solved"])) == result(Path(alone["solved"])) and not list(Path("team").glob(".*"))


def test_under_torchrun_one_process_reads_the_pipe_and_writes(trained):
    command = f"{torchrun(2)} --no-python hsitool train --epochs 1 --epoch-size 12 --device cpu --name liver"
    run = shell(command, stdin=f"{trained['patches']}\n")
    [model] = run.stdout.splitlines()
    assert run.stderr.count("in 2 processes") == run.stderr.count("published as liver@1") == 1
    assert sorted(path.name for path in Path().iterdir()) == ["registry", Path(model).name]
