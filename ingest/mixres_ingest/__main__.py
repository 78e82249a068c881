"""The entry point of the `ingest` command, and of `python -m mixres_ingest`."""

from mixres_shared.command_line import run


def main() -> None:
    """Run the `ingest` command with this process's arguments."""
    run("ingest")


if __name__ == "__main__":
    main()
