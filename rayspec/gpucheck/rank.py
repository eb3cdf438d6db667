"""One of two ranks of a small model, as a program: it starts as an engine's rank does. Arguments: rendezvous, rank."""

import os
import sys

import torch

from rayspec.gpucheck.interpreter import use_interpreter


def main(rendezvous: str, rank: int) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if torch.cuda.is_available():
        device = torch.device("cuda", rank)
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")
        use_interpreter()

    # These modules import triton, which must come after `use_interpreter`.
    from rayspec.gpucheck.models import kernels_on, random_decoder, small_models
    from rayspec.models.distributed.collectives import DeviceRanks
    from rayspec.protocol import Vocabulary
    from rayspec.sampling.sampler import Sampler
    from rayspec.workers.loading import target_warm_up
    from rayspec.workers.model_runner import ModelRunner

    ranks = DeviceRanks(rank, 2, kernels=kernels_on(device))
    ranks.join(rendezvous, device.type, 120)
    ranks.verify(device)
    model = random_decoder(small_models(device)["dense"], ranks.kernels, 1, ranks)
    warm_up = target_warm_up(ModelRunner(model, Sampler(ranks.kernels, Vocabulary("", ()))))
    warm_up.check()
    warm_up.capture()
    os._exit(0)  # NCCL can hang in an ordinary exit while graphs hold its communicator.


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
