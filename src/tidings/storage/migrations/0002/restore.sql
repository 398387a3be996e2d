-- Every change that withdraws access or stops deliveries is copied to the `configuration` topic, so that a
-- restored database can apply it again. A record holds no secret and no URL path.

-- Each counter is incremented when that part of `encrypted_credentials` changes. `lost_credentials` names
-- the parts that a restore has reverted. Nothing is sent to the endpoint until it is empty.
alter table endpoints
    add secret_version int not null default 0,
    add url_version int not null default 0,
    add lost_credentials text[] not null default '{}';

-- When each logged row last changed in this database. `row_id` is a hash of the table's name and the row's key.
create table config_change_times (
    row_id uuid primary key,
    changed_at bigint not null
);

-- Like `recovered_before`, for the `configuration` topic.
alter table marker_recovery add config_recovered_before bigint not null default 0;

create function hash_row_key(table_name text, row_key text[]) returns uuid language sql stable
    return encode(substr(sha256(convert_to(to_json(table_name || row_key)::text, 'UTF8')), 1, 16), 'hex')::uuid;

-- The trigger's arguments are the array of key columns, and the array of columns to log.
create function log_config_change() returns trigger language plpgsql as $$
declare
    changed_row jsonb := coalesce(to_jsonb(new), to_jsonb(old));
    change config_change_times;
begin
    insert into config_change_times as stored
    select hash_row_key(tg_table_name, array(select changed_row ->> unnest(tg_argv[0]::text[]))), now_ms()
    on conflict (row_id) do update set changed_at = greatest(excluded.changed_at, stored.changed_at + 1)
    returning * into change;
    insert into outbox (topic, key, value)
    select 'configuration', change.row_id, convert_to(jsonb_build_object(
        'table', tg_table_name,
        'rowId', change.row_id,
        'changedAt', change.changed_at,
        'row', jsonb_object_agg(name, changed_row -> name)
    )::text, 'UTF8')
    from unnest(tg_argv[1]::text[]) name;
    return null;
end $$;

create trigger log_change after update on endpoints for each row
    when ((old.enabled, old.paused, old.deleted, old.generation, old.secret_version, old.url_version)
        <> (new.enabled, new.paused, new.deleted, new.generation, new.secret_version, new.url_version))
    execute function log_config_change('{internal_id}', '{
        internal_id, enabled, paused, deleted, auto_disabled, generation, enabled_at, disabled_at,
        start_offsets, secret_version, url_version}');
create trigger log_change after insert or update on pauses for each row
    execute function log_config_change('{scope}', '{scope, deleted}');

-- These rows are logged only when they are revoked, and are identified by their hash alone.
create trigger log_change after update on api_keys for each row when (new.deleted and not old.deleted)
    execute function log_config_change('{id}', '{}');
create trigger log_change after update on origins for each row when (new.deleted and not old.deleted)
    execute function log_config_change('{origin}', '{}');
create trigger log_removal after delete on members for each row
    execute function log_config_change('{owner, user_id}', '{}');
create trigger log_demotion after update on members for each row
    when (old.role <> new.role and (old.role = 'owner' or new.role not in ('owner', 'admin')))
    execute function log_config_change('{owner, user_id}', '{}');
create trigger log_change after delete on sessions for each row when (old.expires_at > now_ms())
    execute function log_config_change('{id}', '{}');
