#!/bin/sh
# Stands between Cargo and rustc, so that the same sources give the same program in any folder.
# Flags added here, unlike RUSTFLAGS, leave the user's own in force.
set -eu

package=${CARGO_MANIFEST_DIR:-}
package=${package#"$PODWRIGHT_SOURCE"}
package=${package#"$PODWRIGHT_CARGO_HOME"}

for_target=false
for argument; do
  shift
  case $argument in
    # Cargo's own value holds the absolute path of a dependency outside the workspace.
    metadata=*) argument="metadata=$(printf '%s' "${CARGO_PKG_NAME:-}-${CARGO_PKG_VERSION:-}-$package" | cksum | tr ' ' -)" ;;
    --target | --target=*) for_target=true ;;
  esac
  set -- "$@" "$argument"
done

if "$for_target" && [ -n "$PODWRIGHT_STATIC" ]; then
  set -- "$@" -C target-feature=+crt-static
fi
set -- "$@" "--remap-path-prefix=$PODWRIGHT_CARGO_HOME=/cargo" "--remap-path-prefix=$PODWRIGHT_SOURCE=/source"
if [ -n "${OUT_DIR:-}" ]; then
  set -- "$@" "--remap-path-prefix=$OUT_DIR=/generated/${CARGO_PKG_NAME:-}"
fi
exec ${PODWRIGHT_NEXT_WRAPPER:+"$PODWRIGHT_NEXT_WRAPPER"} "$@"
