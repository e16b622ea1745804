"""What must hold on every stack, judged from what `jobs/on_stacks.py` has written."""

import json


def check_stacks(torchrun, folder, stacks, *, ranks, plantings, **options):
    torchrun("on_stacks.py", plantings, *stacks, ranks=ranks, plain=True, **options)
    results = [json.loads((folder / f"results-{rank}.json").read_text()) for rank in range(ranks)]
    for stack in stacks:
        runs = {name: [each[stack][name] for each in results] for name in results[0][stack]}
        for check in (healthy_is_unchanged, policies_act_on_all_ranks, origins_are_named):
            check(stack, runs)


def column(run, key):
    return [each[key] for each in run]


def healthy_is_unchanged(stack, runs):
    assert column(runs["healthy"], "weights") == column(runs["plain"], "weights"), stack
    assert not any(column(runs["healthy"], "rounds")), stack
    assert not any(each["errors"] for run in runs.values() for each in run), stack


def policies_act_on_all_ranks(stack, runs):
    for name in ("skip", "raises", "lingers"):
        assert column(runs[name], "weights") == column(runs["left out"], "weights"), (stack, name)
        assert not any(column(runs[name], "stopped")), (stack, name)
    assert all(column(runs["stop"], "stopped")), stack
    assert "nan" not in repr(column(runs["stop"], "weights")), stack


def origins_are_named(stack, runs):
    for name, run in runs.items():
        if not any(column(run, "planted")):
            continue
        # One model and one round, so the auditor makes one incident of them.
        rounds = {tuple(each) for found in column(run, "rounds") for each in found}
        assert len(rounds) == 1, (stack, name, rounds)
        for each in run:
            if (planted := each["planted"]) is None:
                assert each["blamed"] == [], (stack, name)
            elif name in ("raises", "lingers"):
                assert {found["line"] for found in each["blamed"]} <= {None}, (stack, name)
            else:
                wanted = {key: planted[key] for key in ("step", "module", "op")}
                assert each["blamed"] == [wanted | {"line": planted["op"]}], (stack, name, each)
