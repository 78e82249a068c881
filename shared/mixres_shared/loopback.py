"""Telling whether a host is this machine itself, so that what is sent to it crosses no network."""

import ipaddress


def is_loopback(host: str) -> bool:
    """Whether the host is `localhost` or a loopback address. No name is looked up, since the answer could change."""
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
