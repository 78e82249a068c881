"""The embedded broker. It checks nobody's identity, so it listens on loopback and nowhere else."""

import asyncio
import errno
import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import amqtt.broker
from amqtt.errors import BrokerError

from mixres_shared.errors import MixresError
from mixres_shared.mqtt import Broker

_LOOPBACK = "127.0.0.1"


@contextmanager
def embedded_broker(port: int) -> Iterator[Broker]:
    """Run an MQTT broker in a thread for the length of the context, and give its address. Port 0 takes any free one."""
    for name in ("amqtt", "transitions", "asyncio"):  # they report every client that hangs up as an error
        logging.getLogger(name).setLevel(logging.CRITICAL)
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="broker", daemon=True).start()
    try:
        address = Broker(_LOOPBACK, port or _free_port())
        broker = asyncio.run_coroutine_threadsafe(_start(address), loop).result()
        try:
            yield address
        finally:
            with suppress(TimeoutError):
                asyncio.run_coroutine_threadsafe(broker.shutdown(), loop).result(3)
    finally:
        loop.call_soon_threadsafe(loop.stop)


def _free_port() -> int:
    with socket.create_server((_LOOPBACK, 0)) as probe:
        port: int = probe.getsockname()[1]
        return port


async def _start(address: Broker) -> amqtt.broker.Broker:
    listeners = {"default": {"type": "tcp", "bind": f"{address.host}:{address.port}"}}
    plugins = {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}}
    broker = amqtt.broker.Broker({"listeners": listeners, "plugins": plugins})
    try:
        await broker.start()
    except BrokerError as error:
        if getattr(error.__cause__, "errno", None) == errno.EADDRINUSE:
            raise MixresError(
                f"Port {address.port} is in use. If that is a broker, join it with --broker {address}; "
                "otherwise choose another with --port."
            ) from None
        raise MixresError(f"Cannot listen on port {address.port}: {error.__cause__}. Try another --port.") from None
    return broker
