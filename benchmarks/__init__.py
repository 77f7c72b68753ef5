"""Our plugins beside their fastest peers. Run `python -m benchmarks --help`."""

import os

# Children are forked, so no import may start CUDA in order to ask whether there is a GPU.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
# Cases are warmed in parallel already, and a pool of compilers for each is slow to start.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
