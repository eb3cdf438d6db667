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
from dataclasses import dataclass
from pathlib import Path

from rayspec.errors import RequestError, ResourceError
from rayspec.frontend.cancellation import wait_unless_cancelled
from rayspec.frontend.structured_output.schemas.faults import find_faults
from rayspec.frontend.structured_output.schemas.relaxing import enforceable
from rayspec.protocol import Vocabulary
from rayspec.sampling.token_table import PARSER_LIMITS

MAX_GRAMMAR_CHARACTERS = 1 << 20
# This is CPU time, so that a busy machine refuses no more grammars than an idle machine does.
COMPILE_SECONDS = 1.0

_MAX_PROCESSES = 2
_WAIT_SECONDS = 120
_MAX_CACHED_GRAMMARS = 64
_SCRIPT = Path(__file__).with_name("grammar_process.py")

_caller = contextvars.ContextVar("caller", default="")


@contextlib.contextmanager
def compiling_for(caller: str) -> Iterator[None]:
    """Use only this caller's cached grammars. A cached grammar comes sooner, which would reveal another's use of it."""
    token = _caller.set(caller)
    try:
        yield
    finally:
        _caller.reset(token)


class InvalidGrammarError(RequestError):
    """llguidance has refused a grammar for what the grammar says, and not for its size."""


