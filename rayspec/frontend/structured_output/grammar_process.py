"""A script that compiles grammars and tries them out, within a limit on CPU time and on memory.

Compiling is native code that no thread could interrupt, and a few bytes of grammar can keep it busy for minutes or
overflow its stack. Here that costs only this process. It imports nothing of rayspec, so that it starts quickly.
Usage: grammar_process.py DESCRIPTOR, of a socket whose other end is a `GrammarCompiler`.
"""

import contextlib
import json
import random
import resource
import signal
import sys
from multiprocessing.connection import Connection

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

_MEMORY_BYTES = 2 << 30
_TRIAL_TOKENS = 32


def serve(connection: Connection) -> None:
    """Compile each (kind, text) that is received, and reply with (grammar, None) or with (None, problem).

    For the kind `problems`, the text is a JSON list of Lark grammars. In place of a grammar, the reply then has a JSON
    list of their problems, with an empty string for each that compiles.
    """
    tokenizer, end_tokens, limits, seconds = connection.recv()
    table = None
    while True:
        kind, text = connection.recv()
        try:
            table = table or LLTokenizer(tokenizer, eos_token=end_tokens or None)
            signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process
            result: tuple[str | None, str | None] = _compile(kind, text, table, LLParserLimits(**limits)), None
        except (ValueError, RecursionError) as error:
            result = None, str(error)
        signal.setitimer(signal.ITIMER_PROF, 0)
        connection.send(result)


def _compile(kind: str, text: str, table: LLTokenizer, limits: LLParserLimits) -> str:
    if kind == "problems":
        return json.dumps([LLMatcher.validate_grammar(each, table, limits=limits) for each in json.loads(text)])
    grammar = grammar_from(kind, text)  # type: ignore[arg-type]
    _try_out(LLMatcher(table, grammar, log_level=0, limits=limits))
    return grammar


def _try_out(matcher: LLMatcher) -> None:
    """Follow one random path, so that a grammar whose masks are slow runs out of time here.

    Only a failure at the first token refuses it: the model may well take another path.
    """
    choices, mask = random.Random(0), matcher.compute_logit_bias()
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    for _ in range(_TRIAL_TOKENS):
        start = choices.randrange(len(mask))
        token = (start + len(mask) - len((mask[start:] + mask[:start]).lstrip(b"\0"))) % len(mask)
        if not matcher.consume_token(token) or matcher.is_stopped():
            return
        mask = matcher.compute_logit_bias()


if __name__ == "__main__":
    with contextlib.suppress(ValueError, OSError):  # a lower limit is in force
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    with contextlib.suppress(EOFError, OSError):  # it ends with the program that started it
        serve(Connection(int(sys.argv[1])))
