"""All that a user could notice of a live model."""

import torch


def snapshot(model):
    return {
        "modules": [
            (
                name,
                module.training,
                len(module._forward_hooks),
                len(module._forward_pre_hooks),
                set(vars(module)),
            )
            for name, module in model.named_modules()
        ],
        # accelerate makes a new placeholder for an offloaded weight after every forward pass.
        "objects": [id(it) for it in model.parameters() if not it.is_meta],
        "parameters": [
            (name, it.requires_grad, it.dtype, it.device, it.grad is None or it.grad.tolist())
            for name, it in model.named_parameters()
        ],
        "values": {name: it.tolist() for name, it in model.state_dict().items() if not it.is_meta},
        "config": model.config.to_dict(),
        "random state": torch.get_rng_state().tolist(),
        "gradients": torch.is_grad_enabled(),
    }
