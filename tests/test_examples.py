import re
import runpy
import socket
import sys

import lifelines
import numpy as np
import tokenizers
import transformers

from tests.helpers import ROOT, run


def test_the_fsdp2_example_trains_and_resumes_on_other_ranks(tmp_path):
    losses = []
    for ranks in (2, 1):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        output = run(
            *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
            *("--master-addr=127.0.0.1", f"--master-port={port}"),
            *(ROOT / "examples/fsdp2.py", "--steps=30", "--checkpoint", tmp_path),
            GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        )
        losses += map(float, re.findall(r"loss ([\d.]+)", output))
    assert max(losses[2:]) < losses[0] / 3


def test_the_fine_tune_example_on_a_tiny_model(tmp_path):
    text = ROOT / "LICENSE"
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train([str(text)], vocab_size=300, show_progress=False)
    trained.save(str(tmp_path / "tokenizer.json"))
    config = transformers.GPT2Config(vocab_size=300, n_embd=32, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(tmp_path / "tokenizer.json")
    ).save_pretrained(tmp_path)

    script = ROOT / "examples/finetune_distilgpt2.py"
    output = run(sys.executable, script, text, "--model", tmp_path, "--steps=20", cwd=tmp_path)
    before, after = re.search(r"bgeadam: validation loss (\S+) -> (\S+)", output).groups()
    assert float(after) < float(before)


def test_the_survival_example_agrees_with_lifelines(capsys):
    example = runpy.run_path(str(ROOT / "examples/survival.py"))
    model = example["main"]()
    assert "Term 'cens' gives a NaN gradient" in capsys.readouterr().out
    columns = [*example["FEATURES"], "start", "stop", "event"]
    data = lifelines.datasets.load_stanford_heart_transplants()[columns]
    theirs = lifelines.WeibullAFTFitter().fit(data, "stop", "event", entry_col="start").params_
    expected = [*theirs["lambda_"][[*example["FEATURES"], "Intercept"]], *theirs["rho_"]]
    ours = [*model.log_scale.weight[0], model.log_scale.bias[0], model.log_shape]
    np.testing.assert_allclose([x.item() for x in ours], expected, atol=2e-4)
