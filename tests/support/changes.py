"""The requests and helpers that the tests of weight updates, pauses and adapters share."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import ray

from rayspec import SamplingParams
from rayspec.frontend.outputs import join
from tests.support import tiny
from tests.support.suspension import in_router
from tests.support.waiting import eventually

PROMPT = list(range(3, 60))
PARAMS = SamplingParams(seed=1, temperature=0.7, max_tokens=30, ignore_eos=True, logprobs=0)
LONG = SamplingParams(seed=1, max_tokens=30_000, ignore_eos=True)
MEDIUM = LONG.model_copy(update={"max_tokens": 1500})
SETTINGS = {"speculation": {"policy": "constant"}, "progress": False}


def model(seed):
    return tiny.model(seed, max_position_embeddings=32768).bfloat16()


def ask(engine, **changes):
    return engine.generate([PROMPT], PARAMS.model_copy(update=changes))[0]


def keeps_files(engine, count):
    """The old ones are deleted in the background."""
    folder = engine._connection.handle.store.folder
    eventually(lambda: sum(len(names) for _, _, names in os.walk(folder)) == count)
    return True


def holds_requests(engine):
    """Whether a pause or a change has begun."""
    return in_router(engine, lambda router: router._dispatcher.is_admission_paused)


@contextlib.contextmanager
def streaming(engine, params=LONG):
    """Gives the pieces so far of an answer that has begun, and a future of the whole."""
    pieces = []

    def read():
        for piece in engine.stream(PROMPT, params):
            pieces.append(piece)
        return join(pieces)

    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(read)
        try:
            eventually(lambda: pieces)
            yield pieces, future
        finally:
            engine.pause("abort")
            engine.resume()


def in_the_next_load(actor, action):
    """Have a rank do this once it has freed the old weights."""

    def patch(_):
        from rayspec.workers import loading

        load = loading.load_decoder

        def once(*arguments):
            loading.load_decoder = load
            action()
            return load(*arguments)

        loading.load_decoder = once

    ray.get(actor.__ray_call__.remote(patch), timeout=60)
