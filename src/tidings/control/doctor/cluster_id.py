"""Checks that the stored offsets belong to the configured Kafka cluster. Performs no I/O."""

from tidings.control.doctor.results import Check
from tidings.storage.kafka_cluster import ClusterState


def check_cluster(state: ClusterState, cluster_id: str | None) -> Check:
    """`cluster_id` is the id that the brokers report, or None if they report none."""
    if state.is_moving:
        fix = "Complete it with `tidings move`, or run `tidings move cancel`."
        return Check("cluster", "fail", "A move to another Kafka cluster is unfinished.", fix)
    if not (cluster_id and state.cluster_id):
        return Check("cluster", "ok", "There is no cluster id to compare.")
    if cluster_id != state.cluster_id:
        detail = f"Kafka's cluster id is {cluster_id}, but the stored offsets belong to {state.cluster_id}."
        fix = "Correct TIDINGS_KAFKA_BROKERS. To change clusters, see `tidings move --help`."
        return Check("cluster", "fail", detail, fix)
    return Check("cluster", "ok", "The stored offsets belong to this Kafka cluster.")
