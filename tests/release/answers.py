"""The requests whose answers are recorded."""

from rayspec import SamplingParams

_TEXT = "the quick brown fox jumps over the lazy dog, naïve 你好"
_CHAT = [{"role": "user", "content": "Name three colours, as JSON."}]
_SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green"]}, "count": {"type": "integer"}, "note": {"type": "string"}},
    "required": ["colour", "count"],
    "additionalProperties": False,
}
_PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.4}
ALL_REQUESTS = {
    "greedy": (_TEXT, {"temperature": 0, "prompt_logprobs": 0}),
    "long prompt": ([(7 * n * n + 3) % 300 + 5 for n in range(290)], {"temperature": 0, "max_tokens": 6}),
    "sampled": (_CHAT, {"temperature": 0.9}),
    "truncated": (_TEXT, {"temperature": 1.4, "top_k": 20, "top_p": 0.9, "min_p": 0.05, "seed": -(2**40)}),
    "penalised": (_TEXT, {"temperature": 0.5, "logit_bias": {40: 3.5, 41: -2}, **_PENALTIES}),
    "min tokens": (_CHAT, {"logit_bias": {2: 100}, "min_tokens": 5}),
    "stop strings": (_TEXT, {"stop": ["e", "o"], "min_tokens": 3}),
    "allowed": (_TEXT, {"allowed_token_ids": [*range(60, 80)], "bad_words": ["a", "bc"], "temperature": 2}),
    "schema": (_CHAT, {"structured_outputs": {"json": _SCHEMA}, "max_tokens": 32}),
    "regex": (_TEXT, {"structured_outputs": {"regex": "[a-f]{4}(, [0-9]{2}){1,3}"}}),
    "choice": (_CHAT, {"structured_outputs": {"choice": ["red", "green", "你好"]}, "temperature": 0}),
    "grammar": (_TEXT, {"structured_outputs": {"grammar": 'root ::= "(" root ")" | [a-z]+'}}),
}
# The sampler is the same for every model, so most pins have only the requests that exercise the model.
MODEL_REQUESTS = {
    "greedy": (_TEXT, {"temperature": 0, "prompt_logprobs": 0, "max_tokens": 8}),
    "long prompt": ALL_REQUESTS["long prompt"],
    "processed logprobs": (_CHAT, {"temperature": 0.9, "top_k": 50, "logprobs_mode": "processed", "max_tokens": 8}),
}


def prompts_and_params(requests, lora=None):
    common = {"max_tokens": 12, "seed": 7, "logprobs": 1, "lora": lora}
    prompts = [prompt for prompt, _ in requests.values()]
    params = [SamplingParams(**common | own) for _, own in requests.values()]
    return prompts, params


def answers_of(requests, outputs):
    """Return the outputs as plain JSON values, under the names of their requests."""
    return {
        name: {
            "token_ids": output.token_ids,
            "text": output.text,
            "finish_reason": output.finish_reason,
            "logprobs": [each.logprob for each in output.logprobs],
            "likeliest": [token for each in output.logprobs for token in each.top],
            "prompt_logprobs": [each.logprob for each in output.prompt_logprobs or []],
        }
        for name, output in zip(requests, outputs, strict=True)
    }
