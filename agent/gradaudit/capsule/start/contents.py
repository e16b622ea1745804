"""The records in a capsule's `start`. Each is stored as a dictionary of plain data and tensors."""

from typing import Any, TypedDict

from torch import Tensor


class Input(TypedDict):
    """A tensor that the loop used, and that no recorded operation of the step returned."""

    value: Tensor | None
    # Where it was used, for messages.
    name: str
    # The first step had the same. None if there is no earlier step to compare it with.
    constant: bool | None
    # The first step had the very same tensor.
    persistent: bool
    # The step cannot be judged without it. Any other only serves to compute such an input.
    required: bool
    # The inputs that the loop computed it from. Batch n is `~n`.
    sources: list[int]
    # The keys of the calls that did so.
    through: list[str]


class Call(TypedDict):
    """One of an operation, a module, a custom Function or compiled code."""

    name: str
    key: str
    # The checksum of its line's text, and that line's place.
    line: int
    place: str
    # It is part of the step, and not of preparing the batch.
    in_step: bool
    # The first step did not make it.
    rare: bool
    # By the path of each among the arguments.
    inputs: dict[str, int]
    # The plain values that differed from the first step's, with those, and a checksum of the rest.
    varying: dict[str, tuple[Any, Any]]
    others: int
    random: dict[str, Any] | None
    generator: Tensor | None
    # That of the module which it calls, unless an audited model has that module.
    state: "State | None"


class SavedBatch(TypedDict):
    tensors: list[Tensor]
    # The indices into the data set, if it can be asked for them again.
    rows: list[int] | None
    # That of the data set. None for a stream.
    length: int | None
    # Some number that the data set keeps had changed since its first batch, as an epoch does.
    stateful: bool


class Digest(TypedDict):
    """Of one rank's part of a tensor."""

    dtype: str
    offsets: list[int]
    sizes: list[int]
    total: int | None
    # Some of its values, and their places in the flattened whole.
    places: Tensor
    values: Tensor


class SavedWeight(TypedDict):
    """A parameter, a buffer or a tensor attribute. With no value or digest, it is in the shards."""

    shape: list[int]
    trained: bool
    is_parameter: bool
    constant: bool | None
    value: Tensor | None
    digest: Digest | None


class State(TypedDict):
    tensors: dict[str, SavedWeight]
    # The numbers and flags of modules, each with whether it differed from the first step's.
    numbers: dict[str, tuple[Any, bool]]
    # Those outside modules that their code uses, and that differed.
    variables: dict[str, Any]


class SavedModel(TypedDict):
    state: State
    # The shape of each parameter that was audited, by which the script's model is recognised.
    trained: dict[str, list[int]]
    # How many earlier models of the process had the same parameters.
    twins: int
    # The name of the files in which the ranks have saved their pieces, or an empty string.
    shards: str
    # Why the trained weights are missing, or an empty string.
    lacks: str


class Code(TypedDict):
    """Checksums, and none of the text."""

    lines: Tensor
    # One for each of the user's files or cells.
    files: list[int]
    # The libraries' modules whose lines are among `lines`.
    libraries: dict[str, int]
    versions: dict[str, str]
    arguments: int
    environment: dict[str, int]
    # The function that runs the loop.
    loop: str
    # Innermost first, each function on the way to the fault, its line's checksum and its place.
    fault: list[tuple[str, int, str]]


class Start(TypedDict):
    kind: str
    # The check that has found a `wrong_gradient`, and whether that took it more than one backward.
    check: str
    takes_steps: bool
    time: float
    options: dict[str, Any]
    seed: int
    ranks: int
    first_global_step: int | None
    code: Code
    # The one that had the fault comes first.
    models: list[SavedModel]
    calls: list[Call]
    inputs: list[Input]
    batches: list[SavedBatch]
    # Whether they are among the calls.
    has_forward: bool
    has_backward: bool
    bad_parameters: list[str]
    loss_scale: float
    # For a fault of the optimizer: each group's rate in that update, and in the first.
    rates: list[tuple[float, float]]
    # Why the step might be finite in the script with no fix at all.
    doubts: list[str]
