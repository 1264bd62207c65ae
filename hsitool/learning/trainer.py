"""The training loop."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from hsitool import progress
from hsitool.errors import HsiError
from hsitool.learning.augmentation import recoloured
from hsitool.learning.devices import placed, pool_bytes, replayed, reusing_memory
from hsitool.learning.engine import SharedStep
from hsitool.learning.losses import LOSSES, Loss
from hsitool.learning.pool import Pool
from hsitool.learning.probe import fit_head
from hsitool.learning.tiles import Tile
from hsitool.learning.validation import Validation
from hsitool.models.fusion import normalised
from hsitool.models.network import Classifier, Network, PatchNetwork, Segmenter, Solved
from hsitool.models.registry import Schedule

SCALING_PIXELS = 20_000
FEWEST_OF_A_CLASS = 50
NORM_PIXELS = 24_000
CPU_PIECE_PIXELS = 1 << 19
FROZEN_CROPS = 4
MASK_SPACING = 61  # of the pixels that crops are drawn around


@dataclass
class Trainer:
    network: Network
    schedule: Schedule  # with `epoch_size`, `augment` and a tile network's `crop` already settled
    counts: list[int]  # training pixels of each class
    device: torch.device
    rng: np.random.Generator
    is_scaled: bool = False  # the network comes from another training, whose scaling its weights rely on

    def fit(self, training: list[Tile], validation: list[Tile]) -> dict[str, list[float]]:
        """Train the network in place, and return the curves, with a value for each epoch."""
        network, schedule = self.network, self.schedule
        budget = pool_bytes(self.device)
        pool = self._pool(training, budget)
        pixels = self.rng.permutation(_targets(pool))[:SCALING_PIXELS]
        if isinstance(network, Classifier):  # its targets are only the tiles' middles
            pixels = self.rng.integers(pool.values[:, 0].numel(), size=SCALING_PIXELS)
        if not self.is_scaled:
            network.fit(pool.cut(pool.samples(pixels, (1, 1)), (1, 1))[0].flatten(1).cpu())
        pool.encode(placed(network, self.device).encode)
        side = schedule.crop or 2 * network.reach + 1
        held_out = self._validation(validation, budget // 2, side) if validation else None
        if isinstance(network, Solved):
            network.solve(*self._spectra(pool, len(training)), seed=int(self.rng.integers(1 << 32)))
            return {"validation_accuracy": [held_out.accuracy()]} if held_out else {}

        shape = min(side, pool.shape[0]), min(side, pool.shape[1])
        if isinstance(network, Classifier) and not any(w.requires_grad for w in network.features.parameters()):
            progress.log.info("the backbone is frozen, so its head is fitted at one go, without epochs or augmentation")
            loss = fit_head(network, self._once(pool, len(training), shape), Loss(schedule, self.counts, self.device))
            return {"loss": [loss]} | ({"validation_accuracy": [held_out.accuracy()]} if held_out else {})
        batch_size = max(
            min(schedule.batch_size, schedule.epoch_size), 1 if network.dense and shape != (1, 1) else 2
        )  # for BatchNorm
        steps = math.ceil(schedule.epoch_size / batch_size)
        for conv, _ in normalised(network):  # BatchNorm cancels these, and magnifies the rounding errors left
            if conv.bias is not None:
                conv.bias.requires_grad_(False).zero_()
        lr = torch.tensor(float(schedule.lr), device=self.device)
        run = replayed(self._step(pool, shape, batch_size, lr), self.device)
        # Tiles are few to a pool, which is therefore refilled as soon as they have been seen.
        per_fill, is_tiled = steps, isinstance(network, Classifier | Segmenter)
        if is_tiled and not pool.is_whole:
            per_fill = max(1, len(pool.values) * (pool.core.size // side**2 if network.dense else 1) // batch_size)
        norm_steps = max(8, min(steps // 4, 50) if is_tiled else NORM_PIXELS // (batch_size * side**2))
        curves: dict[str, list[float]] = {"loss": []} | ({"validation_accuracy": []} if held_out else {})
        best = None
        with progress.track("training", schedule.epochs * steps) as advance, reusing_memory():
            for epoch in range(schedule.epochs):
                network.train()
                total = torch.zeros((), device=self.device)
                for number in range(steps):
                    if number % per_fill == 0:
                        if (epoch or number) and not pool.is_whole:
                            pool.refill()
                        batches = self._draw(pool, per_fill * batch_size, shape).view(per_fill, batch_size, 3)
                    lr.fill_(schedule.lr * schedule.rate(epoch + (number + 0.5) / steps, schedule.epochs))
                    total += run(batches[number % per_fill])
                    advance(1)
                curves["loss"].append(total.item() / steps)
                if not math.isfinite(curves["loss"][-1]):
                    raise HsiError(f"training diverged in epoch {epoch + 1}. Use a lower --lr than {schedule.lr:g}.")
                if (held_out and schedule.keep_best) or epoch == schedule.epochs - 1:
                    pieces = self._pieces(batch_size, math.prod(shape))
                    chosen = [piece for samples in batches[:norm_steps] for piece in samples.tensor_split(pieces)]
                    _update_norms(network, (pool.cut(samples, shape)[0] for samples in chosen[:norm_steps]))
                if held_out:
                    curves["validation_accuracy"].append(accuracy := held_out.accuracy())
                    if schedule.keep_best and accuracy >= max(curves["validation_accuracy"]):
                        best = {name: tensor.clone() for name, tensor in network.state_dict().items()}
                    if schedule.patience and epoch - np.argmax(curves["validation_accuracy"]) >= schedule.patience:
                        progress.log.info(f"stopping after epoch {epoch + 1}, since validation no longer improves")
                        break
        if best:
            network.load_state_dict(best)
        return curves

    def _pool(self, tiles: list[Tile], budget: int) -> Pool:
        spacing = MASK_SPACING if isinstance(self.network, Segmenter) else 1
        return Pool(tiles, self.network.outside, budget, self.device, self.rng, spacing)

    def _step(self, pool: Pool, shape: tuple[int, int], batch_size: int, lr: Tensor) -> Callable[[Tensor], Tensor]:
        network, schedule, on_cuda = self.network, self.schedule, self.device.type == "cuda"
        criterion = Loss(schedule, self.counts, self.device)
        own = None if schedule.loss in LOSSES else network.objective()
        groups = [*network.parameter_groups(), *([(placed(own, self.device).parameters(), 1.0)] if own else [])]
        optimizer = torch.optim.AdamW(
            [{"params": weights, "lr": lr * factor} for weights, factor in groups],
            betas=schedule.betas,
            weight_decay=schedule.weight_decay,
            fused=True,
            capturable=on_cuda,
        )
        shared = None
        if isinstance(network, PatchNetwork) and not schedule.augment:
            shared = SharedStep(network, pool.values, batch_size)

        pieces = self._pieces(batch_size, math.prod(shape))

        def backward(samples: Tensor) -> Tensor:
            with torch.autocast("cuda", torch.bfloat16, enabled=on_cuda, cache_enabled=False):
                if shared and shared.layers:
                    outputs, targets = [shared(pool.values, samples[:, 0])], pool.middles(samples, shape[0])
                else:
                    x, targets = pool.examples(samples, shape, dense=self.network.dense)
                    x = recoloured(x) if "colour" in schedule.augment else x
                    outputs = network.supervised(x)
                loss = own(outputs, targets, x) if own else None
            loss = (criterion(outputs, targets) if loss is None else loss) * (len(samples) / batch_size)
            loss.backward()
            return loss.detach()

        def step(samples: Tensor) -> Tensor:
            optimizer.zero_grad()
            loss = torch.stack([backward(piece) for piece in samples.tensor_split(pieces)]).sum()
            for group, (_, factor) in zip(optimizer.param_groups, groups, strict=True):
                group["lr"].copy_(lr * factor)
            optimizer.step()
            return loss

        return step

    def _once(self, pool: Pool, tiles: int, shape: tuple[int, int]) -> Iterator[tuple[Tensor, Tensor]]:
        """Batches that hold each tile once, or a few crops of each picture that is larger."""
        crops = 1 if pool.shape == shape and not pool.roams else FROZEN_CROPS
        fills = math.ceil(min(tiles, self.schedule.epoch_size) / len(pool.values)) * crops
        with progress.track("features", fills * len(pool.values)) as advance:
            for turn in range(fills):
                if turn and not pool.is_whole:
                    pool.refill()
                for samples in pool.samples(_targets(pool), shape, ["crops"]).split(self.schedule.batch_size):
                    yield pool.examples(samples, shape, dense=self.network.dense)
                    advance(len(samples))

    def _spectra(self, pool: Pool, tiles: int) -> tuple[Tensor, Tensor]:
        """About `epoch_size` spectra from the whole study, and their targets. Rare classes are kept whole."""
        counts = np.array(self.counts)
        chance = np.maximum(self.schedule.epoch_size / counts.sum(), FEWEST_OF_A_CLASS / counts)
        found = []
        for turn in range(math.ceil(tiles / len(pool.values))):
            if turn:
                pool.refill()
            pixels = pool.pixels[self.rng.random(len(pool.pixels)) < chance[pool.classes(pool.pixels)]]
            found.append(pool.examples(pool.samples(pixels, (1, 1)), (1, 1), dense=self.network.dense))
        spectra, targets = map(torch.cat, zip(*found, strict=True))
        if len(targets.unique()) < len(counts):
            raise HsiError("the training pixels of a class hold no valid value. Check the cubes' blank.")
        return spectra.flatten(1), targets

    def _draw(self, pool: Pool, count: int, shape: tuple[int, int]) -> Tensor:
        pixels = _targets(pool)
        if self.schedule.balance:
            chance = (np.array(self.counts) ** -self.schedule.balance)[pool.classes(pixels)]
            pixels = self.rng.choice(pixels, count, p=chance / chance.sum())
        else:  # without repeats, but for filling up the last batch
            pixels = np.resize(self.rng.choice(pixels, min(count, len(pixels)), replace=False), count)
        return pool.samples(pixels, shape, self.schedule.augment)

    def _validation(self, tiles: list[Tile], budget: int, side: int) -> Validation | None:
        batch_size = self.schedule.batch_size
        batch_size = 8 * batch_size if self.device.type == "cuda" else batch_size // self._pieces(batch_size, side**2)
        found = Validation(self.network, tiles, partial(self._pool, budget=budget), side, batch_size, self.rng)
        return None if found.is_empty else found

    def _pieces(self, batch_size: int, pixels: int) -> int:
        """A CPU takes a large batch in pieces: SR-CAGnet's would need 23 GB at one go."""
        return (
            1 if self.device.type == "cuda" else max(1, min(batch_size * pixels // CPU_PIECE_PIXELS, batch_size // 2))
        )


def _update_norms(network: Network, encoded: Iterable[Tensor]) -> None:
    """BatchNorm's running means lag far behind the weights when an epoch has few steps."""
    holder = nn.ModuleList(layer for layer in network.modules() if layer.training and not any(layer.children()))
    holder.forward = network.supervised
    torch.optim.swa_utils.update_bn(encoded, holder)


def _targets(pool: Pool) -> np.ndarray:
    if not len(pool.pixels):
        raise HsiError("the training pixels hold no valid value. Check the cubes' blank, and `hsitool info`.")
    return pool.pixels
