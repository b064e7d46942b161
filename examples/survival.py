"""Weibull regression on the Stanford heart transplant data, which comes with lifelines.

    pip install lifelines
    python examples/survival.py

A row is one stretch of a patient's follow-up. One that ends alive is censored. One that starts
at a transplant is truncated: it exists only because the patient lived until then.
"""

import torch
from lifelines.datasets import load_stanford_heart_transplants
from torch import Tensor, nn
from torch.distributions import Weibull

import gradkeel

FEATURES = ["age", "year", "surgery", "transplant"]


class WeibullRegression(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.log_scale = nn.Linear(len(FEATURES), 1)
        self.log_shape = nn.Parameter(torch.zeros(()))
        nn.init.zeros_(self.log_scale.weight)
        nn.init.zeros_(self.log_scale.bias)

    def forward(self, features: Tensor) -> Weibull:
        return Weibull(self.log_scale(features).squeeze(1).exp(), self.log_shape.exp())


def main() -> WeibullRegression:
    data = load_stanford_heart_transplants()
    # In float32, rounding flattens the loss near its minimum, and L-BFGS stops short of it.
    features, start, stop = (
        torch.tensor(data[columns].to_numpy("float64")) for columns in (FEATURES, "start", "stop")
    )
    died = torch.tensor(data["event"].to_numpy(bool))
    model = WeibullRegression().double()
    debugger = gradkeel.LossDebugger(model)

    def by_hand() -> dict[str, Tensor]:
        days = model(features)
        return {
            "dens": -days.log_prob(stop)[died].sum() / len(data),
            "cens": -(1 - days.cdf(stop))[~died].log().sum() / len(data),
        }

    def terms() -> dict[str, Tensor | None]:
        x = torch.where(died, stop, torch.nan)
        return gradkeel.likelihood_terms(model(features), x, xmin=stop, tmin=start)

    print("The textbook formula fails at once, since 1 - cdf rounds to zero:\n")
    debugger.check(by_hand)

    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        return debugger.backward(terms)

    optimizer.step(closure)
    print(f"\nWith likelihood_terms, after the fit:\n\n{debugger.check(terms)}\n")
    for name, weight in zip(FEATURES, model.log_scale.weight[0].tolist(), strict=True):
        print(f"{name:<11} multiplies survival time by {torch.e**weight:.3f} for each unit")
    return model


if __name__ == "__main__":
    main()
