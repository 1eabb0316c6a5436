#!/bin/busybox sh
# Jobs whose answers depend on the processor. Each report is named after its job's last argument.
. /prologue.sh
export PYTHONPATH=/host/site:/programs PYTHONDONTWRITEBYTECODE=1
python3 -c 'import mmap; print(mmap.PAGESIZE)' >page-bytes

start() {
    python3 /programs/"$@" >/tmp/said &
    job=$!
    until grep -q ready /tmp/said || ! kill -0 $job; do sleep 1; done
}
stop() { kill $job; wait $job; rm /tmp/said; echo "$1" $(cat /proc/uptime); }
# The wheel's binary, where the other guest has the .deb's.
report() { name=$1; shift; /host/site/bin/leakwatch "$@" $job --format json >$name.json; }
inspect() { start "$2" "$3"; report "$3" inspect --for "$1" --budget 50%; stop "$3"; }

inspect 15 keepers.py slow_consumer
inspect 20 keepers.py once_an_epoch
inspect 15 guest_jobs.py crowd
inspect 15 guest_jobs.py copying
# PyTorch's mimalloc asks for huge pages, and this job would take two minutes to fill one of 512 MiB.
echo never >/sys/kernel/mm/transparent_hugepage/enabled
start guest_jobs.py training
report explain explain
report training inspect --for 60 --budget 50%
stop training
finish
