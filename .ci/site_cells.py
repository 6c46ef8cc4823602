"""How exported cells appear on the site: an entry for each public name, and the source folded under it.

nbdev's own `show_doc` drops the comments of a dataclass's fields, which are most of our options.
"""

import ast
from typing import Any

from fastcore.nbio import mk_cell
from nbdev.process import Processor
from pages import is_recipe, user_pages
from site_reference import anchor, assigned, entry, linked_names, public_names

from mediakit.core.arguments import comment_on


def fenced(lines: list[str]) -> str:
    return "\n".join(["````python", *lines, "````\n"])


def folded(name: str, lines: list[str]) -> str:
    return f"<details><summary>Source of <code>{name}</code></summary>\n\n{fenced(lines)}\n</details>"


def described(node: ast.stmt, module: str, lines: list[str]) -> str:
    """A public name's entry, or what a name means that the tables link to."""
    name = assigned(node) or getattr(node, "name", "")
    for path, thing in public_names().items():
        if (thing.__module__, thing.__name__) == (module, name):
            return entry(path, thing)
    if (module, name) not in linked_names():
        return ""
    if isinstance(node, ast.ClassDef):
        return f"[`{name}`]{{#{anchor(name)}}}: {ast.get_docstring(node) or ''}\n\n"
    meaning = comment_on(lines, node.lineno, node.end_lineno)
    return f"[`{name}`]{{#{anchor(name)}}} stands for `{ast.unparse(node.value)}`. {meaning}\n\n"


class exported_cells(Processor):
    def cell(self, cell: Any) -> None:
        if cell.cell_type != "code" or not cell.directives_.keys() & {"export", "default_exp"}:
            return
        lines = [line for line in cell.source.splitlines() if not line.startswith("#|")]
        nodes = ast.parse("\n".join(lines)).body
        text = "".join(described(node, self.module, lines) for node in nodes)
        names = [name for node in nodes if (name := assigned(node) or getattr(node, "name", None))]
        if "\n#### " in text and self.example_follows(cell):
            text += "\n### Examples\n\n"  # or they would seem to be of the last method
        if is_recipe(self.page, cell.source):
            text = f"{fenced(lines)}\n{text}"
        elif self.page in user_pages():
            self.source += [*lines, ""]
        elif names:
            text += folded(", ".join(dict.fromkeys(names)), lines)
        cell.update(cell_type="markdown", source=text or None)
        for name in ("outputs", "execution_count"):
            cell.pop(name, None)

    def example_follows(self, cell: Any) -> bool:
        later = self.nb.cells[cell.idx_ + 1 :]
        return bool(later) and not later[0].directives_ and not later[0].source.startswith("#")

    def begin(self) -> None:
        exports = (cell.directives_["default_exp"] for cell in self.nb.cells if "default_exp" in cell.directives_)
        self.module = "mediakit." + "".join(next(exports, ""))
        self.page = self.module.removeprefix("mediakit.").replace(".", "/")
        self.source: list[str] = []

    def end(self) -> None:
        """On a user's page the source comes last, in one piece."""
        if any(self.source):
            self.nb.cells.append(mk_cell(folded(self.module, "\n".join(self.source).strip().splitlines()), "markdown"))
