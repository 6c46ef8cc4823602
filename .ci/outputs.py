"""Make the notebooks' stored outputs fit to publish: no live widgets, no progress bars, and no local paths."""

import json
import re
from pathlib import Path

from mediakit.testing.samples import sample_folder

NBS = Path(__file__).resolve().parents[1] / "nbs"
WIDGET = "application/vnd.jupyter.widget-view+json"


def main() -> None:
    local = re.escape(json.dumps(str(sample_folder().parent))[1:-1])
    for path in NBS.rglob("*.ipynb"):
        notebook = json.loads(path.read_text(encoding="utf-8"))
        notebook["metadata"].pop("widgets", None)
        for cell in (cell for cell in notebook["cells"] if cell.get("outputs")):
            cell["outputs"] = [output for output in cell["outputs"] if output.get("name") != "stderr"]
            for output in cell["outputs"]:
                output.get("data", {}).pop(WIDGET, None)  # the static copy beside it remains
        text = json.dumps(notebook, indent=1, ensure_ascii=False) + "\n"
        path.write_text(re.sub(rf"{local}/([\w-]+?)(-v\d+)?(?=[/\s])", r"\1", text), encoding="utf-8")


if __name__ == "__main__":
    main()
