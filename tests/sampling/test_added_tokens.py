"""Grammars that demand the text of a token which was added to the tokenizer."""

import json
import re

import numpy as np
import pytest
from llguidance import LLMatcher, grammar_from

from rayspec import RayspecError
from rayspec.protocol import Sampling
from rayspec.sampling.grammar import Grammar
from rayspec.sampling.token_table import token_table
from tests.support.chats import encoder_with, save_model
from tests.support.rig import Rig, answer

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("added"), "hermes", special=False)


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"choice": ["<think>"]}, "<think>"),
        ({"regex": "(<think>[a-z]{2}</think> ){3}"}, "(<think>[a-z]{2}</think> ){3}"),
        ({"json": {"enum": ["a <tool_call></tool_call>[ARGS]"]}}, re.escape('"a <tool_call></tool_call>[ARGS]"')),
    ],
    ids=["choice", "regex", "enum"],
)
def test_the_text_of_an_added_token_is_generated_under_any_drafter(folder, structure, pattern):
    options = {"structured_outputs": structure, "seed": 1, "max_tokens": 60}
    plain = Rig(folder).one("a", **options)
    assert re.fullmatch(pattern, plain.text)
    assert plain.finish_reason == "stop"
    assert answer(Rig(folder, folder).one("a", **options)) == answer(plain)


def test_a_tools_argument_can_hold_an_added_token(folder):
    parameters = {"properties": {"tag": {"const": "</tool_call>"}}, "required": ["tag"], "additionalProperties": False}
    tool = {"function": {"name": "f", "parameters": parameters}}
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": [tool], "tool_choice": tool, "seed": 1}
    (call,) = Rig(folder).respond(CHAT, body)["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"tag": "</tool_call>"}


def forbidden_after(grammar, output, width):
    return grammar.forbidden(Sampling(0, 1), np.array([0, *output], np.int32), width).tolist()


@pytest.mark.parametrize("pattern", ["(?s:.*)", "a <think> b", "<think>|<thing>"])
def test_every_mask_that_llguidance_gives_by_itself_is_kept(pattern):
    encoder = encoder_with("hermes", False)
    source = grammar_from("regex", pattern)
    grammar = Grammar(source, encoder.vocabulary)
    matcher = LLMatcher(token_table(encoder.vocabulary), source, log_level=0)
    output = []
    for _ in range(8):
        allowed = matcher.compute_logit_bias()
        assert forbidden_after(grammar, output, len(allowed)) == [not each for each in allowed]
        output.append(max(token for token, each in enumerate(allowed) if each))
        if not matcher.try_consume_tokens(output[-1:]) or matcher.is_stopped():
            break


def test_a_matcher_is_wound_back_over_an_added_token():
    encoder = encoder_with("hermes", False)
    source = grammar_from("regex", "[xy]<think>[ab]</think>[0-9]")
    reused = Grammar(source, encoder.vocabulary)
    for text in "x<think>a</think>", "x<think>b", "y", "y<think>", "y<think>a</think>":
        output = encoder.encode_text(text, False)
        mask = forbidden_after(reused, output, encoder.vocab_size)
        assert mask == forbidden_after(Grammar(source, encoder.vocabulary), output, encoder.vocab_size)
        assert not all(mask)


@pytest.mark.parametrize("token", ["<|im_start|>", "<|im_end|>"])
def test_the_text_of_a_special_token_is_refused_by_name(folder, token):
    with pytest.raises(RayspecError, match=f"{re.escape(token)}.*special token"):
        Rig(folder).one("a", structured_outputs={"choice": [f"a{token}b"]})


def test_a_grammar_can_end_with_the_text_of_the_end_token(folder):
    output = Rig(folder).one("a", structured_outputs={"choice": ["b<|im_end|>"]})
    assert (output.text, output.finish_reason) == ("b", "stop")
