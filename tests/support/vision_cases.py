"""Image models with weights that tell their layers apart."""

import torch
import torchvision


def classifier(arch, **arguments):
    torch.manual_seed(0)
    return trained(torchvision.models.get_model(arch, **arguments), 299 if arch == "inception_v3" else 96)


def trained(model, size=96):
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None  # the statistics of one batch, or a deep net's activations would fade to nothing
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.01 * torch.randn_like(parameter)
        if any(isinstance(module, torch.nn.BatchNorm2d) for module in model.modules()):
            model.train()(torch.randn(2, 3, size, size))
    return model.eval()


def saved(path, arch, **arguments):
    model = classifier(arch, **arguments)
    torch.save(model.state_dict(), path)
    return model
