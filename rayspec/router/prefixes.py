"""Estimates what a replica's prefix cache holds, from the prompts that the router has sent to that replica."""

from collections import OrderedDict

from rayspec.protocol import EngineRequest

_CHUNK_TOKENS = 64


def hash_prefixes(request: EngineRequest) -> list[int]:
    """Return a hash for each prefix of the prompt that is a whole number of chunks, shortest first."""
    prompt = request.prompt
    prefix_hash = hash(request.cache_key)
    prefix_hashes = []
    for end in range(_CHUNK_TOKENS, len(prompt) + 1, _CHUNK_TOKENS):
        prefix_hash = hash((prefix_hash, *prompt[end - _CHUNK_TOKENS : end]))
        prefix_hashes.append(prefix_hash)
    return prefix_hashes


class CachedPrefixes:
    """The prefixes that one replica probably has the KV of. The least recently used prefixes are evicted."""

    def __init__(self, cache_tokens: int) -> None:
        self._max_chunks = cache_tokens // _CHUNK_TOKENS
        self._hashes: OrderedDict[int, None] = OrderedDict()

    def add(self, prefix_hashes: list[int]) -> None:
        # The longest prefix goes in first, so that a prompt's end is evicted before its start.
        for prefix_hash in reversed(prefix_hashes):
            self._hashes[prefix_hash] = None
            self._hashes.move_to_end(prefix_hash)

        while len(self._hashes) > self._max_chunks:
            self._hashes.popitem(last=False)

    def num_cached_tokens(self, prefix_hashes: list[int]) -> int:
        """Return the length of a prompt's longest cached prefix."""
        num_tokens = 0
        for prefix_hash in prefix_hashes:
            if prefix_hash not in self._hashes:
                break
            num_tokens += _CHUNK_TOKENS
        return num_tokens

    def clear(self) -> None:
        self._hashes.clear()
