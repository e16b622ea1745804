"""Steps that a batch and weights alone do not bring back, and faults of every phase and kind."""

import pytest
import torch

from agent.confirm.script import (
    CALL,
    HEALTHY_ROWS,
    LOOP,
    LOSS,
    RIGHT,
    SCRIPT,
    UPDATE,
    WRONG,
    changed,
)
from cli.harness import in_process

pytestmark = pytest.mark.slow

NO_LOADER = changed(
    SCRIPT,
    (LOOP, "enumerate(map(draw, range(4)))"),
    (
        "def main",
        """def draw(step):
    x = np.random.rand(8, 4) + 0.5
    x[5] *= step != 2
    return torch.tensor(x, dtype=torch.float32), torch.tensor(np.random.randint(4, size=8))


def main""",
    ),
)


def test_with_no_loader_the_loop_is_given_the_tensors(project):
    project.run(NO_LOADER)
    other_loss = (LOSS, "nn.functional.nll_loss(out.log_softmax(1), y)")
    before_the_model = (CALL, "        x = x + 0.1\n" + CALL)
    assert [project.replay(x) for x in (RIGHT, before_the_model)] == [3, 3]
    assert [project.replay(*x) for x in ((), [WRONG], [other_loss], [other_loss, RIGHT])] == [
        0,
        0,
        0,
        3,
    ]
    assert project.replay(("x[5] *= step != 2", "pass")) == 4
    assert (
        "cannot judge the edit: the job's values took the place of what draw makes" in project.said
    )


# Each has a fault that the loader's batch and the weights alone would not bring back.
HIDDEN_STATE = {
    "the loop corrupts one batch": [(CALL, "        if step == 2:\n            x[5] = 0\n" + CALL)],
    "the loop draws at random": [
        (CALL, "        x = x * (torch.rand(8, 1) > 0.05)\n" + CALL),
        (LOOP, "enumerate(list(DataLoader(Table(), 8, collate_fn=collate)) * 20)"),
        ("def main():\n", "def main():\n    torch.manual_seed(5)\n"),
    ],
    "the model draws at random": [
        ("(x.sum(1, keepdim=True)", "(torch.rand(()).gt(0.1)"),
        ("self.layers(x) * x", "self.layers(x) * 0"),
        (LOOP, "enumerate(list(DataLoader(Table(), 8, collate_fn=collate)) * 20)"),
        ("def main():\n", "def main():\n    torch.manual_seed(5)\n"),
    ],
    "the data set draws at random": [
        ("self.rows[index],", "self.rows[index] * (np.random.rand() > 0.04),"),
        (
            LOOP,
            "enumerate(x for _ in range(9) for x in DataLoader(Table(), 8, collate_fn=collate))",
        ),
        ("def main():\n", "def main():\n    np.random.seed(0)\n"),
    ],
    "the data set counts its epochs": [
        ("        pass\n", "        self.epoch = 0\n"),
        ("self.rows[index],", "self.rows[index] * (self.epoch * index != 21),"),
        (LOOP, "enumerate(x for table.epoch in (0, 1) for x in DataLoader(table, 8))"),
        ("def main():\n", "def main():\n    table = Table()\n"),
    ],
    "the loop passes a number": [
        ("forward(self, x)", "forward(self, x, scale)"),
        ("(x.sum(1, keepdim=True)", "(scale"),
        ("model(x)", "model(x, 2.0 - step)"),
    ],
    "the loop sets an attribute": [
        ("(x.sum(1, keepdim=True)", "(self.scale"),
        (CALL, "        model.scale = 2.0 - step\n" + CALL),
    ],
    "the model reads the loop's counter": [
        ("(x.sum(1, keepdim=True)", "(2.0 - step"),
        ("def main():\n", "def main():\n    global step\n"),
    ],
    "a buffer counts": [("(x.sum(1, keepdim=True)", "(3 - self.layers[1].num_batches_tracked")],
    "the loop carries a tensor on": [
        ("forward(self, x)", "forward(self, x, state)"),
        ("(x.sum(1, keepdim=True)", "(state"),
        (CALL, "        state = state - 1 if step else torch.full((8, 1), 2.0)\n" + CALL),
        ("model(x)", "model(x, state)"),
    ],
}


@pytest.mark.parametrize("how", HIDDEN_STATE)
def test_the_step_comes_back_although(project, how):
    project.run(changed(HEALTHY_ROWS, *HIDDEN_STATE[how]))
    assert project.finding.step > 0
    assert [project.replay(*x) for x in ([RIGHT], [WRONG])] == [3, 0]


LOOPS = {
    "workers": [("collate_fn=collate", "collate_fn=collate, num_workers=2")],
    "accumulation": [
        ("        optimizer.zero_grad()\n", ""),
        (UPDATE, "        if step % 2:\n            optimizer.step(), optimizer.zero_grad()\n"),
    ],
    "a loss scale": [
        ("def main():\n", "def main():\n    scaler = torch.amp.GradScaler('cpu')\n"),
        ("loss.backward()", "scaler.scale(loss).backward()"),
        (UPDATE, "        scaler.step(optimizer)\n        scaler.update()\n"),
    ],
}


