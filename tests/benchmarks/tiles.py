"""The tile networks beside eager PyTorch with the same layers and weights. Nothing else should be running.

    python -m tests.benchmarks.tiles [MODEL...] [--device cuda]

The loops have their pictures in memory, and keep torch's defaults. Training's flips each batch; prediction's gets its
best batch size. hsitool is called from Python, and its times include reading, augmenting and writing.
"""

import argparse
import copy
import logging
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import hsitool
from hsitool.models.registry import REGISTRY
from hsitool.models.sparse_layers import TileConv
from hsitool.models.wavelet_pooling import WaveletTransform
from tests.benchmarks.networks import timed
from tests.scenes import array

# The side of a picture, and the pictures and epochs on a CPU and on a GPU.
JOBS = {
    "wdcnn": (256, (64, 1), (1024, 8)),
    "sr-cagnet": (224, (32, 1), (1024, 6)),
    "unet": (256, (4, 3), (256, 8)),
    "epscgan": (256, (4, 2), (128, 4)),
}


class PlainWavelet(nn.Module):
    """Four strided filters on each channel, as research code has them."""

    def __init__(self, name):
        import pywt

        super().__init__()
        taps = torch.tensor(pywt.Wavelet(name).filter_bank[:2]).flip(1)
        self.register_buffer("filters", (taps[:, None, :, None] * taps[:, None]).flatten(0, 1)[:, None])

    def forward(self, x):
        x = functional.pad(x, (self.filters.shape[-1] // 2 - 1,) * 4, "circular")
        parts = functional.conv2d(x, self.filters.repeat(x.shape[1], 1, 1, 1), stride=2, groups=x.shape[1])
        low, *details = parts.unflatten(1, (-1, 4)).unbind(2)
        return low, sum(details)


def plain(module):
    if isinstance(module, WaveletTransform):
        return PlainWavelet(module.wavelet)
    if isinstance(module, TileConv):
        module.__class__ = nn.Conv2d
    for name, child in module.named_children():
        setattr(module, name, plain(child))
    return module


def train_loop(name, model, file, batch_size, epochs, device):
    network, data = plain(hsitool.load_model(model)).to(device).train(), np.load(file)
    pictures = torch.from_numpy(data["images"]).permute(0, 3, 1, 2).contiguous()
    loader = torch.utils.data.DataLoader(list(zip(pictures, data["labels"], strict=True)), batch_size, shuffle=True)
    adversary = nn.ModuleList(filter(None, [network.objective()])).to(device)
    optimizer = torch.optim.Adam([*network.parameters(), *adversary.parameters()], 2e-4)

    def epoch(batches):
        for x, y in batches:
            x, y = x.to(device).float(), y.to(device).long()
            if np.random.rand() < 0.5:
                x, y = x.flip(-1), y.flip(-1) if network.dense else y
            loss = (
                adversary[0]([network(x)], y, network.scale(x))
                if adversary
                else functional.cross_entropy(network(x), y)
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.item()

    epoch([next(iter(loader))])
    return timed(lambda: [epoch(loader) for _ in range(epochs)])[1]


@torch.inference_mode()
def predict_loop(network, pictures, batch_size, device):
    return torch.cat([network(x.to(device).float()).softmax(1).cpu() for x in pictures.split(batch_size)])


def measure(name, device, folder):
    entry, (side, *sizes), rng = REGISTRY[name], JOBS[name], np.random.default_rng(0)
    count, epochs = sizes[device != "cpu"]
    cells = rng.integers(2, size=(count, *(2 * [8 if entry.build.dense else 1])), dtype="u1")
    masks = cells.repeat(side // cells.shape[1], 1).repeat(side // cells.shape[1], 2)
    images = rng.integers(200, size=(count, side, side, 3), dtype="u1") + 20 * masks[..., None]
    np.savez(folder / "stack.npz", images=images, labels=masks if entry.build.dense else cells.ravel())
    stack = hsitool.import_cube(folder / "stack.npz", out_dir=folder)
    patches = hsitool.patchify(stack, split="image", fractions="100,0,0", out_dir=folder)

    batch_size = min(entry.schedule.batch_size, 16 if device == "cpu" else count)  # the loop's must fit in memory
    options = {"model": name, "batch_size": batch_size, "device": device, "out_dir": folder}
    hsitool.train(patches, epochs=1, epoch_size=batch_size, **options)
    model, ours = timed(hsitool.train, patches, epochs=epochs, **options)
    torch.cuda.empty_cache()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        theirs = pool.submit(train_loop, name, model, folder / "stack.npz", batch_size, epochs, device).result()
    yield f"train   {count * epochs / ours:8.1f} a second | loop {count * epochs / theirs:8.1f} | {theirs / ours:.2f}×"

    for _ in range(1 + (device != "cpu")):  # CUDA's libraries choose their kernels in the first
        prediction, ours = timed(hsitool.predict, stack, model=model, device=device, out_dir=folder, overwrite=True)
    network = plain(copy.deepcopy(hsitool.load_model(model))).to(device)
    pictures = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous()
    turns = []
    for batch_size in (1, 4) if device == "cpu" else (8, 64):
        predict_loop(network, pictures[:batch_size], batch_size, device)
        turns.append(timed(predict_loop, network, pictures, batch_size, device))
    theirs, expected = min(turn[1] for turn in turns), turns[0][0].movedim(1, 0).flatten(1).numpy()
    found = array(prediction).reshape(expected.shape)
    agreement = f"{(found.argmax(0) == expected.argmax(0)).mean():.3%} alike, within {abs(found - expected).max():.0e}"
    yield f"predict {count / ours:8.1f} a second | loop {count / theirs:8.1f} | {theirs / ours:.2f}×, {agreement}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(JOBS))
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    logging.getLogger("hsitool").setLevel("ERROR")
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            for line in measure(name, arguments.device, Path(folder)):
                print(f"{name:10}{line}", flush=True)


if __name__ == "__main__":
    main()
