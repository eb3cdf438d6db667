"""Compiles a request's structured output into a llguidance grammar, or refuses it."""

import contextlib
import contextvars
import functools
import json
import multiprocessing
import re
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rayspec.errors import RequestError, ResourceError
from rayspec.frontend.cancellation import wait_unless_cancelled
from rayspec.frontend.structured_output.schemas.faults import find_faults
from rayspec.frontend.structured_output.schemas.relaxing import enforceable
from rayspec.protocol import Vocabulary
from rayspec.sampling.token_table import PARSER_LIMITS

MAX_GRAMMAR_CHARACTERS = 1 << 20
COMPILE_SECONDS = 1.0  # of CPU time, so that a busy machine refuses no more than an idle one

_PROCESSES = 2
_WAIT_SECONDS = 120
_REMEMBERED = 64  # grammars

_caller = contextvars.ContextVar("caller", default="")


@contextlib.contextmanager
def compiling_for(caller: str) -> Iterator[None]:
    """Use only this caller's remembered grammars. A grammar that is remembered comes sooner, which shows its use."""
    token = _caller.set(caller)
    try:
        yield
    finally:
        _caller.reset(token)


class InvalidGrammarError(RequestError):
    """llguidance has refused a grammar for what it says, and not for its size."""


class GrammarCompiler:
    """Compiles grammars in subprocesses, which start on first use. Safe to share between threads, and to pickle."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._idle: list[_Process] = []
        self._turns = threading.Semaphore(_PROCESSES)
        self._compiled = functools.lru_cache(_REMEMBERED)(self._compile)

    def __reduce__(self) -> tuple[type, tuple[Vocabulary]]:
        return GrammarCompiler, (self._vocabulary,)

    def compile(self, kind: str, source: Any) -> str:
        """Compile a structured output into a grammar, or raise RequestError.

        `kind` is a key of `StructuredOutputs`, or llguidance for a list of grammars in that library's own form.
        """
        with _refusing_bad_input():
            if kind == "json_object":
                return self._compile_schema({"type": "object"})
            if kind == "json":
                return self._compile_schema(source)
            return self._compile_short(kind, source)

    def framed(self, frame: str, grammar: str) -> str:
        """Put a compiled grammar in the place of `@answer` in a Lark one."""
        is_lark = not grammar.lstrip().startswith("{")
        first, *others = [{"lark_grammar": grammar}] if is_lark else json.loads(grammar)["grammars"]
        return self.compile("llguidance", {"grammars": [{"lark_grammar": frame}, first | {"name": "answer"}, *others]})

    def problems_of(self, grammars: list[str]) -> dict[str, str]:
        """Map those of these Lark grammars that do not compile to the reasons. They share one time limit."""
        distinct = list(dict.fromkeys(grammars))
        with _refusing_bad_input():
            problems = json.loads(self._compiled(_caller.get(), "problems", json.dumps(distinct)))
        return {grammar: _reason_in(problem) for grammar, problem in zip(distinct, problems, strict=True) if problem}

    def close(self) -> None:
        """End the processes. A later call starts another."""
        self._idle = []

    def _compile_schema(self, source: Any) -> str:
        text = _as_text(source)
        _require_short(text)
        schema = json.loads(text)
        try:
            return self._compile_short("json", enforceable(schema))
        except InvalidGrammarError:
            (faults,) = find_faults([schema], self.problems_of)
            if faults:
                raise InvalidGrammarError(_refusal(f"rayspec cannot enforce {faults[0].error}")) from None
            raise

    def _compile_short(self, kind: str, source: Any) -> str:
        text = _as_text(source)
        _require_short(text)
        return self._compiled(_caller.get(), kind, text)

    def _compile(self, caller: str, kind: str, text: str) -> str:
        """`caller` is only a part of the key under which the result is remembered."""
        if not wait_unless_cancelled(lambda seconds: self._turns.acquire(timeout=seconds), _WAIT_SECONDS):
            raise ResourceError("Too many other schemas are waiting to be compiled. Try again.")
        try:
            process = self._take_process()
            grammar, problem = process.ask(kind, text)
            self._idle.append(process)
        finally:
            self._turns.release()
        if grammar is None:
            raise InvalidGrammarError(_refusal(_reason_in(problem)))
        return grammar

    def _take_process(self) -> "_Process":
        try:
            while not (process := self._idle.pop()).alive:
                pass
        except IndexError:
            return _Process(self._vocabulary)
        return process


class _Process:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("grammar_process.py")), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._stop = weakref.finalize(self, _stop, self._child)
        self._unsent = [(vocabulary.tokenizer, list(vocabulary.end_tokens), PARSER_LIMITS, COMPILE_SECONDS)]

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def ask(self, kind: str, text: str) -> Any:
        """Have the process compile a grammar, and return its reply. After an exception, the process is gone."""
        try:
            for message in *self._unsent, (kind, text):
                self._connection.send(message)
            self._unsent = []
            if not wait_unless_cancelled(self._connection.poll, _WAIT_SECONDS):
                raise ResourceError(f"The grammar compiler gave no answer in {_WAIT_SECONDS} s. Try again.")
            return self._connection.recv()
        except (EOFError, OSError):
            status = self._child.wait(_WAIT_SECONDS)
            if status == -signal.SIGPROF:
                raise ValueError(f"it takes more than the limit of {COMPILE_SECONDS:g} s to compile and try") from None
            raise ValueError(
                f"it is too large or too deeply nested, and ended the compiler (status {status})"
            ) from None
        except BaseException:
            self._stop()
            raise


def _stop(child: "subprocess.Popen[bytes]") -> None:
    child.kill()
    child.wait(_WAIT_SECONDS)


@contextlib.contextmanager
def _refusing_bad_input() -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError(_refusal(str(error))) from None


def _refusal(reason: str) -> str:
    return f"Cannot use this schema or grammar: {reason:.500}. Correct or simplify it."


def _reason_in(problem: str) -> str:
    """Shorten one of llguidance's errors to a line. That of a regular expression has its reason further down."""
    first_line, _, rest = problem.strip().partition("\n")
    if reason := re.search("^error: (.*)", rest, re.MULTILINE):
        return f"in a regular expression, {reason[1]:.200}"
    return first_line.rpartition("failed to compile JSON schema: ")[2][:400]


def _as_text(source: Any) -> str:
    return source if isinstance(source, str) else json.dumps(source, ensure_ascii=False)


def _require_short(text: str) -> None:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(f"it has {len(text)} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}")
    text.encode()  # raises for half of a surrogate pair