@pytest.mark.parametrize("what", LOOPS)
def test_a_loop_with(project, what):
    project.run(changed(SCRIPT, *LOOPS[what]))
    assert [project.replay(x) for x in (RIGHT, WRONG)] == [3, 0]


def test_a_branch_that_only_later_steps_take_is_not_gone(project):
    late = "        if step > 1:\n            loss = loss + (out * 0).sqrt().sum()\n"
    project.run(changed(HEALTHY_ROWS, ("        optimizer.zero", late + "        optimizer.zero")))
    assert (project.replay(WRONG), "which the job ran in that step" in project.said) == (4, True)
    always = ("step > 1", "step >= 0")
    assert [project.replay(always), project.replay(always, ("* 0)", "* 0 + 1)"))] == [0, 3]


def test_a_branch_of_the_model_that_hidden_state_takes_is_not_gone(project):
    branch = "        if len(SEEN) == 3:\n            x = x / 0\n"
    edits = (
        ("        return self.layers", branch + "        return self.layers"),
        ("class Net", "SEEN = []\nclass Net"),
        (CALL, "        SEEN.append(step)\n" + CALL),
    )
    project.run(changed(HEALTHY_ROWS, *edits))
    assert (project.replay(("lr=0.01", "lr=0.02")), "the line that failed" in project.said) == (
        4,
        True,
    )


def test_unchanged_code_that_is_finite_is_not_gone(project):
    project.run(changed(SCRIPT, ("self.eps + self.floor", "self.eps + os.path.exists('fixed')")))
    (project.folder / "fixed").touch()
    assert (project.replay(), "have changed since the fault" in project.said) == (4, True)


def test_a_repaired_file_and_another_setting_count(project):
    torch.save(torch.zeros(4), project.folder / "row.pt")
    reads = ("rows[21] = 0", "rows[21] = torch.load('row.pt') + float(os.environ.get('FLOOR', 0))")
    project.run(changed(SCRIPT, reads))
    assert project.replay(FLOOR="1") == 3
    torch.save(torch.ones(4), project.folder / "row.pt")
    assert project.replay() == 3


def test_in_the_first_step_the_initial_weights_are_the_scripts_own(project):
    zeros = (
        "nn.Linear(8, 4))\n",
        "nn.Linear(8, 4))\n        self.gain = nn.Parameter(torch.zeros(4))\n",
    )
    project.run(
        changed(HEALTHY_ROWS, zeros, ("self.layers(x) * x", "self.layers(x) * self.gain.sqrt()"))
    )
    assert [project.replay(x) for x in (("torch.zeros(4)", "torch.ones(4)"), WRONG)] == [3, 0]


BASE = (
    (
        "        self.eps = eps\n",
        "        self.eps = eps\n"
        "        self.base = nn.Embedding(9000, 1000).requires_grad_(False)\n",
    ),
    ("self.layers(x)", "self.layers(x + self.base.weight[0, :4])"),
)


def test_frozen_weights_are_checked_and_not_stored(project):
    project.run(changed(SCRIPT, *BASE))
    assert project.capsule.stat().st_size < 200_000
    other = ("    optimizer = ", "    model.base.weight[5, 5] = 7\n    optimizer = ")
    assert [project.replay(*x) for x in ([RIGHT], [RIGHT, other])] == [3, 4]
    assert "base.weight is not what the job had" in project.said
    plain = in_process(project.folder, "replay", project.capsule).stdout
    assert f"To have your script run it: gradaudit replay {project.capsule} -- " in plain


def test_weights_that_are_too_large_are_said_to_be_and_need_a_replay_without_the_fix(project):
    large = [
        (old, new.replace("9000", "300").replace(".requires_grad_(False)", "")) for old, new in BASE
    ]
    project.run(changed(SCRIPT, *large, ('"last.pt"', 'f"step{step}.pt"')), capsule_mb=1)
    (note,) = (each for each in project.finding.evidence.notes if "capsule" in each)
    assert ("exceeds --capsule-mb" in note, note.endswith("step1.pt.")) == (True, True), note
    assert (project.replay(RIGHT), "once without the fix" in project.said) == (4, True)
    assert [project.replay(), project.replay(RIGHT)] == [0, 3]


def test_a_fault_after_backward(project):
    scaled = "        for each in model.parameters():\n            each.grad.div_(x.min())\n"
    project.run(changed(SCRIPT, ("eps=0.0", "eps=1.0"), (UPDATE, scaled + UPDATE)))
    assert project.finding.cause.phase == "after_backward"
    edits = (("x.min())", "x.min() + 1)"), ("x.min())", "x.min() * 2)"))
    assert [project.replay(*x) for x in (edits[:1], (), edits[1:], edits[:1])] == [4, 0, 0, 3]


