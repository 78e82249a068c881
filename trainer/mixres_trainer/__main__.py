"""The entry point of the `trainer` command, and of `python -m mixres_trainer`."""

from mixres_shared.command_line import run


def main() -> None:
    """Run the `trainer` command with the arguments of this process."""
    run("trainer")


if __name__ == "__main__":
    main()
