"""The layer that personalizes an encoder for one sensor.

Dirt, reflections and the finger's rim add similar components to the vein maps of all fingers, at similar positions.
Convolutions cannot learn a position, so fine-tuning removes little of them.
"""

import math

import torch
from torch import Tensor, nn

from fvedge.runtime.inference import MAP_SHAPE
from fvedge.training.models.whitening import restore_energy

COMPONENT_COUNT = 16  # 48 and 128 gave the same validation errors on three synthetic sensors


class SensorFilter(nn.Module):
    """Attenuates the dominant components of one sensor's vein maps. It is the identity until `fit` is called.

    It subtracts no mean, which would make all fingers similar once the sensor is cleaned.
    """

    basis: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("basis", torch.zeros(COMPONENT_COUNT, math.prod(MAP_SHAPE)))

    @torch.no_grad()
    def fit(self, maps: Tensor) -> None:
        """Fit the filter to more than COMPONENT_COUNT maps, (N, *MAP_SHAPE).

        A component that is no stronger than the first excluded one is not attenuated.
        """
        samples = maps.flatten(1)
        energies, coefficients = torch.linalg.eigh(samples @ samples.T)  # in ascending order
        energies = energies[-COMPONENT_COUNT - 1 :].clamp(min=1e-6)
        attenuations = 1 - energies[0] / energies[1:]
        self.basis.copy_((coefficients[:, -COMPONENT_COUNT:] * (attenuations / energies[1:]).sqrt()).T @ samples)

    def forward(self, maps: Tensor) -> Tensor:
        """Filter maps of shape (N, *MAP_SHAPE), and preserve their norms."""
        pattern = maps.flatten(1) @ self.basis.T @ self.basis
        return restore_energy(maps - pattern.view(-1, *MAP_SHAPE), maps)
