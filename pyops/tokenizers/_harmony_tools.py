"""Function tools, declared in the TypeScript-like notation that GPT-OSS was trained on.

The text is the harmony library's. Where the released template says the same in other characters, as with a comma after
a parameter's default, it is the template's, so that such prompts are those of transformers.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from ._chat import to_json

_Schema = Mapping[str, Any]
_SCALARS = {"string": "string", "number": "number", "integer": "number", "boolean": "boolean"}
_SHAPES = ("properties", "oneOf", "anyOf", "allOf", "$ref")  # without which a function takes no argument


def declare(function: Mapping[str, Any]) -> str:
    """One entry of the `functions` namespace."""
    parameters = _schema(function.get("parameters"))
    parameters = {"type": "object", **parameters} if parameters.get("properties") else parameters
    argument = f"_: {_type(parameters, '')}" if any(map(parameters.get, _SHAPES)) else ""
    comment = "".join(f"// {line}\n" for line in function["description"].splitlines() or [""])
    return f"{comment}type {function['name']} = ({argument}) => any;\n\n"


def _schema(value: object) -> _Schema:
    """`true` is a schema too, and says as little as `{}`."""
    return value if isinstance(value, Mapping) else {}


def _type(schema: _Schema, indent: str) -> str:
    kind = schema.get("type")
    if schema.get("oneOf"):
        return _variants(schema, indent)
    if isinstance(kind, list | tuple):
        return " | ".join(map(str, kind)) or "any"
    if kind == "object":
        lines = [line for name in _schema(schema.get("properties")) for line in _property(schema, name, indent)]
        comment = f"{indent}// {schema['description']}\n" if schema.get("description") else ""
        return comment + f"\n{indent}".join(["{", *lines, "}"])
    if kind == "array":
        return _type(_schema(schema.get("items")), indent) + "[]"
    if kind == "string" and (choices := [f'"{text}"' for text in schema.get("enum") or () if isinstance(text, str)]):
        return " | ".join(choices)
    return _SCALARS.get(str(kind), "any")


def _property(owner: _Schema, name: str, indent: str) -> Iterator[str]:
    schema = _schema(owner["properties"][name])
    required = owner.get("required")  # which draft 3 has as a flag
    label = name if isinstance(required, list | tuple) and name in required else f"{name}?"
    description = [schema["description"]] if schema.get("description") else []
    examples = []
    if schema.get("examples"):
        examples = ["Examples:", *(f'- "{text}"' for text in schema["examples"] if isinstance(text, str))]
    if schema.get("title"):
        yield from (f"// {schema['title']}", "//")
    if schema.get("oneOf"):
        yield from (f"// {remark}" for remark in examples + description + _default(schema))
        yield from (f"{label}:{_variants(schema, indent)}", ",")
    else:
        yield from (f"// {remark}" for remark in description + examples)
        line = _remarked(f"{label}: {_nullable(schema, indent + '    ')},", _default(schema))
        yield f"{line}," if "default" in schema and not indent else line


def _variants(schema: _Schema, indent: str) -> str:
    text = ""
    for variant in map(_schema, schema["oneOf"]):
        remarks = [variant["description"]] if variant.get("description") else []
        text += _remarked(f"\n{indent} | {_nullable(variant, indent + '   ')}", remarks + _default(variant))
    return text


def _nullable(schema: _Schema, indent: str) -> str:
    text = _type(schema, indent)
    return f"{text} | null" if schema.get("nullable") and "null" not in text else text


def _default(schema: _Schema) -> list[str]:
    if "default" not in schema:
        return []
    value = schema["default"]
    is_choice = isinstance(value, str) and schema.get("enum")
    return [f"default: {value if is_choice else to_json(value)}"]


def _remarked(text: str, remarks: list[str]) -> str:
    return f"{text} // {' '.join(remarks)}" if remarks else text
