"""HybridSN: three 3-D convolutions, a 2-D one and a perceptron, over principal components."""

from torch import nn

from hsitool.models.network import PatchNetwork
from hsitool.models.registry import Schedule, register
from hsitool.models.scaling import Components
from hsitool.models.spectral_layers import FirstConv3d, Volume, Whole
from hsitool.models.winograd import Conv3x3


@register("hybridsn", Schedule(epochs=100, batch_size=256, lr=1e-3), size=25, smallest=9)
class HybridSN(PatchNetwork):
    """3-D and then 2-D convolutions over principal components."""

    takes_float16 = True

    def __init__(self, bands: int, classes: int, size: int, *, components: int = 30) -> None:
        scale, relu = Components(bands, components, least=13), nn.ReLU(inplace=True)
        trunk = [
            Volume(1, FirstConv3d(8, 7), relu),
            Volume(8, nn.Conv3d(8, 16, (3, 3, 5)), relu),
            Volume(16, nn.Conv3d(16, 32, 3), relu),
            nn.Sequential(Conv3x3(32 * (scale.channels - 12), 64), relu),
            Whole(64, 256, size - 8),  # the first fully connected layer
        ]
        head = [nn.Flatten(), nn.ReLU(), nn.Dropout(0.4), nn.Linear(256, 128), relu, nn.Dropout(0.4)]
        super().__init__(size, scale, trunk, [*head, nn.Linear(128, classes)])
        for layer in self.modules():  # as in Keras, where the paper was written
            if isinstance(layer, nn.Conv3d | nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.xavier_uniform_(layer.weight.flatten(1) if isinstance(layer, Whole) else layer.weight)
                nn.init.zeros_(layer.bias)
