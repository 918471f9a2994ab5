#!/bin/sh
# Runs its arguments, a shell and its script, and on SIGTERM stops that shell and all that it runs.
# shellcheck disable=SC3013 # dash, bash and BusyBox all have -ef
is_shell() {
  [ "/proc/$1/exe" -ef "/proc/$$/exe" ] || [ "/proc/$1/exe" -ef /bin/sh ] || [ "/proc/$1/exe" -ef /bin/bash ]
}
await() {
  while read -r line <"/proc/$1/stat" && [ "${line##*) Z }" = "$line" ]; do sleep 0.1 || sleep 1; done
}
find_children() {
  programs=
  filters=
  for stat in /proc/[0-9]*/stat; do
    read -r line <"$stat" || continue
    parent=${line##*) ? }
    [ "${parent%% *}" = "$1" ] || continue
    name=${line#*\(}
    case ${name%\)*} in
      tee | grep | egrep | sed | awk | gawk | mawk | tr | cut | ts | jq) filters="$filters ${line%% *}" ;;
      *) programs="$programs ${line%% *}" ;;
    esac
  done
}
stop_programs() {
  for pid in $programs; do stop "$pid" & done
  wait
}
# A shell is paused until its programs have ended, so that it starts nothing new and its traps run after their saving.
# A program is told before its children: a data loader that died would end the saving of a checkpoint.
# A filter ends with its input. Without it, the program's next line would be a broken pipe.
stop() {
  if is_shell "$1"; then
    kill -STOP "$1"
    find_children "$1"
    stop_programs
    kill -TERM "$1"
    kill -CONT "$1"
    await "$1"
  else
    find_children "$1"
    kill -TERM "$1"
    await "$1"
    stop_programs
  fi
  for pid in $filters; do await "$pid"; done
}
on_sigterm() {
  trap '' TERM
  (stop "$!")
  wait "$!"
  exit "$?"
} 2>/dev/null
trap on_sigterm TERM
# A job in the background would lose its input, and ignore SIGINT. dash does the latter all the same.
{ (trap - INT QUIT && exec "$@") <&3 3<&- & } 3<&0
wait "$!"
