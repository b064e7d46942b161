"""A loop with a loader, accumulation, clipping and evaluation. Sample 37 is bad if asked for."""

import hashlib
import logging
import os
import sys
import time

print(sys.argv[1:], __name__, sys.path[0], sorted({"torch", "gradkeel"} & sys.modules.keys()))
os.environ["OMP_NUM_THREADS"] = "1"
logging.basicConfig(stream=sys.stdout)

import torch  # noqa: E402
from torch.nn.utils import clip_grad_norm_  # noqa: E402
from torch.utils.data import DataLoader, TensorDataset  # noqa: E402

torch.manual_seed(0)
x, y = torch.randn(64, 4), torch.rand(64, 1)
y[37] = -1 if "--bad" in sys.argv else 1
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters())
if "--break-us" in sys.argv:
    sys.modules["gradkeel.monitor.rules.engine"].RuleEngine.complete = lambda *_: 1 / 0

for index, (inputs, targets) in enumerate(DataLoader(TensorDataset(x, y), 4)):
    validation = next(iter(DataLoader(x[:5], 5)))
    with torch.no_grad():
        model(validation)
    loss = (model(inputs) - targets.sqrt()).square().mean() / 2
    if "--check" in sys.argv and loss.isnan():
        sys.exit("NaN")
    loss.backward()
    if index % 2:
        norm = clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()
        print(f"{norm.item()!r}", flush=True)
weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
print(hashlib.sha1(weights.numpy()).hexdigest(), torch.rand(()).item(), torch.get_num_threads())
if hasattr(torch.jit, "script"):  # Newer versions of torch have removed it.
    torch.jit.script(model)
if "--hang" in sys.argv:
    print("hanging", flush=True)
    time.sleep(100)
sys.exit(7)
