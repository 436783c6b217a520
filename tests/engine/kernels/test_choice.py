"""Which kernels run: the best that are built, the ones asked for, or torch with a warning."""

import sys

import pytest
import torch

from orchestrator.engine import kernels, native
from orchestrator.spec.errors import BadInputError
from tests.engine.kernels.backends import built_extension, running_on
from tests.engine.oracle import check_every_path
from tests.engine.replica import configure, running


def lose_extension():
    native.extension.cache_clear()
    sys.modules["orchestrator.engine._native"] = None


@pytest.fixture(autouse=True)
def _choose_anew(monkeypatch):
    monkeypatch.delenv(native.CHOICE_VARIABLE, raising=False)
    native.extension.cache_clear()
    yield
    native.extension.cache_clear()


def test_without_the_extension_the_engine_warns_and_is_still_right(tiny, monkeypatch):
    oracle = tiny("llama")
    config = configure(oracle.checkpoint, "tp=2,dcp=2", num_blocks=8)
    monkeypatch.setitem(sys.modules, "orchestrator.engine._native", None)
    with (
        pytest.warns(RuntimeWarning, match="Install a C..17 compiler"),
        running(config, prepare=lose_extension) as replica,
    ):
        check_every_path(replica, oracle)


def test_the_widest_vectors_are_the_default():
    best = built_extension().instruction_sets()[0]
    assert native.extension().panel_width() == {"avx2": 16, "portable": 8}.get(best, 32)
    pairs = {"avx512_bf16": torch.bfloat16, "avx512_vnni": torch.int16, "avx2": torch.int16}
    assert native.pair_dtype() == pairs.get(best)


def test_an_unknown_choice_names_the_known_ones(monkeypatch):
    built_extension()
    monkeypatch.setenv(native.CHOICE_VARIABLE, "sse9")
    with pytest.raises(BadInputError, match=r"choose one of .*portable, .*torch"):
        native.extension()


def test_a_weight_packed_for_other_vectors_is_refused():
    if built_extension().instruction_sets() == ["portable"]:
        pytest.skip("This processor has one instruction set.")
    product = kernels.Linear(torch.zeros(4, 8))
    with running_on("portable"):
        native.extension()
        with pytest.raises(ValueError, match="another instruction set"):
            product(torch.zeros(1, 8))
