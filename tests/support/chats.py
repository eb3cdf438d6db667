"""Small chat templates with the layouts and the quirks of published ones, and a service whose answers are scripted."""

import functools

from rayspec.frontend.detokenizer import OutputProcessor
from rayspec.frontend.outputs import piece_of
from rayspec.frontend.prompts import PromptEncoder
from rayspec.models.description import vocabulary_of
from rayspec.protocol import EngineOutput, Stats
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
    "qwen3_coder": _template(
        "<tool_call>\n<function={{ c.function.name }}>\n{% for k, v in c.function.arguments.items() %}"
        "<parameter={{ k }}>\n" + _VALUE + "\n</parameter>\n{% endfor %}</function>\n</tool_call>"
    ),
    "glm45": _glm("{{ '\n' }}"),
    "glm47": _glm(""),
    "gemma": _ALTERNATES.replace("('tool',)", "()") + tiny.CHAT_TEMPLATE,
    "plain": tiny.CHAT_TEMPLATE,
}
TAGS = [f"<{slash}{name}>" for name in ("think", "tool_call", "arg_key", "arg_value") for slash in ("", "/")]
TAGS += ["[TOOL_CALLS]", "[ARGS]"]


def tokenizer_with(template, special=None):
    """The tags are special tokens, or plain ones, or with None no tokens of their own."""
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = TEMPLATES.get(template, template)
    if special is not None:
        tokenizer.add_tokens(TAGS, special_tokens=special)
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
            reason = finish if number == len(tokens) else None
            processor.process(output := EngineOutput(request.id, [token], finish_reason=reason, stats=Stats()))
            yield piece_of(request, output)
            if output.finish_reason:
                return
