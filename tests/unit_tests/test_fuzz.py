import subprocess
import sys
from pathlib import Path


def test_mutated_files_give_only_our_own_errors():
    """In a process of its own, since the fuzzer sets limits and timers."""
    done = subprocess.run(
        [sys.executable, "-m", "scripts.fuzz", "--cases", "60"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(": 60 cases, 0 faults") == 11
