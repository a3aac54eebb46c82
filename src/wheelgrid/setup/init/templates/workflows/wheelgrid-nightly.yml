# Tests against the framework's newest nightly, and uploads no wheel.
# One job, since the history and the last good lock stay in that runner's cache folder.
name: wheelgrid nightly

on:
  schedule:
    - cron: "17 19 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: wheelgrid-nightly

jobs:
  nightly:
    runs-on: [self-hosted, gpu]
    steps:
      - uses: actions/checkout@v4
        with: { fetch-depth: 0, submodules: recursive, persist-credentials: false }
      - uses: ./.github/actions/wheelgrid
        with: { requirement: "${{ vars.WHEELGRID_REQUIREMENT }}" }
      - run: wheelgrid nightly --blame
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with: { name: night, path: "${{ runner.temp }}/run", overwrite: true, include-hidden-files: true }
