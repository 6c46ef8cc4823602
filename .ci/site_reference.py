"""The site's entry for a public name: its call, its docstring and a table of its arguments."""

import ast
import inspect
import re
from collections.abc import Iterator
from functools import cache
from html import escape
from importlib import import_module
from typing import Any

import mediakit as mk
from mediakit.core.arguments import Argument, arguments_of, attributes_of, members_of, source_of


@cache
def public_names() -> dict[str, Any]:
    """Each public class and function, by the name that a user writes."""
    modules = {"mk": mk} | {f"mk.{name}": getattr(mk, name) for name in ("clips", "controls", "meaning", "recipes")}
    found = {f"{prefix}.{name}": getattr(module, name) for prefix, module in modules.items() for name in module.__all__}
    return {name: thing for name, thing in found.items() if not inspect.ismodule(thing)}


def public_members(thing: Any) -> dict[str, Any]:
    """Less the methods that a class only overrides: those of a step are on the page of `mk.Step`."""
    if not isinstance(thing, type) or thing is mk.TrainerMixin:  # whose methods are transformers' own
        return {}
    return {
        name: member
        for name, member in members_of(thing).items()
        if not any(hasattr(base, name) for base in thing.__mro__[1:])
    }


def summary(thing: Any) -> str:
    return inspect.cleandoc(thing.__doc__ or "").partition("\n\nArguments:")[0].partition("\n\nAttributes:")[0]


def anchor(name: str) -> str:
    return "ref-" + name.replace(".", "-")


def assigned(node: ast.stmt) -> str | None:
    """The name that a statement gives a value to."""
    target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None)
    return getattr(target, "id", None)


@cache
def home_of(name: str, module: str) -> str | None:
    """Which of our modules defines a name that is used in `module`."""
    import_module(module)
    tree = source_of(module)[1]
    if any(name in (assigned(node), getattr(node, "name", None)) for node in tree.body):
        return module
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and any(alias.name == name for alias in node.names):
            parents = module.split(".")[: -node.level] if node.level else []
            other = ".".join([*parents, node.module or ""])
            return home_of(name, other) if other.startswith("mediakit.") else None
    return None


def every_argument() -> Iterator[Argument]:
    for thing in public_names().values():
        for each in (thing, *filter(inspect.isfunction, public_members(thing).values())):
            yield from arguments_of(each)
        yield from attributes_of(thing) if isinstance(thing, type) else ()


@cache
def linked_names() -> set[tuple[str, str]]:
    """The module and name of all that the tables link to."""
    words = {(word, argument.module) for argument in every_argument() for word in re.findall(r"\w+", argument.type)}
    return {(home, word) for word, module in words if (home := home_of(word, module))}


def type_html(argument: Argument) -> str:
    """Links start at the root of the site, since pages lie at several depths."""
    parts = []
    for part in re.split(r"(\w+)", argument.type):
        home = part.isidentifier() and home_of(part, argument.module)
        page = home and home.removeprefix("mediakit.").replace(".", "/")
        parts.append(f'<a href="/{page}.html#{anchor(part)}">{part}</a>' if home else escape(part))
    return "".join(parts)


TERMS = re.compile(r"`([^`]+)`|\"[^\"]*\"|\b(record|rank|stream|sampler|span|bucket|shard|worker|role)s?\b")


def text_html(text: str) -> str:
    """The first use of each term links to its meaning."""
    linked = set[str]()

    def markup(match: re.Match[str]) -> str:
        if match[1]:
            return f"<code>{match[1]}</code>"
        if not match[2] or match[2] in linked:
            return match[0]
        linked.add(match[2])
        return f'<a href="/guides/concepts.html#{match[2]}">{match[0]}</a>'

    return TERMS.sub(markup, escape(text, quote=False))


def table(headings: list[str], rows: list[list[str]]) -> str:
    if not rows:
        return ""
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = "\n".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    opening = '<div class="arguments"><table class="table" data-quarto-disable-processing="true">'
    return f"```{{=html}}\n{opening}\n<thead><tr>{head}</tr></thead>\n<tbody>\n{body}\n</tbody></table></div>\n```\n\n"


def argument_table(arguments: list[Argument], kind: str = "argument") -> str:
    rows = []
    for argument in arguments:
        default = "required" if kind == "argument" and argument.name[0] != "*" else ""
        if argument.default is not None:
            default = f"<code>{escape(argument.default)}</code>"
        rows.append([f"<code>{argument.name}</code>", f"<code>{type_html(argument)}</code>", default])
        rows[-1].append(text_html(argument.meaning))
    return table([kind, "type", "default", "meaning"], rows)


def call(name: str, thing: Any) -> str:
    """The positional arguments by name, and dots for the options."""
    names = [argument.name for argument in arguments_of(thing)]
    kinds = inspect.signature(thing).parameters if names else {}
    first = [name for name in names if kinds[name.lstrip("*")].kind <= inspect.Parameter.VAR_POSITIONAL]
    text = f"{name}({', '.join([*first, '*, ...'] if len(first) < len(names) else first)})"
    result = inspect.signature(thing).return_annotation if inspect.isfunction(thing) else None
    if result is None:
        return text
    shown = result if isinstance(result, str) else inspect.formatannotation(result)
    return text + " -> " + re.sub(r"\b(?:[a-z_]+\.)+(?=\w)", "", shown)


def entry(name: str, thing: Any) -> str:
    short = thing.__name__
    text = f"### `{name}` {{#{anchor(short)}}}\n\n{summary(thing)}\n\n"
    if arguments_of(thing):
        text += f"`{call(name, thing)}`\n\n{argument_table(arguments_of(thing))}"
    if isinstance(thing, type):
        text += argument_table(attributes_of(thing), "attribute")
    members = public_members(thing)
    properties = [
        [f"<code>{member}</code>", text_html(summary(value))]
        for member, value in members.items()
        if not inspect.isfunction(value)
    ]
    text += table(["property", "meaning"], properties)
    for member, method in members.items():
        if inspect.isfunction(method):
            title = f"{short}.{member}"
            text += f"#### `{title}` {{#{anchor(title)}}}\n\n{summary(method)}\n\n"
            text += f"`{call(title, method)}`\n\n{argument_table(arguments_of(method))}"
    return text
