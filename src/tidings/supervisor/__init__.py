"""`tidings run`: starts the worker processes of the roles, monitors them, and restarts workers that exit."""

from tidings.core.endpoint_options import MAX_TIMEOUT_SECONDS

ROLE_MODULES = {
    "api": "tidings.api.role",
    "sequencer": "tidings.pipeline.sequencer.role",
    "fanout": "tidings.pipeline.fanout.role",
    "sender": "tidings.pipeline.sender.role",
    "projector": "tidings.pipeline.projector.role",
    "housekeeper": "tidings.housekeeper.role",
}
ROLES = tuple(ROLE_MODULES)
PROBES_ROLE = "probes"  # serves /healthz, /readyz and /metrics if the `api` role is not running

# Worker exit codes. Before exiting with either code, a worker writes the reason to a file for the supervisor.
EXIT_CONFIGURATION_ERROR = 78
EXIT_CHECKPOINT_OUT_OF_RANGE = 65

KILL_DELAY_SECONDS = 5  # the supervisor kills a worker this long after the worker's shutdown timeout


def get_shutdown_timeout_seconds(role: str) -> int:
    """Return how long a worker may take to stop. A sender must first finish its in-flight requests."""
    return MAX_TIMEOUT_SECONDS + 10 if role == "sender" else 25
