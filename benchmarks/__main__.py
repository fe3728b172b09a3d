"""Measure asyncnnfw beside its peers, and print Markdown tables.

A filter picks rows by section, by the start of a model's name, by callers, or by several of
these: `headline`, `corpus/resnet8`, `ad01/128`. The sections are headline, opening, sharing,
onert, corpus, poisson, streams, million, isolation, sync, pytorch, serving, limits, grpc, idle,
import, analysis, crowd and depth. Notes on what was left out go to standard error.
"""

import argparse
import os
import platform
from pathlib import Path

from support.corpus import CORPUS

from benchmarks import (
    blocking,
    costs,
    isolation,
    latency,
    limits,
    opening,
    proofs,
    protocols,
    pytorch,
    search,
    serving,
    streaming,
    throughput,
)
from benchmarks.field import Settings
from benchmarks.harness import print_table

TABLES = [
    throughput.headline,
    opening.opening,
    proofs.proofs,
    throughput.sharing,
    throughput.onert,
    throughput.corpus,
    latency.poisson,
    streaming.streams,
    isolation.isolation,
    blocking.blocking,
    pytorch.pytorch,
    search.search,
    search.int8,
    serving.serving,
    limits.limits,
    protocols.protocols,
    costs.costs,
]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("filters", nargs="*", metavar="FILTER", help="the default is every row")
    parser.add_argument(
        "--corpus",
        type=Path,
        default=CORPUS,
        help="the folder that holds models/ (%(default)s)",
    )
    parser.add_argument("--seconds", type=float, default=0.2, help="of a round (%(default)s)")
    parser.add_argument("--rounds", type=int, default=11, help="for each contender (%(default)s)")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw latency against throughput, and no tables"
    )
    parser.add_argument(
        "--peers", type=Path, metavar="PYTHON", help="of an environment with the peers group"
    )
    parser.add_argument(
        "--earlier", type=Path, metavar="PYTHON", help="of one with an earlier release, to serve"
    )
    args = parser.parse_args()
    if not (args.corpus / "models").is_dir():
        parser.error(f"{args.corpus} has no models; run `make corpus`, or give --corpus")

    pythons = [path and path.absolute() for path in (args.peers, args.earlier)]
    settings = Settings(args.corpus, args.filters, args.seconds, args.rounds, *pythons)
    if args.plot:
        throughput.curves(settings, args.plot)
        return
    print(
        f"{len(os.sched_getaffinity(0))} {platform.machine()} cores, "
        f"Python {platform.python_version()}; medians of up to {args.rounds} interleaved rounds."
    )
    for table in TABLES:
        print_table(table.__doc__ or "", table(settings))


if __name__ == "__main__":
    main()
