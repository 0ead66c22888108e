#!/bin/sh
# Runs systemd on a throw-away copy of this machine's root, with no network, no compiler and none but the given units.
#
#   debian.sh STAGE CGROUP SITE_PACKAGES
#
# STAGE/units stands in for the distribution's units, and STAGE/home for /root. SITE_PACKAGES shows as /opt/packages.
# POWERD_DEB_ROOT names another root to copy, such as one from debootstrap.
# Start it inside `unshare --mount`, so that the machine sees none of these mounts.
set -eu
STAGE=$1 CGROUP=$2 ROOT=$1/layers/root
[ "$(readlink /proc/self/ns/mnt)" != "$(readlink /proc/$PPID/ns/mnt)" ] || { echo "needs unshare --mount" >&2; exit 2; }

mkdir "$STAGE/layers"
mount -t tmpfs tmpfs "$STAGE/layers"
cd "$STAGE/layers"
mkdir upper work root
mount -t overlay -o "lowerdir=${POWERD_DEB_ROOT:-/},upperdir=upper,workdir=work" overlay "$ROOT"
cd "$ROOT"
for folder in home opt usr/local var/lib/apt/lists; do mount -t tmpfs -o mode=755 tmpfs $folder; done
mkdir usr/local/bin opt/packages
mount --bind "$STAGE/home" root
mount --bind -o ro "$3" opt/packages
mount --bind -o ro /sys sys
rm -rf ./usr/lib/systemd/system/* ./etc/systemd/system/* ./etc/apt/apt.conf.d/* ./etc/ssh/ssh_known_hosts \
    ./etc/powerd ./etc/credstore ./var/lib/powerd ./var/backups/powerd \
    ./var/lib/man-db/auto-update ./usr/sbin/policy-rc.d ./usr/bin/cc ./usr/bin/*gcc* ./usr/lib/python3/dist-packages/libvirt*
cp "$STAGE"/units/* usr/lib/systemd/system
cp "$STAGE"/etc/* etc

echo $$ >"$CGROUP/cgroup.procs"
export UNITS=/etc/systemd/system:/run/systemd/transient:/usr/lib/systemd/system
exec unshare --pid --mount --net --uts --ipc --cgroup --kill-child sh -ec "
    mount -t proc proc proc; pivot_root . mnt; umount -l /mnt; ip link set lo up
    $(cat "$(dirname "$0")/init.sh")"
