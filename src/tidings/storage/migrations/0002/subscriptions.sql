-- An endpoint that does not subscribe to an event has no delivery. `trace` infers that from these times.
alter table endpoints add types_changed_at bigint, add deleted_at bigint;

create function on_subscription_change() returns trigger language plpgsql as $$
begin
    if old.types is distinct from new.types then
        new.types_changed_at := now_ms();
    end if;
    if new.deleted and not old.deleted then
        new.deleted_at := now_ms();
    end if;
    return new;
end $$;
create trigger on_subscription_change before update of types, deleted on endpoints
    for each row execute function on_subscription_change();

-- A backfill starts once each stage in turn has processed its input: the watermark of the stage at index
-- `awaited_stage_index` must pass `awaited_time`. Both are null for a job that is not waiting.
alter table replay_jobs add awaited_stage_index smallint, add awaited_time bigint;
