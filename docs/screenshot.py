"""Takes the README's picture of the HTML report: python docs/screenshot.py. It needs Chromium."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

DOCS = Path(__file__).resolve().parent
CHECK = "run examples/unchecked_group_rule.py matmul_reduce_scatter --mesh 2 --num-cards 2 --dtype bf16"
WINDOW = "960,690"  # it ends just below the finding
FLAGS = "--headless --hide-scrollbars --no-first-run --disable-gpu --disable-lcd-text --disable-background-networking"


def main() -> None:
    chromium = shutil.which("chromium") or sys.exit("chromium is not installed")
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder, "report.html")
        check = [sys.executable, "-m", "hyper_parallel.verify", *CHECK.split(), "--html", str(page)]
        if subprocess.run(check, cwd=DOCS.parent).returncode != 1 or not page.exists():
            sys.exit("hp-verify did not report the example's fault")
        flags = [*FLAGS.split(), f"--user-data-dir={folder}/profile", f"--window-size={WINDOW}"]
        flags += ["--no-sandbox"] * (os.geteuid() == 0)  # Chromium's sandbox does not start as root
        subprocess.run([chromium, *flags, f"--screenshot={DOCS / 'report.png'}", page.as_uri()], check=True)


if __name__ == "__main__":
    main()
