-- Each `filter` and `template` that an endpoint has had. History renders an attempt's body again from the template
-- whose digest the attempt recorded, and `trace` finds the filter that was in effect for an event.
create table option_versions (
    endpoint uuid not null references endpoints (internal_id) on delete cascade,
    number bigint generated always as identity,
    created_at bigint not null default now_ms(),
    replaced_at bigint,  -- null until the options change again or the endpoint is deleted
    filter text,
    template text,
    template_digest text,  -- as `EndpointOptions.body_format` computes it
    primary key (endpoint, number)
);
create index on option_versions (replaced_at) where replaced_at is not null;

create function record_option_version() returns trigger language plpgsql as $$
begin
    update option_versions set replaced_at = now_ms() where endpoint = new.internal_id and replaced_at is null;
    if not new.deleted and new.options ?| array['filter', 'template'] then
        insert into option_versions (endpoint, filter, template, template_digest) values (
            new.internal_id,
            new.options->>'filter',
            new.options->>'template',
            left(encode(sha256(convert_to(new.options->>'template', 'UTF8')), 'hex'), 16)
        );
    end if;
    return null;
end $$;
create trigger record_first_option_version after insert on endpoints for each row
    when (new.options ?| array['filter', 'template']) execute function record_option_version();
create trigger record_next_option_version after update of options, deleted on endpoints for each row
    when (
        (old.options->'filter', old.options->'template', old.deleted)
        is distinct from (new.options->'filter', new.options->'template', new.deleted)
    ) execute function record_option_version();
