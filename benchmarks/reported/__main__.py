"""Score the suite on faults that were rebuilt from public reports, without sight of its cases.

python -m benchmarks.reported default   # each faulty kernel at the default level, on five seeds
python -m benchmarks.reported search    # those that a seed misses, with 60 s of search
python -m benchmarks.reported twins     # each correct twin at the default level
python -m benchmarks.reported shows     # each pair on its report's own input
"""

import argparse
import re

from .scores import collected, lines


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("mode", choices=["default", "search", "twins", "shows"])
    parser.add_argument("--only", default="", help="a pattern for BATCH/NAME")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    names = [name for name in collected() if re.search(options.only, name)]
    for line in lines(options.mode, names, options.jobs):
        print(line, flush=True)


if __name__ == "__main__":
    main()
