name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        # The Linux programs are static. macOS allows no static program, so those link only to the system's libraries.
        include:
          - {os: ubuntu-24.04, target: x86_64-unknown-linux-musl}
          - {os: ubuntu-24.04-arm, target: aarch64-unknown-linux-musl}
          - {os: macos-latest, target: aarch64-apple-darwin}
          - {os: macos-latest, target: x86_64-apple-darwin}
    runs-on: ${{ matrix.os }}
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v4
      - if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install -y musl-tools
      - run: rustup toolchain install stable --profile minimal --target "$TARGET"
      - run: cargo +stable build --release --locked --package podwright --target "$TARGET"
      - name: Try the program
        if: matrix.target != 'x86_64-apple-darwin'
        run: |
          program=$PWD/target/$TARGET/release/podwright
          cd "$(mktemp -d)"
          "$program" init
          "$program" run
      - run: tar -czf "podwright-$TARGET.tar.gz" LICENSE README.md -C "target/$TARGET/release" podwright
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: podwright-*.tar.gz

  publish:
    needs: build
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - env:
          GH_TOKEN: ${{ github.token }}
        run: |
          sha256sum podwright-*.tar.gz > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --generate-notes podwright-*.tar.gz SHA256SUMS
