"""Builds a GGUF file's tokenizer, which gives the token ids that llama.cpp does."""

from dataclasses import dataclass

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from rayspec.errors import ModelError
from rayspec.models.hub.gguf.header import Header, damaged_error
from rayspec.models.hub.gguf.pre_tokenizers import PRE_TOKENIZERS

_SPACE = "▁"  # SentencePiece writes a space as this character.
_SPECIAL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
_ADVICE = "Set target.tokenizer to the folder or the hub name of the model that the file was made from."

# A file records only some of its model's end tokens, so the others are known by their text.
_END_TOKENS = (
    *("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
)
# Each special token of Phi-3 swallows the whitespace after it, except these.
_PHI3_TOKENS_THAT_KEEP_SPACES = ("<unk>", "<s>", "<|endoftext|>")


@dataclass(slots=True, frozen=True)
class _Vocabulary:
    tokens: list[str]
    types: list[int]

    @classmethod
    def of(cls, header: Header) -> "_Vocabulary":
        """Read the tokens, without the made-up ones that pad them to the size of the embedding."""
        tokens = header.require("tokenizer.ggml.tokens")
        types = header.get("tokenizer.ggml.token_type") or [TokenType.NORMAL] * len(tokens)
        while types[len(tokens) - 1] == TokenType.UNUSED:
            tokens.pop()
        return cls(tokens, types[: len(tokens)])

    def ids(self) -> dict[str, int]:
        ids = {token: token_id for token_id, token in enumerate(self.tokens)}
        if len(ids) < len(self.tokens):
            raise ValueError("a token occurs twice")
        return ids

    def of_types(self, *types: int) -> dict[str, int]:
        return {token: token_id for token_id, token in enumerate(self.tokens) if self.types[token_id] in types}


def end_tokens_of(header: Header) -> list[int]:
    """Return the tokens that end an answer."""
    try:
        vocabulary = _Vocabulary.of(header)
        added_tokens = vocabulary.of_types(*_SPECIAL_TYPES, TokenType.USER_DEFINED)
        if "<|return|>" in added_tokens:
            added_tokens.pop("<|end|>", None)  # In gpt-oss's format, this token ends only one message of an answer.

        end_tokens = [added_tokens[token] for token in _END_TOKENS if token in added_tokens]
        end_tokens += [header.get(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom")]
        return sorted({token_id for token_id in end_tokens if token_id in range(len(vocabulary.tokens))})
    except (TypeError, LookupError, AttributeError) as error:
        raise damaged_error(header.path, f"its vocabulary makes no sense: {error}") from error


def tokenizer_of(header: Header) -> PreTrainedTokenizerFast:
    """Return the file's tokenizer, with its chat template."""
    try:
        return _build_tokenizer(header)
    except ModelError:
        raise
    except Exception as error:  # The tokenizers library raises plain exceptions.
        raise ModelError(f"The tokenizer in {header.path} is damaged ({str(error)!r:.200}). {_ADVICE}") from error


def _build_tokenizer(header: Header) -> PreTrainedTokenizerFast:
    vocabulary = _Vocabulary.of(header)
    kind = header.require("tokenizer.ggml.model")
    adds_bos = True
    if kind == "gpt2":
        backend = _byte_level_backend(header, vocabulary)
        adds_bos = PRE_TOKENIZERS[header.get("tokenizer.ggml.pre")].adds_bos
    elif kind == "llama":
        adds_space = header.get("tokenizer.ggml.add_space_prefix", True)
        backend = _sentencepiece_backend(vocabulary, _merges_from_scores(header, vocabulary), adds_space)
    elif kind == "gemma4":
        backend = _sentencepiece_backend(vocabulary, _stored_merges(header), adds_space=False)
    else:
        raise ModelError(
            f"{header.path} has a tokenizer of the kind {kind!r:.60}, which rayspec cannot build. {_ADVICE}"
        )

    # Some of Gemma 4's files wrongly say that it has no BOS token.
    adds_bos = kind == "gemma4" or header.get("tokenizer.ggml.add_bos_token", adds_bos)
    is_phi3 = kind == "llama" and header.get("general.architecture") == "phi3"
    _add_tokens(backend, vocabulary, is_phi3)

    named_tokens = {}
    for name, role in {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}.items():
        token_id = header.get(f"tokenizer.ggml.{role}_token_id")
        if token_id in range(len(vocabulary.tokens)):
            named_tokens[name] = vocabulary.tokens[token_id]

    bos_token = named_tokens.get("bos_token") if adds_bos else None
    if bos_token is not None:
        special_tokens = [{"id": "bos", "ids": [backend.token_to_id(bos_token)], "tokens": [bos_token]}]
        backend.post_processor = processors.TemplateProcessing(single="bos $A", special_tokens=special_tokens)

    chat_template = _chat_templates(header, bos_token)
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=chat_template, **named_tokens)


def _byte_level_backend(header: Header, vocabulary: _Vocabulary) -> Tokenizer:
    name = header.get("tokenizer.ggml.pre")
    if name not in PRE_TOKENIZERS:
        raise ModelError(f"{header.path} names the pre-tokenizer {name!r:.60}, which rayspec does not know. {_ADVICE}")
    pre_tokenizer = PRE_TOKENIZERS[name]

    backend = Tokenizer(
        models.BPE(vocabulary.ids(), _stored_merges(header), ignore_merges=pre_tokenizer.ignores_merges)
    )
    steps = [pre_tokenizers.Split(Regex(pattern), behavior="isolated") for pattern in pre_tokenizer.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece_backend(vocabulary: _Vocabulary, merges: list[tuple[str, str]], adds_space: bool) -> Tokenizer:
    """With `adds_space`, a space is put before the text, and before whatever follows an added token."""
    unknown_token = next(iter(vocabulary.of_types(TokenType.UNKNOWN)), None)
    backend = Tokenizer(models.BPE(vocabulary.ids(), merges, unk_token=unknown_token, byte_fallback=True))

    normalizing: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space:
        normalizing.insert(0, normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    backend.normalizer = normalizers.Sequence(normalizing)
    backend.decoder = decoders.Sequence(decoding)
    return backend


def _stored_merges(header: Header) -> list[tuple[str, str]]:
    merges = []
    for merge in header.require("tokenizer.ggml.merges"):
        space = merge.index(" ", 1)
        merges.append((merge[:space], merge[space + 1 :]))
    return merges


def _merges_from_scores(header: Header, vocabulary: _Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that make a token, and the token with the highest score goes first."""
    scores = header.require("tokenizer.ggml.scores")
    ids = vocabulary.ids()
    by_score = sorted(vocabulary.of_types(TokenType.NORMAL), key=lambda token: -scores[ids[token]])

    merges = []
    for token in by_score:
        # Longer left parts go first, so that a run of one character is joined from its left, as SentencePiece does.
        for cut in reversed(range(1, len(token))):
            if token[:cut] in ids and token[cut:] in ids:
                merges.append((token[:cut], token[cut:]))
    return merges


def _add_tokens(backend: Tokenizer, vocabulary: _Vocabulary, is_phi3: bool) -> None:
    """Have the tokens that are not ordinary ones found in a text before it is cut into words."""
    added_tokens = []
    for token, token_id in vocabulary.of_types(*_SPECIAL_TYPES, TokenType.USER_DEFINED).items():
        is_special = vocabulary.types[token_id] in _SPECIAL_TYPES
        strips_spaces = is_phi3 and token not in _PHI3_TOKENS_THAT_KEEP_SPACES
        added_tokens.append(AddedToken(token, special=is_special, normalized=False, rstrip=strips_spaces))
    backend.add_tokens(added_tokens)


def _chat_templates(header: Header, bos_token: str | None) -> str | dict[str, str] | None:
    """Return the chat template, or the templates by name. `bos_token` is the token that every prompt begins with."""
    templates = {}
    for key in header.metadata:
        if key == "tokenizer.chat_template" or key.startswith("tokenizer.chat_template."):
            name = key.removeprefix("tokenizer.chat_template").removeprefix(".") or "default"
            templates[name] = _with_bos(str(header.get(key)), bos_token)

    if templates.keys() <= {"default"}:
        return templates.get("default")
    return templates


def _with_bos(template: str, bos_token: str | None) -> str:
    """llama.cpp adds the BOS token to a chat's prompt by itself, so some files' templates leave the token out."""
    if bos_token is None or "bos_token" in template or bos_token in template:
        return template
    return "{{ bos_token }}" + template
