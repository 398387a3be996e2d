-- Existing topics that are mapped to records. `filter` and `record` are JSON text, which keeps digits exactly.
create table sources (
    name text collate "C" primary key,
    id text not null unique default gen_random_uuid(),  -- replaced whenever the source gets new start offsets
    topic text not null,
    kind text not null,
    start text not null,
    tombstones boolean not null,
    filter text,
    record text not null,
    version int not null default 1,
    held boolean not null default false,
    revision bigint not null,
    deleted boolean not null default false
);
create index on sources (revision);
create trigger raise_revision before insert or update on sources
    for each statement execute function raise_revision();
create trigger stamp_revision before insert or update on sources
    for each row execute function stamp_revision();

-- `stage` is the source's id, and `topic` is the topic's full name. A partition that has no row is read from
-- offset 0. `cluster_id`, `topic_id` and `reset_count` identify the log that `next_offset` refers to.
create table source_checkpoints (
    like checkpoints including all,
    head_offset bigint,  -- this column and the next are those that `tenant_cursors.sql` adds to `checkpoints`
    tenant_cursors jsonb not null default '{}',
    cluster_id text,
    topic_id text,
    reset_count int not null default 0,
    expired_count bigint not null default 0
);

-- The latest report of the process that reads each partition.
create table source_reports (
    source_id text,
    partition int,
    lag bigint,
    error text,
    reported_at bigint not null,
    primary key (source_id, partition)
);

create function delete_source_state() returns trigger language plpgsql as $$
begin
    delete from source_checkpoints where stage = old.id;
    delete from source_reports where source_id = old.id;
    return null;
end $$;
create trigger delete_state after update on sources for each row
    when (new.deleted or new.id <> old.id) execute function delete_source_state();

-- The source and the position in its topic that a record was mapped from.
alter table record_outcomes add source_position text;
