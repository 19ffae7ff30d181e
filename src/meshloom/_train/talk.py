"""A model, or the model of a run, loaded only to answer."""

from datetime import date

import jax
import jax.numpy as jnp

from meshloom._layout.mesh import Mesh
from meshloom._loop.loop import Loop
from meshloom._train.base import Base
from meshloom._train.data.encoder import Encoder
from meshloom._train.memory import best_precision
from meshloom._train.network import Network
from meshloom._train.objectives.interface import Objective
from meshloom._train.sampling import Sampler
from meshloom._train.settings import NARROW, Settings


def speaker(settings: Settings, mesh: Mesh) -> tuple[Sampler, Encoder]:
    if settings.precision in NARROW:
        raise ValueError(f"--precision {settings.precision} is for training; use float32 or bfloat16")
    base = Base(settings)
    precision = settings.precision or best_precision(base.dtype)
    base.settings = settings.with_defaults(precision=precision, optimizer="sgd")
    network = Network(base.prepared(mesh, precision))
    encoder = Encoder(base.tokenizer, Objective(), vocabulary=base.vocabulary, today=date.today())
    params = jax.tree.map(lambda weight: weight.astype(jnp.dtype(precision)), base.weights(network.model))
    loop = Loop(lambda state, _: (state, None), params, mesh=mesh, layouts=network.layouts(mesh), update="replicated")
    ends = base.end_tokens() if base.tokenizer.unit == "tokens" else ()
    return Sampler(loop, network, lambda state: state, ends), encoder
