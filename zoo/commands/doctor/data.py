"""Whether every process reads the same data."""

import contextlib

import jax

from zoo.commands.doctor.findings import Finding, alike, on_each
from zoo.commands.doctor.options import DoctorOptions
from zoo.commands.options import TrainOptions
from zoo.commands.train.feeds import open_feed
from zoo.sharding.variables import layout_of
from zoo.sources.source import Source


def check_data(source: Source, options: DoctorOptions) -> Finding:
    fingerprints = on_each(lambda: _fingerprints(source, options) if options.data or options.val_data else "")
    if not any(fingerprints):
        return Finding("skipped", ["give --data"])
    return alike([each or "none" for each in fingerprints], "The processes read different data. Give all the same.")


def _fingerprints(source: Source, options: DoctorOptions) -> str:
    """What a run compares between its hosts. It takes one device of this process, so that it needs no other."""
    shared = {name: value for name, value in vars(options).items() if name != "save_chips"}
    feed = open_feed(source, TrainOptions.of(shared), {})
    layout = layout_of(feed.source.abstract("ddp", devices=jax.local_devices()[:1]))
    found = []
    for label, split in (("training", "train"), ("validation", "val")):
        with contextlib.closing(feed.once(layout, 1, split)) as batches:
            batches.peek()
            found.append(f"{label}: {batches.identity()['corpus']}")
    return "; ".join(found)
