"""Checks that the configured Kafka cluster is the one that the stored offsets belong to."""

from tidings.core.errors import ConfigurationError, MaintenanceError
from tidings.kafka import clients
from tidings.settings import Settings
from tidings.storage import kafka_cluster
from tidings.storage.kafka_cluster import MOVE_IN_PROGRESS, ClusterState
from tidings.storage.pool import Db


async def fetch_cluster_id(settings: Settings) -> str | None:
    """Return the id of the configured Kafka cluster, or None if the broker reports none."""
    async with clients.open_admin_client(settings) as admin:
        return (await admin.describe_cluster())["cluster_id"] or None


def check_cluster_id(state: ClusterState, cluster_id: str | None) -> None:
    """Raise ConfigurationError if both ids are known and `cluster_id` is not the stored one."""
    if cluster_id and state.cluster_id and cluster_id != state.cluster_id:
        raise ConfigurationError(
            f"TIDINGS_KAFKA_BROKERS names the Kafka cluster {cluster_id}, but this database's offsets"
            f" belong to the cluster {state.cluster_id}. Correct it, or see `tidings move --help`."
        )


async def require_cluster(db: Db, settings: Settings) -> str | None:
    """Return the id of the configured Kafka cluster.

    Raises MaintenanceError while a move to another cluster (`tidings move`) is in progress. Raises
    ConfigurationError if the id differs from the stored id.
    """
    state = await kafka_cluster.get_state(db)
    if state.is_moving:
        raise MaintenanceError(MOVE_IN_PROGRESS)
    cluster_id = await fetch_cluster_id(settings)
    check_cluster_id(state, cluster_id)
    return cluster_id
