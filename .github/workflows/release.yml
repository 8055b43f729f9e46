# Builds and tries the files of a release. They are kept with the run, and published nowhere.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, windows-2022]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    env:
      # The runners' own clangs change without notice. This one is pinned.
      FLASH_ATTN_HIP_CLANG: python-zig
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          # The oldest that the wheel is for.
          python-version: "3.10"
      - name: Install the tools
        run: |
          rustup toolchain install 1.95 --profile minimal
          rustup default 1.95
          python -m pip install --constraint scripts/requirements.txt maturin ziglang cargo-zigbuild
      - name: Build
        run: scripts/release
      - name: Try each file
        run: python scripts/smoke-test dist/*
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ runner.os }}
          path: dist/
          if-no-files-found: error
