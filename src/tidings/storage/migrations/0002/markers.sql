create function decode_marker(marker bytea) returns jsonb language sql stable
    return convert_from(marker, 'UTF8')::jsonb;

-- When the row was stored in this database. Pruning counts from here.
alter table markers add created_at bigint not null default now_ms();

-- Every record of the `markers` topic with a timestamp before `recovered_before` has been applied to this
-- database, so start-up reads only later ones. A restored backup has its own, earlier value.
create table marker_recovery (
    only_row boolean primary key default true check (only_row),
    recovered_before bigint not null default 0
);
insert into marker_recovery default values;

-- For erasing a project, and for the foreign key check when its policies are deleted.
create index on api_keys (project_id, policy_id);
