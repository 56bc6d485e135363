"""Functions as JSON schemas, for models that call tools."""

import inspect
from collections.abc import Callable
from typing import Any, get_type_hints

import docstring_parser
from pydantic import Field, create_model
from pydantic.json_schema import GenerateJsonSchema

from kernelgauge.agents import function_tools


class _Plain(GenerateJsonSchema):
    """Without titles and nulls, which cost a model tokens and tell it nothing."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def nullable_schema(self, schema: Any) -> dict[str, Any]:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> dict[str, Any]:
        if schema.get("default") is None:
            return self.generate_inner(schema["schema"])
        return super().default_schema(schema)

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> dict[str, Any]:
        return {"type": "string"}


def function_to_schema(func: Callable[..., Any]) -> dict[str, Any]:
    """`name`, `description` and `parameters`, from its annotations and its docstring."""
    text, hints = docstring_parser.parse(inspect.getdoc(func) or ""), get_type_hints(func)
    notes = {own.arg_name: " ".join((own.description or "").split()) for own in text.params}
    fields: dict[str, Any] = {
        f"field{place}": (
            hints.get(name, str),
            Field(
                ... if own.default is own.empty else own.default,
                alias=name,  # a field could not be named "schema" or "copy"
                description=notes.get(name) or None,
            ),
        )
        for place, (name, own) in enumerate(inspect.signature(func).parameters.items())
        if own.kind not in (own.VAR_POSITIONAL, own.VAR_KEYWORD)
    }
    model = create_model("Arguments", __config__={"arbitrary_types_allowed": True}, **fields)
    parameters = {"required": [], **model.model_json_schema(schema_generator=_Plain)}
    del parameters["title"]
    description = "\n\n".join(filter(None, [text.short_description, text.long_description]))
    return {"name": func.__name__, "description": description, "parameters": parameters}


def get_all_tool_schemas() -> list[dict[str, Any]]:
    return [
        function_to_schema(tool)
        for tool in (
            function_tools.flashinfer_bench_list_ncu_options,
            function_tools.flashinfer_bench_run_ncu,
            function_tools.flashinfer_bench_run_sanitizer,
        )
    ]