def test_a_fault_after_backward_in_a_loop_that_fetches_ahead(project):
    scaled = (
        "        for each in model.parameters():\n            each.grad.div_(out.abs().min())\n"
    )
    ahead = "enumerate(x for x, _ in pairwise(DataLoader(Table(), 8, collate_fn=collate)))"
    imports = ("import os", "from itertools import pairwise\nimport os")
    edits = (("eps=0.0", "eps=1.0"), (UPDATE, scaled + UPDATE), (LOOP, ahead), imports)
    project.run(changed(SCRIPT, *edits))
    assert [project.replay(*x) for x in ([], [(".min())", ".min() + 1)")])] == [0, 3]


OWN_OPTIMIZER = """class Signs(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            left = self.state[each].setdefault("left", torch.full_like(each, 3))
            left.sub_(1)
            each.sub_(0.01 * each.grad / left)


def main"""


def test_a_fault_in_the_scripts_own_optimizer(project):
    own = (
        ("def main", OWN_OPTIMIZER),
        ("torch.optim.Adam(model.parameters(), lr=0.01)", "Signs(model.parameters(), {})"),
    )
    project.run(changed(HEALTHY_ROWS, *own))
    assert (project.finding.cause.phase, project.finding.step) == ("optimizer", 2)
    edits = (("/ left)", "/ (left + 1))"), ("0.01 * each", "0.02 * each"))
    assert [project.replay(*x) for x in ((), edits[1:], edits[:1])] == [0, 0, 3]


def test_a_fault_in_torchs_optimizer_is_judged_after_a_replay_without_the_fix(project):
    unused = ("self.layers(x) * x", "self.layers(x) * x * torch.arange(4)")
    project.run(changed(HEALTHY_ROWS, unused, ("lr=0.01", "eps=0.0")))
    assert project.finding.cause.phase == "optimizer"
    fix = ("(), eps=0.0", "(), eps=1e-8")
    assert [project.replay(*x) for x in ([fix], [], [fix])] == [4, 0, 3]


ROLLOUT = """        with torch.no_grad():
            for moment in range(5):
                seen = torch.tensor(np.ones((2, 4), "float32") * ((step, moment) != (2, 3)))
                torch.distributions.Categorical(logits=model(seen)).sample()
"""


def test_a_fault_that_ends_a_rollout(project):
    project.run(changed(HEALTHY_ROWS, (CALL, ROLLOUT + CALL)))
    assert [project.replay(*x) for x in ([RIGHT], [], [WRONG])] == [3, 0, 0]


def test_a_spike(project):
    long = (LOOP, "enumerate(DataLoader(Table(), 8, sampler=[*range(16)] * 30 + [*range(32)]))")
    project.run(
        changed(
            SCRIPT,
            long,
            ("rows[21] = 0", "rows[21] = 1e-5"),
            ("self.layers(x) * x", "self.layers(x)"),
            # Weights that happen to predict that row's label give it no gradient.
            ("    model = Net(", "    torch.manual_seed(1)\n    model = Net("),
            ("lr=0.01", "lr=0"),
        ),
        kind="gradient_spike",
    )
    assert [project.replay(*x) for x in ([RIGHT], [WRONG])] == [3, 0]


CUBE = """class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, upstream):
        return 3 * context.saved_tensors[0] * upstream


class Net"""


def test_a_wrong_backward(project):
    source = changed(
        HEALTHY_ROWS, ("class Net", CUBE), ("self.layers(x)", "Cube.apply(self.layers(x))")
    )
    project.run(source, kind="wrong_gradient", check=1, deep_every=3)
    right, wrong = ("[0] * upstream", "[0] ** 2 * upstream"), ("3 * context", "2 * context")
    autograd = ("Cube.apply(self.layers(x))", "self.layers(x) ** 3")
    assert [project.replay(x) for x in (right, autograd, wrong)] == [3, 3, 0]
    untestable = ("return x**3", "return x**3 + int.from_bytes(os.urandom(2), 'big')")
    assert (project.replay(untestable), "not all of it was checked" in project.said) == (4, True)
    plain = in_process(project.folder, "replay", project.capsule)
    assert (plain.returncode, " -- " in plain.stdout) == (4, True)


def test_a_wrong_gradient_that_takes_several_steps_to_show(project):
    edits = (
        (LOOP, "enumerate(list(DataLoader(Table(), 8, collate_fn=collate)) * 6)"),
        (UPDATE, "        if step % 2:\n    " + UPDATE),
    )
    project.run(changed(HEALTHY_ROWS, *edits), kind="wrong_gradient", deep_every=3)
    right = ("optimizer.zero_grad()", "step % 2 or optimizer.zero_grad()")
    assert (project.replay(right), "once without the fix" in project.said) == (4, True)
    assert [project.replay(*x) for x in ([], [WRONG], [right])] == [0, 0, 3]
