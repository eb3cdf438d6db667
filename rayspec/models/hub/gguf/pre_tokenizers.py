"""The ways of cutting text into words that GGUF files name. A file has only the name, and not the patterns."""

from dataclasses import dataclass

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_GPT4 = rf"{_CONTRACTION}|{_PREFIX}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_CONTRACTION}|{_PREFIX}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_QWEN35 = rf"{_CONTRACTION}|{_PREFIX}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _split_by_case(after_word: str, number: str) -> str:
    """Return a pattern that also begins a word wherever a capital follows a small letter."""
    words = f"{_PREFIX}{_UPPER}*{_LOWER}+{after_word}|{_PREFIX}{_UPPER}+{_LOWER}*{after_word}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(slots=True, frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # Each pattern cuts up the pieces that the pattern before it has left.
    ignores_merges: bool = False  # A word that is in the vocabulary is one token, whatever the merges would make of it.
    adds_bos: bool = False  # This is the default, for a file that does not say.


_LLAMA3 = PreTokenizer((_GPT4,), ignores_merges=True, adds_bos=True)
_SINGLE_DIGITS = PreTokenizer((r"\p{N}", _GPT2))

# The keys are the values of `tokenizer.ggml.pre`.
PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer((_GPT2,)),
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "dbrx": PreTokenizer((_GPT4,)),
    "smaug-bpe": PreTokenizer((_GPT4,)),
    "smollm": _SINGLE_DIGITS,
    "starcoder": _SINGLE_DIGITS,
    "refact": _SINGLE_DIGITS,
    "qwen2": PreTokenizer((_QWEN2,)),
    "deepseek-r1-qwen": PreTokenizer((_QWEN2,)),
    "qwen35": PreTokenizer((_QWEN35,)),
    "gpt-4o": PreTokenizer((_split_by_case(f"{_CONTRACTION}?", r"\p{N}{1,3}"),)),
    "tekken": PreTokenizer((_split_by_case("", r"\p{N}"),), ignores_merges=True, adds_bos=True),
}
