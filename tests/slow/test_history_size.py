"""The layers' history of a million steps of 1,000 tensors. `pytest -s` prints its sizes."""

import random
import tracemalloc

from auditor.harness import ThreadAuditor, wait_for
from auditor.reports import MODEL, Job
from gradaudit.detectors.layer_history.series import Series
from gradaudit_protos.v1.ingest_pb2 import Progress

LAYERS = [f"model.layers.{each // 10}.part_{each % 10}.projection" for each in range(1000)]


def test_it_stays_small_in_a_rank_and_in_the_store(tmp_path):
    samples = [[random.random() for _ in range(3 * len(LAYERS) + 3)] for _ in range(101)]
    auditor, job = ThreadAuditor(str(tmp_path / "store.db")), Job(world_size=1)
    series, in_store = Series(LAYERS), 0
    try:
        for number, step in enumerate(range(250, 1_000_001, 250)):
            series.add(step, samples[number % len(samples)])
            if step % 10_000 == 0:
                auditor.skew += 30  # A rank sends it that often.
                report = Progress(model=MODEL, step=step, round=step, layers=series.message())
                auditor.stream(job.batch(0, report, goodbye=step == 1_000_000)).finish()
                in_store = max(in_store, sum(each.stat().st_size for each in tmp_path.iterdir()))
        wait_for(lambda: auditor.queries.layers(job.run_id)[0]["steps"][-1] == 1_000_000)
    finally:
        auditor.close()
    tracemalloc.start()
    series = Series(LAYERS)
    for number, step in enumerate(range(0, 1_000_000, 250)):
        series.add(step, samples[number % len(samples)])
    series.message()
    in_rank = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"at most {in_rank / 1e6:.1f} MB in a rank and {in_store / 1e6:.1f} MB in the store")
    assert in_rank < 20e6 and in_store < 50e6
