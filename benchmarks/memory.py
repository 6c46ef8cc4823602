"""The peak memory of a fresh process and its workers."""

import subprocess
import sys
import time
from contextlib import suppress

import psutil


def peak_megabytes(code: str) -> str:
    """Proportional set size, so that pages which the processes share count once."""
    process, peak = subprocess.Popen([sys.executable, "-Wignore", "-c", f"import time, mediakit as mk\n{code}"]), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
            peak = max(peak, sum(member.memory_full_info().pss for member in family))
        time.sleep(0.1)
    assert process.returncode == 0
    return f"{peak / 1e6:,.0f}"
