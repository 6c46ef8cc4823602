"""Check that the package and the README are what the notebooks give. With --write, make them so."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat
from nbconvert import MarkdownExporter

ROOT = Path(__file__).resolve().parents[1]


def generated_files(root: Path) -> dict[Path, bytes]:
    paths = [*root.glob("mediakit/**/*.py"), *root.glob("README.md"), *root.glob("nbs/index_files/*")]
    return {path.relative_to(root): path.read_bytes() for path in paths}


def write_readme(root: Path) -> None:
    """Not nbdev-readme, which needs Quarto."""
    notebook = nbformat.reader.reads((root / "nbs/index.ipynb").read_text())
    for cell in notebook.cells:
        cell.metadata.clear()  # nbdev-test stores timings there, which nbconvert refuses
    notebook.cells = [cell for cell in notebook.cells if not cell.source.startswith("#| hide")]
    for cell in notebook.cells:
        if cell.source.startswith("#| echo: false"):
            cell.source = ""
    notebook.metadata["language_info"] = {"name": "python"}
    text, resources = MarkdownExporter().from_notebook_node(notebook, {"output_files_dir": "index_files"})
    for name, content in resources["outputs"].items():
        (root / "nbs" / name).parent.mkdir(exist_ok=True)
        (root / "nbs" / name).write_bytes(content)
    text = re.sub(r"```python\s*```", "", text)  # empty cells
    text = re.sub(r"(```python\n[^`]*)```\s*```python\n", r"\1\n", text)  # neighbours
    text = re.sub(r"\]\((?!https?:|#)", "](nbs/", text)
    text = re.sub(r"\n{3,}", "\n\n", re.sub(r"(?m)^ +$", "", text))
    (root / "README.md").write_text(f"<!-- Made from nbs/index.ipynb by `make export`. -->\n\n{text.strip()}\n")


def generate() -> dict[Path, bytes]:
    """Export into an empty package, so that a module whose notebook is gone shows up."""
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        shutil.copytree(ROOT / "nbs", root / "nbs", ignore=shutil.ignore_patterns("index_files", ".*"))
        for path in [ROOT / "pyproject.toml", *ROOT.glob("mediakit/**/__init__.py")]:
            (root / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, root / path.relative_to(ROOT))
        subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=root, check=True)
        write_readme(root)
        return generated_files(root)


def main(write: bool) -> int:
    expected = generate()
    if write:  # the pictures' names follow the cells' positions
        shutil.rmtree(ROOT / "nbs/index_files", ignore_errors=True)
    found = generated_files(ROOT)
    problems = [f"{path} has no notebook: delete it" for path in sorted(found.keys() - expected.keys())]
    for path in sorted(ROOT.glob("nbs/**/[!.]*.ipynb")):
        if not re.fullmatch(r"# .+\n\n> .+", nbformat.reader.reads(path.read_text()).cells[0].source.strip()):
            problems.append(
                f"{path.relative_to(ROOT)} must open with a title and one line alone: the site drops the rest"
            )
    for path, content in expected.items():
        if found.get(path) == content:
            continue
        if write:
            (ROOT / path).parent.mkdir(parents=True, exist_ok=True)
            (ROOT / path).write_bytes(content)
        else:
            problems.append(f"{path} differs from its notebook: run `make export`")
    print("\n".join(problems) or "The package and the README match the notebooks.")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main(write="--write" in sys.argv[1:]))
