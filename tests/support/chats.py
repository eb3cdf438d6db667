"""Small chat templates with the layouts and the quirks of published ones, and a service whose answers are scripted."""

import functools

from llguidance import LLMatcher

from rayspec.frontend.detokenizer import OutputProcessor
from rayspec.frontend.outputs import piece_of
from rayspec.frontend.prompts import PromptEncoder
from rayspec.models.loading.description import vocabulary_of
from rayspec.protocol import EngineOutput, Stats, WeightVersion
from rayspec.sampling.token_table import token_table
from tests.support import tiny
from tests.support.rig import service_of

_TOOLS = "{% if tools %}{{ tools | map(attribute='function.name') | join(',') }}{% endif %}"
_ROLES = "{% for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}<|im_start|>{{ m.role }}\n"
_END = "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
_THOUGHT = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content + '\n' }}</think>{{ '\n\n' }}{% endif %}"
_SWITCH = "{% if add_generation_prompt and enable_thinking is false %}<think>\n\n</think>{{ '\n\n' }}{% endif %}"
_ALTERNATES = (
    "{% for m in messages | rejectattr('role', 'in', ('tool',)) | rejectattr('tool_calls') %}"
    "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Roles must alternate') }}{% endif %}"
    "{% endfor %}"
)
_VALUE = "{{ v if v is string else v | tojson }}"
_NINE = "{% if c.id | length != 9 %}{{ raise_exception('Ids have 9 characters') }}{% endif %}"
_HERMES = "{{ '\n' if m.content or not loop.first }}<tool_call>\n{{ c.function | tojson }}\n</tool_call>"


def _template(call, before="", content="{{ m.content }}", after=""):
    calls = "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}"
    return before + _TOOLS + _ROLES + content + calls + _END + after


def _glm(gap):
    pair = "<arg_key>{{ k }}</arg_key>" + gap + "<arg_value>" + _VALUE + "</arg_value>" + gap
    pairs = "{% for k, v in c.function.arguments.items() %}" + pair + "{% endfor %}"
    return _template("<tool_call>{{ c.function.name }}" + gap + pairs + "</tool_call>")


