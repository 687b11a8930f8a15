# `python3 dev.py workflow` makes .github/workflows/release.yml from tools/workflow.yml.in
# and python/deepwheel/release/matrix.py. Edit those.
name: release

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions: {}

defaults:
  run:
    shell: bash

env:
  VERSION: "0.1.0"

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    permissions:
      contents: read
    steps:
      - name: Check that the tag is this version
        if: github.ref_type == 'tag'
        run: test "$GITHUB_REF_NAME" = "v$VERSION"
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python dev.py release
      - uses: actions/upload-artifact@v7
        with:
          name: dist
          path: dist
          if-no-files-found: error

  try:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        include:
          - {"runner": "windows-latest", "python": "3.14", "deepspeed": "0.20.3"}
          - {"runner": "ubuntu-latest", "python": "3.14", "deepspeed": "0.20.3"}
          - {"runner": "ubuntu-24.04-arm", "python": "3.14", "deepspeed": "0.20.3"}
          - {"runner": "windows-latest", "python": "3.13", "deepspeed": "0.17.5"}
          - {"runner": "ubuntu-latest", "python": "3.13", "deepspeed": "0.17.5"}
          - {"runner": "ubuntu-24.04-arm", "python": "3.13", "deepspeed": "0.17.5"}
          - {"runner": "windows-latest", "python": "3.12", "deepspeed": "0.17.1"}
          - {"runner": "ubuntu-latest", "python": "3.12", "deepspeed": "0.17.1"}
          - {"runner": "ubuntu-24.04-arm", "python": "3.12", "deepspeed": "0.17.1"}
          - {"runner": "windows-latest", "python": "3.11", "deepspeed": "0.16.7"}
          - {"runner": "ubuntu-latest", "python": "3.11", "deepspeed": "0.16.7"}
          - {"runner": "ubuntu-24.04-arm", "python": "3.11", "deepspeed": "0.16.7"}
          - {"runner": "windows-latest", "python": "3.10", "deepspeed": "0.14.0"}
          - {"runner": "ubuntu-latest", "python": "3.10", "deepspeed": "0.14.0"}
          - {"runner": "ubuntu-24.04-arm", "python": "3.10", "deepspeed": "0.14.0"}
          - {"runner": "windows-latest", "python": "3.9", "deepspeed": "0.13.1"}
          - {"runner": "ubuntu-latest", "python": "3.9", "deepspeed": "0.13.1"}
          - {"runner": "ubuntu-24.04-arm", "python": "3.9", "deepspeed": "0.13.1"}
          - {"runner": "windows-latest", "python": "3.14", "deepspeed": "0.12.6"}
          - {"runner": "ubuntu-latest", "python": "3.14", "deepspeed": "0.12.6"}
          - {"runner": "ubuntu-24.04-arm", "python": "3.14", "deepspeed": "0.12.6"}
          - {"runner": "windows-latest", "python": "3.13", "deepspeed": "0.11.2"}
          - {"runner": "ubuntu-latest", "python": "3.13", "deepspeed": "0.11.2"}
          - {"runner": "ubuntu-24.04-arm", "python": "3.13", "deepspeed": "0.11.2"}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    permissions:
      contents: read
    env:
      DEEPSPEED: ${{ matrix.deepspeed }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v8
        with:
          name: dist
          path: dist
      - run: python -m pip install torch --index-url https://download.pytorch.org/whl/cpu
      - run: >-
          python -m pip install "deepspeed==$DEEPSPEED+dw.$VERSION" pytest
          --only-binary deepspeed --extra-index-url ./dist/simple/
      - run: >-
          python -m pytest -k "not emulator"
          "tests/compat/test_commands.py"
          "tests/training/test_engine.py::test_every_optimizer_follows_torch_and_resumes"
          "tests/disk/test_training.py::test_a_run_follows_torch_and_resumes[float32]"

  from-source:
    strategy:
      fail-fast: false
      matrix:
        runner: ["windows-latest", "ubuntu-latest", "ubuntu-24.04-arm"]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install torch --index-url https://download.pytorch.org/whl/cpu
      - run: python -m pip install .
      - run: deepwheel install
      - run: ds_doctor

  publish:
    if: github.ref_type == 'tag'
    needs: [try, from-source]
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: dist
          path: dist
      - name: Publish the files, with the metadata that the index points at
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: >-
          gh release create "v$VERSION" --verify-tag --generate-notes
          dist/*.whl dist/*.whl.metadata dist/*.tar.gz dist/SHA256SUMS

  index:
    needs: publish
    runs-on: ubuntu-latest
    timeout-minutes: 30
    permissions:
      contents: read
      pages: read
    steps:
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Fetch every release, so that earlier pins keep working
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          gh release list --exclude-drafts --limit 1000 --json tagName --jq '.[].tagName' |
            while read -r tag; do
              gh release download "$tag" --dir "files/$tag" --pattern '*.whl' --pattern '*.tar.gz'
            done
      - id: pages
        uses: actions/configure-pages@v6
      - name: Write the index and the install page
        env:
          PAGE: ${{ steps.pages.outputs.base_url }}
        run: |
          python -m pip install "files/v$VERSION/deepwheel-$VERSION"-*linux*x86_64.whl
          deepwheel index files --page-url "$PAGE" \
            --base-url "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download/"
          mkdir site
          mv files/simple files/index.html site
      - uses: actions/upload-pages-artifact@v5
        with:
          path: site

  deploy:
    needs: index
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deployment.outputs.page_url }}
    concurrency: pages
    steps:
      - id: deployment
        uses: actions/deploy-pages@v5
