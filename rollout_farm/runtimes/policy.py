"""What a network policy lets through. It only decides; `gateway.py` moves the bytes."""

import socket
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from rollout_farm.runtimes.spec import Network, Phase

Address = IPv4Address | IPv6Address
Range = IPv4Network | IPv6Network

# Most clouds serve metadata on a link-local address. These are those of Azure, Alibaba, Oracle, AWS and Google.
_METADATA = tuple(map(ip_network, ("168.63.129.16", "100.100.100.200", "192.0.0.192", "fd00:ec2::/32", "fd20:ce::254")))
_NAT64 = IPv6Network("64:ff9b::/96")
NO_ROUTE = "this node has no route to it"


class Policy(Network):
    """What a task and the config both allow in a phase, and what the gateway must know of who said what."""

    opened: tuple[str, ...] = ()
    """The config's own allowlist. A private address is reached only if one of these ranges holds it."""
    asked: Network | None = None
    """During grading, what the task declared. To be refused a part of that is a failed download."""


def narrow(declared: Network, ceiling: Network | None, phase: Phase) -> Network:
    """As much of a task's policy as the config's `ceiling` allows."""
    both = intersect(declared, ceiling) if ceiling else declared
    opened, asked = ceiling.hosts if ceiling else (), declared if phase == "grading" else None
    return Policy(mode=both.mode, hosts=both.hosts, opened=opened, asked=asked) if opened or asked else both


def is_withheld(network: Network, host: str) -> bool:
    """Whether a refusal of `host` denies a grader what its task asked for."""
    asked = network.asked if isinstance(network, Policy) else None
    return asked is not None and (asked.mode == "open" or any(_covers(entry, host) for entry in asked.hosts))


def intersect(first: Network, second: Network) -> Network:
    """The policy that allows only what both allow."""
    if first.mode == "open" or second.mode == "open":
        return second if first.mode == "open" else first
    pairs = [(one, other) for one in first.hosts for other in second.hosts]
    hosts = [a if _covers(b, a) else b for a, b in pairs if _covers(b, a) or _covers(a, b)]
    return Network(mode="allowlist", hosts=tuple(dict.fromkeys(hosts))) if hosts else Network(mode="none")


def may_look_up(network: Network, host: str) -> bool:
    """A look-up is itself a message to the outside, so a name is resolved only if it might be let through."""
    return network.mode == "open" or any(_range(entry) or _covers(entry, host) for entry in network.hosts)


def parse_service(text: str) -> tuple[Range, int]:
    """`ADDRESS:PORT`, where the address may be a range."""
    host, _, port = text.rpartition(":")
    addresses = _range(host.strip("[]"))
    if addresses is None or not port.isdecimal():
        raise ValueError(f"{text!r} should be an address and a port, such as '10.0.0.7:3142'")
    return addresses, int(port)


@dataclass(frozen=True, slots=True)
class Firewall:
    """The rules that hold under every policy."""

    deny: tuple[Range, ...] = ()
    reachable: tuple[tuple[Range, int], ...] = ()

    def why_refused(self, network: Network, host: str, address: Address, port: int) -> str | None:
        """Why a connection to `host`, which resolved to `address`, is refused."""
        address = _unwrap(address)
        listed = _holding(address, network.hosts)
        if network.mode != "open" and not listed and not any(_covers(entry, host) for entry in network.hosts):
            return f"the network policy is {network.mode!r}"
        if any(address in addresses and port == open_port for addresses, open_port in self.reachable):
            return None
        if address.is_link_local or address.is_multicast or any(address in addresses for addresses in _METADATA):
            return "it is a link-local or metadata address"
        if any(address in addresses for addresses in self.deny):
            return "it is in runtime.deny"
        # 0.0.0.0/0 is no way to ask for the private ranges.
        opened = _holding(address, network.opened if isinstance(network, Policy) else ())
        if not address.is_global and not any(addresses.prefixlen >= 8 for addresses in opened):
            return "it is a private address, which only runtime.reachable or an allowlist in runtime.network opens"
        try:
            return "it is this node's own" if _is_ours(address) else None
        except OSError:
            return NO_ROUTE


def _holding(address: Address, entries: tuple[str, ...]) -> list[Range]:
    return [addresses for entry in entries if (addresses := _range(entry)) and address in addresses]


def _unwrap(address: Address) -> Address:
    if isinstance(address, IPv6Address):
        embedded = IPv4Address(address.packed[-4:]) if address in _NAT64 else address.ipv4_mapped or address.sixtofour
        return embedded or address
    return address


def _is_ours(address: Address) -> bool:
    if address.is_loopback or address.is_unspecified:
        return True
    # Connecting a datagram socket sends nothing: it picks the route, whose source is the address if that is ours.
    with socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6, socket.SOCK_DGRAM) as probe:
        probe.connect((str(address), 9))
        return ip_address(probe.getsockname()[0]) == address


def _range(entry: str) -> Range | None:
    try:
        return ip_network(entry, strict=False)
    except ValueError:
        return None


def _covers(wide: str, narrow: str) -> bool:
    outer, inner = _range(wide), _range(narrow)
    if outer or inner:
        return bool(outer and inner and inner[0] in outer and inner[-1] in outer)
    wide, narrow = wide.lower().rstrip("."), narrow.lower().rstrip(".")
    return narrow.endswith(wide[1:]) if wide.startswith("*.") else narrow == wide
