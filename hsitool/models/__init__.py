"""The registry and the networks. Importing a network's module registers it."""

from hsitool.models import hsinet, inception_fsca

__all__ = ["hsinet", "inception_fsca"]
