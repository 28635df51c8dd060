#!/bin/busybox sh
# The guest's first process: mounts the host's root and starts the server on it.
# /settings, written by machine.py, defines $root, $scratch, $visible and $server.
set -e
/bin/busybox --install -s /bin
. /settings

for module in /modules/*; do
    insmod "$module"
done

nine_p=trans=virtio,version=9p2000.L,msize=512000
mkdir /host /guest
# cache=loose makes Python and LLVM fast enough, but hides later edits on the host.
mount -t 9p -o "$nine_p,ro,cache=loose" root /host
if [ -z "$root" ]; then
    mount --bind /host /guest
else
    # Another architecture's programs. The tmpfs has room for the mount points of $visible.
    mount -t tmpfs tmpfs /guest
    mkdir -p /guest/usr /guest/etc /guest/proc /guest/sys /guest/dev /guest/tmp /guest/var/tmp /guest/run
    mount --bind "/host$root/usr" /guest/usr
    mount --bind "/host$root/etc" /guest/etc
    ln -s usr/bin usr/sbin usr/lib usr/lib64 /guest
fi

mount -t proc proc /guest/proc
mount -t sysfs sysfs /guest/sys
mount -t cgroup2 cgroup2 /guest/sys/fs/cgroup
# Until some controller is enabled, as systemd does, new cgroups lack the implicit perf_event one.
echo +pids >/guest/sys/fs/cgroup/cgroup.subtree_control
mount -t tracefs tracefs /guest/sys/kernel/tracing
mount -t bpf bpf /guest/sys/fs/bpf
mount -t devtmpfs devtmpfs /guest/dev
mkdir /guest/dev/pts /guest/dev/shm
mount -t devpts devpts /guest/dev/pts
ln -s /proc/self/fd /guest/dev/fd
ln -s fd/0 /guest/dev/stdin
ln -s fd/1 /guest/dev/stdout
ln -s fd/2 /guest/dev/stderr
for directory in /tmp /var/tmp /run /dev/shm; do
    mount -t tmpfs tmpfs "/guest$directory"
done
mkdir /guest/run/home

# Bind-mount the host directories that those mounts hide, such as a checkout under /tmp.
eval "set -- $visible"
for directory; do
    if [ ! -e "/guest$directory" ]; then
        mkdir -p "/guest$directory"
        mount --bind "/host$directory" "/guest$directory"
    fi
done
mkdir -p "/guest$scratch"
mount -t 9p -o "$nine_p,cache=none" scratch "/guest$scratch"

# The shell stays to reap orphans. If the server exits, init exits and the guest stops.
exec switch_root /guest /bin/sh -c "$server; exit"
