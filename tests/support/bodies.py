"""Random request bodies: mostly sound fields in odd combinations, and some values of the wrong kind or size."""

from rayspec.api.bodies import HARMLESS, SAMPLING_KEYS

_TEXTS = [
    "",
    " ",
    "a",
    "X",
    "the fox",
    "你好🙂",
    "\0",
    "\ud800",
    "<|im_end|>",
    "<|im_start|>",
    "{{ x }}",
    "(",
    "a" * 2000,
]
_NUMBERS = [0, 1, 2, 3, -1, 58, 330, 331, 0.5, 1e-30, 1e300, 2**31, 2**63, 2**64, -(2**63) - 1, 10**30, float("nan")]
_SCHEMAS = [
    {},
    {"type": "object", "properties": {"a": {"type": "string", "format": "path"}}, "required": ["a"]},
    {"type": "array", "items": {"$ref": "#"}, "minItems": 1},
    {"$ref": "#/$defs/missing"},
    {"$ref": "#"},
    {"enum": []},
    {"type": "integer", "minimum": 5, "maximum": 1},
    {"type": "number", "multipleOf": 0, "maximum": 1e308},
    {"type": "string", "pattern": "(?=a)"},
    {"x-guidance": {"whitespace_pattern": "("}},
]
_GRAMMARS = ['root ::= "a" root', 'start: "a" | <[2]>', 'start: ""', "start: <[999]>", "start: /a/ start?", "start: x"]


def junk(random, depth=2):
    kind = random.randrange(6 if depth else 4)
    if kind < 4:
        return random.choice([_TEXTS, _NUMBERS, _NUMBERS, [None, True, False, [], {}]][kind])
    items = [junk(random, depth - 1) for _ in range(random.randrange(4))]
    return items if kind == 4 else {random.choice([*_TEXTS, "role", "type", "self", "json"]): each for each in items}


def spoiled(random, value):
    """The value with one part, at any depth, replaced by junk."""
    if not (isinstance(value, dict | list) and value) or random.random() < 0.25:
        return junk(random)
    copy = value.copy()
    key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = spoiled(random, value[key])
    return copy


