"""The flags for callers, on a real server."""

import json

import pytest

from tests.support.server import KEY, serving


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--share-between-callers"]], ids=["apart", "shared"])
def test_each_key_is_a_caller(models, flags, backend):
    with serving("--target", models.target, "--api-key", "one", "--api-key", "two", *flags, backend=backend) as server:

        def cached_tokens(key):
            _, _, text = server.request("/v1/completions", {"prompt": [5] * 40}, key)
            return json.loads(text)["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert [cached_tokens(key) for key in ("one", "two", "one")] == [0, 32 if flags else 0, 32]
        assert server.request("/v1/models", key=KEY)[0] == 401  # The flag replaces RAYSPEC_API_KEY.
