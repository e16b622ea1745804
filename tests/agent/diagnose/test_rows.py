"""The rows of the data set behind a spike or a NaN."""

import dataclasses
import random
import types
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

NAN = float("nan")


def table(planted, size=320, varied=False):
    generator = torch.Generator().manual_seed(0)
    lengths = [5 + index % 4 * varied for index in range(size)]
    samples = [{"x": torch.rand(each, 4, generator=generator), "y": 3.0} for each in lengths]
    for index, value in planted.items():
        samples[index]["x"][1] = value
    return samples


def sorted_and_time_major(samples):
    samples.sort(key=lambda each: -len(each["x"]))
    frames = pad_sequence([each["x"] for each in samples])
    return {"x": frames, "y": torch.tensor([each["y"] for each in samples])}


def train(running, batches, prepare=lambda x: x, time_axis=1):
    model = running.wrap(nn.Linear(4, 1), on_nonfinite="skip", capsule_mb=0)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-30)
    for batch in batches:
        optimizer.zero_grad()
        out = model(prepare(batch["x"])).mean(time_axis).flatten()
        (out - batch["y"].float()).square().mean().backward()
        optimizer.step()
    return running.only_finding()


def shuffled(dataset, **options):
    """The rows at the end of the table come last."""
    order = [*torch.randperm(len(dataset) - 64).tolist(), *(len(dataset) - 1 - torch.randperm(64))]
    return DataLoader(dataset, 8, sampler=list(map(int, order)), **options)


@pytest.mark.parametrize("value", [NAN, 1e5])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_row_is_named_through_a_collate_function_that_pads_and_sorts(alone, value, workers):
    dataset = table({301: value}, varied=True)
    loader = shuffled(dataset, collate_fn=sorted_and_time_major, num_workers=workers)
    assert train(alone, loader, time_axis=0).cause.rows == [301]


@pytest.mark.parametrize("value", [NAN, 1e5])
@pytest.mark.parametrize(
    "prepare", [lambda x: x.clone(), lambda x: x / 2 - 1, lambda x: x[:, 1:].contiguous()]
)
def test_a_row_is_named_through_prefetching_and_copies(either, value, prepare):
    def one_ahead(loader):
        batches = iter(loader)
        ready = next(batches)
        for following in batches:
            yield ready
            ready = following
        yield ready

    assert train(either, one_ahead(shuffled(table({301: value}))), prepare).cause.rows == [301]


def test_two_rows_of_one_batch_are_both_named(alone):
    assert train(alone, DataLoader(table({297: NAN, 302: NAN}), 8)).cause.rows == [297, 302]


def test_no_row_is_named_when_the_whole_batch_is_out_of_range(alone):
    finding = train(alone, DataLoader(table(dict.fromkeys(range(296, 304), 1e5)), 8))
    assert (finding.cause.phase, finding.cause.rows) == ("input", [])


BUFFER = torch.empty(8, 5, 4)
PREPARATIONS = {
    "reorders": lambda x: x.flip(0),
    "sorts": lambda x: x[x[:, 0, 0].argsort()],
    "normalises each column": lambda x: (x - torch.arange(4)) / torch.arange(1, 5),
    "normalises in place": lambda x: x.sub_(0.5).div_(2),
    "adds noise": lambda x: x + torch.randn_like(x),
    "joins slices": lambda x: torch.cat([x[..., 2:], x[..., :2]], -1),
    "takes a view": lambda x: x[:, 1:3],
    "fills a buffer": lambda x: BUFFER.copy_(x),
}


def short(planted=NAN):
    return table({21: planted}, size=24)


@pytest.mark.parametrize("how", PREPARATIONS)
def test_a_row_is_named_through_a_script_that(alone, how):
    assert train(alone, DataLoader(short(), 8), PREPARATIONS[how]).cause.rows == [21]


def cut_and_mixed(x):
    x[:, :2] = x.roll(1, 0)[:, :2]
    return x


