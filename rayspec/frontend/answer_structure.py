"""Builds what constrains a chat's answer: the grammar of its tool calls, or its schema."""

import copy
import dataclasses
import logging
from dataclasses import dataclass
from typing import Any

from rayspec.errors import RequestError
from rayspec.frontend.messages.conversation import Chat, Tool
from rayspec.frontend.parsers.answers import AnswerFormat
from rayspec.frontend.prompts import PromptEncoder
from rayspec.frontend.structured_output.grammars import InvalidGrammarError
from rayspec.frontend.structured_output.lark import LarkBuilder
from rayspec.frontend.structured_output.schemas.faults import find_faults
from rayspec.frontend.structured_output.schemas.formats import with_exact_formats
from rayspec.frontend.structured_output.schemas.overlap import ProofBudget
from rayspec.frontend.structured_output.schemas.strict import strict_schema
from rayspec.frontend.structured_output.schemas.structure import Schema, UnenforceableError

logger = logging.getLogger("rayspec")


@dataclass(slots=True, frozen=True)
class Structure:
    outputs: dict[str, Any]  # The value of `structured_outputs`.
    is_tightened: bool  # `strict` has made the grammar allow less than it would otherwise.


def schema_structure(schema: Schema, strict: bool) -> Structure:
    """Constrain an answer to a schema."""
    enforced = _strict_answer(schema, ProofBudget()) if strict else schema
    return Structure({"json": enforced}, is_tightened=enforced != schema)


class CallGrammar:
    """Builds the grammar of an answer whose tool calls are enforced."""

    def __init__(self, encoder: PromptEncoder, chat: Chat, answer: AnswerFormat) -> None:
        self._encoder = encoder
        self._chat = chat
        self._answer = answer
        self._format = answer.tool_format
        self._budget = ProofBudget()

    def structure(self, strict_answer: bool) -> Structure:
        """Return a grammar that is known to compile. `strict_answer` says that the chat's own schema is strict."""
        given_tools = list(self._answer.tools.values())
        tools = [self._strict_tool(tool) for tool in given_tools]
        schema = self._chat.schema
        if schema is not None and strict_answer:
            schema = _strict_answer(schema, self._budget)
        grammar = self._grammar(tools, schema)

        is_tightened = False
        if strict_answer or any(tool.strict for tool in tools):
            lenient_tools = [dataclasses.replace(tool, strict=None) for tool in given_tools]
            is_tightened = grammar != self._grammar(lenient_tools, self._chat.schema)

        try:
            self._encoder.grammars.compile("grammar", grammar)
        except InvalidGrammarError:
            logger.debug("The grammar of a chat's tools does not compile, so its cause is looked for.", exc_info=True)
            grammar = self._repaired_grammar(tools, schema)
        return Structure({"grammar": grammar}, is_tightened)

    def _strict_tool(self, tool: Tool) -> Tool:
        if not (tool.strict and tool.parameters):
            return tool
        try:
            parameters = strict_schema({"type": "object"} | tool.parameters, self._budget)
            self._format.check_strict(parameters, self._budget)
        except UnenforceableError as error:
            raise _tool_error(tool, error) from None
        return dataclasses.replace(tool, parameters=parameters)

    def _repaired_grammar(self, tools: list[Tool], schema: Schema | None) -> str:
        """Leave out what cannot be enforced in the tools that are not strict. Any other fault is refused by name."""
        compiler = self._encoder.grammars
        if schema is not None:
            compiler.compile("json", schema)

        # Dropping a keyword changes its schema in place.
        tools = copy.deepcopy(tools)
        failing = [tool for tool, _ in self._failing(tools)]
        schemas = [tool.parameters or {} for tool in failing]
        all_faults = find_faults(schemas, compiler.find_errors, self._format.bare_strings)
        for tool, faults in zip(failing, all_faults, strict=True):
            for fault in faults:
                if tool.strict or not fault.is_droppable:
                    raise _tool_error(tool, fault.error)
                fault.drop()

        for tool, problem in self._failing(failing):
            raise RequestError(f"tools: cannot use the parameters of {tool.name!r:.80} ({problem}). Correct them.")
        return self._grammar(tools, schema)

    def _failing(self, tools: list[Tool]) -> list[tuple[Tool, str]]:
        """Return each tool whose calls' grammar does not compile, with the reason."""
        grammars = []
        for tool in tools:
            lark = self._lark()
            grammars.append(lark.build(self._format.call_grammar(lark, tool)))

        errors = self._encoder.grammars.find_errors(grammars)
        return [(tool, errors[grammar]) for tool, grammar in zip(tools, grammars, strict=True) if grammar in errors]

    def _grammar(self, tools: list[Tool], schema: Schema | None) -> str:
        lark = self._lark()
        single_call = self._answer.single_call
        if self._chat.tool_choice.mode == "required":
            start = self._format.constrained_answer_grammar(lark, tools, single_call, alternative=None)
        elif schema is not None:
            start = self._format.constrained_answer_grammar(lark, tools, single_call, alternative=lark.json(schema))
        else:
            start = self._format.free_answer_grammar(lark, tools, single_call)
        return lark.build(start)

    def _lark(self) -> LarkBuilder:
        return LarkBuilder(self._encoder.tokenizer.backend_tokenizer, self._encoder.vocabulary)


def _strict_answer(schema: Schema, budget: ProofBudget) -> Schema:
    try:
        return with_exact_formats(strict_schema(schema, budget))
    except UnenforceableError as error:
        raise RequestError(
            f"In the answer's schema, rayspec cannot enforce {error}. Change that, or set strict to false."
        ) from None


def _tool_error(tool: Tool, error: UnenforceableError) -> RequestError:
    advice = "Change that, or set strict to false." if tool.strict else "Correct that."
    return RequestError(f"tools: in the parameters of {tool.name!r:.80}, rayspec cannot enforce {error}. {advice}")
