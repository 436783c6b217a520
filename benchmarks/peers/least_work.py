"""What a dense GQA model's run must read and multiply, whichever engine and layout served it."""

from orchestrator.bench import Run
from orchestrator.spec import weights
from orchestrator.spec.layout import Layout
from orchestrator.spec.model import GroupedAttention, ModelShape
from orchestrator.spec.split import Shard

_NUMBER_BYTES = 2


def flops(model: ModelShape, run: Run) -> float:
    """Of the tokens that were not cached. Attention counts only the pairs that a query sees."""
    head, total = model.vocab_size * model.hidden_size, 0.0
    query_numbers = sum(mixer.query_heads * mixer.head_dim for mixer in _attentions(model))
    for sample in run.samples:
        start, end = sample.cached_tokens or 0, sample.prompt_tokens + sample.output_tokens - 1
        attention = 2 * query_numbers * (start + end + 1) / 2
        total += (end - start) * (_layer_parameters(model) + attention)
        total += sample.output_tokens * head
    return 2 * total


def step_bytes(model: ModelShape, run: Run) -> float:
    """Of one stream's average decode step: every weight, and the KV so far."""
    context = run.workload.input_len + run.workload.output_len / 2
    kv = 2 * context * sum(mixer.kv_heads * mixer.head_dim for mixer in _attentions(model))
    return _NUMBER_BYTES * (_layer_parameters(model) + model.vocab_size * model.hidden_size + kv)


def _attentions(model: ModelShape) -> list[GroupedAttention]:
    return [layer.mixer for layer in model.layers if isinstance(layer.mixer, GroupedAttention)]


def _layer_parameters(model: ModelShape) -> int:
    whole = Shard(Layout(), 0)
    return sum(sum(weights.layer_parameters(model, layer, whole)) for layer in model.layers)
