#!/bin/sh
# Usage: debian-13.sh ROOT COMMAND...
# Runs a command with Debian 13's Slurm in place of this machine's. Needs root, and debootstrap to fill ROOT once.
# DEBIAN_SUITE names another release to fill it from, such as sid.
set -eu
root=$(realpath -m "$1")
shift
if [ ! -e "$root/.complete" ]; then
    debootstrap --variant=minbase --include=slurmctld,slurmd,slurm-client "${DEBIAN_SUITE:-trixie}" "$root"
    touch "$root/.complete"
fi
# Only the command sees these mounts. What the new /usr lacks, such as Python, comes from the old one.
exec unshare --mount sh -ec '
    mount -t overlay overlay -o "lowerdir=$0/usr:/usr" /usr
    plugins=$(cd "$0" && echo usr/lib/*/slurm-wlm)
    mount --bind "$0/$plugins" "/$plugins"
    exec "$@"' "$root" "$@"
