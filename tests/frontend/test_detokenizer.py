import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from rayspec.frontend.detokenizer import OutputProcessor, TextStream
from rayspec.protocol import EngineOutput, EngineRequest, Sampling, Stats
from tests.support import tiny

TOKENIZER = tiny.tokenizer().backend_tokenizer
TEXT = st.text("ab, é你🙂\n", max_size=30)


def pieces(tokens, group, tokenizer=TOKENIZER, prompt=(50,), **options):
    stream = TextStream(tokenizer, EngineRequest("a", list(prompt), Sampling(0, 1), 99, **options))
    out = []
    for count, token in enumerate(tokens, 1):
        if stream.push(token, may_stop=True):
            break
        if count % group == 0:
            out.append(stream.take(final=False))
    return [*out, stream.take(final=True)]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.integers(0, 330), max_size=40), st.integers(1, 8))
def test_pieces_join_to_the_full_decoding_of_any_tokens(tokens, group):
    assert "".join(pieces(tokens, group)) == TOKENIZER.decode(tokens)


@settings(derandomize=True, deadline=None, max_examples=500)
@given(TEXT, st.lists(st.text("ab, 你🙂", min_size=1, max_size=3), max_size=3), st.integers(1, 8), st.booleans())
def test_text_ends_at_the_first_stop_string_to_be_completed(text, stops, group, include):
    end, start = min([(text.find(s) + len(s), text.find(s)) for s in stops if s in text], default=(len(text),) * 2)
    found = pieces(TOKENIZER.encode(text).ids, group, stop=stops, include_stop_str_in_output=include)
    assert "".join(found) == text[: end if include else start]


def test_a_sentencepiece_continuation_keeps_its_leading_space():
    tokenizer = Tokenizer(models.WordLevel({"▁Hello": 0, "▁world": 1}, unk_token="▁Hello"))
    tokenizer.decoder = decoders.Metaspace()
    assert "".join(pieces([1], 1, tokenizer, prompt=[0])) == " world"


@pytest.mark.parametrize(
    ("stops", "options", "text"),
    [
        (["<|im_start|>"], {}, "a\n"),
        (["\n<|im_start|>us"], {}, "a"),
        (["<|im_start|>us"], {"include_stop_str_in_output": True}, "a\n<|im_start|>us"),
        (["<|im_start|>x", "start"], {}, "a\nuser"),
        (["\nuser"], {}, "a"),
        (["<|im_start|>"], {"skip_special_tokens": False}, "a\n"),
    ],
)
@pytest.mark.parametrize("group", [1, 9])
def test_a_stop_string_may_spell_a_special_token(stops, options, text, group):
    assert "".join(pieces(TOKENIZER.encode("a\n<|im_start|>user").ids, group, stop=stops, **options)) == text


@pytest.mark.parametrize("overrun", [0, 1, 5])
def test_an_answer_ends_at_its_stop_string_however_far_the_engine_ran_on(overrun):
    tokens = TOKENIZER.encode("a,b,a\nb,a,b,a,b").ids
    request = EngineRequest("a", [50], Sampling(0, 1), 99, ["\nb"])
    length = len(TOKENIZER.encode("a,b,a\nb").ids)
    first = EngineOutput("a", tokens[:2])
    last = EngineOutput("a", tokens[2 : length + overrun])
    last.stats = Stats(rounds=length + overrun - 1, accepted_tokens=length + overrun - 1)
    processor = OutputProcessor(TOKENIZER, request)
    assert [processor.process(first), processor.process(last)] == [False, True]
    assert (first.text + last.text, first.token_ids + last.token_ids) == ("a,b,a", tokens[:length])
    assert (last.finish_reason, last.stats.generated_tokens, last.stats.accepted_tokens) == ("stop", length, length - 1)
    assert last.stats.tokens_per_round == 1
