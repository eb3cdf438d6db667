"""With `strict`, each keyword of a schema is enforced, or the request is refused with the keyword and its place."""

import datetime
import ipaddress
import json
import random
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import pytest
from llguidance import LLMatcher
from pydantic import UUID4, AnyUrl, BaseModel, Field

from rayspec import RequestError
from rayspec.frontend.structured_output.schemas.overlap import ProofBudget, Prover
from rayspec.sampling.token_table import token_table
from tests.support.chats import Scripted

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
FORMATS = ["hermes", "qwen3_coder", "gemma4"]
MORE_SCHEMAS = [pytest.param(each, 400, marks=pytest.mark.slow) for each in (*FORMATS, "glm47", "harmony")]
INTEGER = {"type": "integer"}
STRING = {"type": "string"}


def holding(schema, **more):
    return {"type": "object", "properties": {"x": schema}, "required": ["x"], "additionalProperties": False, **more}


def tool_body(parameters, strict=True):
    function = {"name": "f", "parameters": parameters, "strict": strict}
    return {"messages": HELLO, "tools": [{"function": function}], "tool_choice": "required"}


def format_body(schema, strict=True):
    response_format = {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}
    return {"messages": HELLO, "response_format": response_format}


def every_way_to_send(schema, strict):
    """Yield each route with each body in which it takes a schema."""
    response_format = format_body(schema, strict)["response_format"]
    text_format = {"type": "json_schema", "schema": schema, "strict": strict}
    yield CHAT, format_body(schema, strict)
    yield CHAT, format_body(schema, strict) | {"tools": [{"function": {"name": "other"}}]}
    yield CHAT, tool_body(schema, strict)
    yield "/v1/completions", {"prompt": "Hello", "response_format": response_format}
    yield "/v1/responses", {"input": "Hello", "text": {"format": text_format}}
    tool = {"type": "function", "name": "f", "parameters": schema, "strict": strict}
    yield "/v1/responses", {"input": "Hello", "tools": [tool], "tool_choice": "required"}
    yield "/v1/messages", {"messages": HELLO, "output_config": {"format": text_format}}
    tool = {"name": "f", "input_schema": schema, "strict": strict}
    yield "/v1/messages", {"messages": HELLO, "tools": [tool], "tool_choice": {"type": "any"}}


def allows_call(scripted, body, arguments):
    return scripted.allows(CHAT, body, scripted.service.renderer.tool_format.spell([("f", arguments)]))


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("oneOf", {"oneOf": [INTEGER, {"type": "number"}]}),
        ("uniqueItems", {"type": "array", "uniqueItems": True}),
        ("propertyNames", {"type": "object", "propertyNames": {"maxLength": 1}}),
        ("format", {"type": "string", "format": "regex"}),
        ("minProperties", {"type": "object", "minProperties": 2}),
        ("prefixItems", {"prefixItems": [INTEGER], "additionalItems": False}),
        ("const", {"const": 2**53 + 1}),
    ],
)
def test_what_a_grammar_would_ignore_is_refused_on_every_route_but_only_with_strict(keyword, schema):
    routes = Scripted("hermes").service.routes
    for route, body in every_way_to_send(holding(schema), strict=True):
        with pytest.raises(RequestError, match=f"cannot enforce {keyword} at #/properties/x "):
            routes[route](body)
    for route, body in every_way_to_send(holding(schema), strict=False):
        assert routes[route](body).requests[0].sampling.logits_processors.unpack().grammar


def test_a_format_of_the_messages_route_is_strict_by_default():
    output_format = {"type": "json_schema", "schema": {"uniqueItems": True}}
    with pytest.raises(RequestError, match="uniqueItems at # "):
        Scripted("hermes").service.messages({"messages": HELLO, "output_config": {"format": output_format}})


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Cat(BaseModel):
    friend: Dog | None = None
    kind: Literal["cat", "kitten"]


class Fish(BaseModel):
    kind: Literal["fish"] = "fish"


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]


class Owner(BaseModel):
    pet: Pet


class Keeper(BaseModel):
    pet: Annotated[Pet | Fish, Field(discriminator="kind")]


@pytest.mark.parametrize("template", FORMATS)
def test_pydantics_discriminated_unions_work_even_if_their_tags_have_defaults(template):
    scripted = Scripted(template)
    for model in Owner, Keeper:
        body = tool_body(model.model_json_schema())
        assert allows_call(scripted, body, {"pet": {"friend": {"kind": "dog"}, "kind": "kitten"}})
        assert allows_call(scripted, body, {"pet": {"kind": "dog"}})
    assert not allows_call(scripted, body, {"pet": {}})


class Booking(BaseModel):
    address: ipaddress.IPv4Address
    guest: uuid.UUID
    key: UUID4
    length: datetime.timedelta
    link: AnyUrl | None
    pets: list[Dog] | None
    start: datetime.datetime
    unit: Literal["day", "week", 7] = Field("day", description="What the price is for.")


