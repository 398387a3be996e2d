alter table installation
    add kafka_cluster_id text,  -- the cluster to which every stored offset refers; `migrate` sets it
    add kafka_moved_at bigint not null default 0,  -- the last move's time; earlier records may be missing
    add is_moving boolean not null default false,  -- no role works while this is true
    add fenced_sender_saved_at bigint,  -- the time of the oldest sender checkpoint when `is_moving` was set
    add drained_at bigint;  -- set by `move begin`: no record of the old cluster has a later timestamp

-- The latest records of the old cluster's `configuration` topic, from `move begin` until `move finish`.
create table moved_config_changes (
    change bytea not null
);
