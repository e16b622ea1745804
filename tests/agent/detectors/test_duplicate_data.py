"""What one rank says of its batches. The auditor's side is in `tests/auditor`."""

from collections import deque

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from agent.findings import Around, batch, source_of, train
from gradaudit.startup.attachment import ATTACHMENT


def digests(solo, batches, net=None, steps=5, loss=lambda out, x: out.square().mean(), **options):
    model = solo.wrap(net or Around(), **options)
    (audited,) = ATTACHMENT.agent.models
    audited.backend.ranks = (0, 1)  # A lone replica is not worth a digest.
    made = []

    class Copied(deque):
        """The reporter's thread empties the queue."""

        def append(self, digest):
            made.append(digest)
            super().append(digest)

    audited.progress.batch_digests = Copied()
    train(model, loss, steps=steps, batches=batches)
    solo.close()
    return made


def test_equal_inputs_have_one_digest_with_or_without_dropout(solo):
    (plain,) = digests(solo, batch)
    (dropped,) = digests(solo, batch, nn.Sequential(nn.Dropout(), Around()))
    (reordered,) = digests(solo, lambda step: batch(step).flip(1))
    assert plain.value == dropped.value != reordered.value
    assert (plain.norm > 0, dropped.HasField("norm")) == (True, False)


LABELS = torch.randn(2, 6, 4)


@pytest.mark.parametrize(
    "loss",
    [
        lambda out, rank, own: (out - own).square().mean(),
        lambda out, rank, own: (out - LABELS[rank]).square().mean(),
        lambda out, rank, own: out[rank::2].square().mean(),
        lambda out, rank, own: out.chunk(2)[rank].square().mean(),
    ],
    ids=["its own labels", "labels picked in the loss", "its own slice", "its own chunk"],
)
def test_equal_inputs_with_dropout_differ_by_what_the_loss_takes(solo, loss):
    def digest(rank):
        own, net = LABELS[rank].clone(), nn.Sequential(nn.Dropout(), Around())
        return digests(solo, batch, net, loss=lambda out, x: loss(out, rank, own))[0].value

    assert digest(0) == digest(0) != digest(1)


def test_looks_become_rarer(solo):
    assert [each.step for each in digests(solo, batch, steps=70)] == [0, 16, 64]


def test_constant_inputs_and_ignored_ones_have_none(solo):
    assert digests(solo, lambda step: batch(0)) == []
    assert digests(solo, batch, ignore="duplicate_data") == []


@pytest.mark.parametrize("sets_epoch", [False, True])
def test_a_sampler_that_is_never_told_the_epoch(solo, sets_epoch):
    model, rows = solo.wrap(Around()), torch.randn(12, 4)
    training, evaluation = (DataLoader(rows, 4, sampler=DistributedSampler(rows)) for _ in "ab")
    model(next(iter(training))).sum().backward()
    for epoch in range(3):
        training.sampler.set_epoch(epoch * sets_epoch)
        for x in training:  # again
            model(x).sum().backward()
        with torch.no_grad():
            for x in evaluation:
                model(x)
    said = [(f.kind, f.severity, source_of(f.cause.site)[-7:]) for f in solo.findings()]
    assert said == ([] if sets_epoch else [("duplicate_data", "info", "# again")])
