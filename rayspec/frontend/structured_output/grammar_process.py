"""A script that compiles grammars and tries them out, within a limit on CPU time and on memory.

Compiling is native code that no thread could interrupt, and a few bytes of grammar can keep it busy for minutes or
overflow its stack. Here that costs only this process. The script imports nothing of rayspec, so that it starts quickly.

Usage: grammar_process.py FD, where FD is the descriptor of a socket whose other end is in a `GrammarCompiler`.
"""

import contextlib
import json
import random
import resource
import signal
import sys
from multiprocessing.connection import Connection

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

_MAX_MEMORY_BYTES = 2 << 30
_NUM_TRIAL_TOKENS = 32


def serve(connection: Connection) -> None:
    """Receive the settings, and then answer each request (kind, text) with (result, None) or with (None, error).

    The result is the compiled grammar. For the kind `validate`, the text is a JSON list of Lark grammars, and the
    result is a JSON list of their errors, with an empty string for each grammar that compiles.
    """
    tokenizer_json, end_token_ids, parser_limits, max_cpu_seconds = connection.recv()
    tokenizer = None
    while True:
        kind, text = connection.recv()
        result = None
        error_message = None
        try:
            # The tokenizer is built within a request, so that a failure to build it becomes a reply.
            if tokenizer is None:
                tokenizer = LLTokenizer(tokenizer_json, eos_token=end_token_ids or None)

            # The timer's signal ends the process.
            signal.setitimer(signal.ITIMER_PROF, max_cpu_seconds)
            limits = LLParserLimits(**parser_limits)
            if kind == "validate":
                result = _validate(text, tokenizer, limits)
            else:
                result = _compile(kind, text, tokenizer, limits)
        except (ValueError, RecursionError) as error:
            error_message = str(error)

        signal.setitimer(signal.ITIMER_PROF, 0)
        connection.send((result, error_message))


def _validate(grammars_json: str, tokenizer: LLTokenizer, limits: LLParserLimits) -> str:
    errors = [LLMatcher.validate_grammar(grammar, tokenizer, limits=limits) for grammar in json.loads(grammars_json)]
    return json.dumps(errors)


def _compile(kind: str, text: str, tokenizer: LLTokenizer, limits: LLParserLimits) -> str:
    grammar = grammar_from(kind, text)  # type: ignore[arg-type]
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    _follow_random_path(matcher)
    return grammar


def _follow_random_path(matcher: LLMatcher) -> None:
    """Generate some tokens at random, so that a grammar whose masks are slow runs out of time in this process.

    Only a failure at the first token refuses the grammar, because the model may well take another path.
    """
    rng = random.Random(0)
    mask = matcher.compute_logit_bias()
    if matcher.is_error():
        raise ValueError(matcher.get_error())

    for _ in range(_NUM_TRIAL_TOKENS):
        token_id = _next_allowed_token(mask, start=rng.randrange(len(mask)))
        if not matcher.consume_token(token_id) or matcher.is_stopped():
            return
        mask = matcher.compute_logit_bias()


def _next_allowed_token(mask: bytes, start: int) -> int:
    """Return the first allowed token id from `start` on, wrapping around. The mask is 0 for a forbidden token."""
    rotated_mask = mask[start:] + mask[:start]
    num_forbidden = len(mask) - len(rotated_mask.lstrip(b"\0"))
    return (start + num_forbidden) % len(mask)


def main() -> None:
    # Setting the limit fails if a lower limit is in force already.
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)

    # The socket closes when the parent process ends, and this process then ends too.
    with contextlib.suppress(EOFError, OSError):
        serve(Connection(int(sys.argv[1])))


if __name__ == "__main__":
    main()
