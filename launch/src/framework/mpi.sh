#!/bin/sh
# The first process of an MPI rank: `launch COMMAND...` on rank 0, `serve` on the others.
set -eu

task=$1
shift
keys=/podwright/ssh
home=/dev/shm/podwright-ssh

fail() {
  echo "podwright: $1" >&2
  echo "podwright: an MPI image needs /bin/sh, ssh, sshd and an MPI; on Debian: apt-get install openssh-server openmpi-bin" >&2
  exit 127
}

# ssh refuses a key that others can read, as they can in a mounted Secret.
configure_ssh() {
  command -v ssh >/dev/null || fail "this image has no ssh client"
  (umask 077 && mkdir -p "$home" && cat "$keys/key" >"$home/key")
  echo "podwright $(cat "$keys/key.pub")" >"$home/known_hosts"
  cat >"$home/config" <<END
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

launch() {
  workers=$(cat "${0%/*}/mpi-workers")
  [ -z "$workers" ] || configure_ssh
  # By then every pod runs, or the supervisor has ended the gang.
  deadline=$(($(date +%s) + $(cat "${0%/*}/mpi-wait")))
  tries=0
  for worker in $workers; do
    until answer=$(ssh -F "$home/config" -o ConnectionAttempts=1 -n "$worker" true 2>&1); do
      case $answer in
        *denied* | *"No user exists"*) fail "cannot log in to $worker: $answer. All ranks must run as one user that has a shell" ;;
      esac
      [ "$(date +%s)" -lt "$deadline" ] || fail "cannot reach $worker: $answer"
      tries=$((tries + 1))
      [ $((tries % 30)) != 0 ] || echo "podwright: still waiting for $worker: $answer" >&2
      sleep 0.2 2>/dev/null || sleep 1
    done
  done
  exec "$@"
}

serve() {
  sshd=$(PATH=$PATH:/usr/sbin:/sbin:/usr/local/sbin && command -v sshd) || fail "this image has no sshd"
  configure_ssh
  mkdir -p /run/sshd 2>/dev/null || true
  # sshd starts each command with an empty environment, in the user's home.
  export PWD
  export -p >"$home/enter"
  cat >>"$home/enter" <<'END'
cd "$PWD" && eval "$SSH_ORIGINAL_COMMAND"
END
  exec "$sshd" -D -e -f /dev/null -p 2222 -h "$home/key" -o "AuthorizedKeysFile $keys/key.pub" \
    -o "ForceCommand /bin/sh $home/enter" -o "StrictModes no" -o "PidFile none" -o "LogLevel ERROR" \
    -o "PasswordAuthentication no" -o "ChallengeResponseAuthentication no" -o "MaxStartups 1000"
}

case $task in
  launch) launch "$@" ;;
  serve) serve ;;
  idle) exec sleep 2147483647 ;;
esac
