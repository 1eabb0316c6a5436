#!/bin/sh
# ordeal.sh LEAKWATCH TRAPS WINDOWS COMMAND...
# Puts a self-checking job through that many malloc windows and a daemon's SIGKILL in mid-window,
# and prints what became of it. It also runs in the guests, which have only busybox.
leakwatch=$1 traps=$2 wanted=$3 folder=$(mktemp -d)
shift 3
mkfifo "$folder/in"
"$@" <"$folder/in" >"$folder/out" &
job=$!
exec 3>"$folder/in"
until grep -q ready "$folder/out"; do sleep 0.2; done

"$leakwatch" daemon --pid $job --socket "$folder/s" --state-dir "$folder" --web.listen-address 127.0.0.1:0 2>"$folder/log" &
daemon=$!
until grep -q serving "$folder/log"; do kill -0 $daemon || exit 1; sleep 0.2; done
inspect() { "$leakwatch" inspect $job --for "$1" --budget 100% --format json --socket "$folder/s"; }

windows=0 idle_rounds=0
while [ $windows -lt "$wanted" ] && [ $idle_rounds -lt 4 ]; do
    inspect "${ROUND:-10}" >"$folder/report"
    more=$(sed -n 's/.*"windows": //p' "$folder/report")
    windows=$((windows + ${more:-0}))
    [ "${more:-0}" -gt 0 ] || idle_rounds=$((idle_rounds + 1))
    # Where a return probe could be fatal there are none, and the report must say so.
    if grep -q seccomp "$folder/report"; then echo "refused for seccomp"; break; fi
done
echo "windows $windows"
if [ $windows -gt 0 ]; then
    inspect 600 >/dev/null 2>&1 &
    timeout 90 "$traps" $job $daemon && echo "killed in mid-window" || kill -KILL $daemon
else
    kill -KILL $daemon
fi
wait $daemon
# The kernel closes a dead process's links in the background.
for _ in $(seq 100); do [ "$("$traps" $job)" = 0 ] && break; sleep 0.2; done
echo "traps left $("$traps" $job)"
exec 3>&-
wait $job
echo "status $? $(tail -1 "$folder/out")"
rm -r "$folder"
