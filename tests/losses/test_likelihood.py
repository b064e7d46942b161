import mpmath
import numpy as np
import pytest
import torch
from scipy import optimize, stats
from torch import distributions as D

from gradkeel import likelihood_terms
from tests.losses.helpers import INF, NAN, check

# From two positive parameters, the same distribution in torch and in scipy.
FAMILIES = {
    "Normal": (D.Normal, stats.norm),
    "LogNormal": (D.LogNormal, lambda a, b: stats.lognorm(b, scale=np.exp(a))),
    "Exponential": (lambda a, b: D.Exponential(a * b), lambda a, b: stats.expon(scale=1 / a / b)),
    "Weibull": (D.Weibull, lambda a, b: stats.weibull_min(b, scale=a)),
    "Gumbel": (D.Gumbel, stats.gumbel_r),
    "Laplace": (D.Laplace, stats.laplace),
    "Cauchy": (D.Cauchy, stats.cauchy),
    "HalfNormal": (lambda a, b: D.HalfNormal(a + b), lambda a, b: stats.halfnorm(scale=a + b)),
    "Pareto": (lambda a, b: D.Pareto(a / 9, b), lambda a, b: stats.pareto(b, scale=a / 9)),
    "Uniform": (lambda a, b: D.Uniform(-a, 9 * b), lambda a, b: stats.uniform(-a, a + 9 * b)),
    "shifted": (
        lambda a, b: D.TransformedDistribution(D.Weibull(a, b), D.AffineTransform(0.35, 2)),
        lambda a, b: stats.weibull_min(b, 0.35, 2 * a),
    ),
    "Gamma": (lambda a, b: D.Gamma(0.5, a * b), lambda a, b: stats.gamma(0.5, scale=1 / a / b)),
}
# x, xmin, xmax, tmin, tmax
ROWS = np.array(
    [
        (0.7, NAN, NAN, NAN, NAN),
        (1.2, INF, -INF, 0.4, INF),
        (0.9, 0, 0, -INF, 2.5),
        (2.0, -5, 1e30, 0, 3),
        (NAN, 1.5, INF, -INF, INF),
        (NAN, -INF, 0.8, NAN, 4),
        (NAN, 0, 0.6, -1, NAN),
        (NAN, 0.5, 2.5, 0.3, 6),
        (NAN, 2, NAN, 1, INF),
        (NAN, -INF, INF, NAN, NAN),
        (NAN, NAN, 1.4, 0.6, NAN),
        (NAN, 0.9, NAN, NAN, 2.2),
        (NAN, 0.4, 5, 0.7, 2.8),
    ]
)


def terms_of(dist, rows, dtype=torch.float64):
    x, xmin, xmax, tmin, tmax = torch.tensor(rows, dtype=dtype).T
    return likelihood_terms(dist, x, xmin=xmin, xmax=xmax, tmin=tmin, tmax=tmax)


def scipy_terms(dist, rows):
    x, xmin, xmax, tmin, tmax = rows.T

    def log_mass(low, high):
        low, high = np.where(np.isnan(low), -INF, low), np.where(np.isnan(high), INF, high)
        return np.log(dist.cdf(high) - dist.cdf(low))

    with np.errstate(all="ignore"):
        censored = np.isnan(x)
        xmin, xmax = np.fmax(xmin, tmin), np.fmin(xmax, tmax)
        sums = dist.logpdf(x)[~censored], log_mass(xmin, xmax)[censored], -log_mass(tmin, tmax)
    return np.array([-each.sum() / len(x) for each in sums])


@pytest.mark.parametrize("shape", [(), (len(ROWS),)], ids=["shared", "by row"])
@pytest.mark.parametrize("name", FAMILIES)
def test_values_and_gradients_match_scipy(name, shape):
    ours, theirs = FAMILIES[name]
    params = (1 + torch.rand(2, *shape, dtype=torch.float64) / 2).requires_grad_()
    terms = terms_of(ours(*params), ROWS)
    assert list(terms) == ["dens", "cens", "trunc"]
    point, direction = params.detach().numpy(), np.random.default_rng(0).normal(size=params.shape)
    values, up, down = (
        scipy_terms(theirs(*(point + h * direction)), ROWS) for h in (0, 1e-6, -1e-6)
    )
    for term, value, slope in zip(terms.values(), values, (up - down) / 2e-6, strict=True):
        (grad,) = torch.autograd.grad(term, params, retain_graph=True)
        assert term.item() == pytest.approx(value, rel=1e-7)
        assert (grad.numpy() * direction).sum() == pytest.approx(slope, rel=1e-5, abs=1e-8)


