"""Where scripts/check_gpu.py leaves its logs. Each stage's command is replaced by a quick one."""

import json
import subprocess
import sys

import pytest
import torch

from scripts import check_gpu

TIMING = {
    "group": "GPU, float32 step",
    "params": {"name": "GPT-2 124M"},
    "stats": {"median": 0.001},
    "extra_info": {"peer_medians": {"fused AdamW": 0.002}},
}


@pytest.mark.parametrize(
    ("out", "arguments", "folder"),
    [("out", [], "out"), ("out", ["--logs", "chosen"], "chosen"), ("", [], "build/gpu")],
)
def test_the_logs_are_eight_files_in_one_folder(
    monkeypatch, tmp_path, capsys, out, arguments, folder
):
    start = subprocess.Popen

    def start_echo(command, **options):
        for word in map(str, command):
            if word.startswith("--benchmark-json="):
                with open(word.partition("=")[2], "w") as file:
                    json.dump({"benchmarks": [TIMING]}, file)
        return start(["echo", "done"], **options)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OUT", out)
    monkeypatch.setattr(sys, "argv", ["check_gpu.py", *arguments])
    monkeypatch.setattr(check_gpu, "ROOT", tmp_path)
    monkeypatch.setattr(check_gpu, "PACKAGES", ["pytest"])
    monkeypatch.setattr(check_gpu.subprocess, "Popen", start_echo)
    monkeypatch.setattr(check_gpu.shutil, "which", lambda name: name)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "a GPU")

    assert check_gpu.main() == 0
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert (len(files), {path.parent for path in files}) == (8, {tmp_path / folder})
    last_line = (tmp_path / folder / "benchmark.log").read_text().splitlines()[-1]
    assert json.loads(last_line) == {"benchmarks": [TIMING]}
    assert "2.00x fused AdamW" in capsys.readouterr().out


def test_missing_packages_are_named_before_any_work(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["check_gpu.py"])
    monkeypatch.setattr(check_gpu, "PACKAGES", ["pytest", "not_installed"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(SystemExit, match=r"pip install not_installed$"):
        check_gpu.main()


def test_the_time_limits_add_up_to_less_than_8_minutes():
    assert sum(check_gpu.SECONDS.values()) < 8 * 60
