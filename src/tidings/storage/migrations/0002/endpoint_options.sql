-- The endpoint's `EndpointOptions`, by their API names. An option at its default value is omitted.
-- Files run in name order, and attempt_formats.sql must read `format` before this one runs.
alter table endpoints add options jsonb not null default '{}';

update endpoints set options = jsonb_strip_nulls(jsonb_build_object('rateLimit', rate_limit, 'format', format))
where rate_limit is not null or format is not null;

alter table endpoints drop rate_limit, drop format;
