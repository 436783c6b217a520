"""Small random checkpoints that read and write text, with SmolLM2's tokenizer."""

import shutil

from tests import components

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
SMOLLM_VOCABULARY = 49152


def save_tiny(folder, model_type="llama", **config):
    from tests.engine.checkpoints import random_model

    plain = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
    model = random_model(model_type, vocab_size=SMOLLM_VOCABULARY, **plain | config)
    model.save_pretrained(folder)
    source = components.checkpoint(components.SMOLLM)
    for name in _TOKENIZER_FILES:
        shutil.copy(source / name, folder)
    return folder


class Reference:
    """transformers on the same checkpoint, in float32."""

    def __init__(self, checkpoint):
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(checkpoint)
        self._model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
        self._model.requires_grad_(False)

    def logprobs(self, prompt, answer):
        """One row for each token of the answer, given those before it."""
        import torch

        tokens = torch.tensor([[*prompt, *answer[:-1]]])
        return self._model(tokens, logits_to_keep=len(answer)).logits[0].log_softmax(-1)
