"""The flags that several of the device's commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from mixres_shared.command_line import FlagGroup
from mixres_shared.flags import TrustedNetwork
from mixres_shared.mqtt import DEFAULT_BROKER

ConfigFile = Annotated[Path, Option("--config", metavar="FILE", help="The device's config.")]
DEFAULT_CONFIG = Path("device.toml")


@dataclass(frozen=True)
class BrokerFlags(FlagGroup):
    """The flags that say how a device reaches the MQTT broker."""

    title = "Broker"

    broker: Annotated[str, Option(metavar="URL", help="The broker that `ingest serve` uses.")] = DEFAULT_BROKER
    trusted_network: TrustedNetwork = False
