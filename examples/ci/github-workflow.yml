# Save as .github/workflows/models.yml. OWNER is the account that hosts modinspect.
name: Models

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  # Reads the model files and runs nothing from the checkout, so it suits any pull request.
  files:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: OWNER/modinspect@main
        with:
          static: true

  # Runs the configured models, as your tests would.
  models:
    runs-on: ubuntu-latest
    permissions:
      contents: read
      security-events: write
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install . # your project, with its own choice of torch
      - uses: OWNER/modinspect@main
        with:
          args: --fail-on warning
          sarif-file: modinspect.sarif
      - uses: github/codeql-action/upload-sarif@v4
        if: ${{ !cancelled() && hashFiles('modinspect.sarif') != '' }}
        with:
          sarif_file: modinspect.sarif
