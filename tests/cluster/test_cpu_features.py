"""The nodes are asked for their CPUs' features."""

import pytest
import torch

from rayspec.cluster.cpu_features import all_nodes_have_bfloat16


@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize("embedded", [True, False])
def test_the_nodes_answer_as_torch_does(embedded):
    assert all_nodes_have_bfloat16(embedded, seconds=60) == torch.cpu._is_avx512_bf16_supported()