@pytest.mark.parametrize(
    "mix",
    [lambda x: x + x.roll(1, 0), cut_and_mixed, lambda x: x - x.mean(0), lambda x: x.cumsum(0)],
)
def test_no_row_is_named_when_the_script_mixes_samples(alone, mix):
    finding = train(alone, DataLoader(short(), 8), mix)
    assert (finding.cause.phase, finding.cause.rows) == ("input", [])


def in_parts(loader):
    for batch in loader:
        for x, y in zip(batch["x"].chunk(2), batch["y"].chunk(2), strict=True):
            yield {"x": x, "y": y}


def without_the_unreadable(workers):
    dataset = [None if row % 5 == 0 else each for row, each in enumerate(short())]
    return DataLoader(
        dataset, 8, collate_fn=lambda x: default_collate([*filter(None, x)]), num_workers=workers
    )


def joined(samples):
    return {"x": torch.cat([each["x"] for each in samples]), "y": torch.tensor(3)}


LOADERS = {
    "leaves samples out": lambda: without_the_unreadable(0),
    "leaves samples out in a worker": lambda: without_the_unreadable(1),
    "joins samples end to end": lambda: DataLoader(short(), 8, collate_fn=joined),
    "is cut into micro-batches": lambda: in_parts(DataLoader(short(), 8)),
    "is read in advance": lambda: list(DataLoader(table({5: NAN}), 4))[:2],
    "makes no batches": lambda: DataLoader(
        [each | {"y": torch.tensor(3.0)} for each in short()], None
    ),
}


@pytest.mark.parametrize("how", LOADERS)
def test_a_row_is_named_through_a_loader_that(alone, how):
    alone.wrap(None, on_nonfinite="skip", capsule_mb=0)
    assert train(alone, LOADERS[how]()).cause.rows == [5 if "advance" in how else 21]


def test_several_rows_are_named_although_none_stands_out(alone):
    dataset = table(dict.fromkeys((297, 300, 301), 1e-6))
    model = alone.wrap(nn.Linear(4, 1), capsule_mb=0)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-30)
    for batch in DataLoader(dataset, 8):
        optimizer.zero_grad()
        (model(batch["x"]) / batch["x"][:, 1:2].sum(-1, keepdim=True)).mean().backward()
        optimizer.step()
    assert alone.only_finding().cause.rows == [297, 300, 301]


