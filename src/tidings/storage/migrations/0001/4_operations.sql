-- What operators have set going. No row here names a tenant, a payment or a person.

create table replay_jobs (
    id uuid primary key,
    plan bytea not null,
    state text not null default 'running',
    created_at bigint not null,
    due_at bigint not null,  -- of its next step
    cursor uuid not null,  -- the last delivery looked at
    passed_over uuid,  -- the cursor to come back to, for endpoints that had no room
    queued bigint not null default 0
);
create index on replay_jobs (due_at) where state = 'running';

alter table runs add job uuid;
create index on runs (job) where job is not null;

-- Erasures whose history is not yet deleted. The housekeeper takes over one that nobody is touching.
create table purges (
    marker uuid primary key references markers,
    touched_at bigint not null
);

-- So that an attempt which is read after its event was erased makes no row.
create table erased_events (
    id uuid primary key
);

-- When a position was last moved past lost records, until the deliveries that this stranded are ended.
alter table installation add reset_at bigint;

-- An erasure leaves no tombstones, so a worker whose copy is older than this revision reloads it all.
alter table installation add erased_revision bigint not null default 0;
