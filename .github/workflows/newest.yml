# Fails when a new torch or Triton breaks a patch, so that we learn of it before our users do.
name: newest

on:
  schedule:
    - cron: "17 4 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  newest:
    runs-on: ubuntu-latest
    env:
      AUTOPATCH_UNTESTED: apply
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: pip install --editable '.[test]'
      - run: pip install --upgrade --no-deps triton # torch pins the one that it was released with
      - run: autopatch doctor
      - run: pytest -n 2
