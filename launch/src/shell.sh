#!/bin/sh
# Runs its arguments, a shell and its script. On SIGTERM it signals that shell and the programs that it runs, and waits
# for them all. A program's own children are left to it: a data loader that died would end the saving of a checkpoint.
# shellcheck disable=SC3013 # dash, bash and BusyBox all have -ef
signal() {
  if [ "/proc/$1/exe" -ef "/proc/$$/exe" ] || [ "/proc/$1/exe" -ef /bin/sh ] || [ "/proc/$1/exe" -ef /bin/bash ]; then
    # So that it starts nothing unseen.
    kill -STOP "$1"
    for stat in /proc/[0-9]*/stat; do
      read -r line <"$stat" || continue
      parent=${line##*) ? }
      [ "${parent%% *}" = "$1" ] || continue
      awaited="$awaited ${line%% *}"
      # It ends with its input. Without it, the program's next line would be a broken pipe.
      case $line in *" (tee) "*) ;; *) signal "${line%% *}" ;; esac
    done
  fi
  kill -TERM "$1"
  kill -CONT "$1"
}
stop() {
  trap '' TERM
  awaited=
  signal "$!"
  wait "$!"
  status=$?
  for pid in $awaited; do
    while read -r line <"/proc/$pid/stat" && [ "${line##*) Z }" = "$line" ]; do sleep 0.1 || sleep 1; done
  done
  exit "$status"
} 2>/dev/null
trap stop TERM
"$@" &
wait "$!"
