"""The actor API: a drafter and a target, with no scheduler between them."""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any, Self

import ray

from rayspec.actors.client.launch import launch_target_actor
from rayspec.actors.replica.sequences import DraftActor, TargetActor
from rayspec.cluster.calls import Handle, remote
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
        unused_sections = set(settings) - _SECTIONS
        if unused_sections:
            raise ConfigError(
                f"ModelActors has no scheduler, so {min(unused_sections)} has no effect. Remove it, or use Engine."
            )
        lookup = None
        if config.draft_model in LOOKUPS:
            lookup = config.draft_model
            if PROPOSERS[lookup].learns:
                raise ConfigError(f"{lookup} drafts from finished answers, which ModelActors does not see. Use Engine.")

        with contextlib.ExitStack() as undo:
            target_actor, self._encoder = launch_target_actor(config, address, progress, undo)
            undo.callback(self._encoder.grammars.close)

            group = remote(target_actor, TargetActor.group)
            num_blocks = remote(target_actor, TargetActor.num_blocks)
            draft_actor = ray.remote(DraftActor).options(num_cpus=0).remote(group, num_blocks, lookup)
            undo.callback(_kill, draft_actor)

            # Users call these two in Ray's own way, as in `target.verify.remote(...)`.
            self.target: Any = target_actor
            self.draft: Any = draft_actor
            self._finalizer = weakref.finalize(self, undo.pop_all().close)

    def sequence(self, prompt: Prompt, params: SamplingParams | None = None) -> TokenSequence:
        """Start a sequence from a text, token ids or a conversation."""
        params = params or SamplingParams()
        unused = _ENGINE_ONLY & set(params.model_dump(exclude_defaults=True))
        if unused:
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


def _kill(actor: Handle[DraftActor]) -> None:
    if ray.is_initialized():
        ray.kill(actor)
