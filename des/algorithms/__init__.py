"""The built-in algorithms, one per module. They use only the interface that plug-ins have.

Notation: w is the server's model, η the step size, r the `server_rate`, n the number of workers,
g a job's gradient, δ its staleness, and Δ its sent model minus its final local model. To "step
along v" is to make the update w ← w − rηv.
"""

from des.algorithms.asgd import Asgd
from des.algorithms.async_diloco import AsyncDiLoCo
from des.algorithms.ca2fl import Ca2fl
from des.algorithms.dc_asgd import DcAsgd
from des.algorithms.delay_adaptive import DelayAdaptive
from des.algorithms.diloco import DiLoCo
from des.algorithms.dude import DuDe
from des.algorithms.fedadam import FedAdam
from des.algorithms.fedasync import FedAsync
from des.algorithms.fedavg import FedAvg
from des.algorithms.fedbuff import FedBuff
from des.algorithms.fedprox import FedProx
from des.algorithms.malenia import Malenia
from des.algorithms.mifa import Mifa
from des.algorithms.rennala import Rennala
from des.algorithms.rescaled import Rescaled
from des.algorithms.ringleader import Ringleader
from des.algorithms.ringmaster import Ringmaster
from des.algorithms.scaffold import Scaffold
from des.algorithms.shuffled import Shuffled
from des.algorithms.sync import Sync
from des.algorithms.uniform import Uniform
from des.server.algorithm import Algorithm

# Figures assign each algorithm's colour, line style and marker by its index here: append new ones.
BUILT_IN_ALGORITHMS: dict[str, type[Algorithm]] = {
    "dude": DuDe,
    "sync": Sync,
    "asgd": Asgd,
    "ringleader": Ringleader,
    "fedbuff": FedBuff,
    "malenia": Malenia,
    "rescaled": Rescaled,
    "uniform": Uniform,
    "delay_adaptive": DelayAdaptive,
    "shuffled": Shuffled,
    "ringmaster": Ringmaster,
    "rennala": Rennala,
    "fedasync": FedAsync,
    "ca2fl": Ca2fl,
    "mifa": Mifa,
    "fedavg": FedAvg,
    "fedprox": FedProx,
    "fedadam": FedAdam,
    "scaffold": Scaffold,
    "diloco": DiLoCo,
    "async_diloco": AsyncDiLoCo,
    "dc_asgd": DcAsgd,
}
