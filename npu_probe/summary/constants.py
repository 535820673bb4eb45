"""The tables that the torch operators need, kept on each device, and the operators that hash with them."""

import functools

import torch

from npu_probe.summary import chips, definition, streams
from npu_probe.summary.definition import BLOCK, PAGE


@functools.cache
def _host_tables(pinned: bool) -> tuple[torch.Tensor, ...]:
    arrays = definition.keys(), *definition.page_pattern(), definition.column_signs(), definition.packed_page_pattern()
    tables = tuple(map(torch.from_numpy, arrays))
    return tuple(table.pin_memory() for table in tables) if pinned else tables


class Constants:
    """About 1.4 MB on one device. Read-only, so every capture in the process shares them."""

    def __init__(self, device: torch.device) -> None:
        tables = _host_tables(device.type != "cpu" and streams.can_pin())
        tables = tuple(table.to(device, non_blocking=True) for table in tables)
        self.keys, self.order, self.signs, self.column_signs, self.packed_pattern = tables
        self.zeros = torch.zeros(8 * PAGE, dtype=torch.uint8, device=device)
        # A device may saturate where it should wrap around. A known answer shows that.
        self.trial = self.block_sums(self.order[:BLOCK].view(torch.uint8)) if chips.is_recent(device) else None

    def block_sums(self, data: torch.Tensor) -> torch.Tensor:
        """For whole blocks of bytes, each block's sum of products and sum of words, modulo 2^64."""
        words = (data.view(torch.int32).view(-1, BLOCK // 4) ^ self.keys).to(torch.int64)
        return torch.stack([(words[:, 0::2] * words[:, 1::2]).sum(1), words.sum(1)], 1)

    @functools.cached_property
    def hashes_exactly(self) -> bool:
        """Whether the trial gave the host's result. The first use reads from the device."""
        expected = constants_for(torch.device("cpu")).trial
        if self.trial is None or expected is None:
            return False
        with streams.aside(self.trial.device):
            return torch.equal(self.trial.cpu(), expected)


# One copy for each stream, because only the stream that uploaded a copy is sure to find it there.
_uploaded: dict[torch.device, dict[int | None, Constants]] = {}


def is_ready(device: torch.device) -> bool:
    """False inside a graph capture on a device that has no constants yet: pinning memory is illegal there."""
    return bool(_uploaded.get(device)) or not streams.is_capturing(device)


def constants_for(device: torch.device) -> Constants:
    copies = _uploaded.setdefault(device, {})
    stream = streams.current_id(device)
    if stream not in copies:
        if streams.is_capturing(device):
            return next(iter(copies.values()))  # a capture begins by waiting for the whole device
        with torch.inference_mode(False):
            copies[stream] = Constants(device)
    return copies[stream]
