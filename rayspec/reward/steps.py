"""Where a step of a reward-guided answer ends, and how a reward sees the steps."""

import bisect
from collections.abc import Callable

from rayspec.protocol import EngineRequest

Decode = Callable[[list[int]], str]


def step_length(tokens: list[int], max_length: int, request: EngineRequest, decode: Decode) -> int:
    """Return how many of these tokens make a reasoning step, or zero if the step goes on.

    A step ends at the delimiter, after `max_length` tokens, or where a stop token or a stop string ends the answer.
    """
    tokens = tokens[:max_length]
    stop_token_ids = set(request.sampling.stop_token_ids)
    end_strings = list(request.stop)
    if request.guidance:
        end_strings.append(request.guidance.delimiter)

    def has_ended(num_tokens: int) -> bool:
        prefix = tokens[:num_tokens]
        if num_tokens == max_length or not stop_token_ids.isdisjoint(prefix):
            return True
        text = decode(prefix)
        return any(end_string in text for end_string in end_strings)

    if not has_ended(len(tokens)):
        return 0
    # Find the shortest prefix that contains the step's end.
    return bisect.bisect_left(range(len(tokens)), True, key=has_ended)


def split_steps(answer: str, delimiter: str) -> list[str]:
    """Split an answer into steps. A blank last part is dropped, since that part is only the next step's indentation."""
    steps = answer.split(delimiter)
    if len(steps) > 1 and not steps[-1].strip():
        steps.pop()
    return steps
