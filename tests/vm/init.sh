#!/bin/busybox sh
# The first process of a guest whose whole host is watched.
. /prologue.sh
mkdir /sys/fs/cgroup/job
echo +memory >/sys/fs/cgroup/cgroup.subtree_control
within() { seconds=$1; shift; for _ in $(seq "$seconds"); do "$@" && return; sleep 1; done; }
scrape() { wget -q -O metrics http://127.0.0.1:9847/metrics; }
has_site() { scrape && grep -q "^leakwatch_site_growth.*$1" metrics; }
has_window() { leakwatch inspect "$1" --format json >"$2" && grep -q '"evidence": "malloc"' "$2"; }

leakwatch doctor >doctor
for _ in $(seq 30); do sleep 9999 & done
leakwatch daemon --budget 50% 2>daemon.log &
daemon=$!
within 120 grep -q serving daemon.log

simple_leak >/dev/null &
leak=$!
within 100 has_site simple_leak.c && within 60 has_window $leak native.json
cp metrics metrics.native
kill $leak

LD_LIBRARY_PATH=/programs driver_user >/dev/null &
leak=$!
sleep 1
leakwatch inspect $leak --for 12 --budget 50% --format json >driver.json
kill $leak

sh -c 'echo $$ >/sys/fs/cgroup/job/cgroup.procs; exec python3 -S /programs/guest_leak.py' &
leak=$!
within 120 has_site guest_leak.py
sleep 10
echo $(($(cat /sys/fs/cgroup/job/memory.current) + 40000000)) >/sys/fs/cgroup/job/memory.max
wait $leak
within 30 sh -c 'leakwatch reports | grep -q OOM'
leakwatch reports "$(leakwatch reports | awk '/OOM/ { print $1 }')" --format json >python.json

mkdir /sys/fs/cgroup/spike; echo 160M >/sys/fs/cgroup/spike/memory.max
sh -c 'echo $$ >/sys/fs/cgroup/spike/cgroup.procs; exec python3 -S /programs/guest_spike.py' >spike.began &
spike=$!
wait $spike
within 30 sh -c "leakwatch reports | grep -q -- -$spike-"
leakwatch reports "$(leakwatch reports | awk "/-$spike-/ { print \$1 }")" --format json >spike.json
kill $daemon; wait $daemon
# A trap cannot be taken out of a job whose cgroup is out of memory, which the kernel may have logged by now.
dmesg -c | grep -E 'BUG|WARNING|Oops' >kernel-warnings

# Debian forbids perf events to users. Under Yama the job, a grandchild of `run`, is no descendant of its worker.
as_user() { python3 -S -c 'import os, sys; os.setgid(65534); os.setuid(65534); os.execv("/programs/" + sys.argv[1], sys.argv[1:])' "$@"; }
chmod 755 /; chmod 1777 /tmp
echo 1 >/proc/sys/kernel/yama/ptrace_scope
as_user leakwatch doctor >doctor.user
echo 2 >/proc/sys/kernel/perf_event_paranoid
as_user leakwatch run --budget 50% --format json -o /tmp/user.json -- sh -c 'python3 -S /programs/guest_leak.py & sleep 16; kill $!'
cp /tmp/user.json .

patched() {
    name=$1 preloaded=$2; shift 2
    mkfifo /tmp/$name
    LD_LIBRARY_PATH=/programs LD_PRELOAD=$preloaded /programs/patched "$@" </tmp/$name >/dev/null &
    job=$!
    exec 3>/tmp/$name
    sleep 2
    leakwatch inspect $job --for 14 --budget 100% --format json >patched.$name.json 3>&-
    exec 3>&-
    wait $job; echo $? >patched.$name.status
}
patched malloc "" libc.so.6 malloc
patched libcuda "" libcuda.so.1 cuMemAlloc_v2

# Closing a window waits for RCU, and for a CPU.
echo 1 >/sys/kernel/rcu_expedited
export LEAKWATCH_WINDOW_SCALE=0.01 PAUSE_SCALE=5 ROUND=$((WINDOWS < 100 ? 8 : 60))
ordeal() { name=$1; shift; ordeal.sh leakwatch traps "$WINDOWS" "$KILLS" "$@" >"ordeal.$name"; echo "$name" $(cat "ordeal.$name" /proc/uptime); }
ordeal c++ self_checking
ordeal go self_checking_go
ordeal seccomp self_checking confined
finish
