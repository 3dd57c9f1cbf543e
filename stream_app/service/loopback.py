"""Apart from the HTTP code, so that a command which only asks this need not import aiohttp."""

import ipaddress


def is_loopback(host: str) -> bool:
    """Other names are not looked up, since their address can change after the check."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