# It shows one call of a message, and what stands beside that only until a final answer follows.
_HARMONY = """<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}
{%- for t in tools or [] %} {{ t.function.name + ': ' + t.function.description }}
{%- for p in (t.function.parameters or {}).get('properties', {}).values() if p.enum and 'default' in p %}
{{- '=' + p.default }}{% endfor %}{% endfor %}<|end|>{% set last = namespace(tool='') %}
{%- for m in messages %}
{%- if m.role == 'user' or (m.role == 'system' and loop.first) %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>
{%- elif m.role == 'tool' %}{{ raise_exception('No call came first') if not last.tool -}}
<|start|>functions.{{ last.tool }} to=assistant<|channel|>commentary<|message|>{{ m.content | tojson }}<|end|>
{%- elif m.tool_calls %}{{ raise_exception('Text or thinking') if m.content and m.thinking }}
{%- set finals = messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') | list %}
{%- if (m.content or m.thinking) and not finals -%}
<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>
{%- endif %}{% set f = m.tool_calls[0].function %}{% set last.tool = f.name -%}
<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>
{%- elif m.role == 'assistant' %}{% set last.tool = '' -%}
<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>
{%- endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"""
# Results stay inside the model's turn. A message's text comes after them, and ends the turn.
_GEMMA4 = """{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ '{' }}
{%- for k in v %}{{ k }}:{{ value(v[k]) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}
{%- else %}{{ v | tojson(separators=(',', ':')) }}{% endif %}{% endmacro %}
{{- '<|think|>' if enable_thinking }}{% for t in tools or [] %}<|tool>{{ t.function.name }}<tool|>{% endfor %}
{%- set turn = namespace(role='', held='', calls=false) %}
{%- for m in messages %}{% if m.role == 'tool' %}
{{- '<|tool_response>' + value(m.content) + '<tool_response|>' if turn.calls }}
{%- else %}{% set role = 'model' if m.role == 'assistant' else m.role %}{{ turn.held }}
{%- if role != 'model' or turn.role != 'model' %}{{ '<turn|>\\n' if turn.role }}<|turn>{{ role + '\\n' }}{% endif %}
{%- if m.reasoning and not messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}
{{- '<|channel>thought\\n' + m.reasoning + '\\n<channel|>' }}{% endif %}
{%- for c in m.tool_calls or [] %}{{ raise_exception('Give an object') if c.function.arguments is not mapping -}}
<|tool_call>call:{{ c.function.name + value(c.function.arguments) }}<tool_call|>{% endfor %}
{%- set turn.role = role %}{% set turn.held = m.content %}{% set turn.calls = m.tool_calls %}{% endif %}{% endfor %}
{{- turn.held + '<turn|>\\n' if turn.held or not turn.calls }}
{%- if add_generation_prompt and turn.calls %}{{ '<|channel>thought\\n' if enable_thinking }}
{%- elif add_generation_prompt %}{{ '<|turn>model\\n' }}{{ '<|channel>thought\\n<channel|>' if not enable_thinking }}
{%- endif %}"""
_QWEN3_5 = (
    "{% if add_generation_prompt %}<think>{{ '\\n\\n</think>\\n' if enable_thinking is false }}{{ '\\n' }}{% endif %}"
)
_XML = (
    "<tool_call>\n<function={{ c.function.name }}>\n{% for k, v in c.function.arguments.items() %}"
    "<parameter={{ k }}>\n" + _VALUE + "\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)

TEMPLATES = {
    "hermes": _template(_HERMES),
    "qwen3": _template(_HERMES, content=_THOUGHT + "{{ m.content }}", after=_SWITCH),
    "always thinks": _template(_HERMES, after="{% if add_generation_prompt %}<think>{{ '\n' }}{% endif %}"),
    "smollm3": "{{ strftime_now('%d %B %Y') }} {% if tools %}<tool_call>{% endif %}" + _template("", after=_SWITCH),
    "named": {"default": tiny.CHAT_TEMPLATE, "tool_use": _template(_HERMES)},
    "llama3": _template(
        "{% if not loop.first %}{{ raise_exception('One call') }}{% endif %}"
        '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}',
        before="{% if tools %}ipython{% endif %}",
        content="{{ m.content if not m.tool_calls }}",
    ),
    "mistral list": _template(
        _NINE + "{{ '[TOOL_CALLS][' if loop.first else ', ' }}{{ c.function | tojson }}{{ ']' if loop.last }}",
        before=_ALTERNATES,
    ),
    "mistral": _template("[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}", _ALTERNATES),
    "qwen3_coder": _template(_XML),
    "qwen3.5": _template(_XML, content=_THOUGHT + "{{ m.content }}", after=_QWEN3_5),
    "harmony": _HARMONY,
    "gemma4": _GEMMA4,
    "glm45": _glm("{{ '\n' }}"),
    "glm47": _glm(""),
    "gemma": _ALTERNATES.replace("('tool',)", "()") + tiny.CHAT_TEMPLATE,
    "plain": tiny.CHAT_TEMPLATE,
}
TAGS = [f"<{slash}{name}>" for name in ("think", "tool_call", "arg_key", "arg_value") for slash in ("", "/")]
TAGS += ["[TOOL_CALLS]", "[ARGS]"]
_OWN_TAGS = {
    "harmony": [f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call", "return")],
    "gemma4": [
        '<|"|>',
        *(tag for n in ("turn", "channel", "tool_call", "tool_response") for tag in (f"<|{n}>", f"<{n}|>")),
    ],
}


def tokenizer_with(template, special=None):
    """The tags are special tokens, or plain ones, or with None no tokens of their own."""
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = TEMPLATES.get(template, template)
    if special is not None:
        tokenizer.add_tokens(_OWN_TAGS.get(template, TAGS), special_tokens=special)
    return tokenizer


def save_model(folder, template, special=None, **shape):
    tokenizer = tokenizer_with(template, special)
    return tiny.save(tiny.model(vocab_size=len(tokenizer), **shape), folder, with_tokenizer=tokenizer)


@functools.cache
def encoder_with(template, special=None):
    tokenizer = tokenizer_with(template, special)
    return PromptEncoder(tokenizer, len(tokenizer), vocabulary_of(tokenizer, {tiny.END}), 8192)


class Scripted:
    """The real service, for a model that says what it is told to."""

    def __init__(self, template, special=None, **parsers):
        self.encoder = encoder_with(template, special)
        self.service = service_of(self.encoder, **parsers)

    def prompt(self, route, body):
        return self.encoder.tokenizer.decode(self.service.routes[route](body).requests[0].prompt)

    def allows(self, route, body, text):
        """Whether the request's grammar takes this as all that follows the reasoning."""
        grammar = self.service.routes[route](body).requests[0].sampling.logits_processors.unpack().grammar
        matcher = LLMatcher(token_table(self.encoder.vocabulary), grammar, log_level=0)
        return matcher.consume_tokens(self.encoder.encode_text(text, False)) and matcher.is_accepting()

    def whole(self, route, body, text, finish="stop"):
        call = self.service.routes[route](body)
        return call.response((0, piece) for piece in self._pieces(call, text, finish))

    def events(self, route, body, text, finish="stop"):
        call = self.service.routes[route](body | {"stream": True})
        return [event for piece in self._pieces(call, text, finish) for event in call.chunks(0, piece)]

    def _pieces(self, call, text, finish):
        (request,) = call.requests
        processor = OutputProcessor(self.encoder.tokenizer.backend_tokenizer, request)
        tokens = self.encoder.encode_text(text, False) + [tiny.END] * (finish == "stop")
        for number, token in enumerate(tokens, 1):
            reason = "stop" if token in request.sampling.stop_token_ids else finish if number == len(tokens) else None
            output = EngineOutput(
                request.id, [token], finish_reason=reason, stats=Stats(), weight_version=WeightVersion(0, "fp")
            )
            processor.process(output)
            yield piece_of(request, output)
            if output.finish_reason:
                return
