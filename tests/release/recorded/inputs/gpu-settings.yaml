target: {model: owner/large, revision: v2, accelerator_type: H100, activations: float32, kernels: one_tile}
draft: {model: owner/small, revision: v1, placement: pool, replicas: 2, accelerator_type: L40S}
replicas: 4
