"""Conversion of LangChain's schemas to a response format, and of a JSON answer back to the schema's type."""

from typing import Any

from langchain_core.exceptions import OutputParserException
from langchain_core.messages import AIMessage
from langchain_core.output_parsers import JsonOutputParser, PydanticOutputParser
from langchain_core.runnables import Runnable, RunnableLambda
from langchain_core.utils.function_calling import convert_to_json_schema
from langchain_core.utils.pydantic import is_basemodel_subclass

from langchain_scopeguard.messages import is_refusal


def convert_response_format(value: Any) -> Any:
    """Return `value`, which is None, a response format or a schema, as None or a response format of OpenAI's."""
    if value is None or (isinstance(value, dict) and value.get("type") in ("text", "json_object", "json_schema")):
        return value
    return {"type": "json_schema", "json_schema": {"schema": convert_to_json_schema(value)}}


def create_output_parser(schema: Any, *, include_raw: bool) -> Runnable[AIMessage, Any]:
    """Return the parser of `ChatScopeGuard.with_structured_output`, whose parameters these are."""
    parser = JsonOutputParser()
    if isinstance(schema, type) and is_basemodel_subclass(schema):
        parser = PydanticOutputParser(pydantic_object=schema)

    def parse_message(message: AIMessage) -> Any:
        if is_refusal(message):
            return None  # an exception would trigger retries and fallbacks
        if message.response_metadata["finish_reason"] == "length":  # `parser` would accept a partial object
            raise OutputParserException("The JSON answer is incomplete. Raise max_tokens.", llm_output=message.text)
        return parser.parse(message.text)

    def parse_with_raw_message(message: AIMessage) -> dict[str, Any]:
        try:
            return {"raw": message, "parsed": parse_message(message), "parsing_error": None}
        except OutputParserException as error:
            return {"raw": message, "parsed": None, "parsing_error": error}

    return RunnableLambda(parse_with_raw_message if include_raw else parse_message)
