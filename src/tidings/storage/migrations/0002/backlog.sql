-- Whether the endpoint's recovery may expedite this retry. A row is expedited at most once.
alter table backlog add can_expedite boolean not null default true;

-- A row has its event in exactly one of `delivery`, `event` and `event_id`.
alter table backlog
    alter delivery drop not null,  -- the whole delivery as JSON; only 0.1.0 writes it
    add trigger text,  -- this and `issued_at` are null if `delivery` has their values
    add issued_at bigint,
    add event_size int,  -- in bytes, after decompression
    add event_id uuid,  -- with `partition`, refers to `backlog_events`
    add event bytea;  -- zstd-compressed JSON
alter table backlog alter event set storage external;
create index on backlog (event_id, partition) where event_id is not null;

-- The events that several backlog rows of one partition share.
create table backlog_events (
    id uuid,
    partition int,
    event bytea not null,  -- zstd-compressed JSON
    event_size int not null,
    primary key (id, partition)
) with (autovacuum_vacuum_scale_factor = 0.02, toast_tuple_target = 4096);
alter table backlog_events alter event set storage external;

-- The `backlog_events` that lost a reference outside a checkpoint. The partition's owner checks them.
create table backlog_cleanup_queue (
    event_id uuid not null,
    partition int not null
);
