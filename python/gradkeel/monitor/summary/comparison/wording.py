"""A difference between two runs, in words."""

from gradkeel.monitor.summary.comparison.differences import Difference

_TITLES = {
    "trained": "training or freezing",
    "lr": "learning rate",
    "earlier_weight_norm": "weight norm",
    "attention_logit": "largest attention logit",
    "activation_rms": "output RMS",
    "activation_max": "largest output",
    "loss": "loss",
    "norm": "gradient norm",
    "mean": "gradient mean",
    "std": "gradient std",
    "min": "lowest gradient",
    "max": "highest gradient",
    "zero_fraction": "share of zero gradients",
    "entropy": "gradient entropy",
    "global_norm": "global gradient norm",
    "global_clip_factor": "global clip factor",
    "clip_factor": "clip factor",
    "skipped": "skipping",
    "beta1": "beta1",
    "beta2": "beta2",
    "update_norm": "update norm",
    "unchanged_fraction": "share of unchanged weights",
    "weight_norm": "weight norm",
}
_STATES = {"trained": ("frozen or absent", "trained"), "skipped": ("not skipped", "skipped")}
_ADVICE = {
    "trained": "Check requires_grad, and when the layer is added or frozen.",
    "lr": "Check the optimizer's groups and the schedule.",
    "weights": (
        "The weights differed before this step. Check the seed, the checkpoint, and any code that "
        "writes to them."
    ),
    "forward": (
        "The forward pass differs. Check the batch and its order, the seed of dropout, the "
        "precision and the model's code."
    ),
    "backward": (
        "The gradients differ. If the loss is the same, check hooks, clipping, accumulation and "
        "custom backward functions. If none was recorded, check the batch and the seed first."
    ),
    "clipping": "The gradients agree, and are clipped or skipped otherwise. Check those limits.",
    "update": (
        "The gradients agree, and the updates do not. Check the optimizer, its settings and its "
        "state, and any clipping that the monitor does not see."
    ),
}
_ROUNDING = 1e-4
_ROUNDING_ADVICE = (
    "That is as small as rounding, which other kernels, hardware or thread counts can cause."
)


def title_of(found: Difference) -> str:
    return _TITLES[found.statistic]


def place_of(found: Difference) -> str:
    """Return such as "the gradient norm of head.weight"."""
    if found.layer is None:
        return f"the {title_of(found)}"
    if found.statistic == "loss":
        return f"the loss term {found.layer}"
    return f"the {title_of(found)} of {found.layer}"


def values_of(found: Difference) -> tuple[str, str]:
    """Return both values, with as many digits as it takes to tell them apart."""
    first, second = found.values
    if states := _STATES.get(found.statistic):
        return states[bool(first)], states[bool(second)]
    digits = next((x for x in range(3, 17) if f"{first:.{x}g}" != f"{second:.{x}g}"), 17)
    return f"{first:.{digits}g}".replace("nan", "NaN"), f"{second:.{digits}g}".replace("nan", "NaN")


def evidence_of(found: Difference, labels: tuple[str, str]) -> str:
    first, second = values_of(found)
    text = f"It is {first} in {labels[0]} and {second} in {labels[1]}"
    if found.compared > 1:
        owners = {"forward": "terms" if found.statistic == "loss" else "modules"}
        text += f", and differs in {found.differing:,} of {found.compared:,} "
        text += owners.get(found.stage, "layers")
    return f"{text}."


def advice_on(found: list[Difference]) -> str:
    first = found[0]
    if first.stage == "settings":
        return _ADVICE[first.statistic]
    largest = max((x.relative for x in found if x.statistic in ("loss", "norm")), default=0)
    is_rounding = max(largest, first.relative) < _ROUNDING and first.stage in (
        "forward",
        "backward",
    )
    return _ROUNDING_ADVICE if is_rounding else _ADVICE[first.stage]
