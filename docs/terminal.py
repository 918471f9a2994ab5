# /// script
# dependencies = ["rich"]
# ///
"""Draws terminal.svg, the README's picture: what a real terminal shows after these commands.

Usage: uv run docs/terminal.py. It needs tmux, and `cargo build` first.
"""

import io
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

REPOSITORY = Path(__file__).resolve().parent.parent
COLUMNS = 92
COMMANDS = [
    "podwright run --oci-layout images",
    "echo 'One more line.' >> words/poem.txt",
    "podwright run --oci-layout images",
]


def capture(folder: Path) -> str:
    """The screen, with its colours, of a tmux server of its own."""
    project = shutil.copytree(REPOSITORY / "workflows/quickstart", folder / "quickstart")
    script = "".join(f'printf "\\033[1m$ %s\\033[0m\\n" "{command}"\n{command}\n' for command in COMMANDS)
    (folder / "script").write_text(script)
    environment = os.environ | {
        "PATH": f"{REPOSITORY / 'target/debug'}:{os.environ['PATH']}",
        "XDG_CACHE_HOME": str(folder / "cache"),
        "XDG_STATE_HOME": str(folder / "state"),
    }
    tmux = ["tmux", "-u", "-f", os.devnull, "-S", str(folder / "socket")]
    pane = f"sh -e {folder}/script && touch {folder}/succeeded; tmux wait-for -S ended; sleep 600"
    size = ["-x", str(COLUMNS), "-y", "60"]
    subprocess.run([*tmux, "new-session", "-d", *size, "sh", "-c", pane], cwd=project, env=environment, check=True)
    try:
        subprocess.run([*tmux, "wait-for", "ended"], check=True)
        screen = subprocess.check_output([*tmux, "capture-pane", "-p", "-e"], text=True).rstrip()
    finally:
        subprocess.run([*tmux, "kill-session"], check=True)
    if not (folder / "succeeded").exists():
        raise SystemExit(f"a command failed:\n{screen}")
    return screen


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        screen = capture(Path(folder))
    console = Console(record=True, width=COLUMNS, file=io.StringIO())
    console.print(Text.from_ansi(screen))
    # The picture should load nothing from elsewhere, so it goes without Rich's web font.
    picture = re.sub(r"@font-face \{.*?\}", "", console.export_svg(title="", unique_id="terminal"), flags=re.DOTALL)
    (REPOSITORY / "docs/terminal.svg").write_text(picture)


if __name__ == "__main__":
    main()