def body_for(route, random):
    pick = random.choice

    def some(values):
        return [pick(values) for _ in range(random.randrange(1, 4))]

    ids = [0, 1, 2, 58, 59, 330]
    words = ["X", "XX", " ", "e", "<|im_end|>", "你"]
    flag = [True, False]
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": pick(["{}", "", "{", {"a": 1}])}}
    tool = {"type": "function", "function": {"name": "f", "parameters": pick(_SCHEMAS), "strict": pick(flag)}}
    turns = [
        {"role": pick(["user", "system", "developer"]), "content": pick(_TEXTS)},
        {"role": "user", "content": [{"type": "text", "text": "a"}]},
        {"role": "assistant", "content": pick([None, "", "a"]), "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": pick([[], None, "a"])},
    ]
    chat = {
        "tools": [tool],
        "tool_choice": pick(["none", "auto", "required", tool]),
        "parallel_tool_calls": pick(flag),
        "continue_final_message": pick(flag),
        "add_generation_prompt": pick(flag),
        "add_special_tokens": pick(flag),
        "reasoning_effort": pick(["none", "low"]),
        "thinking_token_budget": pick([-1, 0, 2]),
        "template_date": "2026-01-31",
        "chat_template_kwargs": {pick(["x", "tokenize", "messages", "return_dict", "documents"]): junk(random)},
    }
    generation = {
        "n": pick([1, 2, 3]),
        "stream": pick(flag),
        "stream_options": {"include_usage": True, "continuous_usage_stats": pick(flag)},
        "stream_interval": pick([1, 3]),
        "min_tokens": pick([0, 1, 4]),
        "temperature": pick([0, 1e-5, 1, 1e6]),
        "top_k": pick([-1, 1, 2**31 - 1]),
        "top_p": pick([0, 1e-30, 0.5]),
        "min_p": pick([0, 1e-300, 1]),
        "seed": pick([0, -(2**63), 2**64 - 1]),
        "repetition_penalty": pick([1e-3, 1e3]),
        "frequency_penalty": pick([-2, 2]),
        "logit_bias": {str(each): pick([-100, 100]) for each in some(ids)},
        "stop": some(words),
        "stop_token_ids": some(ids),
        "allowed_token_ids": some(ids),
        "bad_words": some(words),
        "ignore_eos": pick(flag),
        "include_stop_str_in_output": pick(flag),
        "skip_special_tokens": pick(flag),
        "prompt_logprobs": pick([0, 100]),
        "truncate_prompt_tokens": pick([-1, 0, 1]),
        "priority": pick([-(2**63), 1]),
        "cache_salt": pick(_TEXTS),
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        "response_format": {"type": "json_schema", "json_schema": {"schema": pick(_SCHEMAS)}},
        "structured_outputs": pick([{"json": pick(_SCHEMAS)}, {"choice": some(_TEXTS)}, {"regex": pick(_TEXTS)}]),
        "guided_grammar": pick(_GRAMMARS),
        pick(sorted(HARMLESS)): junk(random),
    }
    sampling = {key: value for key, value in generation.items() if key in SAMPLING_KEYS or key == "stream"}
    sampling["prediction"] = {"type": "content", "content": pick(_TEXTS)}
    items = [
        *turns[:2],
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": pick(_TEXTS)}]},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": pick(["{}", "{"])},
        {"type": "function_call_output", "call_id": "1", "output": pick(_TEXTS)},
    ]
    responses = {
        "instructions": pick(_TEXTS),
        "tools": [{"type": "function", **tool["function"]}],
        "tool_choice": pick(["required", {"type": "function", "name": "f"}]),
        "text": {"format": {"type": "json_schema", "schema": pick(_SCHEMAS)}, "verbosity": "low"},
        "reasoning": {"effort": pick(["none", "high"])},
    }
    blocks = [
        {"type": "text", "text": pick(_TEXTS)},
        {"type": "thinking", "thinking": pick(_TEXTS)},
        {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}},
        {"type": "tool_result", "tool_use_id": "1", "content": pick(_TEXTS), "is_error": pick(flag)},
    ]
    messages = {"messages": some([{"role": role, "content": some(blocks)} for role in ("user", "assistant")])}
    anthropic = {
        "system": pick([pick(_TEXTS), blocks[:1]]),
        "tools": [{"name": "f", "input_schema": pick(_SCHEMAS), "strict": pick(flag)}],
        "tool_choice": pick([{"type": "any"}, {"type": "tool", "name": "f"}]),
        "thinking": pick([{"type": "enabled", "budget_tokens": 1}, {"type": "disabled"}]),
        "output_config": {"format": {"type": "json_schema", "schema": pick(_SCHEMAS)}},
        "context_management": {"edits": [{"keep": "all"}]},
    }
    prompt = pick([pick(_TEXTS), "the", some(ids), [some(ids), "a"]])
    limit = {"max_tokens": pick([0, 1, 5, 5])}
    needed, optional = {
        "/v1/completions": ({"prompt": prompt} | limit, generation | {"echo": True, "logprobs": pick([0, 100])}),
        "/v1/chat/completions": ({"messages": some(turns)} | limit, generation | chat | {"logprobs": True}),
        "/v1/responses": ({"input": pick([pick(_TEXTS), some(items)])} | limit, sampling | responses),
        "/v1/messages": (messages | limit, sampling | anthropic | {"stop_sequences": some(words)}),
        "/v1/messages/count_tokens": (messages, anthropic),
        "/tokenize": (pick([{"prompt": prompt}, {"messages": some(turns)}]), chat | {"return_token_strs": True}),
        "/detokenize": ({"tokens": some(ids)}, {"model": "tiny"}),
    }[route]
    body = needed | dict(random.sample(list(optional.items()), min(len(optional), random.randrange(7))))
    body = spoiled(random, body) if random.random() < 0.5 else body
    if not (isinstance(body, dict) and "max_tokens" in needed):
        return body
    most = body.get("max_tokens")
    lowered = route == "/v1/messages" and isinstance(most, int | float) and most > 58  # to fill the context
    endless = lowered or most in (None, 58, 330, 331)
    return body | limit if endless else body
