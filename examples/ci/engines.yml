# Copy to .github/workflows/. An engine of full TensorRT suits the kind of GPU that built it,
# so each model is built once on each kind.
name: engines

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  convert:
    strategy:
      fail-fast: false
      matrix:
        model: [peaks, faster-rcnn]
        # The labels of your own runners, from the repository variable GPUS.
        gpu: ${{ fromJSON(vars.GPUS || '["l4", "a100"]') }}
    runs-on: [self-hosted, linux, "${{ matrix.gpu }}"]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      # In your own repository, install a wheel or a git URL of onnx2trt-plugins here.
      - run: pip install ".[tensorrt]"
      - run: onnx2trt-plugins doctor --backend tensorrt
      - uses: actions/cache@v4
        with:
          path: timing.cache
          key: timing-${{ matrix.gpu }}-${{ matrix.model }}-${{ github.sha }}
          restore-keys: timing-${{ matrix.gpu }}-${{ matrix.model }}-
      - name: Convert and verify
        env:
          MODEL: ${{ matrix.model }}
        run: >-
          onnx2trt-plugins convert --config examples/ci/models.toml --only "$MODEL"
          --timing-cache timing.cache --report report.json
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: ${{ matrix.model }}-${{ matrix.gpu }}
          path: |
            examples/ci/engines/
            report.json