@pytest.mark.parametrize("tmax", [INF, 2.0])
@pytest.mark.parametrize("tmin", [-INF, 0.5])
@pytest.mark.parametrize(
    ("xmin", "xmax"), [(-INF, 1.0), (1.0, INF), (0.2, 1.0), (1.0, 3.0), (0.2, 3.0), (0.8, 1.2)]
)
def test_a_censored_row_has_its_probability_under_the_truncated_distribution(
    xmin, xmax, tmin, tmax
):
    truncated = stats.truncnorm((tmin - 1) / 2, (tmax - 1) / 2, loc=1, scale=2)
    terms = terms_of(D.Normal(1.0, 2.0), [(NAN, xmin, xmax, tmin, tmax)])
    total = sum(term for term in terms.values() if term is not None)
    assert (-total).exp().item() == pytest.approx(truncated.cdf(xmax) - truncated.cdf(xmin))


def exact_tails(name, x, a, b):
    if name in ("Normal", "LogNormal"):
        z = ((mpmath.log(x) if name == "LogNormal" else x) - a) / b
        return mpmath.ncdf(z), mpmath.ncdf(-z)
    hazard = (x / a) ** b if name == "Weibull" else a * b * x
    return -mpmath.expm1(-hazard), mpmath.exp(-hazard)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", ["Normal", "LogNormal", "Exponential", "Weibull"])
@pytest.mark.parametrize(
    ("low", "high"),
    [
        (40, INF),
        (2**20, INF),
        (2**20, 2**20 + 1),
        (50, 2.0**120),
        (-INF, 2.0**-100),
        (2.0**-90, 2.0**-89),
    ],
)
def test_far_tails_match_arbitrary_precision(name, low, high, dtype):
    def exact(a, b):
        below_high, above_high = exact_tails(name, mpmath.mpf(high), a, b) if high < INF else (1, 0)
        if low == -INF:
            return -mpmath.log(below_high)
        below_low, above_low = exact_tails(name, mpmath.mpf(low), a, b)
        return -mpmath.log(above_low - above_high if low > 1 else below_high - below_low)

    params = torch.tensor([1.5, 2.0], dtype=dtype, requires_grad=True)
    term = terms_of(FAMILIES[name][0](*params), [(NAN, low, high, NAN, NAN)], dtype)["cens"]
    term.backward()
    with mpmath.workdps(80):
        expected = [mpmath.diff(exact, (1.5, 2), order) for order in ((0, 0), (1, 0), (0, 1))]
    np.testing.assert_allclose([term.item(), *params.grad], np.array(expected, float), rtol=1e-6)


@pytest.mark.parametrize("x", [1e-30, 1e7])
@pytest.mark.parametrize("name", ["Normal", "LogNormal", "Exponential", "Weibull"])
def test_a_density_far_in_the_tail_is_finite(name, x):
    params = torch.tensor([1.5, 4.0], requires_grad=True)
    terms = terms_of(FAMILIES[name][0](*params), [(x, NAN, NAN, x / 2, NAN)], torch.float32)
    (terms["dens"] + terms["trunc"]).backward()
    assert terms["dens"].item() == pytest.approx(-FAMILIES[name][1](1.5, 4).logpdf(x), rel=1e-6)
    assert params.grad.isfinite().all()


