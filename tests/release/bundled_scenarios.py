"""The scenarios that a checkout bundles, shortened, and small substitutes for their data."""

import gzip
import math
import struct
from pathlib import Path

from ruamel.yaml import YAML

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
HOSPITALS = ["Cleveland", "Hungary", "Switzerland", "VA Long Beach"]
STOPS = {
    "cross-region": {"time": 4},
    "dude-cifar10": {"time": 20},
    "dude-fashion-small": {"time": 12},
    "fashion-mnist": {"time": 3},
    "heavy-tails": {"time": 5},
    "heterogeneity": {"time": 5},
    "hospitals": {"time": 60},
    "ringleader-mnist": {"time": 400},
    "spot-churn": {"time": 600},
    "stragglers": {"time": 4},
}


def load_bundled_scenarios(checkout):
    """Return the shortened scenarios of `checkout` by name."""
    files = sorted(checkout.glob("scenarios/*.yaml"))
    return {file.stem: shorten_scenario(file.stem, YAML(typ="safe").load(file)) for file in files}


def shorten_scenario(name, data):
    """Reduce `data` to one seed, few evaluations and the ends of each varied list."""
    data |= {"replicates": 1, "evaluate": {"points": 2}}
    default_stop = {"time": 10} if "time" in data["stop"] else {"updates": 100}
    data["stop"] = STOPS.get(name, default_stop)
    for key, values in data.get("vary", {}).items():
        if key != "algorithm" and isinstance(values, list) and len(values) > 2:
            data["vary"][key] = [values[0], values[-1]]
    workload = data.get("workload", {})
    if workload.get("kind") == "cnn" or workload.get("data") == "mnist":
        # Evaluating dozens of networks on all 60,000 images would take minutes.
        workload |= {"data": {"kind": "fashion-mnist", "path": "images"}, "batch_size": 4}
    return data


def write_substitute_data(directory):
    rows = (f"{i},{30 + i * i % 41},{HOSPITALS[i % 4]},{i % 5}\n" for i in range(200))
    (directory / "heart_disease.csv").write_text("id,age,dataset,num\n" + "".join(rows))
    (directory / "images").mkdir()
    for file in FASHION_MNIST.glob("*-ubyte.gz"):
        count = 400 if file.name.startswith("train") else 200
        (directory / "images" / file.stem).write_bytes(truncate_idx_file(file, count))


def truncate_idx_file(file, count):
    """Return the IDX file of the first `count` items of the compressed IDX `file`."""
    with gzip.open(file) as idx:
        magic = idx.read(4)
        _, *shape = struct.unpack(f">{magic[3]}I", idx.read(4 * magic[3]))
        header = magic + struct.pack(f">{magic[3]}I", count, *shape)
        return header + idx.read(count * math.prod(shape))
