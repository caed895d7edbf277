"""What a chunk costs. The planner chooses every cut and every stack from this."""

from __future__ import annotations

from typing import NamedTuple


class Device(NamedTuple):
    """A stage's nominal rates per second, which serve to compare chunks, and not to predict.

    Attributes:
        bytes: It is high, since a profile counts bytes before XLA fuses operations.
        spare_bytes: The room for activations.
    """

    flops: float
    bytes: float
    spare_bytes: int = 0

    @staticmethod
    def nominal(platform: str, count: int = 1, spare_bytes: int = 0) -> Device:
        """That many CPU cores or accelerators, taken together."""
        flops, nbytes = (5e10, 5e10) if platform == "cpu" else (5e13, 2e12)
        return Device(count * flops, count * nbytes, spare_bytes)


class ChunkProfile(NamedTuple):
    """The work of a run of layers or operations on one input, counted from its trace.

    Attributes:
        flops, backward_flops: Of the forward pass and, in training, of the backward pass.
        operations: How many the forward pass runs, those in loops included.
        activation_bytes: Its input and all that it computes from that, which bounds what it keeps.
        weight_bytes, read_bytes: The weights that it holds, and as much of them as it reads.
        sent_bytes: What it gives to the next chunk.
        measured_seconds: The time of a plain layer, which has no trace.
    """

    flops: float = 0
    backward_flops: float = 0
    operations: int = 0
    activation_bytes: int = 0
    weight_bytes: int = 0
    read_bytes: int = 0
    sent_bytes: float = 0
    measured_seconds: float = 0

    def forward_seconds(self, device: Device) -> float:
        """For one more microbatch in a program that reads the weights anyway."""
        return self.flops / device.flops + self.activation_bytes / device.bytes

    def seconds(self, device: Device) -> float:
        """For all its passes."""
        passes = 1 + (self.backward_flops / self.flops if self.flops else 0)
        forward = self.forward_seconds(device) + self.read_bytes / device.bytes
        return passes * forward + self.measured_seconds
