"""Networks to and from a model store."""

import hashlib
from pathlib import Path

import safetensors.torch

from hsitool.errors import HsiError
from hsitool.learning.devices import seeded
from hsitool.models.registry import REGISTRY, Network
from hsitool.stores.model import WEIGHTS, ModelStore
from hsitool.stores.store import PathLike


def save_weights(network: Network, folder: Path) -> str:
    """Write the weights and return their SHA-256."""
    data = safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()})
    (folder / WEIGHTS).write_bytes(data)
    return hashlib.sha256(data).hexdigest()


def load_model(path: PathLike) -> Network:
    """A trained model as a `torch.nn.Module` in eval mode, on the CPU.

    It maps float32 (n, band, y, x), as stored in the cube, to logits in order of class id: (n, class) for a patch
    model and (n, class, y, x) for a dense one.
    """
    store = ModelStore.open(path)
    if store["architecture"] not in REGISTRY:
        raise HsiError(f"{store.path} is a {store['architecture']} model, which this hsitool lacks. Upgrade hsitool.")
    data = (store.path / WEIGHTS).read_bytes()
    if hashlib.sha256(data).hexdigest() != store["weights_sha256"]:
        raise HsiError(f"{store.path / WEIGHTS} is truncated or changed. Copy the model again.")
    with seeded(0):
        network = REGISTRY[store["architecture"]].build(
            store["bands"], len(store["classes"]), store["size"], **store["options"]
        )
    network.load_state_dict(safetensors.torch.load(data))
    return network.eval()
