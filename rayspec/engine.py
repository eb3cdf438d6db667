"""The Python API."""

import asyncio
import contextlib
import numbers
import os
import queue
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from typing import Any, Self

from rayspec.actors.calls import result
from rayspec.actors.client import Client
from rayspec.config import build_config, merge, read_settings
from rayspec.errors import RequestError
from rayspec.launch import launch
from rayspec.outputs import Output, join, piece_of
from rayspec.params import SamplingParams
from rayspec.prompts import Conversation, Prompt, is_conversation
from rayspec.protocol import Event, Submission

Model = str | os.PathLike[str] | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None

_ASK_SECONDS = 60


class Engine:
    """A target and its drafter on Ray. Safe to share between threads and event loops.

    `target` and `draft` are model names, or whole sections of the settings. Every other section is a
    keyword argument: `Engine(target=..., speculation={"length": 4})`.
    """

    def __init__(
        self,
        target: Model | None = None,
        draft: Model | None = None,
        *,
        address: str | None = None,
        progress: bool = True,
        **settings: Any,
    ) -> None:
        models = {name: model for name, model in (("target", target), ("draft", draft)) if model is not None}
        self._config = build_config(settings, models)
        with contextlib.ExitStack() as undo:
            self._launched = launch(self._config, address, progress, undo)
            self._encoder = self._launched.encoder
            self._client = Client(self._launched.coordinator)
            undo.callback(self._client.close)
            self._finalizer = weakref.finalize(self, undo.pop_all().close)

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
        submissions = self._submissions(prompts, params)
        return _gather(len(submissions), self._pieces(submissions))

    def chat(self, messages: Conversation | Iterable[Conversation], params: Params = None) -> list[Output]:
        """Answer one conversation or many, through the model's chat template."""
        return self.generate(self._chat_prompts(messages), params)

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> Generator[Output, None, None]:
        """Yield the answer to a text, token ids or a conversation in pieces. Closing the iterator aborts it."""
        return (piece for _, piece in self._pieces(self._submissions([prompt], params)))

    async def agenerate(self, prompts: Prompt | Iterable[Prompt], params: Params = None) -> list[Output]:
        submissions = self._submissions(prompts, params)
        return _gather(len(submissions), [each async for each in self._apieces(submissions)])

    async def achat(self, messages: Conversation | Iterable[Conversation], params: Params = None) -> list[Output]:
        return await self.agenerate(self._chat_prompts(messages), params)

    async def astream(self, prompt: Prompt, params: SamplingParams | None = None) -> AsyncGenerator[Output, None]:
        async with contextlib.aclosing(self._apieces(self._submissions([prompt], params))) as pieces:
            async for _, piece in pieces:
                yield piece

    def close(self) -> None:
        """Stop the actors, and the embedded Ray if no other engine uses it. Also runs at exit."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, method: str, *arguments: object) -> Any:
        """Call the coordinator. For rayspec's own tools."""
        return result(getattr(self._launched.coordinator, method).remote(*arguments), _ASK_SECONDS, "answering")

    def _chat_prompts(self, messages: Any) -> list[list[int]]:
        many = isinstance(messages, Iterable) and not is_conversation(messages)
        return [self._encoder.encode_chat(each) for each in (messages if many else [messages])]

    def _submissions(self, prompts: Any, params: Params) -> list[Submission]:
        prompts = (
            [prompts] if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable) else list(prompts)
        )
        if prompts and (isinstance(prompts[0], numbers.Integral) or is_conversation(prompts)):
            prompts = [prompts]
        each = list(params) if isinstance(params, Sequence) else [params or SamplingParams()] * len(prompts)
        if len(each) != len(prompts) or not all(isinstance(one, SamplingParams) for one in each):
            raise RequestError(f"Give one SamplingParams, or a list with one for each of the {len(prompts)} prompts.")
        return [self._encoder.submission(self._encoder.encode(p), one) for p, one in zip(prompts, each, strict=True)]

    def _pieces(self, submissions: list[Submission]) -> Generator[tuple[int, Output], None, None]:
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        with _Batch(self._client, submissions) as batch:
            self._client.submit(submissions, events.put)
            while batch.unfinished:
                yield batch.read(events.get())  # the client's time limits bound this wait

    async def _apieces(self, submissions: list[Submission]) -> AsyncGenerator[tuple[int, Output], None]:
        events: asyncio.Queue[Event] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def listen(event: Event) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(events.put_nowait, event)

        with _Batch(self._client, submissions) as batch:
            self._client.submit(submissions, listen)
            while batch.unfinished:
                yield batch.read(await events.get())


class _Batch:
    """The requests of one call. Those unfinished when the call ends are aborted."""

    def __init__(self, client: Client, submissions: list[Submission]) -> None:
        self._client = client
        self.unfinished = {submission.id: (index, submission) for index, submission in enumerate(submissions)}

    def read(self, event: Event) -> tuple[int, Output]:
        index, submission = self.unfinished[event.request_id]
        if event.finish_reason:
            del self.unfinished[event.request_id]
        return index, piece_of(submission, event)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.abort(list(self.unfinished))


def _gather(count: int, pieces: Iterable[tuple[int, Output]]) -> list[Output]:
    answers: list[list[Output]] = [[] for _ in range(count)]
    for index, piece in pieces:
        answers[index].append(piece)
    return [join(answer) for answer in answers]
