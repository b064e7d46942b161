"""The native kernels and their counterparts in torch operations."""

from gradkeel._backends.choice import check_gpus_of, why_no_kernels_on
from gradkeel._backends.gpu_report import Download, is_capturing
from gradkeel._backends.measuring import (
    summarize_in_place,
    summarize_one,
    summarize_without_waiting,
)
from gradkeel._backends.native import Windows as NativeWindows
from gradkeel._backends.residuals import exact_weights
from gradkeel._backends.summary import FIGURES, summarize_plain

__all__ = [
    "FIGURES",
    "Download",
    "NativeWindows",
    "check_gpus_of",
    "exact_weights",
    "is_capturing",
    "summarize_in_place",
    "summarize_one",
    "summarize_plain",
    "summarize_without_waiting",
    "why_no_kernels_on",
]
