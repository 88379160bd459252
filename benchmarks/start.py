"""How long the command takes to answer, beside a Python that does nothing."""

import subprocess
import sys
from tempfile import TemporaryDirectory

from measuring import print_table, time_call

FIRST_DECISION = """
import misclick
record = {"id": 1, "greedy": {"click": [40, 25]}, "zooms": [{"click": [41, 25]}]}
misclick.load_starter_gate().decide(record)
"""


def time_python(*arguments):
    return time_call(lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True), 5)


def run_demo():
    with TemporaryDirectory() as out:
        subprocess.run(
            [sys.executable, "-m", "misclick", "demo", "--out", out], check=True, capture_output=True
        )


if __name__ == "__main__":
    baseline_seconds = time_python("-c", "pass")
    times = {
        "`misclick --help`": time_python("-m", "misclick", "--help"),
        "`from misclick import Gate`": time_python("-c", "from misclick import Gate"),
        "The starter gate's first decision": time_python("-c", FIRST_DECISION),
        "`misclick demo`": time_call(run_demo, 2),
    }
    rows = (
        (name, f"{seconds:.2f} s", f"{seconds / baseline_seconds:.0f}×") for name, seconds in times.items()
    )
    print_table(["Start", "Time", f"Against a bare Python's {baseline_seconds:.3f} s"], rows)
