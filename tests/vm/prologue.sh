# How a guest's first process begins, and `finish`, which sends what it has left in /out to $SAID.
/bin/busybox --install -s /bin
export PATH=/bin:/usr/bin:/programs PYTHONHOME=/usr
mkdir -p /proc /sys /dev /out /tmp
mount -t proc none /proc; mount -t sysfs none /sys; mount -t devtmpfs none /dev; mount -t cgroup2 none /sys/fs/cgroup
[ ! -d /host ] || mount -t 9p -o trans=virtio,cache=loose,msize=512000 host /host
ip link set lo up
cd /out
exec 2>errors
uname -r >release

finish() {
    # A warning of any wording taints the kernel.
    dmesg | grep -E 'BUG|WARNING|Oops|leaking uprobe' >>kernel-warnings
    cat /proc/sys/kernel/tainted >tainted
    [ ! -c "$SAID" ] || stty -F "$SAID" raw
    tar c . >"$SAID"
    poweroff -f
}
