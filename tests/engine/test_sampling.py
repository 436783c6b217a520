import math

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from orchestrator.engine.sampling import Sampler
from orchestrator.spec.errors import BadInputError
from orchestrator.spec.generation import Request, Sampling

VOCAB = 600
LOGITS = np.random.default_rng(0).normal(0, 2.5, VOCAB).astype(np.float32)


def sampler(prompt=(0,), generated=(), **sampling):
    request = Request("id", prompt, Sampling(**{"max_tokens": 1} | sampling), generated)
    return Sampler(request, VOCAB)


def draws(count, logits=LOGITS, **sampling):
    chooser = sampler(**sampling)
    return [chooser.sample(logits, range(position)).id for position in range(count)]


@pytest.mark.parametrize(
    ("sampling", "warpers"),
    [
        ({}, []),
        ({"temperature": 0.7, "top_k": 20}, [("Temperature", 0.7), ("TopK", 20)]),
        ({"temperature": 1.3, "top_p": 0.6}, [("Temperature", 1.3), ("TopP", 0.6)]),
        ({"min_p": 0.05, "top_k": 15, "top_p": 0.9}, [("MinP", 0.05), ("TopK", 15), ("TopP", 0.9)]),
    ],
)
def test_draws_follow_transformers_distribution(sampling, warpers):
    scores = torch.tensor(LOGITS, dtype=torch.float64)[None]
    for name, value in warpers:
        scores = getattr(transformers, f"{name}LogitsWarper")(value)(None, scores)
    expected = 3000 * scores.softmax(-1)[0].numpy()
    counts = np.bincount(draws(3000, seed=1, **sampling), minlength=VOCAB)

    assert not counts[expected == 0].any()
    common = expected >= 10
    assert counts[common].all()
    bins = [[*x[common], x[~common].sum() + 1e-9] for x in (counts, expected)]
    assert chisquare(*bins).pvalue > 0.01


def test_a_draw_depends_on_the_seed_and_the_position_alone():
    first = draws(200, seed=-3)
    assert sampler(seed=-3).sample(LOGITS, range(150)).id == first[150]
    assert draws(200, seed=4) != first
    assert draws(200) != draws(200)
    rounded_otherwise = LOGITS + np.random.default_rng(1).normal(0, 1e-5, VOCAB).astype(np.float32)
    assert draws(200, rounded_otherwise, seed=-3) == first


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        ({}, [0, 0, 0, 0]),
        ({"logit_bias": ((2, 1.5),)}, [2, 2, 2, 2]),
        ({"presence_penalty": 0.7}, [0, 1, 0, 0]),
        ({"frequency_penalty": 0.4}, [0, 0, 1, 0]),
        ({"frequency_penalty": 0.4, "generated": (0, 0)}, [1, 0, 1, 2]),
        # Only this one counts the prompt, which is token 0.
        ({"repetition_penalty": 2}, [1, 2, 0, 0]),
    ],
)
def test_bias_and_penalties(sampling, expected):
    logits = np.array([3, 2.5, 2] + [0] * (VOCAB - 3), dtype=np.float32)
    assert draws(4, logits, temperature=0, **sampling) == expected
    assert logits[0] == 3


def test_logprobs_are_the_models_own():
    token = sampler(temperature=0.1, logit_bias=((5, 100),), logprobs=3).sample(LOGITS, ())
    expected = torch.tensor(LOGITS).log_softmax(0)
    assert (token.id, token.logprob) == (5, pytest.approx(expected[5].item(), abs=1e-5))
    ids, logprobs = zip(*token.top_logprobs, strict=True)
    assert list(ids) == expected.topk(3).indices.tolist()
    assert logprobs == pytest.approx(expected.topk(3).values.tolist(), abs=1e-5)


any_number = st.floats(allow_nan=False)


@pytest.mark.filterwarnings("error")
@given(
    st.fixed_dictionaries(
        {},
        optional={
            "temperature": st.floats(min_value=0),
            "top_p": st.floats(0, 1),
            "min_p": st.floats(0, 1),
            "top_k": st.integers(0, 10**30),
            "seed": st.integers(),
            "presence_penalty": any_number,
            "frequency_penalty": any_number,
            "repetition_penalty": st.floats(min_value=0, exclude_min=True),
            "logit_bias": st.tuples(st.tuples(st.integers(0, VOCAB - 1), any_number)),
            "logprobs": st.integers(0, 10**30),
        },
    ),
    st.lists(st.floats(width=32), min_size=1, max_size=3),
)
def test_no_extreme_breaks_it(sampling, pattern):
    chooser, logits = sampler(**sampling), np.resize(np.array(pattern, dtype=np.float32), VOCAB)
    for position in range(3):
        token = chooser.sample(logits, range(position))
        assert 0 <= token.id < VOCAB
        assert all(math.isfinite(logprob) for _, logprob in token.top_logprobs)


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 1e-300},
        {"top_p": 0},
        {"top_k": 1, "temperature": math.inf},
        {"min_p": 1},
    ],
)
def test_the_tightest_filters_are_greedy(sampling):
    assert set(draws(20, **sampling)) == {LOGITS.argmax()}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", 0),
        ("temperature", -1),
        ("temperature", math.nan),
        ("top_p", 1.5),
        ("top_k", -1),
        ("min_p", math.nan),
        ("presence_penalty", math.nan),
        ("frequency_penalty", math.nan),
        ("repetition_penalty", 0),
        ("logprobs", -1),
        ("logit_bias", ((VOCAB, 1.0),)),
        ("logit_bias", ((0, math.nan),)),
    ],
)
def test_a_meaningless_value_is_refused_by_name(name, value):
    with pytest.raises(BadInputError, match=name):
        sampler(**{name: value})