@pytest.mark.parametrize("template", FORMATS)
def test_a_typical_model_of_pydantics_is_enforced_in_every_format(template):
    scripted = Scripted(template)
    body = tool_body(Booking.model_json_schema())
    key = "12345678-1234-4234-8234-123456789abc"
    arguments = {
        "address": "10.0.0.1",
        "guest": key,
        "key": key,
        "length": "P1DT2H",
        "link": "https://example.com:80/a?b=c#d",
        "pets": [{"kind": "dog"}],
        "start": "2024-02-29T10:00:00.5+01:00",
        "unit": 7,
    }
    Booking.model_validate(arguments)
    assert allows_call(scripted, body, arguments)
    for name in arguments:
        assert not allows_call(scripted, body, arguments | {name: "1 x"})


@pytest.mark.parametrize(
    ("template", "words", "parameters"),
    [
        ("qwen3_coder", "anyOf at #/properties/x", holding({"anyOf": [STRING, INTEGER | {"minimum": 5}]})),
        ("qwen3_coder", "maxLength at #/properties/x", holding({"anyOf": [STRING], "maxLength": 1})),
        ("qwen3_coder", "required at #", {"properties": {}, "required": ["x"]}),
        ("glm47", r"\$ref at #/properties/x/items", holding({"type": "array", "items": {"$ref": "#"}})),
        ("gemma4", "type at #/properties/x", holding({"type": "string", "enum": ["a", 1]})),
        ("gemma4", "format at #/properties/x", holding({"format": "ipv6"})),
        ("gemma4", "anyOf at #", {"anyOf": [holding(STRING), holding(INTEGER)]}),
    ],
)
def test_what_only_json_can_enforce_is_refused_in_the_other_formats(template, words, parameters):
    with pytest.raises(RequestError, match=f"'f'.* {words} "):
        Scripted(template).prompt(CHAT, tool_body(parameters))
    assert Scripted(template).prompt(CHAT, tool_body(parameters, strict=False))
    assert Scripted("hermes").prompt(CHAT, tool_body(parameters))


def test_a_union_of_many_tagged_branches_is_proved_without_comparing_pairs():
    branches = [holding({"const": number}) for number in range(500)]
    assert Prover({}, ProofBudget(20_000)).exclude_each_other(branches, [])
    assert not Prover({}, ProofBudget()).exclude_each_other([holding({"const": 0.0}), *branches], [])


def test_a_proof_that_would_take_too_long_is_given_up():
    branches = [{"type": "integer", "minimum": number, "maximum": number} for number in range(300)]
    assert Prover({}, ProofBudget()).exclude_each_other(branches[:30], [])
    assert not Prover({}, ProofBudget(5000)).exclude_each_other(branches, [])


@pytest.mark.parametrize("template", FORMATS)
def test_a_strict_date_exists_in_the_calendar(template):
    scripted = Scripted(template)
    body = tool_body(holding({"type": "string", "format": "date", "pattern": "^[0-2]"}))
    checker = jsonschema.FormatChecker()
    for text in "2024-02-29", "2023-02-29", "1900-02-29", "2000-02-29", "0000-01-01", "2025-04-31", "2025-12-31", "1":
        assert allows_call(scripted, body, {"x": text}) == checker.conforms(text, "date")
    assert not allows_call(scripted, body, {"x": str(datetime.date.max)})


def test_the_fingerprint_changes_only_where_strict_has_changed_the_grammar():
    scripted = Scripted("hermes")
    date = holding({"type": "string", "format": "date"})
    plain = holding({"oneOf": [STRING, INTEGER]})
    for schema, strict, is_kept in (date, True, False), (date, False, True), (plain, True, True):
        for route, body in every_way_to_send(schema, strict):
            assert (scripted.whole(route, body, "a")["system_fingerprint"] == "fp") == is_kept


LOOKAHEAD = {"type": "string", "pattern": "^(?!x)[a-z]+$", "maxLength": 3}


def test_a_pattern_that_cannot_be_compiled_is_named_with_its_place_and_the_reason():
    routes = Scripted("hermes").service.routes
    for route, body in every_way_to_send(holding(LOOKAHEAD), strict=True):
        with pytest.raises(RequestError, match=r"pattern at #/properties/x .*look-ahead"):
            routes[route](body)
    with pytest.raises(RequestError, match=r"pattern at #/properties/x .*look-ahead"):
        routes[CHAT](format_body(holding(LOOKAHEAD), strict=False))
    with pytest.raises(RequestError, match="look-ahead"):
        routes[CHAT]({"messages": HELLO, "guided_regex": "(?!x)[a-z]"})