@pytest.mark.parametrize("name", ["Normal", "LogNormal", "Weibull"])
def test_a_fit_finds_scipys_parameters(name):
    ours, theirs = FAMILIES[name]
    generator = np.random.default_rng(0)
    x, entry = theirs(1.5, 1.2).rvs(600, generator), generator.uniform(0, 1, 600)
    x, entry = x[x > entry], entry[x > entry]
    censored, nans = x > 3, np.full_like(x, NAN)
    rows = np.stack([np.where(censored, NAN, x), np.full_like(x, 3), nans, entry, nans], axis=1)
    expected = optimize.minimize(
        lambda p: scipy_terms(theirs(*np.exp(p)), rows).sum(),
        [0, 0],
        method="Nelder-Mead",
        tol=1e-9,
    )
    logs = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([logs], max_iter=60, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (loss := sum(terms_of(ours(*logs.exp()), rows).values())).backward()
        return loss

    optimizer.step(closure)
    np.testing.assert_allclose(logs.detach(), expected.x, atol=1e-4)


@pytest.mark.parametrize("name", ["Weibull", "Cauchy"])
def test_the_debugger_finds_nothing_to_blame(name):
    model, features = torch.nn.Linear(3, 2), torch.randn(len(ROWS), 3) / 4
    family = FAMILIES[name][0]
    assert check(model, lambda: terms_of(family(*model(features).exp().T), ROWS, torch.float32)).ok


@pytest.mark.parametrize(("name", "low"), [("Gumbel", 30.0), ("Laplace", 1.0), ("Gamma", 20.0)])
def test_float32_gradients_hold_where_torchs_cdf_fails(name, low):
    ours, theirs = FAMILIES[name]
    a = torch.ones((), requires_grad=True)
    likelihood_terms(ours(a, 1.0), [NAN], xmin=low, tmin=-9.0)["cens"].backward()
    slope = (theirs(1 - 1e-6, 1).logsf(low) - theirs(1 + 1e-6, 1).logsf(low)) / 2e-6
    assert a.grad.item() == pytest.approx(slope, rel=1e-4)


def test_a_term_without_rows_is_none():
    dist = D.Normal(0.0, 1.0)
    for x, bounds, present in [
        ([0.5], {"xmin": 1.0, "tmin": -INF}, ["dens"]),
        ([NAN], {"xmax": np.array([1])}, ["cens"]),
        (torch.tensor([[1], [2]]), {"tmax": 2}, ["dens", "trunc"]),
        ([], {}, []),
    ]:
        terms = likelihood_terms(dist, x, **bounds)
        assert [name for name, term in terms.items() if term is not None] == present
        assert all(terms[name].dtype == torch.float32 for name in present)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ((NAN, 2, 1, NAN, NAN), "xmin > xmax"),
        ((NAN, 1, 1, NAN, NAN), "is empty"),
        ((NAN, NAN, NAN, 1, 2), "neither xmin nor xmax"),
        ((INF, NAN, NAN, NAN, NAN), "x is infinite"),
        ((1, NAN, NAN, 3, 2), "tmin >= tmax"),
        ((1, NAN, NAN, 1, 2), "x is outside its truncation"),
        ((3, NAN, NAN, 1, 2), "x is outside its truncation"),
        ((NAN, 3, 4, 1, 2), r"xmax\] is outside its truncation"),
        ((-1, NAN, NAN, NAN, NAN), "x is outside the support of Weibull"),
        ((NAN, -1, 0, NAN, NAN), r"xmax\] is outside the support of Weibull"),
    ],
)
def test_impossible_rows_are_named(row, message):
    with pytest.raises(ValueError, match=f"{message}.* in rows 1, 3$"):
        terms_of(D.Weibull(1.0, 2.0), np.array([ROWS[0], row, ROWS[4], row]))


@pytest.mark.parametrize(
    ("family", "message"),
    [
        (D.StudentT, "StudentT has no cdf"),
        (lambda a: D.Gamma(a, 1.0), "Gamma is not differentiable"),
    ],
)
def test_a_cdf_is_asked_for_only_when_it_is_needed(family, message):
    dist = family(torch.tensor(2.0, requires_grad=True))
    assert terms_of(dist, ROWS[:1])["dens"].requires_grad
    with pytest.raises(ValueError, match=message):
        terms_of(dist, ROWS)


@pytest.mark.parametrize(
    ("dist", "bounds", "message"),
    [
        (stats.norm(), {}, "torch.distributions object"),
        (D.Dirichlet(torch.ones(3)), {}, "events of shape"),
        (D.Normal(torch.zeros(3, 1), 1), {}, r"batch shape \(3, 1\)"),
        (D.Normal(0, 1), {"tmin": torch.zeros(2)}, "tmin has shape"),
        (D.Normal(0, 1), {"tmax": "soon"}, "tmax must be"),
    ],
)
def test_bad_arguments_are_refused(dist, bounds, message):
    with pytest.raises((TypeError, ValueError), match=message):
        likelihood_terms(dist, torch.ones(3), **bounds)
