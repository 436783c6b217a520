"""Every kernel in plain torch: the oracle for the native versions, and their fallback."""

import torch
from torch import Tensor
from torch.nn import functional


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.dim() == 3:
        return torch.einsum("rgi,goi->rgo", x, weight.float())
    return functional.linear(x, weight.float(), bias)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def silu_and_mul(gate_up: Tensor) -> Tensor:
    width = gate_up.shape[-1] // 2
    return functional.silu(gate_up[..., :width]) * gate_up[..., width:]


def rope(x: Tensor, cos_sin: Tensor, interleaved: bool) -> None:
    half = cos_sin.shape[1] // 2
    cos, sin = cos_sin[:, None, :half], cos_sin[:, None, half:]
    if interleaved:
        first, second = x[..., 0 : 2 * half : 2], x[..., 1 : 2 * half : 2]
    else:
        first, second = x[..., :half], x[..., half : 2 * half]
    rotated = first * cos - second * sin, second * cos + first * sin
    first.copy_(rotated[0])
    second.copy_(rotated[1])


def attend(query: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float) -> Tensor:
    """Partial attention of `[rows, heads, dim]` over `[tokens, kv_heads, dim]`.

    `visible` is `[rows, tokens]`. The result's last column is the LSE.
    """
    grouped = query.unflatten(1, (keys.shape[1], -1))
    scores = torch.einsum("rkgd,tkd->rkgt", grouped, keys) * scale
    scores.masked_fill_(~visible[:, None, None], -torch.inf)
    weights, lse = _softmax_with_lse(scores, dim=-1)
    output = torch.einsum("rkgt,tkd->rkgd", weights, values)
    return torch.cat([output, lse], dim=-1).flatten(1, 2)


def merge_attention(partials: Tensor) -> Tensor:
    weights, lse = _softmax_with_lse(partials[..., -1:], dim=0)
    return torch.cat([(partials[..., :-1] * weights).sum(0), lse[0]], dim=-1)


def _softmax_with_lse(scores: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Where every score is -inf the weights are 0, not NaN."""
    lse = scores.logsumexp(dim, keepdim=True)
    return (scores - lse.masked_fill(lse == -torch.inf, 0)).exp(), lse
