from functools import cache

import pytest


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny("llama", num_key_value_heads=1)` saves a small checkpoint, and gives its `Oracle`."""
    from tests.engine.checkpoints import random_model
    from tests.engine.oracle import Oracle

    @cache
    def build(model_type, **overrides):
        folder = tmp_path_factory.mktemp(model_type)
        lists = {key: list(value) for key, value in overrides.items() if type(value) is tuple}
        model = random_model(model_type, **overrides | lists)
        model.save_pretrained(folder)
        return Oracle(folder, model)

    return build
