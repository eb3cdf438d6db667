"""Each client finishes a task of several turns with a real model. The unstreamed programs are the manual's."""

import asyncio
import json
import re
import sys
from pathlib import Path

import pytest

from tests.support.commands import run
from tests.support.server import KEY, serving

pytestmark = pytest.mark.slow

EXAMPLES = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/agents.md").read_text(), re.S)
QUESTION = [{"role": "user", "content": "How warm is it in Oslo?"}]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_temperature", "description": "Get the current temperature in a city."}


def get_temperature(city: str) -> str:
    """Get the current temperature in a city."""
    return {"Oslo": "17 degrees Celsius"}[city]


@pytest.fixture(scope="module")
def server(backend):
    names = "--served-model-name", "granite", "--served-model-name", default_model()
    sizes = "--set", "target.max_model_len=4096", "--set", "target.kv_cache_tokens=8192"
    with serving("--target", "ibm-granite/granite-4.0-350m", *names, *sizes, backend=backend) as started:
        yield started


def default_model():
    from agents.models import get_default_model

    return get_default_model()


@pytest.fixture(autouse=True)
def environment(server, monkeypatch):
    for name, value in {
        "OPENAI_BASE_URL": f"{server.url}/v1",
        "OPENAI_API_KEY": KEY,
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_API_KEY": KEY,
        "LANGSMITH_TRACING": "false",
    }.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("number", range(5))
def test_the_manuals_example(number):
    done = run("-c", EXAMPLES[number], program=[sys.executable])
    assert "17" in done.stdout, done.stderr


def test_openai_chat_streamed(server):
    messages = [*QUESTION]
    tools = [{"type": "function", "function": FUNCTION | {"parameters": PARAMETERS, "strict": True}}]

    def turn():
        options = {"temperature": 0, "stream_options": {"include_usage": True}}
        with server.client.chat.completions.stream(
            model="granite", messages=messages, tools=tools, **options
        ) as stream:
            deltas = sum(event.type == "tool_calls.function.arguments.delta" for event in stream)
            return stream.get_final_completion(), deltas

    first, deltas = turn()
    (call,) = first.choices[0].message.tool_calls
    result = get_temperature(**json.loads(call.function.arguments))
    messages += [first.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    second, _ = turn()
    assert "17" in second.choices[0].message.content and deltas > 0
    assert second.usage.prompt_tokens_details.cached_tokens >= (first.usage.total_tokens - 1) // 16 * 16


def test_openai_responses_streamed(server):
    items = [*QUESTION]
    tools = [{"type": "function", **FUNCTION, "parameters": PARAMETERS}]

    def turn():
        with server.client.responses.stream(model="granite", input=items, tools=tools, temperature=0) as stream:
            return stream.get_final_response()

    (call,) = turn().output
    result = get_temperature(**json.loads(call.arguments))
    items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": result}]
    assert "17" in turn().output_text


def test_anthropic_streamed():
    from anthropic import Anthropic

    messages = [*QUESTION]
    options = {"tools": [FUNCTION | {"input_schema": PARAMETERS}], "max_tokens": 200}

    def turn():
        greedy = {"temperature": 0}
        with Anthropic().messages.stream(model="granite", messages=messages, extra_body=greedy, **options) as stream:
            return stream.get_final_message()

    (call,) = turn().content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": get_temperature(**call.input)}
    messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    assert "17" in turn().content[0].text


@pytest.mark.parametrize("streamed", [True, False])
def test_the_agents_sdk_with_all_its_defaults(streamed):
    from agents import Agent, Runner, function_tool, set_default_openai_client, set_tracing_disabled
    from openai import AsyncOpenAI
    from pydantic import BaseModel

    class Report(BaseModel):
        city: str
        celsius: int

    async def final_output():
        set_default_openai_client(AsyncOpenAI(), use_for_tracing=False)  # the shared one belongs to another event loop
        agent = Agent(name="Weather", tools=[function_tool(get_temperature)], output_type=Report)
        if not streamed:
            return (await Runner.run(agent, QUESTION)).final_output
        result = Runner.run_streamed(agent, QUESTION)
        assert "raw_response_event" in {event.type async for event in result.stream_events()}
        return result.final_output

    set_tracing_disabled(True)
    assert asyncio.run(final_output()) == Report(city="Oslo", celsius=17)


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain_streamed(use_responses_api):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    agent = create_agent(
        ChatOpenAI(model="granite", temperature=0, use_responses_api=use_responses_api), [get_temperature]
    )
    chunks = [chunk for chunk, _ in agent.stream({"messages": QUESTION}, stream_mode="messages")]
    after = chunks[[each.type for each in chunks].index("tool") + 1 :]
    assert len(after) > 1 and "17" in "".join(each.text for each in after)
