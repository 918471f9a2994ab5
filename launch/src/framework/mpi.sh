#!/bin/sh
# The first process of an MPI rank: `launch COMMAND...` on rank 0, `serve` on the others.
set -eu

task=$1
shift
keys=/podwright/ssh
home=/dev/shm/podwright-ssh
key=$home/key
config=$home/config
# Where ranks have their nodes' networks, the supervisor has written these, and each rank has a port of its own.
if [ -n "${PODWRIGHT_SSH_HOME-}" ]; then
  keys=${0%/*} home=$PODWRIGHT_SSH_HOME
  key=$keys/key config=$keys/ssh-config
fi

fail() {
  echo "podwright: $1" >&2
  echo "podwright: an MPI image needs /bin/sh, ssh, sshd and an MPI; on Debian: apt-get install openssh-server openmpi-bin" >&2
  exit 127
}

pause() {
  sleep 0.2 2>/dev/null || sleep 1
}

# ssh refuses a key that others can read, as they can in a mounted Secret.
configure_ssh() {
  command -v ssh >/dev/null || fail "this image has no ssh client"
  (umask 077 && mkdir -p "$home")
  [ -z "${PODWRIGHT_SSH_HOME-}" ] || return 0
  (umask 077 && cat "$keys/key" >"$key")
  echo "podwright $(cat "$keys/key.pub")" >"$home/known_hosts"
  cat >"$config" <<END
Port 2222
IdentityFile $home/key
IdentitiesOnly yes
HostKeyAlias podwright
UserKnownHostsFile $home/known_hosts
StrictHostKeyChecking yes
BatchMode yes
ConnectTimeout 2
ConnectionAttempts 10
LogLevel ERROR
END
}

# sshd has no switch for either of these, and its own messages would come only at each login.
check_root() {
  [ "$(status_field self Uid:)" = 0 ] || return 0
  # Bits 6, 7 and 18.
  if [ $((0x$(status_field self CapEff:) & 0x400c0)) != $((0x400c0)) ]; then
    echo "podwright: as root, sshd needs the capabilities SETGID, SETUID and SYS_CHROOT" >&2
    echo "podwright: add them in the role's \`pod\`, or run all ranks as another user" >&2
    exit 1
  fi
  # sshd refuses even a key for an account whose password begins with "!". "*" matches no password either.
  accounts=$(cat /etc/shadow 2>/dev/null) || return 0
  case $accounts in
    root:!*) printf 'root:*:%s\n' "${accounts#root:*:}" >/etc/shadow || fail "root is locked; run \`usermod -p '*' root\` in the image" ;;
  esac
}

# status_field PID NAME: the first value.
status_field() {
  while read -r name value _; do
    [ "$name" != "$2" ] || { echo "$value" && break; }
  done <"/proc/$1/status"
} 2>/dev/null

# The pod may share its list of processes with other containers, or with the node.
own_processes() {
  for folder in /proc/[0-9]*; do
    # shellcheck disable=SC3013 # dash, bash and busybox have -ef
    if [ "$folder/ns/mnt" -ef /proc/self/ns/mnt ] && has_own_home "$folder"; then echo "${folder#/proc/}"; fi
  done
}

# With no container, the node's other ranks and jobs have the same mounts.
has_own_home() {
  [ -z "${PODWRIGHT_SSH_HOME-}" ] || case $(cat "$1/environ") in
    *"PODWRIGHT_SSH_HOME=$PODWRIGHT_SSH_HOME"*) true ;;
    *) false ;;
  esac
} 2>/dev/null

has_mpi_rank() {
  case $(cat "/proc/$1/environ") in
    *OMPI_COMM_WORLD_RANK=* | *PMI_RANK=*) true ;;
    *) false ;;
  esac
} 2>/dev/null

is_mpirun_running() {
  for pid in $(own_processes); do
    case $(status_field "$pid" Name:) in mpirun* | mpiexec* | orterun | prterun) return 0 ;; esac
  done
  return 1
}

# Each pod passes SIGTERM to its own MPI processes: mpirun would kill them a second later, and sshd would just end.
# Their children, such as data loaders, are left to them. Sets `daemons` to the processes that started them.
signal_mpi_processes() {
  ranks='' daemons=''
  for pid in $(own_processes); do
    if has_mpi_rank "$pid" && parent=$(status_field "$pid" PPid:) && ! has_mpi_rank "$parent"; then
      ranks="$ranks $pid" daemons="$daemons $parent"
    fi
  done
  for pid in $ranks; do kill -TERM "$pid" 2>/dev/null || true; done
}

stop_launcher() {
  signal_mpi_processes
  while is_mpirun_running; do pause; done
  kill -TERM "$command" 2>/dev/null || true
  wait "$command" || true
  exit 143
}

# A daemon lasts until the whole job has ended. If it ended sooner, mpirun would kill the processes that still save.
stop_worker() {
  kill -TERM "$listener" 2>/dev/null || true
  signal_mpi_processes
  for pid in $daemons; do
    while kill -0 "$pid" 2>/dev/null; do pause; done
  done
  exit 143
}

# That of the default route, or else of the first.
network_interface() {
  first=
  while read -r name destination _; do
    case $destination in
      Destination) ;;
      00000000) echo "$name" && return ;;
      *) first=${first:-$name} ;;
    esac
  done </proc/net/route
  echo "$first"
}

launch() {
  workers=$(cat "${0%/*}/mpi-workers")
  [ -z "$workers" ] || configure_ssh
  # By then every pod runs, or the supervisor has ended the gang.
  deadline=$(($(date +%s) + $(cat "${0%/*}/mpi-wait")))
  tries=0
  for worker in $workers; do
    until answer=$(ssh -F "$config" -o ConnectionAttempts=1 -n "$worker" true 2>&1); do
      case $answer in
        *denied* | *"No user exists"*) fail "cannot log in to $worker: $answer. All ranks must run as one user that has a shell" ;;
      esac
      [ "$(date +%s)" -lt "$deadline" ] || fail "cannot reach $worker: $answer"
      tries=$((tries + 1))
      [ $((tries % 30)) != 0 ] || echo "podwright: still waiting for $worker: $answer" >&2
      pause
    done
  done
  # Hydra's workers call back to the launcher, whose host name they cannot resolve.
  if interface=$(network_interface) && [ -n "$interface" ]; then
    export HYDRA_IFACE="${HYDRA_IFACE-$interface}" I_MPI_HYDRA_IFACE="${I_MPI_HYDRA_IFACE-$interface}"
  fi
  "$@" &
  command=$!
  trap 'trap "" TERM; stop_launcher' TERM
  wait "$command"
  trap 'exit 143' TERM
  # If one worker is told to stop, all processes may save and exit with 0. Such a worker no longer answers.
  for worker in $workers; do
    if ! answer=$(ssh -F "$config" -n "$worker" true 2>&1); then
      echo "podwright: $worker was stopped before the command ended: $answer" >&2
      exit 1
    fi
  done
}

serve() {
  sshd=$(PATH=$PATH:/usr/sbin:/sbin:/usr/local/sbin && command -v sshd) || fail "this image has no sshd"
  check_root
  configure_ssh
  mkdir -p /run/sshd 2>/dev/null || true
  # sshd starts each command with an empty environment, in the user's home.
  export PWD
  export -p >"$home/enter"
  cat >>"$home/enter" <<'END'
cd "$PWD" && eval "$SSH_ORIGINAL_COMMAND"
END
  "$sshd" -D -e -f /dev/null -p "${PODWRIGHT_SSH_PORT:-2222}" -h "$key" -o "AuthorizedKeysFile $keys/key.pub" \
    -o "ForceCommand /bin/sh $home/enter" -o "StrictModes no" -o "PidFile none" -o "LogLevel ERROR" \
    -o "PasswordAuthentication no" -o "ChallengeResponseAuthentication no" -o "MaxStartups 1000" &
  listener=$!
  trap 'trap "" TERM; stop_worker' TERM
  wait "$listener"
}

trap 'exit 143' TERM
case $task in
  launch) launch "$@" ;;
  serve) serve ;;
  idle) exec sleep 2147483647 ;;
esac
