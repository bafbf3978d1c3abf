import io
import signal
import sys


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A row may have characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # It stops a command as Ctrl-C does, with the clean-up.
    try:  # Ctrl-C may come during the imports.
        from mopd import cli

        cli.main()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
