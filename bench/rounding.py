"""How far bfloat16 weights end from a float64 run, under each way of keeping small updates."""

import torch

from gradkeel._backends.torch_ops.residuals import exact_weights, store_weights

STEPS = 1000
SIZES = (1e-3, 1e-4, 1e-5, 1e-6)


def nearest(weights, update, _):
    weights.copy_(weights.float() - update)


def stochastic(weights, update, _):
    bits = (weights.float() - update).view(torch.int32)
    weights.copy_(((bits + torch.randint_like(bits, 1 << 16)) & -0x10000).view(torch.float32))


def kahan(weights, update, spare):
    carry = spare.view(torch.bfloat16)
    exact = weights.float() + carry.float() - update
    weights.copy_(exact)
    carry.copy_(exact - weights.float())


def residual(weights, update, spare):
    store_weights(exact_weights(weights, spare) - update, weights, spare)


def error(method, size):
    torch.manual_seed(0)
    weights = torch.randn(20_000).bfloat16()
    spare = torch.zeros_like(weights, dtype=torch.int16)
    exact, drift = weights.double(), torch.randn(len(weights))
    for _ in range(STEPS):
        update = size * (drift + 0.1 * torch.randn(len(weights)))
        method(weights, update, spare)
        exact -= update
    return (weights - exact).square().mean().sqrt().item()


if __name__ == "__main__":
    print("| RMS error | " + " | ".join(f"updates of {size:g}" for size in SIZES) + " |")
    print("|---" * (1 + len(SIZES)) + "|")
    for method in (nearest, stochastic, kahan, residual):
        print(
            f"| {method.__name__} | " + " | ".join(f"{error(method, s):.1e}" for s in SIZES) + " |"
        )
