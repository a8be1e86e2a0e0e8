-- What format 2 adds to format 1. No row is rewritten, so a large ledger migrates at once, and a
-- kernel of the older version that has the file open can go on writing to it.
ALTER TABLE usage ADD COLUMN notebook TEXT;
ALTER TABLE usage ADD COLUMN job TEXT;
ALTER TABLE usage ADD COLUMN prompt_version TEXT;
ALTER TABLE usage ADD COLUMN outcome TEXT;
ALTER TABLE usage ADD COLUMN request TEXT;
ALTER TABLE usage ADD COLUMN rates TEXT;
