# A program built by Nix reads a file from its closure, on a base that has no Nix.
version: 1
name: nix
params: {base: "busybox:1.37"}

workspaces:
  tools:
    path: tools
    nix: {file: default.nix, attr: greet}

jobs:
  greet:
    roles:
      - name: greeter
        image: ${{ params.base }}
        workspaces: [tools]
        command: [greet]
