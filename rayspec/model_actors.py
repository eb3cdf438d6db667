"""The actor API: a drafter and a target, with no scheduler between them."""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any, Self

import ray

from rayspec.actors.client.launch import launch
from rayspec.actors.replica.sequences import DraftActor, TargetActor
from rayspec.config.sampling_params import SamplingParams
from rayspec.config.settings import Model, build_config, model_settings
from rayspec.errors import ConfigError, RequestError
from rayspec.frontend.prompts import Prompt
from rayspec.protocol import TokenSequence
from rayspec.speculation.proposers import LOOKUPS, PROPOSERS

_SECTIONS = {"timeouts"}
_ENGINE_ONLY = {
    "stop",
    "logprobs",
    "prompt_logprobs",
    "priority",
    "include_stop_str_in_output",
    "skip_special_tokens",
    "prediction",
    "n",
    "lora",
}


class ModelActors:
    """`draft` and `target` are Ray actor handles; see `DraftActor.propose` and `TargetActor.verify`."""

    def __init__(
        self,
        target: Model | None = None,
        draft: Model | None = None,
        *,
        address: str | None = None,
        progress: bool = True,
        **settings: Any,
    ) -> None:
        config = build_config(settings, model_settings(target, draft))
        if unused := set(settings) - _SECTIONS:
            raise ConfigError(
                f"ModelActors has no scheduler, so {min(unused)} has no effect. Remove it, or use Engine."
            )
        lookup = config.draft_model if config.draft_model in LOOKUPS else None
        if lookup and PROPOSERS[lookup].learns:
            raise ConfigError(f"{lookup} drafts from finished answers, which ModelActors does not see. Use Engine.")
        with contextlib.ExitStack() as undo:
            handle = launch(config, address, progress, undo, owner=TargetActor)
            self._encoder = handle.encoder
            undo.callback(self._encoder.grammars.close)
            self.target: Any = handle.actor
            group, blocks = self.target.group.remote(), self.target.blocks.remote()
            self.draft: Any = ray.remote(DraftActor).options(num_cpus=0).remote(group, blocks, lookup)
            undo.callback(lambda actor: ray.is_initialized() and ray.kill(actor), self.draft)
            self._finalizer = weakref.finalize(self, undo.pop_all().close)

    def sequence(self, prompt: Prompt, params: SamplingParams | None = None) -> TokenSequence:
        """Start a sequence from a text, token ids or a conversation."""
        params = params or SamplingParams()
        if unused := _ENGINE_ONLY & set(params.model_dump(exclude_defaults=True)):
            raise RequestError(f"The actors deal in token ids alone and cannot honour {min(unused)}. Use Engine.")
        request = self._encoder.make_request(self._encoder.encode(prompt), params)
        return TokenSequence(request.id, request.prompt, request.sampling, request.max_tokens)

    def decode(self, tokens: Sequence[int]) -> str:
        self._encoder.require_known("tokens", tokens)
        return self._encoder.tokenizer.backend_tokenizer.decode(list(tokens), skip_special_tokens=True)

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
