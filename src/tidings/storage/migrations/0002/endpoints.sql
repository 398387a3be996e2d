-- The end offset of each partition of the kind's input topic when the endpoint was activated, as
-- big-endian 64-bit integers. Empty if they are unknown.
alter table endpoints add start_offsets bytea not null default '';

-- `url` holds only the origin. For endpoints that have credentials, `migrate` encrypts the full URL into
-- `encrypted_credentials`.
update endpoints set url = origin where encrypted_credentials = '' and url <> origin;

update pauses set deleted = true
where not deleted and scope in (select internal_id::text from endpoints where deleted);
