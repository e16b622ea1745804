"""In-place writes: those that PyTorch refuses, and those that it does not notice."""

import traceback

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from agent.findings import Around, batch, source_of, train


def names_both_lines(finding, kind, writer="user"):
    assert (finding.kind, finding.cause.writer) == (kind, writer), finding
    assert "# write" in source_of(finding.cause.site), finding
    assert "# save" in source_of(finding.cause.saved_site), finding


def plain(h, x):
    h = h.sigmoid()  # save
    h += 1  # write
    return h


def through_a_slice(h, x):
    h = h.exp()  # save
    h[:, 0] = 0  # write
    return h


def inside_a_library_op(h, x):
    h = h.tanh()  # save
    return F.dropout(h, 0.5, inplace=True)  # write


def the_second_of_two_alike(h, x):
    h = h.sigmoid()
    h = h.sigmoid()  # save
    return h.mul_(2)  # write


def after_a_write_to_a_view(h, x):
    h = h + 0
    h[:, :2].sigmoid_()  # save
    return h.mul_(2)  # write


def to_the_input(h, x):
    h = h * x.t().t()  # save
    x[0].zero_()  # write
    return h


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.save_for_backward(h)
        return h * h

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


def saved_by_a_function(h, x):
    out = Square.apply(h)  # save
    h.add_(1)  # write
    return out


def in_a_reentrant_checkpoint(h, x):
    return checkpoint(plain, h, x, use_reentrant=True)


WRITES = [
    plain,
    through_a_slice,
    inside_a_library_op,
    the_second_of_two_alike,
    after_a_write_to_a_view,
    saved_by_a_function,
    in_a_reentrant_checkpoint,
]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("where", ["model", "loss"])
@pytest.mark.parametrize("deep_every", [0, 1])
def test_a_conflict_names_the_write_and_keeps_the_exception(either, where, write, deep_every):
    def run(wrap):
        with pytest.raises(RuntimeError) as raised:
            if where == "model":
                train(wrap(Around(write)))
            else:
                train(wrap(Around()), lambda out, x: write(out, x).sum())
        return raised.value

    expected = run(either.unaudited)
    error = run(lambda net: either.wrap(net, deep_every=deep_every))
    finding = either.only_finding()
    names_both_lines(finding, "version_conflict")
    assert finding.cause.HasField("module") == (where == "model")
    assert finding.evidence.current_version > finding.evidence.saved_version
    assert str(error).startswith(str(expected))
    shown = "".join(traceback.format_exception_only(error))
    assert f"test_writes.py:{finding.cause.site.line}" in shown


def test_a_label_that_the_loop_refills(either):
    model, labels = either.wrap(Around()), torch.zeros(6, dtype=torch.long)
    loss = nn.CrossEntropyLoss()(model(batch(0)), labels)  # save
    labels.fill_(1)  # write
    with pytest.raises(RuntimeError):
        loss.backward()
    names_both_lines(either.only_finding(), "version_conflict")


class Named(Around):
    def forward(self, x):
        hidden = self.first(x)
        return self.last(hidden)  # save


def test_a_manual_update_before_a_second_backward(either):
    model = either.wrap(net := Named())
    loss = model(batch(0)).sum()
    loss.backward(retain_graph=True)
    with torch.no_grad():
        net.last.weight -= 0.1 * net.last.weight.grad  # write
    with pytest.raises(RuntimeError):
        loss.backward()
    finding = either.only_finding()
    names_both_lines(finding, "version_conflict")
    assert (finding.cause.tensor, finding.step) == ("last.weight", 0)


def test_a_loss_kept_from_an_earlier_step(solo):
    model = solo.wrap(Named())
    optimizer, total = train(model, steps=3), 0
    with pytest.raises(RuntimeError):
        for step in range(2):
            total = total + model(batch(step)).sum()
            optimizer.zero_grad()
            total.backward(retain_graph=True)
            optimizer.step()  # write
    finding = solo.only_finding()
    names_both_lines(finding, "version_conflict", "optimizer")
    assert finding.step == 3


def test_a_loader_that_refills_the_batch_before_backward(either):
    staging = torch.ones(6, 4)

    def refill(_):
        return staging.add_(1)  # write

    class First(Around):
        def forward(self, x):
            return self.last(x) + self.first.bias * self.first.weight.sum()  # save

    batches = iter(torch.utils.data.DataLoader(range(2), collate_fn=refill))
    loss = either.wrap(First())(next(batches)).sum()
    next(batches)
    with pytest.raises(RuntimeError):
        loss.backward()
    names_both_lines(either.only_finding(), "version_conflict")


