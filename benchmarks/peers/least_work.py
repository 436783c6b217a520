"""What a dense GQA model must read and multiply for a load, whichever engine serves it."""

from orchestrator.bench import Load
from orchestrator.spec import weights
from orchestrator.spec.layout import Layout
from orchestrator.spec.model import GroupedAttention, ModelShape
from orchestrator.spec.split import Shard

_NUMBER_BYTES = 2


def flops(model: ModelShape, load: Load) -> float:
    """With every passage and reply computed once. Attention counts the pairs that a query sees."""
    query_numbers = sum(mixer.query_heads * mixer.head_dim for mixer in _attentions(model))
    computed: set[str | None] = set()
    tokens = pairs = outputs = 0.0
    for conversation in load.conversations(seed=0):
        start = 0
        for turn in conversation.turns:
            is_last = turn is conversation.turns[-1]
            for name, count in *turn.passages, (None, turn.output_len - is_last):
                if name is None or name not in computed:
                    tokens += count
                    pairs += count * (start + (count + 1) / 2)
                computed.add(name)
                start += count
            outputs += turn.output_len
    products = tokens * _layer_parameters(model) + outputs * model.vocab_size * model.hidden_size
    return 2 * (products + 2 * pairs * query_numbers)


def step_bytes(model: ModelShape, load: Load) -> float:
    """Of one stream's average decode step: every weight, and the KV so far."""
    context = load.workload.input_len + load.workload.output_len / 2
    kv = 2 * context * sum(mixer.kv_heads * mixer.head_dim for mixer in _attentions(model))
    return _NUMBER_BYTES * (_layer_parameters(model) + model.vocab_size * model.hidden_size + kv)


def _attentions(model: ModelShape) -> list[GroupedAttention]:
    return [layer.mixer for layer in model.layers if isinstance(layer.mixer, GroupedAttention)]


def _layer_parameters(model: ModelShape) -> int:
    whole = Shard(Layout(), 0)
    return sum(sum(weights.layer_parameters(model, layer, whole)) for layer in model.layers)
