import subprocess
import sys
from pathlib import Path

import pytest

NBS = Path(__file__).parents[1] / "nbs"
NOTEBOOKS = sorted(path for path in NBS.rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: str(path.relative_to(NBS)))
def test_notebook(path):
    done = subprocess.run([Path(sys.executable).with_name("nbdev-test"), path], capture_output=True, text=True)
    assert done.returncode == 0 and "Success." in done.stdout, done.stdout + done.stderr
