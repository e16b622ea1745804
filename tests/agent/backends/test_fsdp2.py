"""FSDP2 on a mesh of one rank, which gathers and frees its weights as a larger one does."""

import pytest
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from agent.findings import Around, source_of, train


def sharded(solo, middle, **options):
    net, mesh = Around(middle), init_device_mesh("cpu", (1,))
    for each in (net.first, net.last, net):
        fully_shard(each, mesh=mesh)
    return solo.attach(net, **options)


def test_a_conflict_is_named_with_no_weights_from_peers(solo):
    def overwrite(h, x):
        gate = h.sigmoid()  # saves
        return gate.mul_(2)  # writes

    with pytest.raises(RuntimeError, match="inplace"):
        train(sharded(solo, overwrite, deep_every=0))
    cause = solo.only_finding().cause
    assert "# writes" in source_of(cause.site) and "# saves" in source_of(cause.saved_site)


def test_a_deep_audit_finds_a_silent_write(solo):
    def overwrite(h, x):
        gate = h.sigmoid()
        gate.data.mul_(2)  # writes
        return gate

    train(sharded(solo, overwrite, deep_every=1))
    finding = solo.only_finding()
    assert finding.kind == "silent_mutation" and "# writes" in source_of(finding.cause.site)


def test_a_deep_audit_follows_a_gathered_weight_to_its_cut(solo):
    train(sharded(solo, lambda h, x: h.detach(), deep_every=1))  # cuts
    finding = solo.only_finding()
    assert (finding.kind, finding.cause.tensor) == ("missing_gradient", "first.weight")
    assert "# cuts" in source_of(finding.cause.site)


def test_gathering_and_freeing_weights_is_no_write(solo):
    model = sharded(solo, lambda h, x: h.tanh(), deep_every=1)
    train(model, loss=lambda out, x: (out * model(x)).mean())
    assert solo.findings() == []


def normalize(h, x):
    return h * x / x.norm(dim=1, keepdim=True)  # divides


def test_checkpointed_blocks_that_are_sharded_as_one_list_train_on_after_a_replay(solo):
    net, mesh = Around(normalize), init_device_mesh("cpu", (1,))
    net.first, net.last = checkpoint_wrapper(net.first), checkpoint_wrapper(net.last)
    for each in ([net.first, net.last], net):
        fully_shard(each, mesh=mesh)
    train(solo.attach(net, deep_every=0, on_nonfinite="skip"))
    assert "# divides" in source_of(solo.only_finding().cause.site)
    assert all(each.to_local().isfinite().all() for each in net.parameters())


def test_a_replay_never_runs_the_hooks_of_a_sharded_module_that_is_not_audited(solo):
    teacher = fully_shard(Around(normalize), mesh=init_device_mesh("cpu", (1,)))
    teacher.requires_grad_(False)
    train(sharded(solo, lambda h, x: h), loss=lambda out, x: (out - teacher(x)).square().mean())
    finding = solo.only_finding()
    assert finding.step == 2 and "sharded module that is not audited" in str(finding.evidence.notes)
