import torch

from gradkeel import BGEAdam


def transformer(vocabulary, context, width, depth):
    """Return the shapes of the parameters of a model like GPT-2."""
    norm = [(width,), (width,)]
    attention = [(width, 3 * width), (3 * width,), (width, width), (width,)]
    mlp = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    return [(vocabulary, width), (context, width), *(norm + attention + norm + mlp) * depth, *norm]


GPT2 = transformer(50257, 1024, 768, 12)


def parameters_of(shapes, dtype=torch.float32):
    """Return parameters with gradients, both of a usual size."""
    torch.manual_seed(0)
    params = [torch.nn.Parameter((torch.randn(shape) * 0.02).to(dtype)) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param) * 1e-3
    return params


def twins_of(params):
    """Return copies with gradients, for AdamW in float16, which turns its weights to NaN."""
    twins = [param.detach().clone() for param in params]
    for twin, param in zip(twins, params, strict=True):
        twin.grad = param.grad.clone()
    return twins


def muon_steps(params, matrices):
    """Return a clipped step with Muon for these matrices: ours, and that of torch's optimizers."""
    others = [param for param in params if all(param is not matrix for matrix in matrices)]
    ours = BGEAdam([{"params": matrices, "update": "muon"}, {"params": others}], max_grad_norm=1.0)
    muon = torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(others, fused=True)

    def theirs():
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        muon.step()
        adamw.step()

    return ours.step, theirs
