import subprocess
import sys

import pytest

from gradkeel._backends import cpu
from tests.helpers import run

SCRIPT = """
import torch, gradkeel
print(gradkeel.BGEAdam([torch.ones(1)]).performance_stats().instruction_set)
"""


def test_the_environment_overrides_the_choice():
    humblest = cpu.available_instruction_sets()[-1]
    assert run(sys.executable, "-c", SCRIPT, GRADKEEL_ISA=humblest).strip() == humblest


def test_one_that_cannot_run_is_refused_with_the_choices(monkeypatch):
    monkeypatch.setenv("GRADKEEL_ISA", "altivec")
    with pytest.raises(subprocess.CalledProcessError) as caught:
        subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    message = caught.value.stderr.splitlines()[-1]
    assert "GRADKEEL_ISA: 'altivec'" in message
    assert ", ".join(cpu.available_instruction_sets()) in message
