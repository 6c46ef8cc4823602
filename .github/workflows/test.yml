name: Tests
on:
  pull_request:
  push:
    branches: [main]
permissions:
  contents: read
# A runner promises 14 GB. Each job holds one torch, in an environment of 7 GB, and 3 GB of wheels while it installs.
env:
  PIP_NO_CACHE_DIR: "1"
  UV_NO_CACHE: "1"
jobs:
  cpu:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: "3.11, with the checks, installs and site", python: "3.11", run: .ci/run }
          - { name: "3.12", python: "3.12", run: make test }
          - { name: "3.13", python: "3.13", run: make test }
          - { name: oldest versions, python: "3.11", run: make test-oldest }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2 # for Quarto and actionlint
        if: matrix.run == '.ci/run'
      - name: Install FFmpeg, and allow the tests their own network namespaces
        run: |
          sudo apt-get update
          sudo apt-get install -y --no-install-recommends ffmpeg
          sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: ${{ matrix.run }}
