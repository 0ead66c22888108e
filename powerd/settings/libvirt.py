"""The `libvirt` section."""

from typing import Annotated

from pydantic import Field

from powerd.settings.section import Section


class LibvirtSettings(Section):
    shared_paths: tuple[Annotated[str, Field(pattern=r"^/.*[^/]/?$")], ...] = ()
    """Folders that are the same storage on every host although no libvirt pool says so, such as an NFS or CephFS
    mount from fstab. A writable disk anywhere else, outside a shared pool, keeps its VM in place."""

    portable_networks: tuple[str, ...] = ()
    """NAT or routed libvirt networks whose VMs may move, although their host is their gateway."""
