"""The things that a benchmark can drive: an engine, or a server."""

import itertools
import json
import os
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import aiohttp

from rayspec.actors.router.actor import Router
from rayspec.config.sampling_params import SamplingParams
from rayspec.config.settings import Config
from rayspec.engine import Engine
from rayspec.errors import EngineError
from rayspec.frontend.messages.conversation import Conversation
from rayspec.frontend.outputs import join
from rayspec.planning.topology import Topology
from rayspec.protocol import Stats
from rayspec.scheduler.timeline import Interval

_TIMEOUT = aiohttp.ClientTimeout(connect=10, sock_read=600)


@dataclass(slots=True, frozen=True)
class Answer:
    text: str
    stats: Stats
    longest_pause: float | None = None  # This is the longest time between two pieces.


class Subject(ABC):
    """What a benchmark sends its requests to."""

    topology: Topology | None = None

    @abstractmethod
    async def answer(self, messages: Conversation, params: SamplingParams) -> Answer: ...

    def timeline(self) -> list[Interval]:
        """Return the steps since the last call, if they are known."""
        return []


class EngineSubject(Subject):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.topology = engine._connection.handle.topology

    def retune(self, config: Config) -> None:
        self._engine._connection.ask(Router.retune, config)

    async def answer(self, messages: Conversation, params: SamplingParams) -> Answer:
        pieces = [(piece, time.perf_counter()) async for piece in self._engine.astream(messages, params)]
        output = join([piece for piece, _ in pieces])
        pause = max((after - before for (_, before), (_, after) in itertools.pairwise(pieces)), default=0.0)
        return Answer(output.text, output.stats or Stats(), pause)

    def peak_swap_bytes(self) -> int:
        """Return the most swap space that a replica has used since the last `retune`."""
        return self._engine._connection.ask(Router.status).totals.peak_swap_bytes

    def timeline(self) -> list[Interval]:
        timelines = self._engine._connection.ask(Router.timelines)
        return [interval for timeline in timelines.values() for interval in timeline]


class ServerSubject(Subject):
    """Streams chat completions. Tokens are counted from the usage chunk, since a chunk can hold several."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._model: str | None = None

    async def answer(self, messages: Conversation, params: SamplingParams) -> Answer:
        key = os.environ.get("RAYSPEC_API_KEY")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            async with aiohttp.ClientSession(timeout=_TIMEOUT, headers=headers, raise_for_status=True) as session:
                if self._model is None:
                    async with session.get(f"{self._url}/v1/models") as response:
                        self._model = (await response.json())["data"][0]["id"]
                return await self._stream(session, self._body(messages, params))
        except (aiohttp.ClientError, TimeoutError, LookupError, ValueError) as error:
            raise EngineError(f"The server at {self._url} failed ({error}). Check that it is up.") from error

    def _body(self, messages: Conversation, params: SamplingParams) -> dict[str, Any]:
        # Truncation is named because servers' defaults differ. Each server reads its own way to skip the prefix cache.
        fields = {"max_tokens", "temperature", "seed", "ignore_eos", "top_k", "top_p", "min_p"}
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        uncached = {"cache_salt": params.cache_salt, "cache_prompt": False} if params.cache_salt else {}
        body = {"model": self._model, "messages": messages} | streaming | uncached | params.model_dump(include=fields)

        if params.structured_outputs and params.structured_outputs.json_schema:
            schema = {"name": "answer", "schema": params.structured_outputs.json_schema}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        return body

    async def _stream(self, session: aiohttp.ClientSession, body: dict[str, Any]) -> Answer:
        began = time.perf_counter()
        stats = Stats()
        text = ""
        async with session.post(f"{self._url}/v1/chat/completions", json=body) as response:
            async for line in response.content:
                if not line.startswith(b"data:") or line.strip().endswith(b"[DONE]"):
                    continue
                chunk = json.loads(line[5:])
                if "error" in chunk:
                    raise ValueError(chunk["error"])
                if chunk.get("usage"):
                    stats.prompt_tokens = chunk["usage"]["prompt_tokens"]
                    stats.generated_tokens = chunk["usage"]["completion_tokens"]
                for choice in chunk["choices"]:
                    text += _text_of(choice["delta"])
                    if text or choice.get("finish_reason"):
                        stats.total_seconds = time.perf_counter() - began
                        stats.first_token_seconds = stats.first_token_seconds or stats.total_seconds
        if not stats.generated_tokens:
            raise ValueError("the stream ended without a usage chunk")
        return Answer(text, stats)


def _text_of(delta: dict[str, Any]) -> str:
    """Return a chunk's text. Reasoning counts, because its tokens are in the usage. Servers have two names for it."""
    reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
    return reasoning + (delta.get("content") or "")
