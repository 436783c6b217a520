"""Matrix products that keep weights in their stored type and accumulate in float32."""

from torch import Tensor

from orchestrator.engine.kernels import reference


class Linear:
    """`x @ weight.T + bias`, for a float32, bfloat16 or float16 `weight` of `[out, in]`.

    A `weight` of `[groups, out, in]` maps `[rows, groups, in]` to `[rows, groups, out]`.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.out_features, self.in_features = weight.shape[-2:]
        self._weight = weight
        self._bias = None if bias is None else bias.float()

    @property
    def nbytes(self) -> int:
        return self._weight.nbytes + (0 if self._bias is None else self._bias.nbytes)

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        result = reference.linear(x, self._weight, self._bias)
        return result if out is None else out.copy_(result)

    def embed(self, ids: Tensor, out: Tensor | None = None) -> Tensor:
        """Rows of the weight as float32. An id outside it, which another rank holds, gives 0."""
        held = (ids >= 0) & (ids < self.out_features)
        if out is None:
            out = self._weight.new_empty(len(ids), self.in_features).float()
        out.zero_()[held] = self._weight[ids[held]].float()
        return out
