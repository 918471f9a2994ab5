name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: pipx install uv
      - run: rustup toolchain install stable --profile minimal --target x86_64-unknown-linux-musl,aarch64-unknown-linux-musl
      - run: rustup run stable release/package
      - uses: actions/upload-artifact@v4
        with:
          name: linux
          path: target/dist

  macos:
    needs: linux
    runs-on: macos-latest
    steps:
      - uses: actions/checkout@v4
      - run: pipx install uv
      - run: rustup toolchain install stable --profile minimal --target aarch64-apple-darwin,x86_64-apple-darwin
      # Every machine sends the same Linux programs, so all make the same images.
      - uses: actions/download-artifact@v4
        with:
          name: linux
          path: linux
      - run: tar -C linux -xzf linux/podwright-x86_64-unknown-linux-musl.tar.gz
      - run: rustup run stable release/package --programs linux aarch64-apple-darwin x86_64-apple-darwin
      - uses: actions/upload-artifact@v4
        with:
          name: macos
          path: target/dist

  try:
    needs: macos
    strategy:
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-latest]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: |
          python3 -m venv venv
          venv/bin/pip install --no-index --find-links dist podwright
          program=$PWD/venv/bin/podwright
          cd "$(mktemp -d)"
          "$program" init
          "$program" run

  publish:
    needs: try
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
          sha256sum podwright-* > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --generate-notes podwright-* SHA256SUMS
