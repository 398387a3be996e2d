from ipaddress import ip_network

import pytest

from tidings.egress.ip_policy import is_public

NOT_PUBLIC_V4 = """0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 168.63.129.16 169.254.0.0/16 172.16.0.0/12
192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24
224.0.0.0/3"""
NOT_PUBLIC_V6 = """::/96 ::ffff:0:0:0/96 64:ff9b:1::/48 100::/63 2001::/23 2001:db8::/32 2002::/16 3ffe::/16
3fff::/20 4000::/2 fc00::/7 fe80::/10 fec0::/10 ff00::/8"""
PUBLIC_V4 = "1.0.0.0 9.255.255.255 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0 223.255.255.255"
IPV6_PREFIXES = ["", "::ffff:", "64:ff9b::"]


@pytest.mark.parametrize("network", [*map(ip_network, NOT_PUBLIC_V4.split())], ids=str)
def test_a_reserved_ipv4_range_is_not_public_even_when_embedded_in_ipv6(network):
    assert not any(is_public(f"{prefix}{network[end]}") for prefix in IPV6_PREFIXES for end in (0, -1))


@pytest.mark.parametrize("network", [*map(ip_network, NOT_PUBLIC_V6.split())], ids=str)
def test_a_reserved_ipv6_range_is_not_public(network):
    assert not any(is_public(str(network[end])) for end in (0, -1))


def test_addresses_adjacent_to_reserved_ranges_are_public():
    assert all(is_public(prefix + address) for prefix in IPV6_PREFIXES for address in PUBLIC_V4.split())
    assert all(map(is_public, ["2001:200::", "2001:db9::", "2003::", "2606:4700::1"]))
