-- Stage state: written at checkpoints, in one transaction with the position that it belongs to.

create table positions (
    stage text,
    topic text,
    partition int,
    next bigint not null default 0,  -- the offset to read next
    stamp bigint,  -- the time of the last record read, to notice a recreated topic
    origins jsonb not null default '{}',  -- the highest offset forwarded here from each other partition
    as_of bigint,  -- everything that Kafka took before this time has been handled
    saved_at bigint not null default now_ms(),
    epoch bigint not null default 0,  -- raised by each assignment and checkpoint
    holder uuid,
    primary key (stage, topic, partition)
);

-- A payment's or message key's state. It outlives every retention, so it holds no producer's text.
create table heads (
    name bytea primary key,
    head bytea not null
) with (fillfactor = 70);

-- Which parent a payment has, and which record first used a message's id.
create table claims (
    name bytea primary key,
    value bytea not null,
    expires_at bigint
);
create index on claims (expires_at) where expires_at is not null;

-- Deliveries that the sender's position has passed and that are not finished.
create table backlog (
    endpoint uuid,
    id uuid,
    partition int not null,
    generation int not null,
    run int not null,
    attempts int not null,
    queue smallint not null,  -- 0 retries, 1 not yet tried, 2 replays: pulled in that order
    due_at bigint not null,
    expires_at bigint not null,
    delivery bytea not null,
    primary key (endpoint, id)
) with (autovacuum_vacuum_scale_factor = 0.02, toast_tuple_target = 4096);
create index on backlog (endpoint, queue, due_at);
create index on backlog (partition, expires_at);

create table endpoint_health (
    endpoint uuid primary key,
    generation int not null,
    failures int not null,
    streak int not null,
    failing_since bigint,
    announced boolean not null,
    off boolean not null,
    last_attempt_at bigint,
    last_status int,
    last_error text,
    counted_until bigint not null
) with (fillfactor = 50);

-- A manual retry or a replay claims its run number here, so two at once make one run.
create table runs (
    delivery uuid,
    run int,
    created_at bigint not null default now_ms(),
    primary key (delivery, run)
);
