"""Check the rendered site in Chromium: `site_browser.py [page ...]`, such as decode/video; by default all.

At 1280 px nothing overlaps, breaks mid-word or is too faint in the dark theme. At 390 px no page scrolls sideways.
The search box finds the right page first, and no folded source.
"""

import shutil
import sys
from collections.abc import Iterator
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

from playwright.sync_api import Page, sync_playwright
from site_links import SITE

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
QUIET = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
SCRIPT = Path(__file__).with_name("site_layout.js").read_text()
CHECKS = {1280: ["sideways", "brokenWords", "overlaps", "faintText"], 390: ["sideways"]}
FIRST_HITS = {
    "corrupt": "data/reports/reasons.html",
    "too_long": "data/reports/reasons.html",
    "Video.read": "decode/video/video.html",
    "Loader": "engine/loader.html",
    "data loader is slow": "guides/questions.html",
    "multi gpu": "guides/questions.html",
    "train test split": "guides/questions.html",
    "validation": "data/splits.html",
    "pin_memory": "guides/from_dataloader.html",
    "image classification": "guides/concepts.html",
    "TypeError: after flat_map, a dataset has no length and no random access; iterate over it": "data/dataset.html",
    "this is HTML, XML or JSON text, probably an error page saved by a failed download": "decode/formats.html",
    "GEN_CLOSED": None,  # It is only in the loader's source.
}


class Files(SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


def layout_faults(tab: Page, url: str) -> Iterator[str]:
    tab.set_viewport_size({"width": 1280, "height": 900})
    tab.goto(url)
    tab.evaluate(SCRIPT)
    if not tab.evaluate("document.body.classList.contains('quarto-dark')"):
        yield "the dark theme is not used"
    for width, checks in CHECKS.items():
        tab.set_viewport_size({"width": width, "height": 900})
        for check in checks:
            yield from (f"at {width} px, {fault}" for fault in tab.evaluate(f"faults.{check}()"))
        tab.evaluate("document.querySelectorAll('main details').forEach(each => each.open = true)")


def first_hit(tab: Page, site: str, query: str) -> str | None:
    tab.goto(f"{site}/index.html")
    tab.click("#quarto-search button")
    tab.fill(".aa-Input", query)
    tab.wait_for_selector(".search-result-link, .quarto-search-no-results:not(.no-query)")
    links = tab.eval_on_selector_all(".search-result-link", "links => links.map(link => link.pathname.slice(1))")
    return links[0] if links else None


def main() -> int:
    if BROWSER is None:
        sys.exit("This needs chromium or google-chrome on the PATH.")
    pages = [f"{name}.html" for name in sys.argv[1:]] or sorted(str(p.relative_to(SITE)) for p in SITE.rglob("*.html"))
    problems = []
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=SITE)) as server, sync_playwright() as driver:
        Thread(target=server.serve_forever, daemon=True).start()
        site = f"http://127.0.0.1:{server.server_port}"
        tab = driver.chromium.launch(executable_path=BROWSER, args=QUIET).new_page(color_scheme="dark")
        for query, wanted in FIRST_HITS.items():
            if (found := first_hit(tab, site, query)) != wanted:
                problems.append(f"a search for {query} gives {found} first, not {wanted}")
        for page in pages:
            problems += [f"{page}: {fault}" for fault in layout_faults(tab, f"{site}/{page}")]
        server.shutdown()
    print("\n".join(problems) or f"The search and the layout of {len(pages)} pages hold.")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