class Stream(IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info().id
        return iter(table({21: NAN} if worker else {}, size=32))


def test_an_iterable_data_set_gives_the_worker_and_the_position(alone):
    finding = train(alone, DataLoader(Stream(), 8, num_workers=2))
    assert finding.cause.rows == []
    assert "In the stream of worker 1, counted from 0, it is at 21." in finding.evidence.notes
    assert (finding.evidence.worker, finding.evidence.stream_positions) == (1, [21])


def test_a_stream_that_a_worker_collates_in_its_own_way_gives_the_batchs_positions(alone):
    loader = DataLoader(Stream(), 8, num_workers=2, collate_fn=sorted_and_time_major)
    evidence = train(alone, loader, time_axis=0).evidence
    assert (evidence.worker, evidence.stream_positions) == (1, [])
    assert any("it is among 16 to 23: at 21, if" in note for note in evidence.notes)


def test_a_stream_with_no_workers_gives_the_position_through_sorting(alone):
    class Varied(IterableDataset):
        def __iter__(self):
            return iter(table({301: 1e5}, varied=True))

    loader = DataLoader(Varied(), 8, collate_fn=sorted_and_time_major)
    evidence = train(alone, loader, time_axis=0).evidence
    assert (evidence.HasField("worker"), evidence.stream_positions) == (False, [301])


def texts():
    """Sentences that begin alike. Two of the last batch are equal, and one is corrupt."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefgh", k=rng.randrange(20, 30))) for _ in range(320)]
    words[299], words[301] = words[298], "abcdefgh" * 3 + "!"
    return [f"Answer this: {each}" for each in words]


def tokenized(sentences, side="right"):
    tokens = [torch.tensor(list(each.encode())) for each in sentences]
    return pad_sequence(tokens, batch_first=True, padding_side=side)


def masked(samples):
    tokens = pad_sequence([torch.tensor(each) for each in samples], batch_first=True)
    return tokens.masked_fill((torch.rand(tokens.shape) < 0.15) & (tokens != ord("!")), 1)


class Shuffled(Dataset):
    def __init__(self):
        self.sentences = texts()

    def __len__(self):
        return len(self.sentences)

    def __getitem__(self, index):
        return "".join(random.sample(self.sentences[index], len(self.sentences[index])))


COLLATIONS = {
    "tokenizes": (texts, tokenized),
    "pads on the left": (texts, lambda each: tokenized(each, "left")),
    "tokenizes and sorts": (texts, lambda each: tokenized(sorted(each))),
    "masks at random": (lambda: [list(each.encode()) for each in texts()], masked),
    "tokenizes augmented samples": (Shuffled, tokenized),
}


def rows_of_text(running, dataset, collate, workers):
    model = running.wrap(nn.Embedding(128, 128), on_nonfinite="skip", capsule_mb=0)
    optimizer, weights = torch.optim.SGD(model.parameters(), lr=1e-30), torch.ones(128)
    weights[ord("!")] = NAN
    batches = [range(start, start + 8) for start in (0, 8, 296)]
    for tokens in DataLoader(
        dataset, batch_sampler=batches, collate_fn=collate, num_workers=workers
    ):
        labels = tokens.masked_fill(tokens == 0, -100)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens).transpose(1, 2), labels, weights).backward()
        optimizer.step()
    return running.only_finding().cause.rows


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("how", COLLATIONS)
def test_a_row_is_named_through_a_collate_function_that(alone, how, workers):
    dataset, collate = COLLATIONS[how]
    assert rows_of_text(alone, dataset(), collate, workers) == [301]


def test_no_row_is_named_where_augmented_samples_are_sorted(alone):
    assert rows_of_text(alone, Shuffled(), lambda each: tokenized(sorted(each)), 1) == []


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: torch.Tensor


class Slotted:
    __slots__ = ("unset", "x")

    def __init__(self, x):
        self.x = x


class Graph:
    """As torch-geometric's: it can be called, and its store refers to it weakly."""

    def __init__(self, x):
        self.store = types.SimpleNamespace(x=x, parent=weakref.ref(self))

    def __call__(self): ...

    def keys(self): ...

    @property
    def x(self):
        return self.store.parent().store.x


@pytest.mark.parametrize("kind", [Frozen, Slotted, Graph])
def test_a_batch_that_is_an_object_is_an_input_with_rows(either, kind):
    def joined(samples):
        return kind(torch.cat([each.x for each in samples]))

    net = nn.Linear(4, 1)
    net.forward = lambda batch: nn.functional.linear(batch.x, net.weight, net.bias)
    model = either.wrap(net, on_nonfinite="skip", capsule_mb=0)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-30)
    dataset = [kind(each["x"]) for each in table({21: NAN}, size=32, varied=True)]
    for batch in DataLoader(dataset, 8, collate_fn=joined):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    cause = either.only_finding().cause
    assert (cause.phase, cause.rows) == ("input", [21])


def test_the_row_that_looks_up_a_huge_embedding_is_named(alone):
    tokens = torch.randint(9, (32, 3))
    tokens[13, 1] = 9
    net = torch.nn.Sequential(torch.nn.Embedding(10, 4), torch.nn.Linear(4, 1))
    net[0].weight.data[9] = 3e38
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for ids in torch.utils.data.DataLoader(tokens, 8):
        optimizer.zero_grad()
        net(ids).square().mean().backward()
        optimizer.step()
    assert list(alone.only_finding().cause.rows) == [13]
