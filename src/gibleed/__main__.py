"""The entry point of `gibleed` and `python -m gibleed`."""

import signal
import sys


def main() -> None:
    """Run the command. Ctrl+C prints no traceback, even while the command line's own modules are being imported."""
    try:
        from gibleed.cli import app

        app.main()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
