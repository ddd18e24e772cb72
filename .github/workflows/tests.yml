name: tests

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  quick:
    if: github.event_name == 'pull_request' || github.event_name == 'push'
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  # Weekly, so that a new torch release that breaks a patch is noticed. The rows are those of noxfile.py.
  matrix:
    if: github.event_name != 'pull_request'
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", torch: "2.8" }
          - { python: "3.11", torch: "2.9" }
          - { python: "3.11", torch: "2.10" }
          - { python: "3.11", torch: "2.11" }
          - { python: "3.11", torch: "2.12" }
          - { python: "3.11", torch: "2.13" }
          - { python: "3.10", torch: "2.14" }
          - { python: "3.12", torch: "2.15" }
          - { python: "3.14t", torch: "2.14" }
          - { python: "3.13", torch: newest }
          - { python: "3.14", torch: newest }
          - { python: "3.15", torch: newest }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pipx run 'nox[uv]' --session 'tests(${{ matrix.python }}-${{ matrix.torch }})'
