-- History: a projection of the log. An id begins with the time that Kafka took its record, so each
-- table is partitioned into days by id. The projector adds the days and the housekeeper drops them.

create table events (
    id uuid primary key,
    profile text not null,
    owner text not null,
    type text not null,
    taken_at bigint not null,
    created_at bigint not null,
    body bytea not null,
    webhook_id text,
    policy text,
    subject text collate "C",
    version bigint,
    actor text,
    scheduled boolean not null,
    notice boolean not null,
    endpoint uuid,
    record_id text collate "C",
    source text
) partition by range (id);
create index on events (subject, version) where subject is not null;
create index on events (record_id) where record_id is not null;
create index on events (owner, id) where profile = 'audit';

-- Records that yielded no event.
create table receipts (
    id uuid primary key,
    profile text not null,
    source text not null,
    outcome text not null,
    reason text not null,
    message text,
    owner text,
    subject text collate "C",
    record_id text collate "C"
) partition by range (id);
create index on receipts (subject) where subject is not null;
create index on receipts (record_id) where record_id is not null;
create index on receipts (id) where outcome = 'rejected';

create table deliveries (
    id uuid primary key,
    event uuid not null,
    endpoint uuid not null,
    rank bigint not null,  -- the highest wins, so the order of writes does not matter
    state text not null,
    reason text,
    run int not null,
    next_at bigint,
    -- A first attempt that succeeded, kept here so that most deliveries cost one row.
    at bigint,
    trigger text,
    status int,
    duration_ms int,
    peer text
) partition by range (id);
create index on deliveries (endpoint, id);
create index on deliveries (endpoint, state, id) where state <> 'delivered';

-- Every other attempt. `id` is the delivery's.
create table later_attempts (
    id uuid,
    run int,
    number int,
    at bigint,
    trigger text not null,
    status int,
    error text,
    duration_ms int not null,
    peer text,
    primary key (id, run, number, at)
) partition by range (id);

create view attempts as
    select id, 0 as run, 1 as number, at, trigger, status, null as error, duration_ms, peer
    from deliveries where at is not null
    union all
    select id, run, number, at, trigger, status, error, duration_ms, peer from later_attempts;
