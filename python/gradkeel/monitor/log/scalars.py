"""scalars.jsonl, which has a line for each step with the values that belong to no layer."""

import itertools
import json
import math
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from gradkeel.monitor._arrays import Floats


class _Line(msgspec.Struct):
    step: int
    time: float
    values: dict[str, float]


_DECODER = msgspec.json.Decoder(_Line, strict=False)  # JSON spells NaN as a string.
_CHECKSUM = b', "checksum": '


def to_line(step: int, time: float, values: Mapping[str, float]) -> bytes:
    spelled = {name: x if math.isfinite(x) else str(x) for name, x in values.items()}
    text = json.dumps({"step": step, "time": time, "values": spelled}).encode()
    return b"%s%s%d}\n" % (text[:-1], _CHECKSUM, zlib.crc32(text))


def whole_lines_end(path: Path) -> int:
    """Return where the last whole line ends, without reading the lines before it."""
    if not path.exists():
        return 0
    with path.open("rb") as file:
        end = file.seek(0, 2)
        while end:
            start = file.seek(max(end - (1 << 16), 0))
            if (place := file.read(end - start).rfind(b"\n")) >= 0:
                return start + place + 1
            end = start
    return 0


class Scalars:
    """The scalars of some steps of a log. A module's are only at every few steps.

    Attributes:
        series: By name, the places among those steps at which it has a value, and the values.
        has_line: For each step, whether its line was found whole.
    """

    def __init__(self, path: Path, steps: NDArray[np.int64], times: Floats) -> None:
        # A step that was run again after a resume has another time.
        places = {key: x for x, key in enumerate(zip(steps.tolist(), times.tolist(), strict=True))}
        self.has_line = np.zeros(len(steps), dtype=bool)
        found: dict[str, tuple[array[int], array[float]]] = defaultdict(
            lambda: (array("q"), array("d"))
        )
        if path.exists():
            with path.open("rb") as file:
                for line in filter(None, map(read_line, file)):
                    if (place := places.pop((line.step, line.time), None)) is not None:
                        self.has_line[place] = True
                        for name, value in line.values.items():
                            found[name][0].append(place)
                            found[name][1].append(value)
        self.series = {name: (np.array(x), np.array(y)) for name, (x, y) in found.items()}

    def dense(self, name: str) -> Floats:
        result = np.full(len(self.has_line), np.nan)
        if name in self.series:
            result[self.series[name][0]] = self.series[name][1]
        return result

    def by_step(self) -> Iterator[dict[str, float]]:
        """Yield the values of each step in turn."""
        names, count = list(self.series), len(self.has_line)
        places = np.concatenate([np.empty(0, np.int64), *(x for x, _ in self.series.values())])
        values = np.concatenate([np.empty(0), *(x for _, x in self.series.values())])
        owners = np.repeat(np.arange(len(names)), [len(x) for x, _ in self.series.values()])
        order = np.argsort(places, kind="stable")
        for start, end in itertools.pairwise(places[order].searchsorted(np.arange(count + 1))):
            own = order[start:end]
            yield dict(zip(map(names.__getitem__, owners[own]), values[own].tolist(), strict=True))


def read_line(line: bytes) -> _Line | None:
    text, _, checksum = line.rstrip().rpartition(_CHECKSUM)
    if checksum != b"%d}" % zlib.crc32(text + b"}"):
        return None
    try:
        return _DECODER.decode(line)
    except msgspec.DecodeError:
        return None
