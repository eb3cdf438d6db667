"""A request's logits processors, which are compiled once and kept for all of the request's samples and steps."""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from rayspec.protocol import Array, PackedLogitsProcessors, Vocabulary
from rayspec.sampling.grammar import Grammar
from rayspec.sampling.thinking import ThinkingTracker

# The cache has at most this many entries. An entry that was dropped is compiled again when a step needs it.
_MAX_ENTRIES = 1024

# This many entries that no request needs are kept for later requests.
_MAX_UNUSED_ENTRIES = 16

# A step waits at most this long for a compilation that another thread has started.
_COMPILE_TIMEOUT_SECONDS = 120


class LogitsProcessors:
    """The compiled form of a `LogitsProcessorSpec`. The functions in `rayspec.sampling.masks` apply it."""

    def __init__(self, packed: PackedLogitsProcessors, vocabulary: Vocabulary) -> None:
        spec = packed.unpack()
        self.biased_tokens = torch.tensor(list(spec.logit_bias), dtype=torch.int64)
        self.biases = torch.tensor(list(spec.logit_bias.values()), dtype=torch.float32)
        self.allowed_tokens = torch.tensor(spec.allowed_token_ids, dtype=torch.int64)
        self.stop_tokens = torch.tensor(spec.held_back, dtype=torch.int64)
        self.end_tokens = torch.tensor(vocabulary.end_tokens, dtype=torch.int64)
        self.call_openings = spec.call_openings

        self.grammar: Grammar | None = None
        if spec.grammar is not None:
            self.grammar = Grammar(spec.grammar, vocabulary)

        self.thinking: ThinkingTracker | None = None
        if spec.thinking is not None:
            self.thinking = ThinkingTracker(spec.thinking, vocabulary, has_grammar=self.grammar is not None)

        # A bad word of one token is always forbidden. A longer one is looked up by the token before its last.
        self._bad_tokens: list[int] = []
        self._long_bad_words: defaultdict[int, list[list[int]]] = defaultdict(list)
        for word in spec.bad_words:
            if len(word) == 1:
                self._bad_tokens.append(word[0])
            elif len(word) > 1:
                self._long_bad_words[word[-2]].append(word)

    def tokens_ending_bad_words(self, output: Array) -> list[int]:
        """Return the tokens that would complete a bad word if they came after `output`."""
        tokens = list(self._bad_tokens)
        if len(output) == 0:
            return tokens

        for word in self._long_bad_words.get(int(output[-1]), []):
            prefix = word[:-1]
            if output[-len(prefix) :].tolist() == prefix:
                tokens.append(word[-1])
        return tokens


class LogitsProcessorCache:
    """A thread-safe cache of compiled logits processors, by `PackedLogitsProcessors.key`.

    `start` compiles in the background before a request is admitted, so that no step has to compile.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._entries: OrderedDict[str, Future[LogitsProcessors]] = OrderedDict()  # The least recently used is first.
        self._lock = threading.Lock()
        self._compilers = ThreadPoolExecutor(max_workers=2, thread_name_prefix="rayspec-rules")

    def get(self, packed: PackedLogitsProcessors) -> LogitsProcessors:
        """Return the compiled processors. If no thread has begun to compile them, compile them on this thread."""
        with self._lock:
            future = self._entries.get(packed.key)

        # Only a compilation that is still queued can be cancelled. A step must not wait behind other compilations.
        if future is None or future.cancel():
            future = Future()
            future.set_result(LogitsProcessors(packed, self._vocabulary))

        with self._lock:
            self._store(packed.key, future)
        return future.result(_COMPILE_TIMEOUT_SECONDS)

    def start(self, packed: PackedLogitsProcessors) -> None:
        """Queue a compilation in the background, unless the cache already has these processors."""
        with self._lock:
            future = self._entries.get(packed.key)
            if future is None:
                future = self._compilers.submit(LogitsProcessors, packed, self._vocabulary)
            self._store(packed.key, future)

    def compiling(self, key: str) -> bool:
        """Return whether a compilation for this key is queued or running."""
        with self._lock:
            return key in self._entries and not self._entries[key].done()

    def retain(self, needed: Collection[str]) -> None:
        """Cancel the queued compilations whose keys are not needed, and drop all but the latest other such entries."""
        with self._lock:
            unused_keys = [key for key in reversed(self._entries) if key not in needed]
            for num_newer, key in enumerate(unused_keys):
                was_cancelled = self._entries[key].cancel()
                if was_cancelled or num_newer >= _MAX_UNUSED_ENTRIES:
                    del self._entries[key]

    def _store(self, key: str, future: Future[LogitsProcessors]) -> None:
        """Make this the most recently used entry. The caller must hold the lock."""
        self._entries[key] = future
        self._entries.move_to_end(key)
        if len(self._entries) > _MAX_ENTRIES:
            self._entries.popitem(last=False)
