name: checks

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
      - uses: ./.github/actions/tools
        with:
          cuda: "13.0"
      - run: .ci/run

  workflows:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
      - id: linters
        uses: mamba-org/setup-micromamba@v3
        with:
          environment-name: lint
          create-args: actionlint shellcheck
          init-shell: none
      - run: PATH="$LINTERS/bin:$PATH" actionlint
        env:
          LINTERS: ${{ steps.linters.outputs.environment-path }}

  cells:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    outputs:
      sessions: ${{ steps.list.outputs.sessions }}
    steps:
      - uses: actions/checkout@v7
      - uses: astral-sh/setup-uv@v7
      - id: list
        run: |
          sessions=$(uvx nox --list --json --sessions matrix installs lower-bounds with-verl)
          echo "sessions=$(jq -c 'map(.session)' <<<"$sessions")" >>"$GITHUB_OUTPUT"

  matrix:
    needs: cells
    strategy:
      fail-fast: false
      matrix:
        session: ${{ fromJSON(needs.cells.outputs.sessions) }}
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0 # `installs` clones this checkout
      - uses: ./.github/actions/tools
        with:
          cuda: "13.0" # for `installs`; a cell of the matrix fetches its own
      - run: uvx nox --sessions "$SESSION"
        env:
          SESSION: ${{ matrix.session }}
