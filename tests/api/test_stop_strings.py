"""Where reasoning is returned apart, stop strings apply to the content alone."""

import pytest

from rayspec.frontend.detokenizer import OutputProcessor
from rayspec.protocol import EngineOutput, Stats
from tests.support import tiny
from tests.support.chats import Scripted, save_model
from tests.support.rig import Rig

CHAT = "/v1/chat/completions"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
HELLO = [{"role": "user", "content": "Hello"}]
THOUGHT = "One fox.\n\nAnd <a final> end"
CONTENT = "Two foxes.\n\nA <final> end"
ANALYSIS = f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant"
FINAL = f"<|channel|>final<|message|>{CONTENT}"
ANSWERS = {
    "qwen3": f"\n\n<think>\n{THOUGHT}\n</think>\n\n{CONTENT}",
    "always thinks": f"{THOUGHT}\n</think>\n\n{CONTENT}",
    "gemma4": f"<|channel>thought\n{THOUGHT}\n<channel|>{CONTENT}",
    "harmony": ANALYSIS + FINAL,
}
STOPS = ["fox", "\n\n", "<", "final", "end", "One", "think", "assistant"]


def chat(stop, **fields):
    return {"messages": HELLO, "stop": [stop], "reasoning_effort": "high", **fields}


def streamed(events, key):
    return "".join(event["choices"][0]["delta"].get(key) or "" for event in events)


@pytest.mark.parametrize("special", [True, False, None])
@pytest.mark.parametrize("template", ANSWERS)
def test_a_chat_keeps_its_reasoning_and_stops_in_its_content(template, special):
    scripted = Scripted(template, special, reasoning="auto")
    for stop in STOPS:
        expected = (THOUGHT, CONTENT.partition(stop)[0])
        message = scripted.whole(CHAT, chat(stop), ANSWERS[template])["choices"][0]["message"]
        assert (message["reasoning"], message["content"]) == expected
        events = scripted.events(CHAT, chat(stop), ANSWERS[template])
        assert (streamed(events, "reasoning"), streamed(events, "content")) == expected


def test_the_other_routes_stop_in_the_content_too():
    scripted = Scripted("qwen3", False)
    message = scripted.whole(MESSAGES, {"messages": HELLO, "stop_sequences": ["fox"]}, ANSWERS["qwen3"])
    assert [block.get("thinking") or block["text"] for block in message["content"]] == [THOUGHT, "Two "]
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", "fox")
    response = scripted.whole(RESPONSES, {"input": "Hello", "stop": "fox"}, ANSWERS["qwen3"])
    assert [item["content"][0]["text"] for item in response["output"]] == [THOUGHT, "Two "]


def test_harmonys_later_reasoning_does_not_stop_the_answer():
    message = Scripted("harmony", True).whole(CHAT, chat("fox"), ANALYSIS * 2 + FINAL)["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == (f"{THOUGHT}\n\n{THOUGHT}", "Two ")


@pytest.mark.parametrize(("answer", "content"), [("Two <b", "Two "), ("<thin ice", ""), ("<thi", "")])
def test_an_answer_without_reasoning_is_all_content(answer, content):
    message = Scripted("qwen3").whole(MESSAGES, {"messages": HELLO, "stop_sequences": ["<"]}, answer)
    assert "".join(block["text"] for block in message["content"]) == content
    assert message["stop_sequence"] == "<"


@pytest.mark.parametrize("template", ANSWERS)
def test_the_cut_is_the_same_however_the_tokens_are_grouped(template):
    scripted = Scripted(template, reasoning="auto")
    tokens = [*scripted.encoder.encode_text(ANSWERS[template], False), tiny.END]
    (request,) = scripted.service.chat(chat("\n\nA ")).requests
    results = set()
    for size in 1, 2, 3, 7, len(tokens):
        processor = OutputProcessor(scripted.encoder.tokenizer.backend_tokenizer, request)
        text = ""
        for start in range(0, len(tokens), size):
            reason = "stop" if start + size >= len(tokens) else None
            output = EngineOutput(request.id, tokens[start : start + size], finish_reason=reason, stats=Stats())
            processor.process(output)
            text += output.text
            if output.finish_reason:
                break
        results.add((text, start + len(output.token_ids)))
    ((text, _),) = results
    assert text == ANSWERS[template].removesuffix("\n\nA <final> end")


def test_only_the_requests_whose_stops_have_moved_get_another_fingerprint():
    scripted = Scripted("qwen3", False)
    unsplit = scripted.whole(CHAT, {"messages": HELLO, "stop": "fox"}, ANSWERS["qwen3"])
    assert unsplit["choices"][0]["message"]["content"] == "\n\n<think>\nOne "
    assert unsplit["system_fingerprint"] == "fp"
    assert scripted.whole(CHAT, chat("fox") | {"stop": []}, ANSWERS["qwen3"])["system_fingerprint"] == "fp"
    assert scripted.whole(CHAT, chat("fox"), ANSWERS["qwen3"])["system_fingerprint"] != "fp"


def test_a_stop_string_changes_no_token_of_the_reasoning(tmp_path):
    rig = Rig(save_model(tmp_path, "always thinks", special=False))
    end = rig.encoder.tokenizer.convert_tokens_to_ids("</think>")
    body = {"messages": HELLO, "seed": 1, "max_tokens": 20, "include_reasoning": True, "logit_bias": {end: -100}}
    (free,) = rig.respond(CHAT, body)["choices"]
    letter = next(each for each in free["message"]["reasoning"] if each.isalpha())
    assert rig.respond(CHAT, body | {"stop": letter})["choices"] == [free]
