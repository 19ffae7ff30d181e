"""Three updates of SGD with momentum on a mesh, against the same in PyTorch."""

import copy

import numpy as np
import optax
import torch
from bridge import jobs

import meshloom as ml

RATE, UPDATES = 1e-4, 3


def errors(name):
    """Of the losses, and of the change to all the weights and buffers, each over PyTorch's."""
    module, batch = jobs.published(name, rows=2, tokens=16)
    before, net = copy.deepcopy(module.state_dict()), ml.from_torch(module)
    optimizer = optax.sgd(RATE, momentum=0.9)
    state = net.params, net.buffers, optimizer.init(net.params)
    loop = ml.Loop(jobs.training(jobs.loss_of(net), optimizer), state, mesh=ml.Mesh("data:2"))
    losses = loop.run([batch] * UPDATES)

    theirs, expected = torch.optim.SGD(module.parameters(), RATE, momentum=0.9), []
    for _ in range(UPDATES):
        theirs.zero_grad()
        (loss := module(**{key: torch.tensor(x) for key, x in batch.items()}).loss).backward()
        theirs.step()
        expected.append(loss.item())
    after = copy.deepcopy(module.state_dict())
    net.write(*loop.state[:2])

    def distance(other, keys):
        return np.sqrt(sum((after[key] - other[key]).double().square().sum().item() for key in keys))

    groups = [[key for key in keys if key in after] for keys in (net.params, net.buffers)]
    changes = [distance(module.state_dict(), keys) / (distance(before, keys) or 1) for keys in groups]
    return np.abs(losses / np.array(expected) - 1).max(), *changes


def main(*names):
    ml.initialize(cpu_devices=2)
    for name in names or ("resnet", "vit", "whisper", "t5", "distilbert"):
        print(
            "{}: losses {:.1e}, change of the weights {:.1e}, of the buffers {:.1e}".format(name, *errors(name)),
            flush=True,
        )
