"""What a careful researcher would write without hsitool. Frozen: never tune these, and never slow them."""

import sys
from pathlib import Path

import numpy as np


def correct_and_denoise(raw, blank, output):
    import cv2
    import spectral
    import zarr

    raw, blank = (spectral.envi.open(path).open_memmap(interleave="bsq") for path in (raw, blank))
    cube = np.divide(raw, blank, dtype=np.float32)
    for band in cube:
        band[:] = cv2.medianBlur(band, 3)
    zarr.create_array(output, data=cube)


def predict_by_patch(network, cube, size, batch_size=256, device="cpu"):
    """(class, y, x) probabilities, from eager batches of zero-padded patches."""
    import torch

    radius = size // 2
    padded = np.pad(cube, ((0, 0), (radius, radius), (radius, radius)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (1, 2)).transpose(1, 2, 0, 3, 4)
    y, x = np.indices(cube.shape[1:]).reshape(2, -1)
    found = []
    with torch.inference_mode():
        for start in range(0, len(y), batch_size):
            batch = torch.from_numpy(windows[y[start : start + batch_size], x[start : start + batch_size]])
            found.append(network(batch.contiguous().to(device)).softmax(1))
    return torch.cat(found).T.reshape(-1, *cube.shape[1:]).cpu().numpy()


def predict_by_loader(network, patches, batch_size, device="cpu"):
    """(n, class) probabilities of patches that are already cut and in memory."""
    import torch

    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(patches), batch_size)
    with torch.inference_mode():
        return torch.cat([network(x.to(device)).softmax(1) for [x] in loader]).cpu()


def train_by_patch(network, patches, labels, epochs, device="cpu"):
    """The paper's recipe, over patches that are already cut and in memory."""
    import torch

    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(patches, labels), 256, shuffle=True)
    optimizer = torch.optim.Adam(network.to(device).train().parameters(), 5e-4)
    for _ in range(epochs):
        for x, y in loader:
            x, y = x.to(device), y.to(device)
            entropy = torch.nn.functional.cross_entropy(network(x), y, reduction="none")
            loss = ((0.4 + 0.2 * y) * (1 - (-entropy).exp()) * entropy).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return loss.item()


def inception_like(ours, attention="fsca"):
    """The paper's network, holding the weights of one of ours."""
    from tests.benchmarks.paper_inception import PaperInception

    paper = PaperInception(len(ours.scale.mean), ours.head[-1].out_features, attention)
    paper.load_state_dict(dict(zip(paper.state_dict(), ours.state_dict().values(), strict=True)))
    return paper.eval()


def paper_like(name, ours, bands):
    """One of `paper_networks`, holding the weights of ours. It takes what `ours.scale` gives."""
    import torch

    from tests.benchmarks.paper_networks import NETWORKS

    size = 2 * ours.reach + 1
    patch = torch.zeros(1, bands, size, size, device=next(ours.parameters()).device)
    paper = NETWORKS[name](ours.scale(patch).shape[1], ours.eval()(patch).shape[1], size)
    weights = [*ours.trunk.state_dict().items(), *ours.head.state_dict().items()]
    if name == "s3at":  # its paper has the views' weights before the encoders
        weights.insert(4, weights.pop())
    state = {}
    for (key, wanted), (our_key, weight) in zip(paper.state_dict().items(), weights, strict=True):
        if name in ("hybridsn", "ssftt") and weight.ndim == 5:  # these papers put the bands first
            weight = weight.movedim(4, 2)
        elif our_key == {"hybridsn": "3.0.weight", "ssftt": "1.0.weight"}.get(name):  # and merge them last
            weight = weight.unflatten(1, (-1, 32 if name == "hybridsn" else 8)).transpose(1, 2)
        elif name == "ssrn" and our_key == "1.0.weight":
            weight = weight.movedim(1, 3)
        elif key.endswith("mixer.qkv"):
            weight = weight.T
        state[key] = weight.reshape(wanted.shape)
    paper.load_state_dict(state)
    return paper.eval()


def train_plainly(network, patches, labels, epochs, batch_size, optimizer, device="cpu"):
    """Cross-entropy, over patches that are already scaled, cut and in memory."""
    import torch

    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(patches, labels), batch_size, shuffle=True)
    network.to(device).train()
    for _ in range(epochs):
        for x, y in loader:
            loss = torch.nn.functional.cross_entropy(network(x.to(device)), y.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return loss.item()


if __name__ == "__main__":
    correct_and_denoise(*map(Path, sys.argv[1:]))