@pytest.mark.parametrize("template", FORMATS)
def test_a_tool_that_is_not_strict_loses_only_what_cannot_be_compiled(template):
    scripted = Scripted(template)
    properties = {"x": LOOKAHEAD, "y": {"type": "string", "pattern": "^y$"}, "z": {"type": "integer", "not": {}}}
    parameters = {"properties": properties, "minProperties": 2, "additionalProperties": False}
    body = tool_body(parameters, strict=False)
    assert allows_call(scripted, body, {"x": "xyz", "y": "y", "z": 1})
    assert not allows_call(scripted, body, {"x": "long", "y": "y"})
    assert not allows_call(scripted, body, {"x": "a", "y": "n"})
    assert properties["x"]["pattern"]
    with pytest.raises(RequestError, match=r"^tools: .*'f'.* pattern at #/properties/x .*look-ahead"):
        scripted.prompt(CHAT, tool_body(holding(LOOKAHEAD)))


@pytest.mark.parametrize(
    ("schema", "words"), [({"type": "strng"}, "type at #/properties/x"), ({"$ref": "#/nowhere"}, "/nowhere")]
)
def test_a_mistake_in_a_tools_schema_is_refused_with_the_tools_name(schema, words):
    with pytest.raises(RequestError, match=f"^tools: .*'f'.*{words}"):
        Scripted("hermes").prompt(CHAT, tool_body(holding(schema), strict=False))


VALUES = [None, True, 0, 1, 2.5, 7, "", "a", "1", "abc", "true", [], [1], [1, 1], ["a"], {}, {"a": 1}, {"b": "a"}]
VALUES += [{"a": "a", "b": 1}, "2024-01-31"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def random_schema(draw, depth):
    def child():
        return random_schema(draw, depth - 1)

    def children():
        return [child() for _ in range(draw.randint(1, 3))]

    simple = {
        "const": lambda: draw.choice(VALUES),
        "enum": lambda: draw.sample(VALUES, 3),
        "minimum": lambda: draw.choice([1, 5]),
        "exclusiveMaximum": lambda: draw.choice([1, 5]),
        "minLength": lambda: 2,
        "maxLength": lambda: 1,
        "pattern": lambda: "^a",
        "format": lambda: draw.choice(["date", "ipv4", "ipv6", "uuid", "email", "regex"]),
        "minItems": lambda: 1,
        "maxItems": lambda: 1,
        "uniqueItems": lambda: True,
        "required": lambda: [draw.choice("ab")],
        "minProperties": lambda: draw.choice([1, 2]),
    }
    nested = {
        **dict.fromkeys(["oneOf", "anyOf", "allOf", "prefixItems"], children),
        **dict.fromkeys(["items", "additionalProperties"], child),
        "properties": lambda: {"a": child(), "b": child()},
        "$ref": lambda: "#/$defs/shared",
    }
    if draw.random() < 0.05:
        return draw.random() < 0.5
    schema = {}
    if draw.random() < 0.7:
        schema["type"] = draw.choice([*TYPES, draw.sample(TYPES, 2)])
    for _ in range(draw.choice([0, 1, 1, 2])):
        makers = nested if depth and draw.random() < 0.6 else simple
        keyword = draw.choice(list(makers))
        schema[keyword] = makers[keyword]()
    return schema


def test_schemas_that_are_proved_to_exclude_each_other_share_no_value():
    draw = random.Random(0)
    proved = 0
    for _ in range(400):
        root = {"allOf": [random_schema(draw, 2), random_schema(draw, 2)], "$defs": {"shared": random_schema(draw, 0)}}
        if Prover(root, ProofBudget()).exclude_each_other(root["allOf"], []):
            proved += 1
            assert not any(map(jsonschema.Draft202012Validator(root).is_valid, VALUES)), root
    assert proved > 100


@pytest.mark.parametrize(("template", "count"), [*((each, 30) for each in FORMATS), *MORE_SCHEMAS])
def test_every_call_that_a_strict_grammar_allows_is_valid(template, count):
    scripted = Scripted(template)
    tool_format = scripted.service.renderer.tool_format
    table = token_table(scripted.encoder.vocabulary)
    draw = random.Random(count)
    num_checked = 0
    for _ in range(count):
        parameters = holding(random_schema(draw, 2), **{"$defs": {"shared": random_schema(draw, 0)}})
        try:
            grammar = (
                scripted.service.chat(tool_body(parameters)).requests[0].sampling.logits_processors.unpack().grammar
            )
        except RequestError as error:
            assert re.search("'f'.*( at #|nsatisfiable)", str(error)), parameters
            continue
        validator = jsonschema.Draft202012Validator(parameters, format_checker=jsonschema.FormatChecker())
        start = LLMatcher(table, grammar, log_level=0)
        for value in VALUES:
            text = tool_format.spell([("f", {"x": value})]).removesuffix("<|call|>")
            matcher = start.deep_copy()
            if matcher.consume_tokens(scripted.encoder.encode_text(text, False)) and matcher.is_accepting():
                message = scripted.whole(CHAT, tool_body(parameters), text)["choices"][0]["message"]
                assert validator.is_valid(json.loads(message["tool_calls"][0]["function"]["arguments"])), parameters
                num_checked += 1
    assert num_checked > count
