name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

# In a container the checkout is another user's, and Git would not tell a manifest its commit.
env:
  GIT_CONFIG_COUNT: 1
  GIT_CONFIG_KEY_0: safe.directory
  GIT_CONFIG_VALUE_0: "*"

jobs:
  test:
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm
    timeout-minutes: 360
    strategy:
      matrix:
        kind: [--cuda, --platforms]
    steps:
      - uses: actions/checkout@v4
      - run: ./dev test ${{ matrix.kind }}

  bundles:
    needs: test
    runs-on: ubuntu-24.04
    # A Linux bundle needs a glibc as new as the one that it was built with.
    container: python:3.11-bookworm
    timeout-minutes: 360
    strategy:
      matrix:
        target: [native, windows, linux-arm64]
    steps:
      - uses: actions/checkout@v4
      - run: ./dev package bundle --matrix --target ${{ matrix.target }}
      - uses: actions/upload-artifact@v4
        with:
          name: warploom-${{ matrix.target }}
          path: dist/
          compression-level: 0
          if-no-files-found: error
