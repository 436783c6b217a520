"""Published checkpoints, in float32, against transformers."""

import pytest
import torch
from transformers import AutoTokenizer

from tests import components
from tests.engine.oracle import Oracle, check_every_path
from tests.engine.replica import started

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = (
    "A lighthouse keeper on a northern island kept a careful log of every ship that passed. In "
    "winter the sea froze along the shore, and the supply boat came only twice a month. She "
    "learned to mend the lamp, to read the clouds, and to bake bread from whatever flour was "
    "left. One night in February a fishing boat ran onto the rocks, and she rowed out alone to "
    "bring its crew of four ashore. They stayed nine days, until the wind dropped, and taught her "
    "three songs and a card game. Years later, when the light was made automatic, she moved to "
    "the mainland and wrote a book about weather, which sailors still keep beside their charts."
)


class TextOracle(Oracle):
    def __init__(self, checkpoint):
        super().__init__(checkpoint)
        self.tokenizer = AutoTokenizer.from_pretrained(checkpoint)
        self._text = self.tokenizer.encode(TEXT)
        chat = [{"role": "user", "content": "Why is the sky blue?"}]
        self.question = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True)
        question = torch.tensor([self.question["input_ids"]])
        answer = self.model.generate(question, do_sample=False, max_new_tokens=16)
        self.answer = answer[0, question.shape[1] :].tolist()

    def prompt(self, length, seed):
        return tuple(self._text[7 * seed :][:length])


def check(oracle, layout):
    with started(oracle.checkpoint, layout, num_blocks=8) as replica:
        check_every_path(replica, oracle)
        (answer,) = replica.generate([oracle.question["input_ids"]], len(oracle.answer))
    assert answer.ids == oracle.answer


@pytest.fixture(scope="module")
def smollm_oracle(smollm):
    return TextOracle(smollm)


@pytest.mark.parametrize("layout", ["tp=1", "tp=2", "tp=2,dcp=2", "tp=4,dcp=4", "tp=6,dcp=2"])
def test_smollm(smollm_oracle, layout):
    check(smollm_oracle, layout)


@pytest.mark.slow
def test_granite_with_experts():
    check(TextOracle(components.checkpoint(GRANITE)), "tp=2,dcp=2,ep=2")
