-- Configuration: what operators and tenants set. None of it is in the log, so it needs backups.
-- Every time in every table is in milliseconds since the Unix epoch.

create function now_ms() returns bigint language sql volatile
    return (extract(epoch from clock_timestamp()) * 1000)::bigint;

create table installation (
    only_row boolean primary key default true check (only_row),
    topic_prefix text not null,
    partitions int not null,
    key_check bytea,  -- something encrypted with the master key, to notice a wrong one at start-up
    revision bigint not null default 0
);

create table enterprises (
    id text primary key,
    name text not null
);

create table organizations (
    id text primary key,
    name text not null,
    plan text not null,
    enterprise_id text references enterprises
);
create index on organizations (enterprise_id);

create table members (
    owner text,  -- "organization:…" or "enterprise:…"
    user_id text,
    role text not null,
    primary key (owner, user_id)
);
create index on members (user_id);

create table projects (
    id text primary key,
    organization_id text not null references organizations
);
create index on projects (organization_id);

create table policies (
    project_id text references projects,
    id text,
    primary key (project_id, id)
);

create table api_keys (
    id text primary key,
    token_hash bytea not null unique,
    project_id text not null,
    policy_id text not null,
    scopes text[] not null,
    created_at bigint not null default now_ms(),
    foreign key (project_id, policy_id) references policies
);

create table sessions (
    id uuid primary key default gen_random_uuid(),
    token_hash bytea not null unique,
    link_hash bytea unique,  -- null once the link has been used
    cookie_hash bytea unique,
    user_id text,  -- null for the operator
    authenticated_at bigint not null,
    created_at bigint not null default now_ms(),
    expires_at bigint not null
);

create table origins (
    origin text primary key,
    approved_at bigint not null default now_ms()
);

create table audit_operations (
    name text primary key,
    activity_id int not null,
    business boolean not null,
    enterprise_scope boolean not null
);

create table endpoints (
    key uuid primary key,
    id text not null,
    profile text not null,
    owner text not null,
    policy_id text,
    name text,
    url text not null,
    origin text not null,
    sealed bytea not null,
    types text[],
    rate_limit double precision,
    format text,
    enabled boolean not null default true,
    paused boolean not null default false,
    auto_disabled boolean not null default false,
    scope_review_required boolean not null default false,
    version int not null default 1,
    generation int not null default 0,
    created_at bigint not null default now_ms(),
    enabled_at bigint not null default now_ms(),
    disabled_at bigint
);
create unique index on endpoints (owner, id);
create index on endpoints (id);

-- Whoever turns an endpoint off ends its generation, and with it the deliveries still owed.
create function track_switch() returns trigger language plpgsql as $$
begin
    if new.enabled then
        new.enabled_at := now_ms();
        new.auto_disabled := false;
    else
        new.disabled_at := now_ms();
        new.generation := old.generation + 1;
    end if;
    return new;
end $$;
create trigger track_switch before update of enabled on endpoints
    for each row when (old.enabled <> new.enabled) execute function track_switch();

create table idempotency_keys (
    owner text,
    key uuid,
    created_at bigint not null default now_ms(),
    primary key (owner, key)
);

create table pauses (
    scope text primary key,  -- "all", an owner, or an endpoint's key
    created_at bigint not null default now_ms()
);

create table markers (
    id uuid primary key,
    marker bytea not null
);

-- What a change must publish, written in the change's own transaction.
create table outbox (
    id bigint generated always as identity primary key,
    topic text not null,
    key text not null,
    value bytea not null
);

-- Workers cache the tables below and poll for what changed. A change raises the one revision and
-- stamps its rows with it. A delete leaves the row as a tombstone, with `deleted` set.
create function raise_revision() returns trigger language plpgsql as $$
begin
    update installation set revision = revision + 1;
    return null;
end $$;

create function stamp_revision() returns trigger language plpgsql as $$
begin
    new.revision := (select revision from installation);
    return new;
end $$;

do $$
declare
    name text;
begin
    foreach name in array
        '{organizations, projects, api_keys, origins, audit_operations, endpoints, pauses, markers}'::text[]
    loop
        execute format(
            'alter table %1$I add revision bigint not null, add deleted boolean not null default false;
             create index on %1$I (revision);
             create trigger raise_revision before insert or update on %1$I
                 for each statement execute function raise_revision();
             create trigger stamp_revision before insert or update on %1$I
                 for each row execute function stamp_revision()',
            name
        );
    end loop;
end $$;
