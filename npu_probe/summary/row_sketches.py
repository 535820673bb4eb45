"""Row sketches and the best logits, for any device. It only enqueues. `rows.py` names their fields."""

import torch
import torch.nn.functional as F

from npu_probe.summary import chips, constants, paths, rows, streams
from npu_probe.summary.transfer import Snapshot, snapshot

_CHUNK = 2**22  # elements, which bounds the scratch memory
_MOST_RANKED_ROWS = 256  # of more, only the last of each sequence keeps its best logits,
_FEW_BEST = 32  # and only so many, because every row has room for them


def enqueue_rows(tensor: torch.Tensor) -> Snapshot:
    """The sketch of each row, as float32: by one launch of the Triton kernel, or else by operators."""
    tensor, device = chips.unblocked(tensor), tensor.device
    launch = None if tensor.is_cpu else paths.triton_launch(tensor, None, rows=True)
    if launch is None:
        return snapshot(sketch_rows(tensor))
    results = torch.empty(launch.nbytes, dtype=torch.uint8, device=device)
    launch.run(tensor, results, constants.constants_for(device))
    return Snapshot(results, streams.mark(device), launch.row_sketches)


def sketch_rows(tensor: torch.Tensor) -> torch.Tensor:
    """It is no matrix product, because TF32 or HF32 would round that."""
    if tensor.dim() == 4:
        return torch.cat([sketch_rows(each.flatten(2).flatten(0, 1)) for each in (tensor, tensor.transpose(1, 2))])
    width = tensor.shape[-1]
    signs = constants.constants_for(tensor.device).column_signs
    signs = signs.repeat(-(-width // len(signs)))[:width]
    parts = [_sketch(part.float(), signs) for part in _chunks(tensor)]
    return torch.cat(parts).view(*tensor.shape[:-1], rows.FIELDS)


def _chunks(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    width = tensor.shape[-1]
    return tensor.reshape(-1, width).chunk(-(-tensor.numel() // _CHUNK))


def _sketch(x: torch.Tensor, signs: torch.Tensor) -> torch.Tensor:
    is_covered = rows.covered(x)
    kept = x.masked_fill(~is_covered, 0.0)
    sums = F.pad(kept * signs, (0, -x.shape[1] % rows.SUMS)).view(len(x), -1, rows.SUMS).sum(1)
    counts = (flags.sum(1, dtype=torch.float32) for flags in (x.isnan(), ~is_covered))
    return torch.cat([sums, torch.stack([kept.norm(dim=1), kept.amin(1), kept.amax(1), *counts], 1)], 1)


def best_logits(logits: torch.Tensor, ids: torch.Tensor | None) -> torch.Tensor:
    """Enough of each row to tell the log-probability of the next token, if that is among `ids` or a likely one."""
    logits = chips.unblocked(logits)
    leading, vocabulary = logits.shape[:-1], logits.shape[-1]
    first = 0 if leading.numel() <= _MOST_RANKED_ROWS or leading[-1] == 1 else -1
    count = min(_FEW_BEST if first else rows.MOST_BEST, vocabulary)
    kept = torch.full((*leading, rows.BEST + 2 * count), -1.0, dtype=torch.float32, device=logits.device)
    kept[..., rows.TOTAL] = torch.cat([part.float().logsumexp(1) for part in _chunks(logits)]).view(leading)
    if ids is not None and leading.numel() == ids.numel():
        following = (
            ids.to(logits.device, non_blocking=True)
            .reshape(-1)
            .roll(-1)
            .clamp(0, vocabulary - 1)
            .long()
            .view(*leading, 1)
        )
        kept[..., rows.NEXT_TOKEN] = following.squeeze(-1)
        kept[..., rows.NEXT_LOGIT] = logits.gather(-1, following).squeeze(-1)
    values, tokens = logits[..., first:, :].float().topk(count, sorted=False)
    kept[..., first:, rows.BEST :] = torch.cat([tokens.float(), values], -1)
    return kept
