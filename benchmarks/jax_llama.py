"""The CPU seconds that JAX takes to compile a training step of Llama-3-8B, with Megatron's plan on 8 x 8 devices.

    python -m benchmarks.jax_llama [LAYERS]

The layers are unrolled and nothing is run. The time includes XLA's code generation, which an fx graph does not need.
"""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

WIDTH, HIDDEN, VOCABULARY, HEAD, GROUPS, ROWS, LENGTH = 4096, 14336, 128256, 128, 8, 64, 2048


def abstract(mesh, shape, *axes, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, PartitionSpec(*axes)))


def weights(mesh, layers):
    columns = {"q": WIDTH, "k": GROUPS * HEAD, "v": GROUPS * HEAD, "gate": HIDDEN, "up": HIDDEN}
    layer = {name: abstract(mesh, (WIDTH, size), None, "tp") for name, size in columns.items()}
    layer |= {
        name: abstract(mesh, (size, WIDTH), "tp") for name, size in (("o", WIDTH), ("down", HIDDEN))
    }
    layer |= dict.fromkeys(("attention_norm", "mlp_norm"), abstract(mesh, (WIDTH,)))
    return {
        "embedding": abstract(mesh, (VOCABULARY, WIDTH), "tp"),
        "layers": [layer] * layers,
        "norm": abstract(mesh, (WIDTH,)),
        "head": abstract(mesh, (WIDTH, VOCABULARY), None, "tp"),
    }


def rms_norm(x, gain):
    return gain * x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5)


def attention(x, layer, cos, sin):
    q, k, v = ((x @ layer[name]).reshape(ROWS, LENGTH, -1, HEAD) for name in "qkv")
    q, k = (
        y * cos + jnp.concatenate([-y[..., HEAD // 2 :], y[..., : HEAD // 2]], -1) * sin
        for y in (q, k)
    )
    return jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ layer["o"]


def cross_entropy(model, tokens):
    angles = jnp.tile(jnp.outer(jnp.arange(LENGTH), 1e4 ** (-jnp.arange(0, HEAD, 2) / HEAD)), 2)[
        :, None
    ]
    cos, sin, x = jnp.cos(angles), jnp.sin(angles), model["embedding"][tokens]
    for layer in model["layers"]:
        x += attention(rms_norm(x, layer["attention_norm"]), layer, cos, sin)
        y = rms_norm(x, layer["mlp_norm"])
        x += (jax.nn.silu(y @ layer["gate"]) * (y @ layer["up"])) @ layer["down"]
    scores = jax.nn.log_softmax(rms_norm(x, model["norm"]) @ model["head"])
    return -jnp.take_along_axis(scores, tokens[..., None], -1).mean()


def adamw_step(model, means, squares, tokens):
    loss, grads = jax.value_and_grad(cross_entropy)(model, tokens)
    means = jax.tree.map(lambda mean, grad: 0.9 * mean + 0.1 * grad, means, grads)
    squares = jax.tree.map(lambda square, grad: 0.99 * square + 0.01 * grad * grad, squares, grads)
    model = jax.tree.map(
        lambda w, m, s: 0.999 * w - 1e-3 * m / (jnp.sqrt(s) + 1e-8), model, means, squares
    )
    return loss, model, means, squares


def main(layers=32):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 64)
    mesh = Mesh(np.reshape(jax.devices(), (8, 8)), ("dp", "tp"))
    model, tokens = weights(mesh, layers), abstract(mesh, (ROWS, LENGTH), "dp", dtype=jnp.int32)
    start = time.process_time()
    jax.jit(adamw_step).lower(model, model, model, tokens).compile()
    print(time.process_time() - start)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
