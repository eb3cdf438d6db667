"""transformers' assisted generation as a baseline, in this process and one request at a time."""

import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.generation.streamers import BaseStreamer

from rayspec.config.sampling_params import SamplingParams
from rayspec.config.settings import Config
from rayspec.errors import ConfigError, ModelError
from rayspec.frontend.messages.conversation import Conversation
from rayspec.models.hub.sources import locate_source
from rayspec.protocol import Stats
from rayspec.speculation.proposers import LOOKUPS
from rayspec.tools.bench.subjects import Answer, Subject


class _Times(BaseStreamer):  # type: ignore[misc]
    def __init__(self) -> None:
        self.times: list[float] = []  # The first time is the prompt's, and each later time is a round's.

    def put(self, value: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """Do nothing, since the last `put` has recorded the time."""


class TransformersSubject(Subject):
    def __init__(self, config: Config) -> None:
        if config.draft_model in (*LOOKUPS, "mtp"):
            raise ConfigError("The transformers baseline takes a draft model or none. Set draft.model.")
        self._target = _load(config.target_model, config.target.revision, config)
        self._tokenizer = locate_source(config.target_model, config.target.revision).load_tokenizer()
        length = config.speculation.length
        self._draft = None
        if config.has_draft_model and length != 0:
            self._draft = _load(config.draft_model, config.draft.revision, config)
        if self._draft and length:
            self._draft.generation_config.update(num_assistant_tokens=length, assistant_confidence_threshold=0.0)

    async def answer(self, messages: Conversation, params: SamplingParams) -> Answer:
        prompt = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        sampling: dict[str, Any] = {"do_sample": False}
        if params.temperature:
            sampling = {"do_sample": True, "temperature": params.temperature, "top_k": 0}

        torch.manual_seed(params.seed or 0)
        began = time.perf_counter()
        stream = _Times()
        length = prompt["input_ids"].shape[1]
        (tokens,) = self._target.generate(
            **prompt.to(self._target.device),
            **sampling,
            max_new_tokens=params.max_tokens,
            min_new_tokens=params.max_tokens if params.ignore_eos else None,
            assistant_model=self._draft,
            streamer=stream,
        )
        stats = Stats(length, generated_tokens=len(tokens) - length, rounds=len(stream.times) - 2)
        stats.first_token_seconds = stream.times[1] - began
        stats.total_seconds = stream.times[-1] - began
        return Answer(self._tokenizer.decode(tokens[length:], skip_special_tokens=True), stats)


def _load(name: str, revision: str | None, config: Config) -> Any:
    folder = locate_source(name, revision).transformers_folder()
    try:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=config.target.dtype)
    except (OSError, ValueError) as error:
        raise ModelError(f"transformers cannot load {name} ({error!s:.200}). Check the model's files.") from error
    if config.target.device != "cpu" and torch.cuda.is_available():
        return model.to("cuda")
    return model
