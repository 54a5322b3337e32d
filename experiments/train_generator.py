"""Train a generator with an MMD loss: `python experiments/train_generator.py`.

One jitted optax step moves the generator down the MMD and the bandwidth up the power proxy.
"""

import pickle
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from common import save, subplots
from flax import linen

import jmmd

generator = linen.Sequential(
    [linen.Dense(64), linen.gelu, linen.Dense(64), linen.gelu, linen.Dense(2)]
)
optimizer = optax.partition(
    {"net": optax.adam(optax.cosine_decay_schedule(1e-2, 2000)), "log_sigma": optax.adam(5e-3)},
    {"net": "net", "log_sigma": "log_sigma"},
)


def ring(key: jax.Array, rows: int) -> jax.Array:
    angle, noise = jax.random.split(key)
    turn = jax.random.uniform(angle, (rows,), maxval=2 * jnp.pi)
    return 2 * jnp.c_[jnp.cos(turn), jnp.sin(turn)] + 0.15 * jax.random.normal(noise, (rows, 2))


def draw(net: Any, key: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
    real, noise = jax.random.split(key)
    return ring(real, rows), generator.apply(net, jax.random.normal(noise, (rows, 4)))


def loss(params: Any, key: jax.Array) -> jax.Array:
    real, fake = draw(params["net"], key, 256)
    kernel, fixed = jmmd.RBF(jnp.exp(params["log_sigma"])), jax.lax.stop_gradient
    # A wide kernel beside the learned one keeps a gradient for points that stray far.
    distance = jmmd.mmd2(real, fake, fixed(kernel) + jmmd.RBF(2.0), unbiased=True)
    return distance - jmmd.power_proxy(real, fixed(fake), kernel)


@jax.jit
def step(params: Any, state: Any, key: jax.Array) -> tuple[Any, Any]:
    updates, state = optimizer.update(jax.grad(loss)(params, key), state)
    return optax.apply_updates(params, updates), state


class EquinoxCritic(eqx.Module):
    kernel: jmmd.Kernel


class FlaxCritic(linen.Module):
    @linen.compact
    def __call__(self, x: jax.Array, y: jax.Array) -> jax.Array:
        return jmmd.mmd2(x, y, self.param("kernel", lambda _: jmmd.RBF(jnp.ones(()))))


def kernels_inside_models(x: jax.Array, y: jax.Array) -> None:
    """A kernel is a pytree, so it is a field in Equinox and a parameter in Flax."""

    model = pickle.loads(pickle.dumps(EquinoxCritic(jmmd.RBF(jnp.ones(())))))
    one = eqx.filter_grad(lambda model: jmmd.mmd2(x, y, model.kernel))(model).kernel
    other = jax.grad(FlaxCritic().apply)(FlaxCritic().init(jax.random.key(0), x, y), x, y)
    print(f"gradient in a pickled Equinox model: {one}; in Flax: {other['params']['kernel']}")


def main() -> None:
    init, train, fresh = jax.random.split(jax.random.key(0), 3)
    first = params = {"net": generator.init(init, jnp.ones((1, 4))), "log_sigma": jnp.zeros(())}
    state, sigmas = optimizer.init(params), []
    for key in jax.random.split(train, 2000):
        params, state = step(params, state, key)
        sigmas.append(jnp.exp(params["log_sigma"]))
    keys = jax.random.split(fresh, 3)
    real, before, after = (
        ring(keys[0], 1000),
        draw(first["net"], keys[1], 1000)[1],
        draw(params["net"], keys[2], 1000)[1],
    )
    print("MMD^2 before and after:", jmmd.evaluate(real, [before, after]))
    print(f"closer after training: p = {jmmd.relative_test(real, after, before).pvalue:.2g}")
    kernels_inside_models(real, before)
    axes = subplots(1, 3, size=(12, 3.8))
    for ax, title, fake in zip(axes, ("before", "after"), (before, after), strict=False):
        ax.scatter(*real.T, s=3, c="grey")
        ax.scatter(*fake.T, s=3, c="firebrick")
        ax.set(title=title, aspect="equal")
    axes[2].plot(sigmas)
    axes[2].set(xlabel="step", ylabel="learned sigma")
    save(axes, "generator")


if __name__ == "__main__":
    main()
