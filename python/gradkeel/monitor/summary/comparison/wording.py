"""A difference between two runs, in words."""

from gradkeel.monitor.summary.comparison.differences import Difference
from gradkeel.monitor.summary.verdict import counted

_TITLES = {
    "trained": "requires_grad setting",
    "lr": "learning rate",
    "earlier_weight_norm": "weight norm",
    "attention_logit": "largest attention logit",
    "activation_rms": "output RMS",
    "activation_max": "largest output",
    "loss": "loss",
    "norm": "gradient norm",
    "mean": "gradient mean",
    "std": "gradient std",
    "min": "lowest gradient element",
    "max": "highest gradient element",
    "zero_fraction": "fraction of zero gradient elements",
    "entropy": "gradient entropy",
    "global_norm": "global gradient norm",
    "global_clip_factor": "global clip factor",
    "clip_factor": "clip factor",
    "skipped": "skip status",
    "beta1": "beta1",
    "beta2": "beta2",
    "update_norm": "update norm",
    "unchanged_fraction": "fraction of unchanged weights",
    "weight_norm": "weight norm",
}
_STATES = {"trained": ("frozen or absent", "trainable"), "skipped": ("not skipped", "skipped")}
_ADVICE = {
    "trained": "Check requires_grad, and when the parameter is added or frozen.",
    "lr": "Check the optimizer's parameter groups and the scheduler.",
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
        "custom backward functions. If no loss was recorded, check the batch and the seed first."
    ),
    "clipping": (
        "The gradients agree, but the runs clip them or skip the step differently. Check the "
        "clipping limits and the handling of NaN."
    ),
    "update": (
        "The gradients agree, but the updates do not. Check the optimizer, its settings and its "
        "state, and any clipping that the monitor does not see."
    ),
}
_ROUNDING = 1e-4
_ROUNDING_ADVICE = (
    "The difference is as small as rounding error, which different kernels, hardware or thread "
    "counts can cause."
)


def title_of(found: Difference) -> str:
    return _TITLES[found.statistic]


def place_of(found: Difference) -> str:
    """Return a phrase such as "the gradient norm of head.weight"."""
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


def extent_of(found: Difference) -> str:
    """Return a count such as "4 of 6 trainable parameter tensors"."""
    if found.stage == "forward":
        noun = "loss term" if found.statistic == "loss" else "module"
    else:  # Frozen parameters are compared only in whether they are frozen.
        noun = "parameter tensor" if found.statistic == "trained" else "trainable parameter tensor"
    return f"{found.differing:,} of {counted(found.compared, noun)}"


def evidence_of(found: Difference, labels: tuple[str, str]) -> str:
    first, second = values_of(found)
    text = f"The {title_of(found)} is {first} in {labels[0]} and {second} in {labels[1]}"
    if found.compared > 1:
        text += f", and differs in {extent_of(found)}"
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
