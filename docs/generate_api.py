"""Generate docs/api.md from the docstrings of the public interface: `make docs`."""

from collections.abc import Iterator
from pathlib import Path

import griffe

SOURCE_DIRECTORY = Path(__file__).parents[1] / "src"
# For each documented module, the names to include. None selects its `__all__`.
PUBLIC_NAMES: dict[str, list[str] | None] = {
    "runtime": None,
    "runtime.access": None,
    "runtime.extraction": ["Outline", "Probe"],
    "runtime.source": ["FrameSource", "Tick"],
    "runtime.sobel": ["enhance"],
    "service.config": ["load_config"],
    "service.serve": ["open_door", "run_until_signalled"],
    "service.outputs": ["Message", "Output"],
    "export.pipeline": ["export_model"],
    "privacy": None,
    "simulator": None,
}
HEADER = "# API reference\n\nGenerated from the docstrings by `make docs`. [library.md](library.md) is the guide."


def generate_reference() -> str:
    """Return the reference as Markdown."""
    package = griffe.load("fvedge", search_paths=[SOURCE_DIRECTORY], docstring_parser="google", resolve_aliases=True)
    blocks = [HEADER]
    for module_name, names in PUBLIC_NAMES.items():
        module = package[module_name]
        blocks.append(f"## fvedge.{module_name}")
        for name in names or map(str, module.exports):
            blocks += _describe_object(module[name], name, level=3)
    return "\n\n".join(blocks) + "\n"


def _describe_object(item: griffe.Object, name: str, level: int) -> Iterator[str]:
    if item.docstring is None:
        return
    yield f"{'#' * level} {name}"
    function = item.all_members.get("__init__") if item.is_class else item
    if function is not None and function.is_function:
        yield f"```python\n{_format_signature(function, name)}\n```"
    elif item.is_class and item.bases:
        yield f"Bases: {', '.join(f'`{base}`' for base in item.bases)}."
    yield from _format_docstring(item.docstring)
    if item.is_class:
        if function is not None and function.docstring:
            yield from _format_docstring(function.docstring)
        for member_name, member in item.all_members.items():
            if not member_name.startswith("_"):
                yield from _describe_object(member, f"{name}.{member_name}", level + 1)


def _format_signature(function: griffe.Function, name: str) -> str:
    parts = []
    for parameter in function.parameters:
        if parameter.name in ("self", "cls"):
            continue
        if parameter.kind is griffe.ParameterKind.keyword_only and not any(part.startswith("*") for part in parts):
            parts.append("*")
        prefix = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}.get(parameter.kind)
        default = "" if prefix or parameter.default is None else f" = {parameter.default}"
        parts.append(f"{prefix or ''}{parameter.name}: {parameter.annotation}{default}")
    return f"{name}({', '.join(parts)})" + ("" if function.name == "__init__" else f" -> {function.returns}")


def _format_docstring(docstring: griffe.Docstring) -> Iterator[str]:
    options = {"returns_multiple_items": False, "returns_named_value": False, "warnings": False}
    for section in docstring.parse("google", **options):
        if isinstance(section, griffe.DocstringSectionText):
            yield from (
                f"```pycon\n{text}\n```" if text.startswith(">>>") else text for text in section.value.split("\n\n")
            )
        elif isinstance(section, griffe.DocstringSectionReturns | griffe.DocstringSectionYields):
            yield f"**{section.kind.value.title()}:** {' '.join(section.value[0].description.split())}"
        elif isinstance(section.value, list):
            lines = (
                f"- `{getattr(entry, 'name', None) or entry.annotation}`: {' '.join(entry.description.split())}"
                for entry in section.value
            )
            yield f"**{section.kind.value.title()}:**\n\n" + "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(generate_reference())
