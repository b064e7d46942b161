"""The special cases: repeated indices, small values, ties, sizes, autocast and two calls."""

import pytest
import torch
from torch import nn

from gradkeel import assert_gradients, audit_function
from tests.audit import blind_spots
from tests.audit.blind_spots import ORDER, RIGHT, ROWS, TABLE, WEIGHT, WRONG, X, pure, put

# Without the usual shapes, which find some of these faults by chance.
QUICK = {"shapes": ["blocks"], "dtypes": ["float32", "bfloat16"], "second_order": False}
FAULTS = [(words, name) for words, group in WRONG.items() for name in group]


@pytest.mark.parametrize(("words", "name"), FAULTS)
def test_a_hidden_fault_is_found_explained_and_reproduced(words, name):
    audit = audit_function(*WRONG[words][name], config=QUICK)
    assert audit.status == ("partial" if name == "undecorated" else "wrong")
    failure = next(x for x in audit.failures if words in x.message)
    assert words not in failure._gist()
    with pytest.raises((AssertionError, RuntimeError)) as raised:
        failure.reproduce()
    assert raised.type is AssertionError or str(raised.value)[:40] in failure.message


def test_the_reproducer_of_unwritten_memory_fails_whatever_that_memory_holds():
    audit = audit_function(*WRONG["works in blocks"]["an unwritten tail"], config=QUICK)
    for _ in range(20):  # Each run leaves the right values in memory that the next may be given.
        with pytest.raises(AssertionError, match="part of the gradient unwritten"):
            audit.failures[0].reproduce()
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("name", RIGHT)
def test_a_sound_function_stays_sound(name):
    # The new shape keeps the length of a permutation, and draws its values again with repeats.
    audit = audit_function(*RIGHT[name], config=QUICK | {"shapes": [(5, 2), "blocks"]})
    assert (audit.status, audit.failures) == ("implemented", ())


@pytest.mark.parametrize(
    ("words", "name", "sound"),
    [
        ("assigns where it should add", "gather", "adds"),
        ("whole gradient to each", "to each maximum", "takes the first"),
        ("works in blocks", "only the first block", "all blocks"),
        ("custom_fwd", "undecorated", "decorated"),
        (
            "a separate tensor for each call",
            "a buffer behind autograd's back",
            "copies its buffer",
        ),
        ("return a new tensor", "the gradient", "copies its buffer"),
        ("return a new tensor", "the output", "copies its buffer"),
    ],
)
def test_a_reproducer_passes_once_the_fault_is_mended(words, name, sound):
    fn, *arguments = WRONG[words][name]
    failures = audit_function(lambda *args: fn(*args), *arguments, config=QUICK).failures
    assert failures
    fn = RIGHT[sound][0]
    for failure in failures:
        failure.reproduce()


@pytest.mark.parametrize(
    ("skipped", "arguments"),
    [
        ("repeated_indices", (blind_spots.take, TABLE, ROWS)),
        ("small_values", WRONG["leaves out an eps"]["1e-12"]),
        ("ties", WRONG["whole gradient to each"]["to each maximum"]),
        ("autocast", WRONG["custom_fwd"]["undecorated"]),
        ("shared_state", WRONG["return a new tensor"]["the gradient"]),
    ],
)
def test_a_kind_of_case_can_be_skipped(skipped, arguments):
    assert audit_function(*arguments, config=QUICK | {"skip": [skipped]}).ok


def test_block_sizes_are_among_the_shapes():
    arguments = WRONG["works in blocks"]["only the first block"]
    assert audit_function(*arguments, config=QUICK | {"shapes": []}).ok
    assert audit_function(*arguments, config=QUICK).failing_shapes == ((4, 131),)


def test_a_shape_that_is_kept_on_the_class_shows_beside_another_shape():
    fn = blind_spots.stashing(
        lambda shared, x: shared.update(count=x.numel()),
        lambda shared, grad: grad / shared["count"],
        lambda x: x / x.numel(),
    )
    (failure,) = audit_function(fn, X, config=QUICK | {"shapes": [(2, 3)]}).failures
    assert failure.check == "shared_state"
    with pytest.raises(AssertionError, match="the gradient is off"):
        failure.reproduce()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("sorts a permutation", "need a permutation"),
        ("scatters", "need distinct indices"),
        ("a guarded division", "guard a division"),
        ("scales by frequency", "torch's own"),
        ("a clamp under no_grad", "hides a clamp"),
        ("reads its running statistics", "another forward pass"),
    ],
)
def test_what_is_excused_is_noted(name, words):
    assert words in " ".join(assert_gradients(*RIGHT[name], config=QUICK).notes)


def test_a_permutation_is_still_checked_with_its_own_indices():
    forgets_to_invert = pure(lambda x, i: x[i], lambda g, x, i: g[i])
    assert audit_function(forgets_to_invert, WEIGHT, ORDER, config=QUICK).status == "wrong"


def test_a_loop_in_python_is_not_given_a_size_that_it_cannot_afford():
    lengths = []

    def scan(x):
        lengths.append(len(x))
        state = x[0]
        for row in x[1:]:
            state = (state + row).tanh()
        return state

    with pytest.warns(match="appended to lengths"):
        assert_gradients(scan, X, config=QUICK)
    assert 4 < max(lengths) < 200


def test_the_indices_of_the_example_are_left_alone():
    rows, model = [5, 0, 2], nn.Embedding(7, 3)
    assert_gradients(lambda x, i: put(x.clone(), i, 0), TABLE, rows, config=QUICK)
    assert_gradients(model, index := ROWS.clone(), config=QUICK)
    assert rows == index.tolist() == [5, 0, 2]


def test_an_unknown_kind_of_case_is_refused():
    with pytest.raises(ValueError, match="skip must be a list of some of"):
        audit_function(torch.sin, X, config={"skip": "ties"})
