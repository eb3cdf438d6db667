# From the root of a clone: docker build -f clusters/Dockerfile -t YOUR_REGISTRY/rayspec .
# PyPI's torch is built for CUDA 13, so a GPU node needs NVIDIA driver 580 or later.
FROM rayproject/ray:2.61.0-py311-cu130

# rayspec and Triton both compile C at run time. Ray's CUDA images have a compiler, and its CPU images do not.
RUN cc --version

# At Ray's default of 15, an engine starves when other processes keep the cores busy.
ENV RAY_worker_niceness=0

# torch has a layer of its own, so that a change to the code does not download it again.
COPY --chown=ray constraints.txt /home/ray/rayspec/
RUN pip install --no-cache-dir -c /home/ray/rayspec/constraints.txt torch

COPY --chown=ray . /home/ray/rayspec
RUN pip install --no-cache-dir -c /home/ray/rayspec/constraints.txt /home/ray/rayspec s3fs
