"""The stack samples of the simulated job, whose late rank waits for workers that decode images."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Mapping

from gpuvitals.probe.formats import profile
from gpuvitals.probe.formats.layout import Header
from gpuvitals.probe.formats.profile import Activity, Site
from gpuvitals.probe.page import PageWriter

BATCH_NANOSECONDS = 2 * 10**9
_SAMPLES = 8

_TRAIN, _DATA = "/simulated/train.py", "/simulated/data.py"
_ITEM = (Activity.WAITING_FOR_GPU, ((_TRAIN, 142, "train"),))
_NEXT_BATCH = (Activity.WAITING_FOR_WORKERS, ((_TRAIN, 131, "train"),))
_DECODE = (Activity.LOADING, ((_DATA, 88, "decode_image"), (_DATA, 57, "__getitem__")))
_TOKENIZE = (Activity.LOADING, ((_DATA, 103, "tokenize"), (_DATA, 58, "__getitem__")))

# The whole stacks of a hang, innermost first.
_TORCH = "/simulated/site-packages/torch"
_MAIN = (_TRAIN, 203, "<module>")
STUCK = (
    (f"{_TORCH}/utils/data/dataloader.py", 1310, "_try_get_data"),
    (f"{_TORCH}/utils/data/dataloader.py", 741, "__next__"),
    (_TRAIN, 131, "train"),
    _MAIN,
)
WAITING = ((_TRAIN, 142, "train"), _MAIN)

Weights = Mapping[Site | None, int]  # None stands for a worker that is idle.
_THREAD: dict[bool, Weights] = {False: {_ITEM: 1}, True: {_ITEM: 4, _NEXT_BATCH: 1}}
_WORKER: dict[bool, Weights] = {
    False: {_DECODE: 2, _TOKENIZE: 1, None: 7},
    True: {_DECODE: 9, _TOKENIZE: 1},
}


def write_samples(page: PageWriter, is_late: bool, now: int) -> None:
    """Writes one batch for the training thread, and one for each worker."""
    chance = random.Random(page.words[Header.STEPS] * 64 + page.identity["rank"])
    own_slot = profile.THREAD_SLOTS[now // BATCH_NANOSECONDS % len(profile.THREAD_SLOTS)]
    for slot in (own_slot, *profile.WORKER_SLOTS):
        weights = (_THREAD if slot == own_slot else _WORKER)[is_late]
        drawn = chance.choices(list(weights), list(weights.values()), k=_SAMPLES)
        counts = Counter(site for site in drawn if site)
        note = profile.batch(counts, at=now, steps=page.words[Header.STEPS], samples=_SAMPLES)
        page.write_note(slot, note)
