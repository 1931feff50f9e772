"""Attention over a packed batch on a GPU. With no padding and no mask, it takes FlashAttention's kernel."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import varlen

from graftlm.lm.attention import KV, attend, causal_bias, hide

ALIGNMENT, WIDEST = 8, 128  # The kernel takes heads whose width is a multiple of the first.


class PackedLayout:
    """Lays each row's real source slots and its own tokens out one after the other. The host waits for none of it."""

    def __init__(self, mask: Tensor, count: int, source_mask: Tensor | None, dtype: torch.dtype) -> None:
        """`mask` [N, T] has `count` real tokens."""
        self.dtype, self.longest_query = dtype, mask.shape[1]
        real = mask if source_mask is None else torch.cat([source_mask, mask], 1)
        self.longest_key = real.shape[1]
        self.query_starts, self.key_starts = (functional.pad(x.sum(1).cumsum(0), (1, 0)).int() for x in (mask, real))
        if source_mask is not None:
            slots = source_mask.numel()
            places = torch.arange(slots, device=mask.device).view_as(source_mask)
            places = torch.cat([places, slots - 1 + mask.flatten().cumsum(0).view_as(mask)], 1)
            # Only the device knows how many slots are real, so the padding goes to the end instead of being dropped.
            order = (~real).flatten().int().argsort(stable=True)[: slots + count]
            self.places, self.real = places.flatten()[order], real.flatten()[order][:, None, None]

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        source: tuple[Tensor, Tensor] | None,
        offsets: Tensor | None,
        scale: float,
    ) -> Tensor:
        """Takes [1, H, M, Dh], the source's keys and values [N, Hk, S, Dh], and what is added to their scores [N, S].

        It returns [1, M, H, Dh].
        """
        width = query.shape[3]
        query, key, value = (part[0].transpose(0, 1).to(self.dtype) for part in (query, key, value))
        if source is not None:
            key, value = (
                torch.cat([slots.transpose(1, 2).flatten(0, 1).to(self.dtype), own])
                for slots, own in zip(source, (key, value), strict=True)
            )
            if offsets is not None:  # The kernel adds nothing to scores, so an offset is one more product of the heads.
                column = functional.pad(offsets.flatten() / scale, (0, len(query))).to(self.dtype)
                key = torch.cat([key, column[:, None, None].expand(-1, key.shape[1], 1)], 2)
                query, key = functional.pad(query, (0, ALIGNMENT), value=1.0), functional.pad(key, (0, ALIGNMENT - 1))
                value = functional.pad(value, (0, ALIGNMENT))
            # The kernel leaves rubbish in the gradients of the padding, which must not flow on.
            key, value = (part.index_select(0, self.places).where(self.real, 0.0) for part in (key, value))
        sizes = self.query_starts, self.key_starts, self.longest_query, self.longest_key
        output = varlen.varlen_attn(query, key, value, *sizes, scale=scale, window_size=(-1, 0), enable_gqa=True)
        return output[None, ..., :width]  # type: ignore[call-overload]


@cache
def is_exact(device: torch.device, dtype: torch.dtype) -> bool:
    """Tries whether the kernel runs on this GPU, and gives the outputs and gradients of plain attention."""
    if device.type != "cuda" or dtype not in (torch.float16, torch.bfloat16):
        return False
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cuda", enabled=False):
        try:
            pairs = zip(*_trial(device, dtype), strict=True)
            return all(torch.allclose(ours, plain, atol=0.1) for ours, plain in pairs)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError):  # The GPU or this version of torch is too old.
            return False


def _trial(device: torch.device, dtype: torch.dtype) -> list[list[Tensor]]:
    generator = torch.Generator().manual_seed(0)
    shapes = [(3, 4, 5, 16), *[(3, 2, 5, 16)] * 2, *[(3, 2, 4, 16)] * 2, (3, 4)]
    inputs = [torch.randn(shape, generator=generator).to(device).requires_grad_() for shape in shapes]
    query, key, value, source_keys, source_values, offsets = inputs
    mask = (torch.arange(5) < torch.tensor([[5], [0], [2]])).to(device)
    source_mask = torch.tensor([[1, 0, 1, 1], [1, 1, 0, 0], [0, 0, 0, 0]], dtype=torch.bool, device=device)
    target = KV(key, value, causal_bias(5, 5, None, device))
    plain = attend(query, target, KV(source_keys, source_values, (hide(source_mask) + offsets)[:, None]), 0.25)
    query, key, value = (part.transpose(1, 2)[mask].transpose(0, 1)[None] for part in (query, key, value))
    layout = PackedLayout(mask, 7, source_mask, dtype)
    ours = layout.attend(query, key, value, (source_keys, source_values), offsets, 0.25)
    outputs = ours[0].float(), plain.transpose(1, 2)[mask]
    return [[output, *torch.autograd.grad(output.square().sum() / 8, inputs)] for output in outputs]
