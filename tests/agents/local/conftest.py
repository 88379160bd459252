from functools import cache

import pytest
from support import tiny_models

from misclick.agents.local import LocalBackend
from misclick.agents.profiles import profile


@pytest.fixture(scope="session")
def get_checkpoint(tmp_path_factory):
    @cache
    def write_checkpoint(model_type, full_size):
        options = {"full_size": True, "dtype": "bfloat16"} if full_size else {}
        return tiny_models.write_checkpoint(tmp_path_factory.mktemp(model_type), model_type, **options)

    return lambda model_type, full_size=False: write_checkpoint(model_type, full_size)


@pytest.fixture
def create_backend(get_checkpoint):
    """A factory of backends with a tiny model and a short prompt. Keywords override the profile."""

    def create_tiny_backend(model_type="qwen2_5_vl", **overrides):
        defaults = {"system": "", "prefill": "(", "min_pixels": 1024, "max_tokens": 6, "processor": {}}
        return LocalBackend(
            get_checkpoint(model_type),
            profile(tiny_models.PROFILE_BY_MODEL_TYPE[model_type], **defaults | overrides),
            device="cpu",
        )

    return create_tiny_backend
