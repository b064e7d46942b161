"""The rule and the statistics as the manual states them, in float64 numpy and nothing clever."""

import math

import numpy as np

DEFAULTS = {
    "lr": 1e-3,
    "betas": (0.9, 0.999),
    "eps": 1e-8,
    "weight_decay": 0.01,
    "entropy_mode": "centered",
    "entropy_scaling": 0.1,
    "beta1_adaptation": 0.05,
    "beta2_adaptation": 0.05,
    "min_entropy": 1e-6,
    "bias_correction": True,
    "entropy_weighting": True,
    "adaptive_parameters": True,
    "maximize": False,
}


def to_numpy(tensor):
    return tensor.detach().double().resolve_neg().numpy().copy()


def entropy(values):
    q = np.abs(values).ravel() / (np.abs(values).sum() or 1)
    q = q[q > 0]
    return float(-(q * np.log(q)).sum())


class SpikeOracle:
    def __init__(self):
        self.mean, self.factors = 0.0, []
        self.lead, self.cut_norms = 0, []

    def factor(self, norm, ratio):
        clipped = min(norm, ratio * self.mean) if len(self.factors) >= 10 else norm
        self.factors.append(clipped / norm)
        self.mean += (clipped - self.mean) * max(1 / len(self.factors), 0.05)
        self.lead += 1 if clipped < norm else -1
        self.cut_norms += [norm] if clipped < norm else []
        if self.lead == 10:
            self.mean = max(self.mean, min(self.cut_norms))
        if not 0 < self.lead < 10:
            self.lead, self.cut_norms = 0, []
        return self.factors[-1]


class Oracle:
    """One tensor's optimizer."""

    def __init__(self, param, **settings):
        self.settings = DEFAULTS | {"single_pass": False, "spike_clip": None} | settings
        self.p = to_numpy(param)
        self.m, self.v = np.zeros_like(self.p), np.zeros_like(self.p)
        self.t, self.ubar = 0, 0.0
        self.betas, self.entropies = [], []
        self.previous = None
        self.spikes = SpikeOracle()

    def step(self, grad, clip=1.0):
        s = self.settings
        g = to_numpy(grad) * (-clip if s["maximize"] else clip)
        lowest = s["eps"] if s["entropy_weighting"] or s["adaptive_parameters"] else 0
        is_single_pass = s["single_pass"] and not s["spike_clip"]
        steering = self.previous if is_single_pass and self.previous is not None else g
        self.previous = g if 0 < np.abs(g).sum() < math.inf and np.abs(g).sum() >= lowest else None
        total = np.abs(steering).sum()
        if not lowest <= total < math.inf:
            return
        if s["spike_clip"] and total:
            cut = self.spikes.factor(np.linalg.norm(g.ravel()), s["spike_clip"])
            g, total = g * cut, total * cut
        is_finite = np.isfinite(g)
        g = np.where(is_finite, g, 0)
        self.t += 1
        h = max(entropy(steering), s["min_entropy"])
        self.entropies.append(h)
        (b1, b2), range1, range2 = s["betas"], [0.1, 0.99], [0.9, 0.9999]
        centered = s["entropy_mode"] == "centered"
        if centered:
            u = h / math.log(max(g.size, 2))
            h = u - self.ubar if self.t > 1 else 0
            self.ubar += (u - self.ubar) * max(1 / self.t, 0.01)
            range1.append(b1)
            range2.append(b2)
        if s["adaptive_parameters"]:
            b1 = np.clip(b1 * (1 + s["beta1_adaptation"] * h), min(range1), max(range1))
            b2 = np.clip(b2 * (1 - s["beta2_adaptation"] * h), min(range2), max(range2))
        self.betas.append((b1, b2))
        w = g
        if s["entropy_weighting"]:
            w = g * np.exp(-s["entropy_scaling"] * np.minimum(np.abs(g) / total, 1))
        self.m = np.where(is_finite, b1 * self.m + (1 - b1) * w, self.m)
        self.v = np.where(is_finite, b2 * self.v + (1 - b2) * w * w, self.v)
        if not s["bias_correction"]:
            c1 = c2 = 1
        elif centered and s["adaptive_parameters"]:
            c1, c2 = 1 - np.prod(self.betas, axis=0)
        else:
            c1, c2 = 1 - b1**self.t, 1 - b2**self.t
        direction = self.m / c1 / (np.sqrt(self.v / c2) + s["eps"])
        self.p = self.p - is_finite * s["lr"] * (direction + s["weight_decay"] * self.p)


def orthogonalized(matrix):
    """Five Newton-Schulz steps, worked out on the singular values."""
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    values = values / max(math.hypot(*values), 1e-7)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return 0.2 * math.sqrt(max(matrix.shape)) * (left * values) @ right


class MuonOracle:
    """One tensor's optimizer with update="muon"."""

    def __init__(self, param, stacked=False, **settings):
        self.settings = DEFAULTS | {"momentum": 0.95, "spike_clip": None} | settings
        self.p, self.stacked = to_numpy(param), stacked
        self.m, self.t, self.spikes = np.zeros_like(self.p), 0, SpikeOracle()

    def step(self, grad, clip=1.0):
        s = self.settings
        g = to_numpy(grad) * (-clip if s["maximize"] else clip)
        if not np.isfinite(g).all():
            return
        if s["spike_clip"] and g.any():
            g = g * self.spikes.factor(np.linalg.norm(g.ravel()), s["spike_clip"])
        self.t += 1
        self.m = s["momentum"] * self.m + (1 - s["momentum"]) * g
        ahead = s["momentum"] * self.m + (1 - s["momentum"]) * g
        matrices = ahead if self.stacked else [ahead]
        direction = np.reshape([orthogonalized(x.reshape(len(x), -1)) for x in matrices], g.shape)
        self.p = self.p - s["lr"] * (direction + s["weight_decay"] * self.p)
