"""A request's token rules, compiled once and kept for all its sequences and steps."""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from rayspec.protocol import Array, PackedLogitsProcessors, Vocabulary
from rayspec.sampling.grammar import Grammar
from rayspec.sampling.thinking import ThinkingTracker

_MAX_RULE_SETS = 1024  # one that was dropped is compiled again when a step needs it
_MAX_IDLE = 16  # kept for later requests, when no request needs them
_COMPILE_SECONDS = 120


class LogitsProcessors:
    def __init__(self, packed: PackedLogitsProcessors, vocabulary: Vocabulary) -> None:
        logits_processors = packed.unpack()
        self.biased = torch.tensor(list(logits_processors.logit_bias), dtype=torch.int64)
        self.biases = torch.tensor(list(logits_processors.logit_bias.values()), dtype=torch.float32)
        self.allowed = torch.tensor(logits_processors.allowed_token_ids, dtype=torch.int64)
        self.held_back = torch.tensor(logits_processors.held_back, dtype=torch.int64)
        self.grammar = None if logits_processors.grammar is None else Grammar(logits_processors.grammar, vocabulary)
        self.thinking = logits_processors.thinking and ThinkingTracker(
            logits_processors.thinking, vocabulary, self.grammar is not None
        )
        self.call_openings = logits_processors.call_openings
        self.end_tokens = torch.tensor(vocabulary.end_tokens, dtype=torch.int64)
        self._bad_tokens = [word[0] for word in logits_processors.bad_words if len(word) == 1]
        self._bad_words = defaultdict(list)  # the longer ones, by their last token but one
        for word in (each for each in logits_processors.bad_words if len(each) > 1):
            self._bad_words[word[-2]].append(word)

    def bad_endings(self, output: Array) -> list[int]:
        """The tokens that would complete a bad word after this output."""
        words = self._bad_words.get(int(output[-1]), []) if len(output) else []
        return self._bad_tokens + [word[-1] for word in words if output[1 - len(word) :].tolist() == word[:-1]]


class RuleCache:
    """A thread-safe cache of compiled rules. `start` compiles in the background, so that no step has to."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._compiled: OrderedDict[str, Future[LogitsProcessors]] = OrderedDict()  # least recently used first
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(2, "rayspec-rules")

    def get(self, packed: PackedLogitsProcessors) -> LogitsProcessors:
        """Return the compiled rules, and compile them now if no thread has started to."""
        with self._lock:
            future = self._compiled.get(packed.key)
        if future is None or future.cancel():  # a step does not wait behind others' rules
            future = Future()
            future.set_result(LogitsProcessors(packed, self._vocabulary))
        with self._lock:
            self._remember(packed.key, future)
        return future.result(_COMPILE_SECONDS)

    def start(self, packed: PackedLogitsProcessors) -> None:
        with self._lock:
            future = self._compiled.get(packed.key) or self._threads.submit(LogitsProcessors, packed, self._vocabulary)
            self._remember(packed.key, future)

    def compiling(self, key: str) -> bool:
        with self._lock:
            return key in self._compiled and not self._compiled[key].done()

    def retain(self, needed: Collection[str]) -> None:
        """Stop compiling what is not needed, and forget all but the latest of it."""
        with self._lock:
            for age, key in enumerate([key for key in reversed(self._compiled) if key not in needed]):
                if self._compiled[key].cancel() or age >= _MAX_IDLE:
                    del self._compiled[key]

    def _remember(self, key: str, future: Future[LogitsProcessors]) -> None:
        self._compiled[key] = future
        self._compiled.move_to_end(key)
        if len(self._compiled) > _MAX_RULE_SETS:
            self._compiled.popitem(last=False)
