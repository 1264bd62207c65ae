"""The model store: what a network is, what it has seen, and its weights."""

from pathlib import Path

import numpy as np

from hsitool.stores.facts import Signature
from hsitool.stores.store import Store

WEIGHTS = "weights.safetensors"


class ModelStore(Store):
    kind = "model"

    @property
    def identity(self) -> str:
        # One recipe gives other weights on another device, and their predictions are not interchangeable.
        return f"{self['recipe']}-{self['weights_sha256'][:16]}"

    @property
    def signature(self) -> Signature:
        return Signature(self["bands"], self["wavelengths_nm"], self["pixel_size_um"], self["preprocessing"])

    @property
    def patch_set_path(self) -> Path:
        return self.follow(self["patch_set"]["path"])

    def seen(self, fingerprint: str | None) -> np.ndarray | None:
        """The part of each pixel, if this image was in the model's patch set."""
        for number, image in enumerate(self["images"]):
            if image["fingerprint"] == fingerprint:
                return self.read(f"seen/{number}")
        return None
