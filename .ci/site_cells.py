"""How exported cells appear on the site: a public name as its signature, and the whole source folded under it.

nbdev's own `show_doc` drops the comments of a dataclass's fields, which are most of our options.
"""

import ast
import re
from typing import Any

from nbdev.process import Processor

import mediakit

PUBLIC = {
    *mediakit.__all__,
    "uniform",
    "at_fps",
    "at_times",
    "window",
    "segments",
    "spread",
    "on_grid",
    "FetchOptions",
    "ChatOptions",
}
PUBLIC |= {"generate", "edges", "depth", "segmentation"}


def outline(node: ast.FunctionDef | ast.ClassDef, lines: list[str]) -> list[str]:
    """The definition as written, less its bodies and private members."""
    first = node.body[0]
    end = first.end_lineno if ast.get_docstring(node) else first.lineno - 1
    kept = [line for part in node.decorator_list if "property" in (line := lines[part.lineno - 1])]
    kept += lines[node.lineno - 1 : end]
    for member in node.body if isinstance(node, ast.ClassDef) else ():
        if isinstance(member, ast.AnnAssign) and not ast.unparse(member.target).startswith("_"):
            kept += lines[member.lineno - 1 : member.end_lineno]
        elif isinstance(member, ast.FunctionDef) and (member.name == "__init__" or not member.name.startswith("_")):
            kept += ["", *outline(member, lines)]
    return kept


def fenced(lines: list[str]) -> str:
    return "\n".join(["````python", *lines, "````\n"])


class exported_cells(Processor):
    def cell(self, cell: Any) -> None:
        if cell.cell_type != "code" or not cell.directives_.keys() & {"export", "default_exp"}:
            return
        lines = [line for line in cell.source.splitlines() if not line.startswith("#|")]
        nodes = [node for node in ast.parse("\n".join(lines)).body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
        text = "".join(f"### `{n.name}`\n\n{fenced(outline(n, lines))}\n" for n in nodes if n.name in PUBLIC)
        if re.search(r"import mediakit as mk|\bmk\.\w+\(", cell.source) and "recipes." in self.module:
            text = fenced(lines)  # a recipe is there to be copied
        elif nodes:
            names = ", ".join(node.name for node in nodes)
            text += f"<details><summary>Source of <code>{names}</code></summary>\n\n{fenced(lines)}\n</details>"
        cell.update(cell_type="markdown", source=text or None)
        for name in ("outputs", "execution_count"):
            cell.pop(name, None)

    def begin(self) -> None:
        self.module = next(
            (str(c.directives_["default_exp"]) for c in self.nb.cells if "default_exp" in c.directives_), ""
        )
