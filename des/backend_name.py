"""The backends that a user can request. The command line imports this, so it stays light."""

from typing import Literal, get_args

BackendName = Literal["auto", "numpy", "plain", "cupy"]
BACKEND_NAMES: tuple[BackendName, ...] = get_args(BackendName)
