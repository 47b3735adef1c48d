"""`notice.py TEXT COMMAND...` runs the command, and shows the text on the terminal meanwhile.

uv keeps redrawing its progress over whatever else is printed, so the text goes on the line below.
"""

import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

# Make room below, save the cursor, and clear from the next line on, with wrapping off.
BELOW = "\033D\033[A\0337\033[B\r\033[J\033[?7l"
BACK = "\033[?7h\0338"


def show(text: str) -> None:
    with suppress(OSError):  # there is no terminal
        Path("/dev/tty").write_text(BELOW + text + BACK)


def main(text: str, *command: str) -> int:
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # ninja runs us in the background
    process = subprocess.Popen(command)
    try:
        while True:
            show(text)
            with suppress(subprocess.TimeoutExpired):
                return process.wait(timeout=0.5)
    finally:
        show("")


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
