name: CI
on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    container:
      image: python:3.11-bookworm
      # The cluster tests make network namespaces and mounts, and need an init process to reap their daemons.
      options: --privileged --init --shm-size=8g
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      # The pretend GPU needs torch's CPU build, and pip would choose the CUDA one.
      - run: |
          pip install uv
          python -m venv .venv
          uv pip install --python .venv --torch-backend cpu --constraint constraints.txt torch
      - run: .ci/run
