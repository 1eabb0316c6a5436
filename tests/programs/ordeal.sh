#!/bin/sh
# ordeal.sh LEAKWATCH TRAPS WINDOWS KILLS COMMAND...
# Puts a self-checking job through that many malloc windows, then SIGKILLs that many daemons while a
# window opens, is open and closes, and prints what became of the job. It also runs in the guests,
# which have only busybox.
leakwatch=$1 traps=$2 wanted_windows=$3 wanted_kills=$4 folder=$(mktemp -d)
shift 4
mkfifo "$folder/in"
"$@" <"$folder/in" >"$folder/out" &
job=$!
exec 3>"$folder/in"
until grep -q ready "$folder/out"; do sleep 0.2; done

start_daemon() {
    : >"$folder/log"
    "$leakwatch" daemon --pid $job --socket "$folder/s$kills" --state-dir "$folder" --web.listen-address 127.0.0.1:0 2>"$folder/log" &
    daemon=$!
    until grep -q serving "$folder/log"; do kill -0 $daemon || { cat "$folder/log"; exit 1; }; sleep 0.2; done
}
inspect() { "$leakwatch" inspect $job --for "$1" --budget 100% --format json --socket "$folder/s$kills"; }

windows=0 idle_rounds=0 kills=0 left=0
start_daemon
while [ $windows -lt "$wanted_windows" ] && [ $idle_rounds -lt 4 ]; do
    inspect "${ROUND:-10}" >"$folder/report"
    more=$(sed -n 's/.*"windows": //p' "$folder/report")
    windows=$((windows + ${more:-0}))
    [ "${more:-0}" -gt 0 ] || idle_rounds=$((idle_rounds + 1))
    # Where a return probe could be fatal there are none, and the report must say so.
    if grep -q seccomp "$folder/report"; then echo "refused for seccomp"; break; fi
done
echo "windows $windows"

# A later window would remove what a kill left, so the first leftover ends this.
while [ $windows -gt 0 ] && [ $kills -lt "$wanted_kills" ] && [ "$left" = 0 ]; do
    [ $kills = 0 ] || start_daemon
    inspect 600 >/dev/null 2>&1 &
    client=$!
    timeout 90 "$traps" $job $daemon "$(echo closing opening open | cut -d' ' -f$((kills % 3 + 1)))" || break
    # The client ends when the daemon's descriptors are closed.
    wait $daemon $client 2>/dev/null
    daemon= kills=$((kills + 1))
    for _ in $(seq 100); do left=$("$traps" $job); [ "$left" = 0 ] && break; sleep 0.2; done
done
[ -z "$daemon" ] || { kill $daemon; wait $daemon; }
echo "kills $kills"
echo "traps left $("$traps" $job)"
exec 3>&-
wait $job
echo "status $? $(tail -1 "$folder/out")"
rm -r "$folder"
