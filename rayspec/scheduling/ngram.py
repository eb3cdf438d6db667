"""Prompt lookup: guesses that what followed the latest tokens before will follow them again."""

import itertools

_SHORTEST, _LONGEST = 2, 16


class NgramIndex:
    """Holds a request's tokens as a string, one character each, which `str.rfind` searches at C speed."""

    __slots__ = ("_text",)

    def __init__(self) -> None:
        self._text = ""

    def propose(self, tokens: list[int], guesses: int) -> tuple[list[int], int]:
        """What follows the latest of the longest earlier matches of the tokens' end, and that match's length."""
        text = self._text = self._text + "".join(map(chr, tokens[len(self._text) :]))
        length, end, wanted = 0, len(text) - 1, _SHORTEST
        while wanted <= _LONGEST and (start := text.rfind(text[-wanted:], 0, end)) >= 0:
            length, end = wanted, start + wanted
            while length < min(end, _LONGEST) and text[end - length - 1] == text[-length - 1]:
                length += 1
            wanted = length + 1
        following = itertools.cycle(tokens[end : end + guesses]) if length else iter(())  # a repeat goes on repeating
        return list(itertools.islice(following, guesses)), length
