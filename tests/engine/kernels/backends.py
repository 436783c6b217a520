import importlib
from contextlib import contextmanager

import pytest
import torch

from orchestrator.engine import native
from tests import components


def built_extension():
    try:
        return importlib.import_module("orchestrator.engine._native")
    except ImportError:
        components.missing("Build the native extension: python setup.py build_ext --inplace")


@contextmanager
def running_on(name):
    if name != "torch" and name not in built_extension().instruction_sets():
        pytest.skip(f"This processor has no {name}.")
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(native.CHOICE_VARIABLE, name)
        native.extension.cache_clear()
        try:
            yield name
        finally:
            native.extension.cache_clear()
