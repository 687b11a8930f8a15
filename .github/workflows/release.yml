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
  PYTHON: "3.12"

jobs:
  plan:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: read
    outputs:
      version: ${{ steps.plan.outputs.version }}
      runners: ${{ steps.plan.outputs.runners }}
      trials: ${{ steps.plan.outputs.trials }}
      tests: ${{ steps.plan.outputs.tests }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ env.PYTHON }}
      - run: python -m pip install packaging
      - name: Print the matrix, from the table of releases
        id: plan
        run: PYTHONPATH=python python -m tools.workflow | tee -a "$GITHUB_OUTPUT"
      - name: Check that the tag is this version
        if: github.ref_type == 'tag'
        env:
          VERSION: ${{ steps.plan.outputs.version }}
        run: test "$GITHUB_REF_NAME" = "v$VERSION"

  build:
    needs: plan
    runs-on: ubuntu-latest
    timeout-minutes: 60
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ env.PYTHON }}
      # To sign the DLL, set up the signing tool here. See docs/releasing.md.
      - run: python dev.py release
        env:
          DEEPWHEEL_SIGN_COMMAND: ${{ github.ref_type == 'tag' && vars.SIGN_COMMAND || '' }}
          SIGNING_SECRET: ${{ github.ref_type == 'tag' && secrets.SIGNING_SECRET || '' }}
      - uses: actions/upload-artifact@v7
        with:
          name: dist
          path: dist
          if-no-files-found: error

  try:
    needs: [plan, build]
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.trials) }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    permissions:
      contents: read
    env:
      DEEPSPEED: ${{ matrix.deepspeed }}
      VERSION: ${{ needs.plan.outputs.version }}
      TESTS: ${{ needs.plan.outputs.tests }}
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
      - run: |
          read -ra tests <<< "$TESTS"
          python -m pytest -m "not cuda" "${tests[@]}"

  faults:
    needs: [plan, build]
    strategy:
      fail-fast: false
      matrix:
        runner: ${{ fromJSON(needs.plan.outputs.runners) }}
        tests: [tests/training/test_grid.py, tests/checkpoints/test_accidents.py]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 240
    permissions:
      contents: read
    env:
      TESTS: ${{ matrix.tests }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ env.PYTHON }}
      - uses: actions/download-artifact@v8
        with:
          name: dist
          path: dist
      - run: python -m pip install torch --index-url https://download.pytorch.org/whl/cpu
      - run: python -m pip install deepspeed deepwheel --no-deps --no-index --find-links dist
      - run: python -m pip install deepspeed pytest transformers accelerate
      - run: python -m pytest -m "not cuda" -k "not older_release" "$TESTS"

  from-source:
    needs: plan
    strategy:
      fail-fast: false
      matrix:
        runner: ${{ fromJSON(needs.plan.outputs.runners) }}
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
          python-version: ${{ env.PYTHON }}
      - run: python -m pip install torch --index-url https://download.pytorch.org/whl/cpu
      - run: python -m pip install .
      - run: deepwheel install
      - run: ds_doctor

  publish:
    if: github.ref_type == 'tag'
    needs: [try, faults, from-source]
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      contents: write
      id-token: write
      attestations: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: dist
          path: dist
      - name: Attest where the files were built
        uses: actions/attest@v4
        with:
          subject-checksums: dist/SHA256SUMS
      - name: Publish the files, with the metadata that the index points at
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: >-
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes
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
          python-version: ${{ env.PYTHON }}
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
          python -m pip install "files/$GITHUB_REF_NAME"/deepwheel-*linux*x86_64.whl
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
