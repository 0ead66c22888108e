"""Which host a VM should run on."""
