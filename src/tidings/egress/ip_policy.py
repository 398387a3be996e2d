"""Classifies IP addresses as public or not.

`ipaddress.is_global` varies between Python versions, and accepts some addresses that are not public.
"""

import socket
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address

_NOT_PUBLIC_V4 = [
    IPv4Network(network)
    for network in (
        "0.0.0.0/8",  # this network
        "10.0.0.0/8",  # private
        "100.64.0.0/10",  # carrier-grade NAT
        "127.0.0.0/8",  # loopback
        "168.63.129.16/32",  # Azure's host services
        "169.254.0.0/16",  # link-local, including cloud metadata
        "172.16.0.0/12",  # private
        "192.0.0.0/24",  # IETF protocols
        "192.0.2.0/24",  # documentation
        "192.88.99.0/24",  # 6to4 relays
        "192.168.0.0/16",  # private
        "198.18.0.0/15",  # benchmarking
        "198.51.100.0/24",  # documentation
        "203.0.113.0/24",  # documentation
        "224.0.0.0/4",  # multicast
        "240.0.0.0/4",  # reserved, and broadcast
    )
]
# IPv4-mapped and NAT64 addresses, whose last 4 bytes are an IPv4 address.
_EMBEDS_V4 = [IPv6Network("::ffff:0:0/96"), IPv6Network("64:ff9b::/96")]
_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NOT_PUBLIC_V6 = [
    IPv6Network(network)
    for network in (
        "2001::/23",  # IETF protocols, including Teredo
        "2001:db8::/32",  # documentation
        "2002::/16",  # 6to4
        "3ffe::/16",  # 6bone
        "3fff::/20",  # documentation
    )
]


def is_public(address: str) -> bool:
    ip = ip_address(address)
    if isinstance(ip, IPv6Address):
        if not any(ip in network for network in _EMBEDS_V4):
            return ip in _GLOBAL_UNICAST and not any(ip in network for network in _NOT_PUBLIC_V6)
        ip = IPv4Address(ip.packed[-4:])
    return not any(ip in network for network in _NOT_PUBLIC_V4)


def parse_literal(host: str) -> str | None:
    """Return the IP address if `host` is a literal in any form that the system accepts, or else None."""
    with suppress(ValueError):
        return str(ip_address(host))
    with suppress(OSError):
        return socket.inet_ntoa(socket.inet_aton(host))  # 127.1, 0x7f000001, 0177.0.0.1
    return None
