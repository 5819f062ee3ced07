#!/bin/busybox sh
# shellcheck shell=dash
# The guest's first process. It loads amdgpu, runs its arguments, and prints their status.
/bin/busybox --install -s /bin
export PATH=/bin
mkdir -p /proc /sys /dev
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
mkdir -p /dev/shm /tmp
for module in /modules/*; do
    insmod "$module"
done
echo "Linux $(uname -r)"
"$@"
echo "guest status $?"
poweroff -f
