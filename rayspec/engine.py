"""The Python API."""

import asyncio
import contextlib
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, Self

from rayspec.actors.client.connection import Connection
from rayspec.actors.client.engine_handle import EngineHandle
from rayspec.actors.client.launch import attach, launch, stop
from rayspec.actors.replica.status import ReplicaInfo
from rayspec.actors.router.actor import Router
from rayspec.config.parsing import read_settings
from rayspec.config.sampling_params import SamplingParams
from rayspec.config.settings import Model, build_config, merge, model_settings
from rayspec.errors import ConfigError, EngineError, RequestError
from rayspec.frontend.cancellation import cancelled_by
from rayspec.frontend.messages.conversation import Conversation
from rayspec.frontend.outputs import Output
from rayspec.frontend.prompts import Prompt, samples_of, split_conversations, split_prompts
from rayspec.protocol import EngineRequest

Params = SamplingParams | Sequence[SamplingParams] | None

_PREPARING_THREADS = 64  # There are so many that a short prompt need not wait behind costly ones.


class Engine:
    """A target and its drafter on Ray. Safe to share between threads and event loops.

    `target` and `draft` are model names, or whole sections of the settings. Every other section is a
    keyword argument: `Engine(target=..., speculation={"length": 4})`. With a `name`, the engine
    runs until `shutdown`, and other programs can `connect` to it.
    """

    def __init__(
        self,
        target: Model | None = None,
        draft: Model | None = None,
        *,
        name: str | None = None,
        address: str | None = None,
        progress: bool = True,
        **settings: Any,
    ) -> None:
        config = build_config(settings, model_settings(target, draft))
        if config.trace and name is not None:
            raise ConfigError(
                "A trace is written when its engine closes, and a named engine stays open. Remove one of them."
            )
        with contextlib.ExitStack() as undo:
            self._open(launch(config, address, progress, undo, name=name), undo)

    @classmethod
    def connect(cls, name: str, *, address: str | None = None, timeout: float = 600) -> Self:
        """Use the named engine that another program started. Waits up to `timeout` seconds while it loads."""
        engine = cls.__new__(cls)
        with contextlib.ExitStack() as undo:
            engine._open(attach(name, address, timeout, undo), undo)
        return engine

    @classmethod
    def from_config(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        """Start from a YAML file. Takes the constructor's arguments, which override the file."""
        return cls(**merge(read_settings(path), overrides))

    @property
    def max_model_len(self) -> int:
        """The most tokens that a prompt and its answer can have together."""
        return self._encoder.max_model_len

    def generate(self, prompts: Prompt | Iterable[Prompt], params: Params = None) -> list[Output]:
        """Complete one prompt or many, and return the answers in order. Text is used as it is."""
        requests = self._requests(split_prompts(prompts), params)
        return self._connection.answers(requests)

    def chat(self, messages: Conversation | Iterable[Conversation], params: Params = None) -> list[Output]:
        """Answer one conversation or many, through the model's chat template."""
        requests = self._requests(split_conversations(messages), params)
        return self._connection.answers(requests)

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> Generator[Output, None, None]:
        """Yield the answer to a text, token ids or a conversation in pieces. Closing the iterator aborts it."""
        requests = self._requests(split_prompts([prompt]), params)
        return (piece for _, piece in self._connection.pieces(requests))

    async def agenerate(self, prompts: Prompt | Iterable[Prompt], params: Params = None) -> list[Output]:
        requests = await self._arequests(split_prompts, prompts, params)
        return await self._connection.aanswers(requests)

    async def achat(self, messages: Conversation | Iterable[Conversation], params: Params = None) -> list[Output]:
        requests = await self._arequests(split_conversations, messages, params)
        return await self._connection.aanswers(requests)

    async def astream(self, prompt: Prompt, params: SamplingParams | None = None) -> AsyncGenerator[Output, None]:
        requests = await self._arequests(split_prompts, [prompt], params)
        async with contextlib.aclosing(self._connection.apieces(requests)) as pieces:
            async for _, piece in pieces:
                yield piece

    def update_weights(
        self,
        weights: str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]],
        model: Literal["target", "draft"] = "target",
        version: int | None = None,
    ) -> int:
        """Load new weights into every replica, from a folder or from named tensors, and return their version.

        It is all or nothing. Requests that are running finish first, unless `pause` has kept them.
        """
        return self._live.controls.update_weights(weights, model, version)

    def pause(self, mode: Literal["wait", "abort", "keep"] = "wait") -> None:
        """Hold new requests until `resume`. The present ones finish, end where they are, or are held too."""
        self._live.controls.pause(mode)

    def resume(self) -> None:
        """End a pause, and run the requests that it held."""
        self._live.controls.resume()

    def sleep(self) -> None:
        """Free the memory of the weights and the caches until `wake`, once the running requests have finished."""
        self._live.controls.set_asleep(True)

    def wake(self) -> None:
        """Load the latest weights and the adapters again, after `sleep`."""
        self._live.controls.set_asleep(False)

    def add_lora(self, name: str, folder: str | os.PathLike[str]) -> None:
        """Load a PEFT adapter for `SamplingParams(lora=name)`, in place of any that has this name."""
        self._live.controls.add_adapter(name, folder)

    def remove_lora(self, name: str) -> None:
        """Remove an adapter. Requests that are running on it finish with it."""
        self._live.controls.remove_adapter(name)

    def replicas(self) -> list[ReplicaInfo]:
        return self._live.ask(Router.status).replicas

    def add_replica(self) -> int:
        """Start one more replica while serving. Returns its id once it is up."""
        return self._live.controls.add_replica()

    def remove_replica(self, replica: int | None = None) -> int:
        """Move a replica's requests to the others and stop it. By default the least busy goes. Returns its id."""
        return self._live.controls.remove_replica(replica)

    def close(self) -> None:
        """Stop the engine, or only disconnect if it has a name. Also runs at exit."""
        self._finalizer()

    def shutdown(self) -> None:
        """Stop the engine for every program that uses it."""
        if not self._finalizer.alive:
            raise EngineError("This engine is closed. To stop a named one, call Engine.connect(name).shutdown().")
        self._connection.close()
        stop(self._connection.handle.actor)
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _live(self) -> Connection:
        """The connection, unless the engine is closed."""
        self._require_open()
        return self._connection

    def _require_open(self) -> None:
        if not self._finalizer.alive:
            raise EngineError("This engine is closed. Create a new one.")

    def _open(self, handle: EngineHandle, undo: contextlib.ExitStack) -> None:
        self._connection = Connection(handle)
        self._encoder = handle.encoder
        undo.callback(self._connection.close)
        self._preparing = ThreadPoolExecutor(_PREPARING_THREADS, "rayspec-prepare")
        undo.callback(self._preparing.shutdown, wait=False)
        self._finalizer = weakref.finalize(self, undo.pop_all().close)

    async def _arequests(self, split: Callable[[Any], list[Any]], prompts: Any, params: Params) -> list[EngineRequest]:
        """Make the requests on a thread, since tokenizing and checking a grammar would block the caller's loop."""
        cancelled = threading.Event()

        def prepare() -> list[EngineRequest]:
            with cancelled_by(cancelled):
                return self._requests(split(prompts), params)

        self._require_open()
        try:
            return await asyncio.get_running_loop().run_in_executor(self._preparing, prepare)
        finally:
            cancelled.set()

    def _requests(self, prompts: list[Any], params: Params) -> list[EngineRequest]:
        params_by_prompt = _params_for_each(params, len(prompts))

        # Preparing may compile a grammar, so it is done once for all the prompts that share a `SamplingParams`.
        distinct_params = {id(prompt_params): prompt_params for prompt_params in params_by_prompt}
        prepared = {key: self._encoder.prepare(value) for key, value in distinct_params.items()}
        for adapter_name in {value.lora for value in distinct_params.values()}:
            self._live.controls.require_adapter(adapter_name)

        requests = []
        for prompt, prompt_params in zip(prompts, params_by_prompt, strict=True):
            request = self._encoder.request_for(prompt, prepared[id(prompt_params)])
            requests += samples_of(request, prompt_params.n)
        return requests


def _params_for_each(params: Params, num_prompts: int) -> list[SamplingParams]:
    if isinstance(params, Sequence):
        params_by_prompt = list(params)
    else:
        params_by_prompt = [params or SamplingParams()] * num_prompts

    has_right_types = all(isinstance(value, SamplingParams) for value in params_by_prompt)
    if len(params_by_prompt) != num_prompts or not has_right_types:
        raise RequestError(f"Give one SamplingParams, or a list with one for each of the {num_prompts} prompts.")
    return params_by_prompt