def test_a_state_that_the_next_step_writes(solo):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.Linear(4, 4)

        def forward(self, x, state):
            state += x  # write
            return self.cell(state.detach() + state).tanh()  # save

    model, state = solo.wrap(Recurrent()), torch.zeros(6, 4)
    with pytest.raises(RuntimeError):
        for step in range(2):
            state = model(batch(step), state)
            state.sum().backward(retain_graph=True)
    names_both_lines(solo.only_finding(), "version_conflict")


def test_a_conflict_under_autograd_grad(either):
    x = batch(0).requires_grad_()
    out = either.wrap(Around(plain))(x)
    with pytest.raises(RuntimeError):
        torch.autograd.grad(out.sum(), x, create_graph=True)
    names_both_lines(either.only_finding(), "version_conflict")


def through_data(h, x):
    h = h.exp()  # save
    out = h + 0
    h.data.mul_(2)  # write
    return out


def by_rebinding_data(h, x):
    out = h.sin()  # save
    h.data = h.data * 2  # write
    return out


def in_a_checkpoint(h, x):
    return checkpoint(lambda h: plain(h, x).square(), h, use_reentrant=False)


def under_saving_hooks(h, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
        return plain(h, x)


@pytest.mark.parametrize(
    "write", [through_data, by_rebinding_data, in_a_checkpoint, under_saving_hooks]
)
def test_a_silent_write_on_every_step_is_one_finding_with_a_count(either, write):
    train(either.wrap(Around(write), deep_every=1))
    finding = either.only_finding()
    names_both_lines(finding, "silent_mutation")
    assert (finding.step, finding.count, finding.severity) == (0, 4, "warning")


def test_the_first_two_steps_and_every_nth_are_audited(either):
    train(either.wrap(Around(through_data), deep_every=5), steps=12)
    assert either.only_finding().count == len([0, 1, 5, 10])


def test_a_write_through_numpy_is_placed_between_two_lines(solo):
    def middle(h, x):
        h = h.exp()  # save
        view = h.detach().numpy()
        out = h + 0  # before
        view *= 2
        return out + 0  # after

    train(solo.wrap(Around(middle), deep_every=1))
    finding = solo.only_finding()
    assert (finding.cause.writer, finding.cause.HasField("site")) == ("user", False)
    assert [source_of(each).split("# ")[1] for each in finding.evidence.between] == [
        "before",
        "after",
    ]


def test_a_fused_optimizer_between_forward_and_backward(solo):
    model = solo.wrap(Named(), deep_every=1)
    optimizer = train(model, steps=1, optimizer=torch.optim.Adam(model.parameters(), fused=True))
    loss = model(batch(0)).sum()
    optimizer.step()  # write
    loss.backward()
    names_both_lines(solo.only_finding(), "silent_mutation", "optimizer")


def unread_values(h, x):
    pooled = F.avg_pool1d(h, 1)
    h.data.mul_(2)
    positive = pooled.relu()
    out = positive + 0
    positive.data.mul_(2)
    return out


def copied_by_hooks(h, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.bfloat16(), lambda t: t.float()):
        return plain(h, x)


def after_the_last_save_of_a_checkpoint(h, x):
    return checkpoint(plain, h, x, use_reentrant=False)


@pytest.mark.parametrize(
    "write", [unread_values, copied_by_hooks, after_the_last_save_of_a_checkpoint]
)
def test_a_write_that_backward_does_not_read_is_fine(solo, write):
    train(solo.wrap(Around(write), deep_every=1))
    assert solo.findings() == []


@pytest.mark.parametrize(
    ("rule", "findings"),
    [
        ("silent_mutation", 0),
        ("silent_mutation:last", 0),
        ("silent_mutation:first.*", 1),
        ("missing_gradient", 1),
    ],
)
def test_a_warning_can_be_silenced(solo, rule, findings):
    net = Named()

    def loss(out, x):
        net.last.weight.data.mul_(0.5)
        return out.sum()

    train(solo.wrap(net, deep_every=1, ignore=rule), loss)
    assert len(solo.findings()) == findings
