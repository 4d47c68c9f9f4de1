"""Runs a command until its standard input closes, which a killed parent's does too.

A SuperNode that outlived its site would go on taking messages that nobody answers, and keep the
restarted site out. This file is run by its path, and imports nothing of fedpriv.
"""

import os
import signal
import subprocess
import sys
import threading
import time

_SECONDS_TO_LEAVE = 8


def main() -> None:
    # Ctrl-C reaches the whole group, and the parent decides what follows.
    signal.signal(signal.SIGINT, lambda *_: None)
    child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)

    def end_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        child.terminate()
        time.sleep(_SECONDS_TO_LEAVE)
        child.kill()

    threading.Thread(target=end_with_parent, daemon=True).start()
    sys.exit(child.wait())


if __name__ == "__main__":
    main()
