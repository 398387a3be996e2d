-- A restore must not revive a deleted source, or a filter or template that has been replaced. The definition is
-- not logged, because a template can hold a tenant's data. See restore.sql.
create trigger log_change after update on sources for each row
    when ((old.version, old.deleted) <> (new.version, new.deleted))
    execute function log_config_change('{name}', '{name, version, deleted}');