class GrammarCompiler:
    """Compiles grammars in subprocesses, which start on first use. It can be shared between threads, and pickled."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._idle_processes: list[_Process] = []
        self._process_slots = threading.Semaphore(_MAX_PROCESSES)
        self._run_cached = functools.lru_cache(_MAX_CACHED_GRAMMARS)(self._run)

    def __reduce__(self) -> tuple[type, tuple[Vocabulary]]:
        return GrammarCompiler, (self._vocabulary,)

    def compile(self, kind: str, source: object) -> str:
        """Compile a structured output into a grammar, or raise RequestError.

        `kind` is a key of `StructuredOutputs`, or `llguidance` for a list of grammars in that library's own form.
        """
        with _as_request_error():
            if kind == "json_object":
                return self._compile_schema({"type": "object"})
            if kind == "json":
                return self._compile_schema(source)
            return self._compile_source(kind, source)

    def framed(self, frame: str, grammar: str) -> str:
        """Compile the Lark grammar `frame`, in which `@answer` stands for `grammar`, which is compiled already."""
        # A compiled grammar is either Lark, or JSON with a list of grammars whose first is the start.
        if grammar.lstrip().startswith("{"):
            inner_grammars = json.loads(grammar)["grammars"]
        else:
            inner_grammars = [{"lark_grammar": grammar}]

        answer_grammar = inner_grammars[0] | {"name": "answer"}
        grammars = [{"lark_grammar": frame}, answer_grammar, *inner_grammars[1:]]
        return self.compile("llguidance", {"grammars": grammars})

    def find_errors(self, grammars: list[str]) -> dict[str, str]:
        """Return the reason for each of these Lark grammars that does not compile. They share one time limit."""
        distinct_grammars = list(dict.fromkeys(grammars))
        with _as_request_error():
            errors_json = self._run_cached(_caller.get(), "validate", json.dumps(distinct_grammars))
            errors = json.loads(errors_json)

        reasons = {}
        for grammar, error in zip(distinct_grammars, errors, strict=True):
            if error:
                reasons[grammar] = _summarize_error(error)
        return reasons

    def close(self) -> None:
        """End the subprocesses, each of which is killed when its object is collected. A later call starts another."""
        self._idle_processes = []

    def _compile_schema(self, source: object) -> str:
        """Compile a JSON schema. If llguidance refuses the schema, name the first keyword that is at fault."""
        schema = json.loads(_checked_text(source))
        try:
            return self._compile_source("json", enforceable(schema))
        except InvalidGrammarError:
            (faults,) = find_faults([schema], self.find_errors)
            if faults:
                raise InvalidGrammarError(_refusal(f"rayspec cannot enforce {faults[0].error}")) from None
            raise

    def _compile_source(self, kind: str, source: object) -> str:
        return self._run_cached(_caller.get(), kind, _checked_text(source))

    def _run(self, caller: str, kind: str, text: str) -> str:
        """Send one request to a subprocess. `caller` is only a part of the key under which the result is cached."""
        has_slot = wait_unless_cancelled(lambda seconds: self._process_slots.acquire(timeout=seconds), _WAIT_SECONDS)
        if not has_slot:
            raise ResourceError("Too many other schemas are waiting to be compiled. Try again.")
        try:
            process = self._take_process()
            reply = process.ask(kind, text)
            self._idle_processes.append(process)
        finally:
            self._process_slots.release()

        if reply.result is None:
            raise InvalidGrammarError(_refusal(_summarize_error(reply.error)))
        return reply.result

    def _take_process(self) -> "_Process":
        """Take an idle subprocess that is still alive, or start a new subprocess."""
        while True:
            try:
                # Another thread could empty the list between a check and the pop, so there is no check.
                process = self._idle_processes.pop()
            except IndexError:
                return _Process(self._vocabulary)
            if process.is_alive:
                return process


@dataclass(slots=True, frozen=True)
class _Reply:
    result: str | None
    error: str  # If there is no result, this is llguidance's error.


class _Process:
    """A subprocess that runs grammar_process.py, and serves one request at a time."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._has_settings = False
        self._connection, child_connection = multiprocessing.Pipe()
        with child_connection:
            child_fd = child_connection.fileno()
            self._child = subprocess.Popen(
                [sys.executable, "-P", str(_SCRIPT), str(child_fd)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[child_fd],
                start_new_session=True,
            )
        self._kill_child = weakref.finalize(self, _kill, self._child)

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    def ask(self, kind: str, text: str) -> _Reply:
        """Send a request, and wait for the reply. After an exception, the subprocess has ended."""
        try:
            if not self._has_settings:
                self._send_settings()
            self._connection.send((kind, text))

            if not wait_unless_cancelled(self._connection.poll, _WAIT_SECONDS):
                raise ResourceError(f"The grammar compiler gave no answer in {_WAIT_SECONDS} s. Try again.")
            result, error = self._connection.recv()
        except (EOFError, OSError):
            raise ValueError(self._cause_of_death()) from None
        except BaseException:
            self._kill_child()
            raise
        return _Reply(result, error or "")

    def _send_settings(self) -> None:
        end_token_ids = list(self._vocabulary.end_tokens)
        self._connection.send((self._vocabulary.tokenizer, end_token_ids, PARSER_LIMITS, COMPILE_SECONDS))
        self._has_settings = True

    def _cause_of_death(self) -> str:
        """Wait for the subprocess to end, and return what about the grammar ended it."""
        status = self._child.wait(_WAIT_SECONDS)
        if status == -signal.SIGPROF:
            return f"it takes more than the limit of {COMPILE_SECONDS:g} s to compile and try"
        return f"it is too large or too deeply nested, and ended the compiler (status {status})"


def _kill(child: "subprocess.Popen[bytes]") -> None:
    child.kill()
    child.wait(_WAIT_SECONDS)


@contextlib.contextmanager
def _as_request_error() -> Iterator[None]:
    """Turn the exceptions that a malformed schema or grammar causes into a RequestError."""
    try:
        yield
    except RequestError:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError(_refusal(str(error))) from None


def _refusal(reason: str) -> str:
    return f"Cannot use this schema or grammar: {reason:.500}. Correct or simplify it."


def _summarize_error(error: str) -> str:
    """Shorten one of llguidance's errors to a line. An error in a regular expression has its reason further down."""
    first_line, _, later_lines = error.strip().partition("\n")
    regex_error = re.search("^error: (.*)", later_lines, re.MULTILINE)
    if regex_error:
        return f"in a regular expression, {regex_error[1]:.200}"
    _, _, reason = first_line.rpartition("failed to compile JSON schema: ")
    return reason[:400]


def _checked_text(source: object) -> str:
    """Return a schema or a grammar as text. Raises ValueError if the text is too long or is not valid Unicode."""
    text = source
    if not isinstance(text, str):
        text = json.dumps(source, ensure_ascii=False)

    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(f"it has {len(text)} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}")
    text.encode()  # Encoding raises for half of a surrogate pair.
    return text
