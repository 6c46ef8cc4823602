"""Check that every link and picture inside the rendered site leads somewhere, and that no page loads from elsewhere."""

import re
import sys
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

SITE = Path(__file__).resolve().parents[1] / "_docs"


class Page(HTMLParser):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.ids: set[str | None] = set()
        self.links: list[tuple[str, str]] = []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.ids.add(dict(attrs).get("id"))
        self.links += [(tag, value) for name, value in attrs if name in ("href", "src") and value]


def drop_widget_scripts(path: Path) -> None:
    """Quarto adds these from a CDN to every page with an HTML output. Ours need no script."""
    text = re.sub(
        r'<script src="https://[^"]*/(jquery|requirejs)@[^>]*></script>', "", path.read_text(encoding="utf-8")
    )
    path.write_text(re.sub(r"<script[^>]*>define\('jquery'.*?</script>", "", text), encoding="utf-8")


def main() -> int:
    for path in SITE.rglob("*.html"):
        drop_widget_scripts(path)
    pages = {path: Page(path) for path in SITE.rglob("*.html")}
    problems = [] if pages else ["there is no site: run `make docs`"]
    for path, page in pages.items():
        for tag, link in page.links:
            url = urlsplit(link)
            target = (path.parent / unquote(url.path)).resolve() if url.path else path
            if url.scheme or url.netloc:
                good = tag == "a" or url.scheme == "data"
            else:
                lands = not url.fragment or target not in pages or unquote(url.fragment) in pages[target].ids
                good = target.exists() and target.suffix != ".ipynb" and lands
            problems += [] if good else [f"{path.relative_to(SITE)}: {link[:100]}"]
    print("\n".join(problems) or f"The links of {len(pages)} pages hold.")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
