"""Networks to and from a model store."""

import hashlib
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from hsitool.errors import HsiError
from hsitool.learning.devices import seeded
from hsitool.models.network import Network
from hsitool.models.registry import REGISTRY, architectures
from hsitool.stores.model import WEIGHTS, ModelStore
from hsitool.stores.published import find_model
from hsitool.stores.store import PathLike


def save_weights(network: Network, folder: Path) -> str:
    """Write the weights and return their SHA-256."""
    data = safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()})
    (folder / WEIGHTS).write_bytes(data)
    return hashlib.sha256(data).hexdigest()


def load_model(path: PathLike) -> Network:
    """A trained model, by its path or registered name, as a `torch.nn.Module` in eval mode, on the CPU.

    It maps float32 (n, band, y, x), as stored in the cube, to logits in order of class id: (n, class) for a patch
    model and (n, class, y, x) for a dense one.
    """
    store = find_model(path)
    network = _build(store, len(store["classes"]), store["size"])
    weights = _read_weights(store)
    if network.blueprint and _differing(network.state_dict(), weights):
        version = network.blueprint.get("config", {}).get("transformers_version")
        raise HsiError(
            f"the weights of {store.path} do not fit the backbone that this transformers builds. "
            f"Install the version that trained it, {version}."
        )
    network.load_state_dict(weights)
    return network.eval()


def inherit(network: Network, parent: ModelStore, classes: int, size: int, *, same_classes: bool) -> None:
    """Give a new network its parent's weights and scaling. With other classes, the layers that count them stay new."""
    ours, theirs = network.state_dict(), _read_weights(parent)
    fresh: set[str] = set()
    if not same_classes:
        fresh = _differing(ours, _build(parent, classes + 1, size).state_dict())
        for name, layer in network.named_modules():
            own = {f"{name}.{key}" for key in layer.state_dict()}
            if own & fresh and not any(layer.children()):
                fresh |= own
    if _differing(ours, theirs) - fresh or (same_classes and theirs.keys() - ours.keys()):
        raise HsiError(
            f"the weights of {parent.path} fit patches of size {parent['size']}, and not of {size}. "
            f"Run patchify with --size {parent['size']}."
        )
    network.load_state_dict(ours | {name: theirs[name] for name in ours.keys() - fresh})


def arguments_of(store: ModelStore) -> dict[str, Any]:
    """The keyword arguments that build this model's network again, with no need for what it was first made from."""
    blueprint = store.attributes.get("blueprint")
    return store["options"] | ({"blueprint": blueprint} if blueprint else {})


def _differing(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> set[str]:
    return {name for name, tensor in ours.items() if name not in theirs or theirs[name].shape != tensor.shape}


def _build(store: ModelStore, classes: int, size: int) -> Network:
    if store["architecture"] not in REGISTRY and store["architecture"] not in architectures():
        raise HsiError(
            f"{store.path} is a {store['architecture']} model, which this hsitool lacks. "
            "Install the package that adds it, or upgrade hsitool."
        )
    with seeded(0):
        build = REGISTRY[store["architecture"]].forms[store["target"]].build
        return build(store["bands"], classes, size, **arguments_of(store))


def _read_weights(store: ModelStore) -> dict[str, Tensor]:
    data = (store.path / WEIGHTS).read_bytes()
    if hashlib.sha256(data).hexdigest() != store["weights_sha256"]:
        raise HsiError(f"{store.path / WEIGHTS} is truncated or changed. Copy the model again.")
    return safetensors.torch.load(data)
