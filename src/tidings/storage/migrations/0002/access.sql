-- A key without a project is an operator key or a service key.
alter table api_keys
    alter project_id drop not null,
    alter policy_id drop not null,
    add column name text,
    add check ((project_id is null) = (policy_id is null));

-- The operator who created the session. A session ends when the key `issuer_key_id` is revoked.
alter table sessions add column issuer_name text, add column issuer_key_id text;

-- The tenant that an operator's stored response names. Erasing that tenant deletes the row.
alter table idempotency_keys add column mentioned_owner text;
create index on idempotency_keys (mentioned_owner) where mentioned_owner is not null;

-- A portal session has a project instead of a user. A session with neither is an operator's.
alter table sessions
    add column project_id text references projects on delete cascade,
    add column kinds text[],
    add column read_only boolean,
    add check (num_nulls(project_id, kinds, read_only) in (0, 3) and (project_id is null or user_id is null));
create index on sessions (project_id) where project_id is not null;
