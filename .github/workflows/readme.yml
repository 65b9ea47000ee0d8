# The README's commands in a fresh clone. This workflow has been linted, and has never run.
name: README

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  readme:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15] # the second is Apple silicon
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - name: Generate
        run: |
          ./deltafin-pipe run --prompt "The capital of France is" --max-new 32 >"$RUNNER_TEMP/answer"
          grep Paris "$RUNNER_TEMP/answer"
      - name: Prove the backend
        if: ${{ !cancelled() }}
        run: |
          ./deltafin-pipe doctor
      - name: Test
        if: ${{ !cancelled() }}
        run: |
          scripts/test
