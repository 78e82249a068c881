from mixres_device.memory import keep_memory_small
from mixres_shared.command_line import run


def main() -> None:
    keep_memory_small()
    run("device")


if __name__ == "__main__":
    main()
