"""Write the rendered site's search index anew, with an entry for each heading and each term, and no folded source.

Quarto's own has one entry for each second-level heading, so a method or a reason is lost in a page of text.
"""

import ast
import json
import re
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

from bs4 import BeautifulSoup
from pages import NBS, user_pages
from site_links import SITE

SKIPPED = "details, script, style, nav, .cell-output .mediakit, .cell-output .dataframe, .cell-output-stdout"


def words(element: Any) -> str:
    for block in element.select("p, li, td, th, div, pre"):
        block.append(" ")
    return " ".join(element.get_text().split())


def makes_error(function: ast.FunctionDef) -> bool:
    returns_one = function.returns is not None and "Error" in ast.unparse(function.returns)
    return returns_one or any(isinstance(node, ast.Raise) for node in ast.walk(function))


def error_texts(module: Path) -> list[str]:
    """The fixed words of the messages in each function that raises an error, or returns one."""
    texts = []
    for function in ast.walk(ast.parse(module.read_text(encoding="utf-8"))) if module.exists() else ():
        if isinstance(function, ast.FunctionDef) and makes_error(function):
            code = function.body[ast.get_docstring(function) is not None :]
            found = (node.value for line in code for node in ast.walk(line) if isinstance(node, ast.Constant))
            texts.append(" … ".join(text.strip() for text in found if isinstance(text, str) and " " in text.strip()))
    return list(filter(None, texts))


def entries(path: Path) -> Iterator[dict[str, Any]]:
    page = path.relative_to(SITE).with_suffix("").as_posix()
    html = re.search(r"(?s)<main\b.*</main>", path.read_text(encoding="utf-8"))[0]  # the sidebar is most of a page
    main = BeautifulSoup(html, "html.parser")
    for element in main.select(SKIPPED):
        element.extract()
    title = words(main.h1.extract())

    def entry(anchor: str, section: str, element: Any) -> dict[str, Any]:
        href, text = f"{page}.html#{anchor}".rstrip("#"), element if isinstance(element, str) else words(element)
        shown = {"title": title, "section": section, "text": escape(text)}
        return {"objectID": href, "href": href, **shown, "internal": page not in user_pages()}

    for number, text in enumerate(error_texts(NBS.parent / "mediakit" / f"{page}.py")):
        # The message is in the page's folded source, which has no anchor.
        yield entry("", "Errors", text) | {"objectID": f"{page} error {number}", "internal": True, "errors": True}
    # Inner parts are taken out first, so that no text is in two entries.
    for term in main.select("td > .term"):
        yield entry(term["id"], words(term), term.find_parent("tr").extract())
    for section in reversed(main.select("section[id]")):
        heading = section.find(re.compile(r"h\d")).extract()
        yield entry(section["id"], words(heading), section.extract())
    yield entry("", "", main)


if __name__ == "__main__":
    index = [entry for path in sorted(SITE.rglob("*.html")) for entry in reversed(list(entries(path)))]
    (SITE / "search.json").write_text(json.dumps(index), encoding="utf-8")
    print(f"The search index has {len(index)} entries.")
