from mixres_shared.command_line import run


def main() -> None:
    run("ingest")


if __name__ == "__main__":
    main()
