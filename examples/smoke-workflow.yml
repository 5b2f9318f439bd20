# A GitHub Actions workflow that smoke-tests a production job on an ordinary runner, with no GPU.
# It assumes that gptlaunch is checked out in your repository, here as the submodule tools/gptlaunch.
name: training smoke test
on: [push, pull_request]

jobs:
  smoke:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install ./tools/gptlaunch
      - run: >-
          gptlaunch smoke --preset gpt3-175b --job tools/gptlaunch/examples/gpt3-175b.toml
          --junit smoke.xml --out miniature
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: smoke
          path: |
            smoke.xml
            miniature/logs
