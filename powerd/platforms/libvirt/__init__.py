"""KVM hosts, through libvirt."""
